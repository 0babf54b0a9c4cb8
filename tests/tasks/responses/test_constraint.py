"""Whatever a grammar allows, the parser reads as what was asked for. Random walks through the masks show it."""

import json
import os
import re

import chats
import jsonschema
import pytest
from chats import FORMS, named, tool
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

pytestmark = chats.GROUP
UNIT = {"enum": ["c", "f"], "type": "string"}
POINT = {"type": "object", "properties": {"x": {"type": "boolean"}, "Y": UNIT}, "required": ["x"]}
PARAMETERS = {
    "plain": {
        "type": "object",
        "properties": {"text": {"type": "string", "title": "T"}, "n": {"type": "integer", "maximum": 9}, "u": UNIT},
        "required": ["n"],
    },
    "nullable": {
        "properties": {
            "a": {"type": ["string", "null"]},
            "b": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
            "c": {"type": ["string", "null"], "enum": ["x", "12"]},
            "d": {"enum": ["null", 1, "</parameter>"]},
        },
        "required": ["a", "b", "c", "d"],
        "$defs": {"unit": UNIT},
    },
    "nested.v1": {
        "type": "object",
        "properties": {
            "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
            "tags": {"type": "array", "items": UNIT},
            "day": {"type": "string", "pattern": "^[0-9]{2}$"},
            "short": {"type": "string", "maxLength": 3},
            "never": {"const": {"$ref": "a"}},
        },
        "required": ["points", "day", "short"],
        "$defs": {"point": POINT | {"additionalProperties": False}},
    },
    "odd/keys": {"type": "object", "properties": {'a" | /.*/ >\n': {"const": 1}}, "required": ['a" | /.*/ >\n']},
    "tree": {"type": "object", "properties": {"child": {"$ref": "#"}, "v": UNIT}, "additionalProperties": False},
    "either": {"anyOf": [POINT | {"additionalProperties": False}, {"const": {"k": "}"}}]},
    "none": {"type": "object", "properties": {}},
}
ANSWER = {"type": "object", "properties": {"s": {"type": "string"}}, "required": ["s"], "additionalProperties": False}
MORE = 20 if os.environ.get("EDGELLM_TEST_SLOW") else 1
EACH_FORM = pytest.mark.parametrize("form", FORMS)


def walks(form, count, **settings):
    """So many that ended by themselves."""
    model, results = chats.model(form), []
    for seed in range(20 * count * MORE):
        result = chats.wander(model.prepare(["Hi"], 300, prefix_cache=False, **settings)[0], seed)
        results += [result] * (result.stop_reason == "stop_token")
        if len(results) == count * MORE:
            return results
    pytest.fail("Too few walks came to an end.")


def check_calls(result):
    for call in result.tool_calls:
        jsonschema.validate(call.arguments, PARAMETERS[call.name])


def accepts(form, text, **settings):
    model = chats.model(form)
    grammar = model.prepare(["Hi"], **settings)[0].request.grammar
    return all(map(grammar.advance, model.tokenizer.encode(text + "<|stop|>")))


@EACH_FORM
def test_a_named_tool_is_called_once_with_arguments_that_fit(form):
    closed = {"think": False}  # random text never spells </think>
    for name, parameters in PARAMETERS.items():
        if form == "xml" and name in ("plain", "nullable"):  # nor </parameter>
            continue
        if form not in ("xml", "gemma") and name not in ("plain", "nested.v1") and MORE == 1:  # the rest share JSON
            continue
        results = walks(form, 2, tools=[tool(name, parameters)], tool_choice=named(name), chat_template_kwargs=closed)
        for result in results:
            assert ([call.name for call in result.tool_calls], result.content) == ([name], "")
            check_calls(result)


@EACH_FORM
@pytest.mark.parametrize("parallel", [True, False])
def test_a_required_call_is_of_any_tool(form, parallel):
    tools = [tool("none", PARAMETERS["none"]), tool("tree", {"properties": {"v": UNIT}})]
    results = walks(form, 8, tools=tools, tool_choice="required", parallel_tool_calls=parallel)
    counts = {len(result.tool_calls) for result in results}
    assert {call.name for result in results for call in result.tool_calls} == {"none", "tree"}
    assert min(counts) == 1
    assert (max(counts) > 1) == (parallel and form not in ("llama", "harmony"))
    assert {result.content for result in results} == {""}


@EACH_FORM
def test_a_schema_with_tools_gives_a_call_or_a_fitting_answer(form):
    results = walks(form, 20 if form == "llama" else 8, tools=[tool("none", PARAMETERS["none"])], json_schema=ANSWER)
    assert {bool(result.tool_calls) for result in results} == {True, False}
    for result in results:
        if result.tool_calls:
            assert result.text == ""
        else:
            jsonschema.validate(json.loads(result.text), ANSWER)


