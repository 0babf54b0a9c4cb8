"""Each form, parsed whole and streamed at every split."""

import itertools
import json
import time

import chats
import pytest
from chats import TOOLS, said, tool

from edgellm.errors import BundleError
from edgellm.generation.detokenizer import MARK

pytestmark = chats.GROUP
TRICKY = 'é "}" \\ </tool_call> <b>'
ARGUMENTS = json.dumps({"city": TRICKY, "days": 2}, ensure_ascii=False)
WEATHER, NOW = ("weather", {"city": TRICKY, "days": 2}), ("now", {})
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
NOW_CALL = '<tool_call>{"arguments": "{}", "name": "now"}</tool_call>'
HEADER = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
# The form, what the model wrote, and its content, reasoning and calls.
CASES = [
    ("hermes", f"<think>\nHm <b>.\n</think>\n\nWait.\n{CALL}\n{NOW_CALL}\n", "Wait.", "Hm <b>.", [WEATHER, NOW]),
    *((form, f"a <\n{CALL}\nb\n", "a <\nb\n", None, [WEATHER]) for form in ("hermes", "hermes in text", "described")),
    ("hermes", "<think>\n\n</think>\n\nA <tool", "A <tool", None, []),
    ("hermes", " \n a < b \n", " \n a < b \n", None, []),
    ("hermes", "<think>\nCut <tool_call> off", "", "Cut <tool_call> off", []),
    ("hermes", "a</think>b", "ab", None, []),
    ("hermes in text", "\n<think>a</think> b <think>", "b <think>", "a", []),
    ("hermes", CALL.removesuffix("</tool_call>"), "", None, [WEATHER]),
    ("described", CALL[:-4], "", None, [WEATHER]),
    (
        "hermes",
        f'<tool_call>{{"name": "now"</tool_call>{NOW_CALL}',
        '<tool_call>{"name": "now"</tool_call>',
        None,
        [NOW],
    ),
    (
        "xml",
        f"<think>Hm</think><tool_call>\n<function=weather>\n<parameter=city>\n{TRICKY}\n</parameter>\n"
        "<parameter=days>2</parameter></function>\n</tool_call>\n<tool_call><function=now></function></tool_call>",
        *("", "Hm", [WEATHER, NOW]),
    ),
    ("llama", f' {{"name": "weather", "parameters": {ARGUMENTS}}}', "", None, [WEATHER]),
    (
        "llama",
        f'So:<|python_tag|>{{"name": "now", "parameters": {{}}}}; {{"name": "weather", "parameters": {ARGUMENTS}}}',
        *("So:", None, [NOW, WEATHER]),
    ),
    ("llama", '{"name": "now"} is {JSON}', '{"name": "now"} is {JSON}', None, []),
    ("llama", "  Just text", "  Just text", None, []),
    (
        "mistral",
        f"[THINK]Hm[/THINK]So[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        *("So", "Hm", [WEATHER, NOW]),
    ),
    (
        "mistral list",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {ARGUMENTS}, "id": "a"}}, {{"name": "now"}}]',
        *("", None, [WEATHER, NOW]),
    ),
    (
        "gemma",
        f'<|channel>thought\nHm<channel|><|tool_call>call:weather{{city:<|"|>{TRICKY}<|"|>, days: 2}}<tool_call|>'
        '<|tool_call>call:now{a b:[1,{<|"|>c<|"|>:None}],d:true}<tool_call|>',
        *("", "Hm", [WEATHER, ("now", {"a b": [1, {"c": None}], "d": True})]),
    ),
    ("gemma", 'a<|"|>b<|go|>', "ab", None, []),
    ("harmony", f"{HEADER}<|channel|>final<|message|>It is to=1.", "It is to=1.", "Hm.", []),
    (
        "harmony",
        f"{HEADER}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        *("Wait.", "Hm.", [WEATHER]),
    ),
    ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}", "", None, [NOW]),
    ("harmony", f"{HEADER}<|channel|>fin", "", "Hm.", []),
    ("harmony", "No header", "No header", None, []),
]
BROKEN = [
    ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now", "arguments": {"a": "\\ud800"}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "now"} more</tool_call>'),
    ("hermes", "<tool_call>now()</tool_call>"),
    ("xml", "<tool_call><function=now><parameter=a>1</function></tool_call>"),
    ("llama", '<|python_tag|>search.call(query="a")'),
    ("mistral", "[TOOL_CALLS]now[ARGS]{a}"),
    ("mistral list", '[TOOL_CALLS]{"name": "now"}'),
    ("gemma", "<|tool_call>call:now{a:b}<tool_call|>"),
    ("harmony", "<|channel|>analysis to=python<|message|>print(1)"),
]


def parts(result):
    return result.content, result.reasoning, [(call.name, call.arguments) for call in result.tool_calls]


