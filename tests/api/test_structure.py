"""Tools, schemas and regexes through `generate`, on a tiny random model with recurrent state and a drafter."""

import json
import re
import subprocess
import sys

import chats
import jsonschema
import pydantic
import pytest
from chats import TOOLS, named, tool

from edgellm import EdgeLLMError
from edgellm.tasks.responses import schemas

pytestmark = chats.GROUP
PICK = {
    "type": "object",
    "properties": {"u": {"enum": ["c", "f"]}, "n": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["u", "n"],
    "additionalProperties": False,
}


class Flag(pydantic.BaseModel, extra="forbid"):
    on: bool


def no_blanks(model):
    return dict.fromkeys(model.tokenizer.encode("\n\t"), -9)


def test_a_batch_of_forced_calls_fits_and_drafts_and_streams_change_nothing():
    model = chats.model("mistral")  # whose calls are the shortest
    settings = {"tools": [tool("pick", PICK)], "tool_choice": named("pick"), "temperature": 1, "seed": 1}
    settings["logit_bias"] = no_blanks(model) | dict.fromkeys(model.tokenizer.encode("[THINK][CALL_ID]"), -99)
    plain = model.generate_batch(["a", "b b"], 100, speculate=0, **settings)
    for result in plain:
        (call,) = result.tool_calls
        jsonschema.validate(call.arguments, PICK)
        assert (call.name, result.text, result.reasoning, result.stop_reason) == ("pick", "", None, "stop_token")
    pieces = list(model.stream("a", 100, speculate=2, **settings))
    drafted = pieces[-1].generation
    assert (drafted.tokens, drafted.tool_calls, "".join(pieces)) == (plain[0].tokens, plain[0].tool_calls, "")
    assert drafted.stats.accepted_drafts


def test_the_turn_after_a_call_reuses_the_prefix():
    model, chat = chats.model("mistral"), [{"role": "user", "content": "Time <|stop|>?"}]
    settings = {"tools": TOOLS[1:], "split_special_tokens": True, "logit_bias": no_blanks(model)}
    first = model.generate(
        chat, 20, tool_choice=named("now"), suppress_tokens=model.tokenizer.encode("[THINK][CALL_ID]"), **settings
    )
    chat.append({"role": "assistant", "tool_calls": [{"id": "1", "function": vars(first.tool_calls[0])}]})
    chat.append({"role": "tool", "tool_call_id": "1", "content": "Noon"})
    second = model.generate(chat, 2, **settings)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens - 1
    assert second.tokens == model.generate(chat, 2, prefix_cache=False, **settings).tokens


def test_json_comes_after_the_reasoning():
    model = chats.model("hermes")
    bias = no_blanks(model) | {model.tokenizer.convert_tokens_to_ids("</think>"): 3.5}
    settings = {"temperature": 1, "seed": 0, "logit_bias": bias, "chat_template_kwargs": {"think": True}}
    result = model.generate("a", 80, json_schema=Flag, **settings)
    assert Flag.model_validate_json(result.text).model_dump() == json.loads(result.content)
    assert result.reasoning


def test_a_regex_that_ends_with_no_stop_token_is_whole():
    result = chats.model("described").generate([1, 2], regex="[ab]{3}", stop_tokens=[])
    assert re.fullmatch("[ab]{3}", result.text)
    assert result.stop_reason == "stop_token"


def test_a_grammar_that_cannot_go_on_raises_with_what_came_before():
    model = chats.model("described")
    with pytest.raises(EdgeLLMError, match="could not be kept to its grammar") as error:
        model.generate([1, 2], regex="ab", suppress_tokens=model.tokenizer.encode("b"))
    assert [(result.text, result.stop_reason) for result in error.value.generations] == [("a", "error")]


def test_a_caller_may_drive_what_prepare_gives():
    model = chats.model("described")
    (answer,), session = model.prepare(["a"], 8, regex="[0-9]{4}"), model.start()
    session.submit(request := answer.request)
    while not answer.result.stop_reason:
        session.step()
        while request.read < len(request.output):
            request.read += 1
            answer.accept(0.0)
    assert answer.result.text == model.generate("a", 8, regex="[0-9]{4}").text


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chain(length):
    links = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


LOOP = {"items": []}
LOOP["items"] += [LOOP] * 9


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema cannot be enforced: .*uniqueItems"),
        ({"json_schema": {"properties": {"a": {"not": {"const": 1}}}}}, 'json_schema cannot be enforced: .*"not"'),
        ({"json_schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"$ref": "other.json"}}, "nothing is fetched"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema cannot be enforced"),
        ({"json_schema": nested(schemas.MAX_DEPTH)}, "json_schema is nested more than 64"),
        ({"json_schema": chain(167)}, "depths of its different .ref add up to 502"),
        ({"json_schema": {"$ref": "#/default", "default": chain(167)}}, "depths of its different"),
        ({"json_schema": {"required": [str(n) for n in range(1001)]}}, "it has 1,001 properties"),
        ({"json_schema": {"pattern": "a?" * 2049}}, "a pattern is over the limit"),
        ({"json_schema": {"enum": [[2**53 + 1]]}}, "enum asks for a whole number past"),
        ({"json_schema": {"patternProperties": dict.fromkeys(map(str, range(33)), True)}}, "33 patternProperties"),
        ({"regex": "a?" * 2049}, "regex is over the limit"),
        ({"json_schema": LOOP}, "json_schema is over the limit"),
        ({"json_schema": {"title": "a" * schemas.MAX_SIZE}}, "json_schema is over the limit"),
        ({"json_schema": "[" * 50_000}, "json_schema is not JSON"),
        ({"json_schema": {"const": float("nan")}}, "json_schema holds what JSON cannot"),
        ({"json_schema": {"const": "\udce9"}}, "json_schema is not valid UTF-8"),
        ({"json_schema": [1]}, "json_schema must be a JSON schema"),
        ({"json_schema": {}, "regex": "a"}, "json_schema or regex, not both"),
        ({"regex": "(?=a)"}, "regex cannot be enforced: .*look-around"),
        ({"regex": "a\\"}, "regex ends in a backslash"),
        ({"regex": ""}, "regex must be a string"),
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be"),
        ({"tools": [tool('a" | /.*/', {})]}, r"tools\[0\] needs a name"),
        ({"tools": [tool("a", {"type": "string"})]}, r"parameters of tools\[0\]"),
        ({"tools": [tool("a", {}, strict=1)]}, r"strict in tools\[0\]"),
        ({"tools": [tool("a", {"if": {}}, strict=True)]}, 'parameters of a cannot be enforced: .*"if"'),
        ({"tools": [tool("a", {"if": {}})], "tool_choice": "required"}, "parameters of a cannot be enforced"),
        ({"tools": TOOLS * 2}, "two tools named weather"),
        ({"tools": TOOLS * 200}, "the limit is 256"),
        ({"tools": [tool(f"a{n}", {"title": "a" * 90_000}) for n in range(6)]}, "tools is over the limit"),
        ({"tools": TOOLS, "raw": True}, "tools are shown to the model by its chat template"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": TOOLS}}, "not both"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice names 'other'"),
        ({"tools": TOOLS, "tool_choice": "required", "stop_tokens": 261}, "stop_tokens holds </tool_call>"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"parallel_tool_calls": 0}, "parallel_tool_calls must be True or False"),
        ({"split_special_tokens": "yes"}, "split_special_tokens must be True or False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_prepare_refuses_a_bad_setting_by_name(settings, cause):
    with pytest.raises(EdgeLLMError, match=cause):
        chats.model("hermes").prepare(["a"], **settings)


def test_a_schema_at_the_limits_or_with_keywords_as_names_is_taken():
    odd = {"properties": {"x-guidance": {"const": {"$ref": "a"}}, "not": {}}}
    for schema in (nested(schemas.MAX_DEPTH - 1), chain(166), {"type": "integer", "maximum": 2**63 - 1}, odd):
        assert chats.model("hermes").prepare(["a"], json_schema=schema)[0].request.grammar


def test_gemma_takes_a_tool_with_too_many_keys_for_its_own_notation():
    wide = tool("f", {"properties": {f"p{n}": {} for n in range(101)}}, strict=True)
    result, _ = chats.said(chats.model("gemma"), '<|tool_call>call:f{"p9": null}<tool_call|>', tools=[wide])
    assert result.tool_calls[0].arguments == {"p9": None}


def test_a_model_with_no_tokenizer_refuses():
    with pytest.raises(EdgeLLMError, match="regex needs a tokenizer"):
        chats.compiled().generate([1], regex="a")


def test_the_command_takes_a_schema_and_a_regex(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.modules["edgellm.cli.run"], "open_model", lambda *_, **__: chats.model("described"))
    (schema := tmp_path / "schema.json").write_text('{"enum": ["a", "b"]}')
    assert json.loads(cli("run", "model", "Hi", "--json-schema", schema).out) in ("a", "b")
    assert re.fullmatch(r"\d\d\n", cli("run", "model", "Hi", "--regex", r"\d\d").out)
    assert "regex cannot be enforced" in cli("run", "model", "Hi", "--regex", "(", status=2).err


WITHOUT_TORCH = r"""
import sys
sys.modules["torch"] = None
from transformers import AutoTokenizer
from edgellm.api.model import Model
from edgellm.bundle import Bundle
from edgellm.runtime.sampling import Pick
from pathlib import Path

model = Model(Bundle(Path(sys.argv[1])), "cuda")
model.tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
tools = [{"type": "function", "function": {"name": "f"}}]
for choice in ("auto", "required"):
    (answer,) = model.prepare(["<|stop|>"], tools=tools, tool_choice=choice, split_special_tokens=True)
    for token in model.tokenizer.encode('<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'):
        answer.request.append(Pick(token))
        answer.request.read += 1
        answer.accept(0)
    print(answer.result.tool_calls[0].name)
"""


def test_none_of_it_needs_torch(tmp_path):
    chats.compiled().save(tmp_path / "bundle")
    made = chats.tokenizer("hermes")
    calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    made.response_template = {"start_anchor": "<|go|>", "fields": {"tool_calls": calls}}
    made.save_pretrained(tmp_path / "tokenizer")
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path / "bundle", tmp_path / "tokenizer"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "f\nf\n", done.stderr