@EACH_FORM
def test_a_regex_keeps_its_whitespace_and_leaves_room_for_reasoning(form):
    pattern = r"\s{1,2}[a/\"]\d\n?"
    results = walks(form, 6, regex=pattern)
    assert all(re.fullmatch(pattern, result.text) for result in results)
    assert any(result.reasoning for result in results) == (form in ("hermes", "xml", "mistral", "gemma", "harmony"))


@pytest.mark.parametrize("form", ["hermes", "hermes in text"])
def test_the_grammar_follows_the_prompts_reasoning(form):
    for think, taken in [(None, {0, 1}), (True, {2}), (False, {0})]:
        texts = ["1", "<think>a</think>\n\n1", "a</think>\n\n1"]
        settings = {"regex": "1", "chat_template_kwargs": {"think": think}}
        assert {n for n, text in enumerate(texts) if accepts(form, text, **settings)} - (
            {1} if think else set()
        ) == taken


STRICT = [tool("weather", chats.WEATHER, strict=True)]
CALLS = {
    "hermes": 'Wait.\n<tool_call>\n{"name": "weather", "arguments": {"city": "A", "days": 2}}\n</tool_call>',
    "xml": "Wait.<tool_call>\n<function=weather>\n<parameter=city>\nA\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n</function>\n</tool_call>",
    "llama": '{"name": "weather", "parameters": {"city": "A", "days": 2}}',
    "mistral": 'Wait.[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "A", "days": 2}',
    "mistral list": '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "A", "days": 2}}]',
    "gemma": '<|channel>thought\nHm<channel|><|tool_call>call:weather{city:<|"|>A<|"|>,days:2}<tool_call|>',
    "harmony": '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"A","days":2}',
}
CALLS |= {"described": CALLS["hermes"], "hermes in text": CALLS["hermes"]}


@EACH_FORM
def test_a_strict_tool_allows_text_and_the_models_own_form_but_no_wrong_argument(form):
    assert accepts(form, "<|channel|>final<|message|>" * (form == "harmony") + "Just {text}.", tools=STRICT)
    assert accepts(form, CALLS[form], tools=STRICT)
    for old, new in [("2", "true"), ("days", "weeks"), ("weather", "other")]:
        assert not accepts(form, CALLS[form].replace(old, new), tools=STRICT)
    result, _ = chats.said(chats.model(form), CALLS[form] + "<|stop|>", tools=STRICT)
    assert [call.arguments for call in result.tool_calls] == [{"city": "A", "days": 2}]


@pytest.mark.parametrize("value", ["12", '"a"', "a\n</function>\n<b>", " x ", "null"])
def test_an_xml_string_is_any_text(value):
    text = CALLS["xml"].replace("\nA\n", f"\n{value}\n")
    assert accepts("xml", text, tools=STRICT)
    assert chats.said(chats.model("xml"), text, tools=STRICT)[0].tool_calls[0].arguments["city"] == value


def test_xml_strings_may_be_null_or_one_of_some():
    tools = [tool("f", PARAMETERS["nullable"], strict=True)]
    written = {"a": "null", "b": "c", "c": "12", "d": '"</parameter>"'}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    text = f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    assert accepts("xml", text, tools=tools)
    assert not accepts("xml", text.replace("12", "null"), tools=tools)
    (call,) = chats.said(chats.model("xml"), text, tools=tools)[0].tool_calls
    assert call.arguments == {"a": None, "b": "c", "c": "12", "d": "</parameter>"}


def test_one_call_at_most_holds_for_a_tool_whose_schema_cannot_be_enforced():
    loose = [tool("weather", chats.WEATHER | {"not": {"required": ["x"]}})]
    assert accepts("hermes", CALLS["hermes"], tools=loose, parallel_tool_calls=False)
    assert not accepts("hermes", CALLS["hermes"] + CALLS["hermes"][5:], tools=loose, parallel_tool_calls=False)


def test_sentencepiece_keeps_the_space_that_a_regex_opens_with():
    core = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    model = chats.with_tokenizer(PreTrainedTokenizerFast(tokenizer_object=core))
    assert model.generate([1], regex=" a a").text == " a a"


def test_whitespace_in_json_is_bounded():
    assert accepts("described", '{\n    "s": "a"\n}', json_schema=ANSWER)
    for text in ['{\n\n"s": "a"}', '{  "s": "a"}', "{\n" + " " * 21 + '"s": "a"}', ' {"s": "a"}', '{"s": "a"}\n']:
        assert not accepts("described", text, json_schema=ANSWER)


@pytest.mark.parametrize(
    "pattern", ["a/ | /b", "a\nstart: /b", "a\r\\/b", '"a" // b', "a\\\nb", "[/]<\\[1\\]>", "a\\\\/"]
)
def test_a_regex_stays_a_regex_in_the_grammar(pattern):
    results = walks("described", 4, regex=pattern)
    assert all(re.fullmatch(pattern, result.text) for result in results)