def at_every_split(model, text, **settings):
    """What new parsers make of the text in one piece, and in any two."""
    (answer,) = model.prepare(["Hi"], **settings)
    answer.text.push(model.tokenizer.encode(text), last=True)
    marked = answer.text.marked
    responses, checked = model._responses, model._settings(None, settings)
    for split in range(len(marked) + 1):
        form = responses.format.of_answer(answer.request.prompt, True)
        parser = responses._parser(answer.request, form, checked)
        content, reasoning = map(
            "".join, zip(parser.push(marked[:split], False), parser.push(marked[split:], True), strict=True)
        )
        yield content, reasoning or None, [(call.name, call.arguments) for call in parser.calls.found]


def check(model, text, expected, **settings):
    for ending in ("", "<|stop|>"):
        result, pieces = said(model, text + ending, **settings)
        assert parts(result) == expected
        assert "".join(piece.content for piece in pieces) == "".join(pieces) == result.text == result.content
        assert "".join(piece.reasoning for piece in pieces) == (result.reasoning or "")
    assert all(found == expected for found in at_every_split(model, text, **settings))


@pytest.mark.parametrize("case", range(len(CASES)), ids=lambda n: f"{n}-{CASES[n][0]}")
def test_an_answer_is_split_the_same_however_it_arrives(case):
    form, text, *expected = CASES[case]
    check(chats.model(form), text, tuple(expected), tools=TOOLS)


@pytest.mark.parametrize(("form", "text"), BROKEN)
def test_a_malformed_call_stays_as_content(form, text):
    result, _ = said(chats.model(form), text + "<|stop|>", tools=TOOLS, skip_special_tokens=False)
    assert parts(result) == (text, None, [])


