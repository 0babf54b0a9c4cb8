"""The settings that give an answer its structure: tools, a JSON schema, a regex."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from edgellm.base.options import check_flag
from edgellm.errors import EdgeLLMError
from edgellm.tasks.responses import schemas
from edgellm.tasks.responses.schemas import Schema

STRUCTURE = ("tools", "tool_choice", "parallel_tool_calls", "json_schema", "regex")
MAX_TOOLS, MAX_TOOLS_SIZE = 256, 500_000  # the size is of all of them, as compact JSON
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
TYPES = ("string", "number", "integer", "boolean", "object", "array", "null")
ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$defs", "definitions")
)
OBJECT_KEYWORDS = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}

_TOOL = '{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}'


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Structure:
    tools: tuple[dict[str, Any], ...] = ()  # that the model is shown, in OpenAI's form
    required: bool = False  # whether it must call one
    named: str | None = None
    parallel: bool = True
    answer: str | None = None  # a Lark expression that the content must match
    settings: tuple[str, ...] = ()  # which of tools, json_schema and regex were given

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Structure:
        """`given` holds no None."""
        tools, choice = _tools(given.get("tools", ())), given.get("tool_choice", "auto")
        check_flag("parallel_tool_calls", parallel := given.get("parallel_tool_calls", True))
        named = None if choice in ("auto", "none", "required") else _named(choice, tools)
        if choice == "required" and not tools:
            raise EdgeLLMError('tool_choice is "required", and there are no tools. Give tools too.')
        if "json_schema" in given and "regex" in given:
            raise EdgeLLMError("Give json_schema or regex, not both.")
        answer = schemas.regex_expression(given["regex"]) if "regex" in given else None
        if "json_schema" in given:
            schema = schemas.load_schema("json_schema", given["json_schema"])
            answer = schemas.json_expression(schemas.check_schema("json_schema", schema))
        settings = ("tools",) * bool(tools) + tuple(name for name in ("json_schema", "regex") if name in given)
        required = choice not in ("auto", "none")
        return cls(() if choice == "none" else tools, required, named, parallel and not named, answer, settings)

    @property
    def enforced(self) -> bool:
        """Whether the answer needs a grammar."""
        strict = any(tool["function"].get("strict") for tool in self.tools)
        return bool(self.answer) or self.required or strict or (bool(self.tools) and not self.parallel)

    @cached_property
    def parameters(self) -> dict[str, Schema]:
        """Of each tool that may be called, by its name. Under a grammar, they are what the grammar enforces."""
        functions = [tool["function"] for tool in self.tools if self.named in (None, tool["function"]["name"])]
        return {f["name"]: self._enforceable(f) if self.enforced else f["parameters"] for f in functions}

    def _enforceable(self, function: Mapping[str, Any]) -> Schema:
        schema = _closed(function["parameters"]) | {"type": "object"}
        if self.required or function.get("strict"):
            return schemas.check_schema(f"tools: the parameters of {function['name']}", schema)
        return _types_only(schema) if schemas.schema_fault(schema) else schema  # nothing was promised of this tool


def _tools(given: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(given, list | tuple):
        raise EdgeLLMError(f"tools must be a list, with each tool as {_TOOL}.")
    if len(given) > MAX_TOOLS:
        raise EdgeLLMError(f"tools has {len(given):,} tools, and the limit is {MAX_TOOLS}.")
    tools: dict[str, dict[str, Any]] = {}
    size = 0
    for n, tool in enumerate(given):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or tool.get("type", "function") != "function":
            raise EdgeLLMError(f"tools[{n}] must be {_TOOL}.")
        text = schemas.checked_json(f"tools[{n}]", {key: value for key, value in function.items() if value is not None})
        if (size := size + len(text)) > MAX_TOOLS_SIZE:
            raise EdgeLLMError(f"tools is over the limit of {MAX_TOOLS_SIZE:,} characters. Give fewer.")
        function = _function(f"tools[{n}]", json.loads(text))
        if function["name"] in tools:
            raise EdgeLLMError(f"tools has two tools named {function['name']}. Rename one.")
        tools[function["name"]] = {"type": "function", "function": function}
    return tuple(tools.values())


def _function(setting: str, function: dict[str, Any]) -> dict[str, Any]:
    """With the keys that chat templates take for granted."""
    if not isinstance(name := function.get("name"), str) or not TOOL_NAME.fullmatch(name):
        raise EdgeLLMError(f"{setting} needs a name of 1 to 128 letters, digits and _ - . : /, not {name!r:.200}.")
    if not isinstance(function.setdefault("description", ""), str):
        raise EdgeLLMError(f"The description of {setting} must be a string.")
    check_flag(f"strict in {setting}", function.get("strict", False))
    parameters = function.setdefault("parameters", {"type": "object", "properties": {}})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise EdgeLLMError(f'The parameters of {setting} must be a JSON schema whose type is "object".')
    return function


def _named(choice: Any, tools: tuple[dict[str, Any], ...]) -> str:
    function = choice.get("function") if isinstance(choice, Mapping) and choice.get("type") == "function" else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise EdgeLLMError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}, '
            f"not {choice!r:.200}."
        )
    if all(tool["function"]["name"] != name for tool in tools):
        raise EdgeLLMError(f"tool_choice names {name!r:.200}, which is not in tools.")
    return name


def _closed(schema: Schema) -> Schema:
    """A function takes only the arguments that it lists, unless its schema says that it takes more."""
    properties, required = schema.get("properties", None if "type" in schema else {}), schema.get("required", [])
    listed = isinstance(properties, dict) and isinstance(required, list) and all(k in [*properties] for k in required)
    return {"additionalProperties": False} | schema if listed and schema.keys() <= OBJECT_KEYWORDS else schema


def _types_only(schema: Schema) -> Schema:
    if not isinstance(properties := schema.get("properties"), dict):
        return {"type": "object"}
    kinds = {key: part.get("type") if isinstance(part, dict) else None for key, part in properties.items()}
    loose = {key: {"type": kind} if kind in TYPES else {} for key, kind in kinds.items()}
    required = [key for key in loose if isinstance(schema.get("required"), list) and key in schema["required"]]
    return {"type": "object", "properties": loose, "required": required, "additionalProperties": False}
