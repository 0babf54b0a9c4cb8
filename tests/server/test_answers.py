"""With a scripted runner: what the three chat APIs put into a prompt, and what they make of an answer."""

import itertools
import json

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from edgellm.server.token_bytes import TokenBytes
from tests.server.samples import CALL, FUNCTION, ORDER
from tests.server.servers import HI
from tests.server.tiny_models import CONTEXT, scripted_model

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated")]
ANSWER = f"<think>Two, é.</think>\n\nOrdering.\n{CALL % 'bolt'}\n{CALL % 'nut'}<|im_end|>"
ARGUMENTS = [{"item": item, "urgent": True} for item in ("bolt", "nut")]
ROUND = (
    "<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n<think>Two, é.</think>Ordering."
    f"{CALL % 'bolt'}{CALL % 'nut'}<|im_end|><|im_start|>tool\nDone<|im_end|>"
    "<|im_start|>tool\nError:\nNone left<|im_end|><|im_start|>assistant\n"
)
RESULTS = ["Done", "Error:\nNone left"]


def without_repeats(events):
    return [kind for kind, _ in itertools.groupby(event.type for event in events)]


@pytest.mark.parametrize("stream", [False, True])
def test_chat_has_reasoning_text_and_calls(scripted, stream):
    scripted.runner.say(ANSWER)
    completions = scripted.openai.chat.completions
    asked = {"model": "chat", "tools": [{"type": "function", "function": FUNCTION}]}
    if stream:
        with completions.stream(**asked, messages=HI, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.create(**asked, messages=HI)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Two, é.", "Ordering.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert len({call.id for call in message.tool_calls}) == 2
    assert reply.choices[0].finish_reason == "tool_calls"
    assert reply.usage.completion_tokens_details.reasoning_tokens == 1 + len("Two, é.".encode())
    calls = zip(message.tool_calls, RESULTS, strict=True)
    results = [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in calls]
    completions.create(**asked, messages=[*HI, message, *results], max_tokens=1)
    assert scripted.runner.last_prompt.endswith(ROUND)


def test_responses_have_reasoning_text_and_calls(scripted):
    scripted.runner.say(ANSWER)
    asked = {"model": "chat", "tools": [{"type": "function", **FUNCTION}], "include": ["reasoning.encrypted_content"]}
    events = list(scripted.openai.responses.create(**asked, input=HI, stream=True))

    def item(kind, part):
        inner = [f"{kind}.delta", f"{kind}.done"]
        return [
            "output_item.added",
            *(["content_part.added", *inner, "content_part.done"] if part else inner),
            "output_item.done",
        ]

    items = [*item("reasoning_text", True), *item("output_text", True), *item("function_call_arguments", False) * 2]
    assert without_repeats(events) == [f"response.{kind}" for kind in ["created", "in_progress", *items, "completed"]]
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for response in (events[-1].response, scripted.openai.responses.create(**asked, input=HI)):
        reasoning, message, *calls = response.output
        assert (reasoning.content[0].text, message.content[0].text) == ("Two, é.", "Ordering.")
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in pairs]
    scripted.openai.responses.create(**asked, input=[*HI, *response.output, *results], max_output_tokens=1)
    assert scripted.runner.last_prompt.endswith(ROUND)


def test_messages_have_reasoning_text_and_calls(scripted):
    scripted.runner.say(ANSWER)
    messages = scripted.anthropic.messages
    asked = {"model": "chat", "tools": [{"name": "order", "input_schema": ORDER}], "max_tokens": 300}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 100}
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    events = messages.create(**asked, messages=HI, stream=True)
    assert without_repeats(events) == ["message_start", *block * 4, "message_delta", "message_stop"]
    with messages.stream(**asked, messages=HI) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, messages.create(**asked, messages=HI)):
        thinking, text, *calls = reply.content
        assert (thinking.thinking, text.text, reply.stop_reason) == ("Two, é.", "Ordering.", "tool_use")
        assert [call.input for call in calls] == ARGUMENTS
    results = [{"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Done"}]}]
    results += [{"type": "tool_result", "tool_use_id": calls[1].id, "content": "None left", "is_error": True}]
    chat = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    messages.create(**asked | {"max_tokens": 1}, messages=chat)
    assert scripted.runner.last_prompt.endswith(ROUND)


