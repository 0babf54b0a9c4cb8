"""Schemas and tools with SmolLM2-135M-Instruct. With no network, EDGELLM_TEST_MODEL names a folder that holds it.

The reference takes minutes for 100 answers, so it runs these only with EDGELLM_TEST_SLOW=1.
"""

import json
import os
from typing import Literal

import chats
import pydantic
import pytest

import edgellm
from edgellm.base.driver import find_gpu
from edgellm.tasks.generate import generate

jsonschema = pytest.importorskip("jsonschema")
MODEL = os.environ.get("EDGELLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
SLOW = pytest.mark.skipif(not os.environ.get("EDGELLM_TEST_SLOW"), reason="set EDGELLM_TEST_SLOW=1")
WORD, DIGIT = {"type": "string", "maxLength": 20}, {"type": "integer", "minimum": 0, "maximum": 9}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str | None


class Owner(pydantic.BaseModel):
    pet: Pet


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = {
    "a person": record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    "a colour": {"enum": ["red", "green", "blue"]},
    "three digits": {"type": "array", "items": DIGIT, "minItems": 3, "maxItems": 3},
    "a price": record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 99.5}, sale={"type": "boolean"}),
    "a day": record(day={"type": "string", "format": "date"}),
    "a code": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    "a pet's owner": Owner.model_json_schema(),
    "a pair": {"type": "array", "prefixItems": [WORD, {"type": "integer", "multipleOf": 5}], "items": False},
    "a result": {"oneOf": [record(ok={"const": True}), record(ok={"const": False}, error=WORD)]},
    "a chain": record(n=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a city": {"type": "object", "properties": {"city": WORD, "big": {"type": "boolean"}}, "required": ["city"]},
    "some scores": {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
}


@pytest.fixture(scope="module", params=[pytest.param("cpu", marks=SLOW), pytest.param("cuda", marks=pytest.mark.gpu)])
def model(request):
    options = {"dtype": "float32"} if request.param == "cpu" else {}
    options |= {"max_context": 384, "max_batch": 12, "prefill_chunk": 64, "draft": "ngram", "speculate": 3}
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu":
            patch.setattr("edgellm.api.pipeline._build", lambda *_: None)
        made = edgellm.compile(MODEL, "auto" if find_gpu() else "sm110", device=request.param, **options)
    yield made
    made.close()


@pytest.mark.parametrize("drafts", [0, 3])
def test_100_sampled_answers_fit_their_schemas(model, drafts):
    ended, cut, proposed, seed = [], 0, 0, 0
    while len(ended) < 100:
        answers = []
        for subject, schema in SCHEMAS.items():
            settings = {"json_schema": schema, "temperature": 1, "seed": (seed := seed + 1) + 1000 * drafts}
            answers += model.prepare(
                [f"Give {subject} as JSON: {json.dumps(schema)}"], 64, speculate=drafts, **settings
            )
        for _ in generate(model.start(), answers):
            pass
        for (subject, schema), answer in zip(SCHEMAS.items(), answers, strict=True):
            proposed += answer.result.stats.proposed_drafts
            if answer.result.stop_reason == "stop_token":
                jsonschema.validate(json.loads(answer.result.text), schema, format_checker=jsonschema.FormatChecker())
                ended.append(subject)
            else:
                cut += 1
        assert cut < 100
    print(f"{len(ended)} ended and fit, over {len(set(ended))} schemas; {cut} were cut off; {proposed} drafts")
    assert len(set(ended)) >= 10
    assert bool(proposed) == bool(drafts)


def test_a_round_of_a_tool_call_though_the_template_ignores_tools(model):
    chat, tools = [{"role": "user", "content": "What is the weather in Paris?"}], chats.TOOLS[:1]
    (call,) = model.generate(chat, 64, tools=tools, tool_choice=chats.named("weather"), temperature=0).tool_calls
    assert call.arguments["city"] == "Paris"
    chat.append({"role": "assistant", "content": None, "tool_calls": [{"id": "a", "function": vars(call)}]})
    chat.append({"role": "tool", "tool_call_id": "a", "content": "It is 23 degrees in Paris."})
    answer = model.generate(chat, 32, tools=tools, temperature=0)
    print(call, answer)
    assert "23" in answer.text
    assert answer.stats.cached_tokens > 100