@pytest.mark.parametrize(
    ("form", "opening", "rest"),
    [
        ("hermes", "<tool_call>", '{"name": "now", "arguments": {"a": "b"}}'),
        ("xml", "<tool_call>", "<function=now><parameter=a>b</parameter></function>"),
        ("llama", "{", '"name": "now", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]now[ARGS]", '{"a": 1}'),
        ("mistral list", "[TOOL_CALLS]", '[{"name": "now"}'),
        ("gemma", "<|tool_call>", "call:now{a:1}"),
        ("harmony", "<|channel|>commentary to=functions.now<|message|>", '{"a": 1}'),
    ],
)
def test_a_call_that_is_cut_off_stays_as_content(form, opening, rest):
    for end in range(len(rest)):
        assert parts(said(chats.model(form), opening + rest[:end], tools=TOOLS)[0]) == (opening + rest[:end], None, [])
    assert len(said(chats.model(form), opening + rest, tools=TOOLS)[0].tool_calls) == 1


def test_content_streams_at_once_and_a_call_comes_as_soon_as_it_is_whole():
    model = chats.model("hermes")
    (answer,) = model.prepare(["Hi"], tools=TOOLS)
    assert [piece.content for piece in chats.play(answer, model.tokenizer.encode("a<b"))] == ["a", "<", "b"]
    chats.play(answer, model.tokenizer.encode(CALL))
    assert parts(answer.result) == ("a<b", None, [WEATHER])


@pytest.mark.parametrize("form", ["hermes", "hermes in text"])
def test_the_prompt_may_open_the_reasoning(form):
    result, _ = said(chats.model(form), "Hm\n</think>\n\nYes", chat_template_kwargs={"think": True})
    assert parts(result) == ("Yes", "Hm", [])


@pytest.mark.parametrize(
    ("form", "text", "shown", "content"),
    [
        ("hermes", f"<think>Hm.</think>\n\n{NOW_CALL}", None, NOW_CALL),
        ("harmony", f"{HEADER}<|channel|>final<|message|>Yes", "analysisHm.assistantfinalYes", "Yes"),
        ("gemma", "<|channel>thought\nHm.<channel|>Yes", "thought\nHm.Yes", "Yes"),
    ],
)
def test_with_no_tools_the_text_is_all_that_the_model_wrote(form, text, shown, content):
    result, pieces = said(chats.model(form), text)
    assert result.text == "".join(pieces) == (shown or text)
    assert parts(result) == (content, "Hm.", [])
    assert parts(said(chats.model(form), text, tools=TOOLS, tool_choice="none")[0]) == (content, "Hm.", [])


def test_text_that_only_spells_a_marker_token_is_text():
    model, text = chats.model("hermes"), f"<think>a</think>{NOW_CALL}"
    tokens = [token for character in text for token in model.tokenizer.encode(character)]
    (answer,) = model.prepare(["Hi"], len(tokens), tools=TOOLS)
    chats.play(answer, tokens)
    assert parts(answer.result) == (text, None, [])


def test_nothing_in_json_under_a_schema_is_markup():
    text = json.dumps(f"<think>a</think>{NOW_CALL}")
    assert said(chats.model("hermes in text"), text, tools=TOOLS, json_schema={"type": "string"})[0].text == text


@pytest.mark.parametrize(
    ("form", "text", "stop", "expected"),
    [
        ("hermes", "<think>a</think>b END c", "END", ("b ", "a", [])),
        ("hermes", f"{NOW_CALL}more", "</tool_call>", ("", None, [NOW])),
        ("hermes", f"{NOW_CALL}\n<think>a</think>", "</think>", ("", "a", [NOW])),
        ("mistral", "a EN[TOOL_CALLS]now[ARGS]{}b[TOOL_CALLS]now[ARGS]{}", "b", ("a EN", None, [NOW])),
        ("mistral", "a[TOOL_CALLS]now[ARGS]{}", "[TOOL_CALLS]", ("a", None, [])),
    ],
)
def test_a_stop_string_ends_the_parse_and_is_recorded(form, text, stop, expected):
    result, _ = said(chats.model(form), text, tools=TOOLS, stop=["END!", "<tool_call>x", stop])
    assert (parts(result), result.stop_string) == (expected, stop)
    assert said(chats.model(form), text, tools=TOOLS, stop="never")[0].stop_string is None


def test_xml_values_take_their_types_from_the_schema():
    kinds = {"s": "string", "n": "number", "b": "boolean", "o": "object", "m": ["integer", "null"], "bad": "integer"}
    schema = {
        "properties": {key: {"type": kind} for key, kind in kinds.items()} | {"t": {"type": "string", "format": "x"}}
    }
    written = {"s": "12", "n": "1.5", "b": "True", "o": '{"a": 1}', "m": "None", "bad": "x", "t": "3", "new": "[1]"}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    result, _ = said(chats.model("xml"), f"<tool_call><function=f>{body}</function>", tools=[tool("f", schema)])
    expected = {"s": "12", "n": 1.5, "b": True, "o": {"a": 1}, "m": None, "bad": "x", "t": "3", "new": [1]}
    assert result.tool_calls[0].arguments == expected


@pytest.mark.parametrize(
    ("form", "ending"), [("llama", "<|eom_id|>"), ("gemma", "<|tool_response>"), ("harmony", "<|call|>")]
)
def test_the_token_that_asks_for_results_ends_an_answer_with_tools(form, ending):
    assert said(chats.model(form), f"a{ending}b", tools=TOOLS)[0].stop_reason == "stop_token"
    assert said(chats.model(form), f"a{ending}b")[0].stop_reason == "max_new_tokens"


OWN = {
    "start_anchor": "<|go|>",
    "fields": {
        "thinking": {"open": "(mind)", "close": "(/mind)"},
        "tool_calls": {
            "open_pattern": r"\s*<\|do\|>(?P<name>\w+)\n",
            "close": ["<|done|>", "<|over|>"],
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|stop|>"},
    },
}


def with_own_template(spec=OWN):
    made = chats.tokenizer("described")
    made.add_tokens(["<|do|>", "<|done|>", "<|over|>"], special_tokens=True)
    made.chat_template = chats.template("<|do|>{{ f.name }}\n{{ f.arguments }}<|done|>", "<|go|>{{ start }}")
    made.response_template = spec
    return chats.with_tokenizer(made)


def test_a_tokenizers_own_response_template_is_followed():
    model, call = with_own_template(), "<|do|>weather\ncity: 7\ndays: 2"
    text, found = f"(mind) Hm (/mind) So (m\n{call}<|done|>\n<|do|>now\n<|done|>", ("weather", {"city": "7", "days": 2})
    check(model, text, ("So (m", "Hm", [found, NOW]), tools=TOOLS)
    check(model, "Hm(/mind)So", ("So", "Hm", []), tools=TOOLS, chat_template_kwargs={"start": "(mind)"})
    for broken in (call, "<|do|>other\n<|done|>"):
        check(model, broken, (broken, None, []), tools=TOOLS)
    over = model.tokenizer.convert_tokens_to_ids("<|over|>")
    assert parts(said(model, f"{call}<|over|>", tools=TOOLS, stop_tokens=over)[0]) == ("", None, [found])
    assert "<tools>" not in model.tokenizer.decode(model.prepare(["Hi"], tools=TOOLS)[0].request.prompt)


def test_a_form_with_no_grammar_is_enforced_in_hermes_form():
    model = with_own_template()
    text = '(mind)Hm(/mind)<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call><|stop|>'
    assert parts(said(model, text, tools=TOOLS, tool_choice="required")[0]) == ("", "Hm", [NOW])
    assert "<tools>" in model.tokenizer.decode(
        model.prepare(["Hi"], tools=TOOLS, tool_choice="required")[0].request.prompt
    )


def test_a_bad_response_template_is_refused():
    with pytest.raises(BundleError, match="response_template is not valid"):
        with_own_template({"fields": {"content": {"content": "yaml"}}}).prepare(["Hi"])


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("", "word "),
        ("", " "),
        (f"{MARK}<think>", "<"),
        (f'{MARK}<tool_call>{{"a": "', "\\\\"),
        ("", f"{MARK}<tool_call>x"),
        ("own", " "),
    ],
    ids=ascii,
)
def test_parsing_takes_linear_time(start, piece):
    def seconds(count):
        parser = (model.prepare(["Hi"], tools=TOOLS))[0].parser
        began = time.process_time()
        for text in itertools.chain([start], [piece * 8] * count):
            parser.push(text, False)
        return time.process_time() - began

    model = with_own_template() if start == "own" else chats.model("hermes")
    assert seconds(4000) < 25 * seconds(500)  # 8 if it is linear, and 64 if it is quadratic
