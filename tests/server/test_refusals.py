"""A field that cannot be honoured is a 400 that names it. One that is harmless is accepted."""

import functools

import pytest

from tests.server.samples import FUNCTION, wav
from tests.server.servers import HI

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("server")]
CHAT, COMPLETIONS, RESPONSES, MESSAGES = "chat/completions", "completions", "responses", "messages"
VALID = {
    CHAT: {"messages": HI, "max_tokens": 1},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    RESPONSES: {"input": "Hi", "max_output_tokens": 1},
    MESSAGES: {"messages": HI, "max_tokens": 1},
    "embeddings": {"input": "Hi"},
    "rerank": {"query": "Hi", "documents": ["Hi"]},
    "audio/speech": {"input": "Hi", "max_frames": 1},
}
TOOLS = [{"type": "function", "function": FUNCTION}]
DEEP = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(80), {})


def schema(wanted):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": wanted}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = [
    (CHAT, {"audio": {"voice": "alloy", "format": "mp3"}}, "audio"),
    (CHAT, {"store": True}, "store"),
    (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
    (CHAT, {"functions": [FUNCTION]}, "functions"),
    (CHAT, {"temperature": 2.5}, "temperature"),
    (CHAT, {"temperature": "1"}, "temperature"),
    (CHAT, {"n": 17}, "n"),
    (CHAT, {"stop": ["a", ""]}, "stop[1]"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
    (CHAT, {"messages": None}, "messages"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "function", "content": ""}]}, "messages[0]"),
    (CHAT, {"messages": [{"role": "tool", "content": ""}]}, "messages[0].tool_call_id"),
    (CHAT, {"messages": user({"type": "input_audio", "input_audio": {}})}, "messages[0].content[0]"),
    (CHAT, {"messages": user({"type": "text", "text": "", "path": "a.png"})}, "messages[0].content[0].path"),
    (CHAT, {"messages": user({"type": "text", "text": 1})}, "messages[0].content[0].text"),
    (CHAT, {"tools": [{"type": "custom", "function": FUNCTION}]}, "tools[0].type"),
    (CHAT, {"tools": TOOLS * 2}, "tools"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}, "tool_choice"),
    (CHAT, {"response_format": schema(DEEP)}, "response_format"),
    (CHAT, {"response_format": schema({"description": "a" * 200_000})}, "response_format"),
    (CHAT, {"response_format": schema({"type": "colour"})}, "response_format"),
    (CHAT, {"response_format": schema({"$ref": "other.json"})}, "response_format"),
    (CHAT, {"regex": "("}, "regex"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"echo": True, "logprobs": 0}, "echo"),
    (COMPLETIONS, {"prompt": [99999]}, "prompt"),
    (COMPLETIONS, {"prompt": ""}, "prompt"),
    (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
    (RESPONSES, {"background": True}, "background"),
    (RESPONSES, {"truncation": "auto"}, "truncation"),
    (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
    (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": DEEP}}}, "text.format"),
    (MESSAGES, {"max_tokens": None}, "max_tokens"),
    (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "messages"),
    (MESSAGES, {"messages": user({"type": "document", "source": {}})}, "messages[0].content[0]"),
    (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
    (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice"),
    ("embeddings", {"input": [[1, 2]]}, "input"),
    ("embeddings", {"dimensions": 8}, "dimensions"),
    ("embeddings", {"prompt_name": "other"}, "prompt_name"),
    ("embeddings", {"model": "reranker"}, "model"),
    ("rerank", {"max_chunks_per_doc": 2}, "max_chunks_per_doc"),
    ("audio/speech", {"voice": "alloy"}, "voice"),
    ("audio/speech", {"speed": 1.5}, "speed"),
    ("audio/speech", {"language": "latin"}, "language"),
    ("audio/speech", {"input": "Bye<|im_end|>"}, "input"),
]


@pytest.mark.parametrize(("route", "fields", "named"), REFUSED, ids=[f"{r}-{n}" for r, _, n in REFUSED])
def test_a_refusal_names_the_field(server, route, fields, named):
    response = server.http.post(f"/v1/{route}", json=VALID[route] | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["message"].startswith(f"{named}: ")
    assert route == MESSAGES or error["param"] == named


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities[]"),
        ({"include[]": "logprobs"}, "include[]"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"language": "latin"}, "language"),
        ({"prompt": "a" * 100}, "prompt"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
    ],
)
def test_a_refusal_names_the_field_of_a_form(server, fields, named):
    response = server.http.post("/v1/audio/transcriptions", data=fields, files={"file": wav()})
    assert (response.status_code, response.json()["error"]["param"]) == (400, named)


HINTS = {"user": "a", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "prompt_cache_key": "a"}
NO_TOOLS = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, HINTS | NO_TOOLS | {"audio": None, "stop": [], "seed": -1, "top_k": -1, "modalities": ["text"]}),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": None, "function_call": None, "annotations": []}]}),
        (CHAT, {"response_format": {"type": "json_object"}, "stream_options": {"include_usage": True}}),
        (COMPLETIONS, {"best_of": 1, "suffix": None, "logit_bias": {}, "max_tokens": 0}),
        (RESPONSES, HINTS | NO_TOOLS | {"previous_response_id": None, "include": [], "truncation": "disabled"}),
        (MESSAGES, {"metadata": {"user_id": "a"}, "tools": [], "thinking": {"type": "disabled"}, "top_k": 5}),
        ("embeddings", {"user": "a", "dimensions": None}),
        ("audio/speech", {"speed": 1.0, "instructions": ""}),
    ],
)
def test_harmless_fields_are_accepted(server, route, fields):
    response = server.http.post(f"/v1/{route}?beta=true", json=VALID[route] | fields)
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b'{"temperature": NaN}', b'{"prompt": "\\ud800"}', b"[" * 100_000], ids=range(7)
)
def test_a_body_that_is_no_json_object(server, body):
    response = server.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)


def test_an_unknown_route_or_method_gets_an_error_body(server):
    for response, status in ((server.http.get("/v1/files"), 404), (server.http.get("/v1/completions"), 405)):
        assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
