"""What the model is shown of tools, earlier calls and their results."""

import copy
import re

import chats
import pytest
from chats import FORMS, TOOLS

from edgellm import EdgeLLMError

pytestmark = chats.GROUP


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?", "tool_calls": None},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "I will ask.",
        "tool_calls": [
            call("weather", '{"city": "Oslo"}', id="call_1"),
            call("weather", {"city": "Rome"}, id="call_2"),
        ],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": [{"type": "text", "text": "Sunny"}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Snow"},
    {"role": "user", "content": "Thanks."},
]


def shown(model, chat=CHAT, **settings):
    return model.tokenizer.decode(model.prepare([chat], **settings)[0].request.prompt)


def with_template(text, form="described"):
    made = chats.tokenizer(form)
    made.chat_template = text
    return chats.with_tokenizer(made)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("tools", [TOOLS[:1], None])
def test_nothing_of_a_round_is_dropped(form, tools):
    before = copy.deepcopy(CHAT)
    text = shown(chats.model(form), tools=tools)
    assert all(text.count(word) == 1 for word in ("Be brief.", "Weather?", "Oslo", "Rome", "Sunny", "Snow", "Thanks."))
    assert ("Does it." in text, "<tools>" in text) == (bool(tools), bool(tools) and form == "described")
    assert "None" not in text
    assert '\\"' not in text
    assert before == CHAT


def test_a_template_that_takes_tools_gives_transformers_own_tokens():
    model, chat = chats.model("hermes"), CHAT[:2]
    expected = model.tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, return_dict=False)
    assert model.prepare([chat], tools=TOOLS)[0].request.prompt == expected
    assert model.prepare([chat], chat_template_kwargs={"tools": TOOLS})[0].request.prompt == expected
    assert shown(model, chat, tools=TOOLS, tool_choice="none") == shown(model, chat)


def test_tools_are_described_to_a_template_that_ignores_them():
    system, rest = shown(chats.model("described"), tools=TOOLS[:1]).split("<|stop|>", 1)
    assert system.startswith("system<|go|>Be brief.\n\n")
    assert '<tools>\n{"type": "function", "function": {"name": "weather"' in system
    calls = (
        f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{c}"}}}}\n</tool_call>' for c in ("Oslo", "Rome")
    )
    assert rest.split("<|stop|>")[1:3] == [
        "assistant<|go|>" + "\n".join(calls),
        "user<|go|><tool_response>\nSunny\n</tool_response>\n<tool_response>\nSnow\n</tool_response>\nThanks.",
    ]


@pytest.mark.parametrize(
    "text",
    [
        chats.refusing("messages[0].role == 'system'") + chats.PLAIN,
        chats.PLAIN.replace("messages", "messages if m.role != 'system'"),
    ],
    ids=["refused", "dropped"],
)
def test_with_no_system_role_the_tools_go_before_the_first_question(text):
    assert re.match(r"user<\|go\|>Be brief.*<tools>.*\n\nWeather\?<", shown(with_template(text), tools=TOOLS[:1]), re.S)


def test_an_unknown_form_of_call_gives_way_to_hermes():
    model = with_template(chats.template("CALL {{ f.name }} {{ f.arguments }}"))
    assert "<tool_call>" in shown(model, tools=TOOLS[:1])
    assert "CALL weather" in shown(model)


@pytest.mark.parametrize("form", ["llama", "harmony"])
def test_parallel_calls_become_a_message_each_with_its_own_result(form):
    text = shown(chats.model(form), tools=TOOLS[:1])
    assert re.findall("Oslo|Rome|Sunny|Snow", text) == ["Oslo", "Snow", "Rome", "Sunny"]
    assert text.count("I will ask.") == 1  # both templates read it as `thinking`


def test_harmony_gets_no_reasoning_beside_a_calls_content():
    chat = [*CHAT[:2], CHAT[2] | {"content": "One moment."}, *CHAT[3:]]
    text = shown(chats.model("harmony"), chat, tools=TOOLS[:1])
    assert "One moment." in text
    assert "I will ask." not in text


@pytest.mark.parametrize("ids", [True, False])
def test_mistral_gets_ids_of_nine_characters_that_still_match(ids):
    chat = copy.deepcopy(CHAT)
    for each in [] if ids else [*chat[2]["tool_calls"], *chat[3:5]]:
        each.pop("id" if "id" in each else "tool_call_id")
    text = shown(chats.model("mistral list"), chat, tools=TOOLS[:1])
    asked, answered = re.findall(r"}}](\w{9})", text), re.findall(r"(?:Sunny|Snow)(\w{9})<", text)
    assert len(set(asked)) == 2
    assert answered == (asked[::-1] if ids else asked)


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ("weather", r"tool_calls in messages\[0\] must be a list"),
        ([{"function": {}}], r"messages\[0\].tool_calls\[0\] must be"),
        ([call("f", "{")], "are not JSON"),
        ([call("f", "[1]")], "must be a JSON object"),
        ([call("f", {"a": {1}})], "holds what JSON cannot"),
    ],
)
def test_a_bad_call_in_the_messages_is_refused(calls, cause):
    with pytest.raises(EdgeLLMError, match=cause):
        shown(chats.model("described"), [{"role": "assistant", "tool_calls": calls}])