@pytest.mark.parametrize(
    ("script", "fields", "text", "openai_reason", "anthropic_reason"),
    [
        ("ab<|im_end|>", {}, "ab", "stop", "end_turn"),
        ("<|im_end|>", {}, "", "stop", "end_turn"),
        ("abENDc", {"stop": ["x", "END"]}, "ab", "stop", "stop_sequence"),
        ("abc", {"max_tokens": 2}, "ab", "length", "max_tokens"),
        (
            "abc",
            {"messages": [{"role": "user", "content": "a" * (CONTEXT - 22)}]},
            "ab",
            "length",
            "model_context_window_exceeded",
        ),
        (
            "abc",
            {"messages": [{"role": "user", "content": "a" * (CONTEXT - 20)}]},
            "",
            "length",
            "model_context_window_exceeded",
        ),
    ],
)
def test_how_an_answer_ends(scripted, script, fields, text, openai_reason, anthropic_reason):
    scripted.runner.say(script)
    asked = {"model": "chat", "messages": HI, "max_tokens": 9} | fields
    chunks = list(scripted.openai.chat.completions.create(**asked, reasoning_effort="none", stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    (choice,) = scripted.openai.chat.completions.create(**asked, reasoning_effort="none").choices
    assert (choice.message.content, choice.finish_reason) == (text, openai_reason)
    assert chunks[-1].choices[0].finish_reason == openai_reason
    asked["stop_sequences"] = asked.pop("stop", [])
    with scripted.anthropic.messages.stream(**asked) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, scripted.anthropic.messages.create(**asked)):
        assert (reply.content[0].text, reply.stop_reason) == (text, anthropic_reason)
        assert reply.stop_sequence == ("END" if "stop" in fields else None)


def test_a_completion_keeps_all_that_the_model_wrote(scripted):
    scripted.runner.say("<think>a</think>b<|im_end|>")
    assert scripted.openai.completions.create(model="chat", prompt="Hi").choices[0].text == "<think>a</think>b"
    assert scripted.runner.last_prompt == "Hi"


def test_a_model_with_no_tokenizer_takes_token_ids(start, monkeypatch, caplog):
    model, runner = scripted_model()
    model.tokenizer = None
    monkeypatch.setattr("tests.server.servers.scripted_model", lambda: (model, runner))
    server, asked = start(), {"model": "chat", "prompt": [1, 2], "max_tokens": 3}
    assert "chat came with no tokenizer" in caplog.text
    assert len(list(server.lenient.completions.create(**asked, stream=True))) == 3
    for response in (server.chat(), server.http.post("/v1/completions", json=asked | {"logprobs": 1})):
        assert (response.status_code, "tokenizer" in response.text) == (400, True)


def test_system_and_developer_messages_are_joined(scripted):
    chat = [{"role": "developer", "content": [{"type": "input_text", "text": text} for text in "bc"]}, *HI]
    scripted.openai.responses.create(model="chat", instructions="a", input=chat, max_output_tokens=1)
    assert scripted.runner.last_prompt.startswith("<|im_start|>system\na\n\nb\nc<|im_end|><|im_start|>user")


def test_reasoning_is_switched_through_the_template(scripted, monkeypatch):
    def is_off(response):
        response.raise_for_status()
        return scripted.runner.last_prompt.endswith("<think></think>")

    assert [is_off(scripted.chat(reasoning_effort=effort)) for effort in (None, "none", "low")] == [False, True, False]
    assert is_off(scripted.chat(chat_template_kwargs={"enable_thinking": False}))
    asked = {"messages": HI, "max_tokens": 1}
    assert is_off(scripted.http.post("/v1/messages", json=asked))
    assert not is_off(scripted.http.post("/v1/messages", json=asked | {"thinking": {"type": "adaptive"}}))

    monkeypatch.setattr(scripted.model.tokenizer, "chat_template", "{{ messages[0].content }}")
    assert scripted.chat(reasoning_effort="none").status_code == 200
    assert (
        scripted.chat(reasoning_effort="low")
        .json()["error"]["message"]
        .startswith("reasoning_effort: This model does not")
    )
    for ending, status in (("</think>", 200), ("<think>\n", 400)):
        monkeypatch.setattr(scripted.model.tokenizer, "chat_template", "{{ messages[0].content }}" + ending)
        assert scripted.chat(reasoning_effort="none").status_code == status
    monkeypatch.setattr(scripted.model.tokenizer, "chat_template", "{{ reasoning_effort }}: {{ messages[0].content }}")
    assert scripted.chat(reasoning_effort="none").json()["error"]["param"] == "reasoning_effort"
    scripted.chat(reasoning_effort="low")
    assert scripted.runner.last_prompt == "low: Hi"


def test_the_bytes_of_sentencepiece_tokens():
    backend = Tokenizer(models.BPE({"▁a": 0, "<0xC3>": 1, "é": 2, "<0x0A>": 3}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    known = TokenBytes(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert [known[token] for token in range(5)] == [b" a", b"\xc3", "é".encode(), b"\n", b""]
    assert known.text(1) == "\\xc3"
