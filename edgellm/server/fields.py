"""The fields that several routes take. One that is not declared is refused by name."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from edgellm.server.wire import Json

T = TypeVar("T")

MAX_ITEMS = 4096  # of any list
MAX_FIELDS = 128  # of an object, since each unknown one costs an error
MAX_CHOICES = 16
MAX_STOPS, LONGEST_STOP = 16, 128  # each is looked for after every token

Items = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]
SomeItems = Annotated[list[T], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Field(ge=1, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they do not use, whether or not this server knows it."""
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"An object has over {MAX_FIELDS} fields")
        return {name: value for name, value in given.items() if value is not None}


class Sampled(Fields):
    """What every route that generates text takes. Those that a vendor lacks are named as in vLLM."""

    model: str | None = None
    stream: bool = False
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    seed: Seed | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    logit_bias: Annotated[dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=MAX_ITEMS)] = {}
    min_tokens: Annotated[int, Field(ge=0, le=2**30)] | None = None
    ignore_eos: bool = False
    regex: str | None = None

    def settings(self) -> Json:
        """Of `Model.prepare`. None leaves one to the checkpoint."""
        same = "temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "regex"
        return {name: getattr(self, name) for name in same} | {
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed and self.seed % 2**64,
            "logit_bias": self.logit_bias or None,
            "min_new_tokens": self.min_tokens,
            "stop_tokens": [] if self.ignore_eos else None,
        }


class OpenAiHints(Fields):
    """These say who is asking, or how to route the request, and change no answer."""

    user: str | None = None
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory"] | None = None
    service_tier: Literal["auto", "default"] | None = None
    store: Literal[False] = False


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Function(Fields):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Json:
        """In the form of OpenAI's chat API, which is that of `Model.prepare`."""
        function = {name: getattr(self, name) for name in Function.model_fields if getattr(self, name) is not None}
        return {"type": "function", "function": function}


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def wanted(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Fields):
    """The answer keeps to the schema whatever `strict` says."""

    name: str | None = None
    description: str | None = None
    json_schema: Json = Field({}, alias="schema")
    strict: bool | None = None
