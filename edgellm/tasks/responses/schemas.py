"""Checks a caller's JSON schema or regex, and writes it as an expression of llguidance's Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

from edgellm.errors import EdgeLLMError
from edgellm.generation.prompts import check_unicode

Schema = dict[str, Any]

MAX_SIZE = 100_000  # characters of one schema as compact JSON
MAX_DEPTH = 64  # of objects and arrays inside each other
MAX_REF_DEPTH = 500  # a level takes 4 to 8 KiB of a stack of 8 MiB, and an overflow kills the process
MAX_PROPERTIES, MAX_PATTERN, MAX_PATTERN_PROPERTIES = 1000, 4096, 32
# Between JSON's tokens: a space, or a new line and its indent. With no bound a small model loops there.
WHITESPACE = r"\x20|\n[\x20\t]{0,20}"

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_DATA = ("const", "enum", "default", "examples")


def load_schema(setting: str, given: Any) -> Schema:
    """A copy of a dict, of JSON text, or of the schema of a class such as pydantic's models."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    elif isinstance(given, str):
        _check_size(setting, len(given) // 8)  # its indents do not count
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise EdgeLLMError(f"{setting} is not JSON ({error}).") from None
    if not isinstance(given, Mapping):
        raise EdgeLLMError(
            f"{setting} must be a JSON schema: a dict, its JSON text, or a class with model_json_schema. "
            f"It cannot be a {type(given).__name__}."
        )
    return dict(json.loads(checked_json(setting, given)))


def checked_json(setting: str, value: Any) -> str:
    """Counts before it writes, since a list that holds itself, or one list many times, has no bound."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        nests = [item for item in level if isinstance(item, Mapping | list | tuple)]
        if not nests:
            break
        size += sum(len(item) for item in level if isinstance(item, str | Mapping | list | tuple))
        _check_size(setting, size)
        level = [item for nest in nests for item in (nest.values() if isinstance(nest, Mapping) else nest)]
    else:
        raise EdgeLLMError(f"{setting} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)
    except (TypeError, ValueError) as error:
        raise EdgeLLMError(f"{setting} holds what JSON cannot ({error}).") from None
    _check_size(setting, len(text))
    return check_unicode(text, setting)


def json_expression(schema: Schema | bool) -> str:
    whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return "%json " + json.dumps({**whole, "x-guidance": {"whitespace_pattern": WHITESPACE}})


def regex_expression(pattern: Any) -> str:
    from llguidance import regex_to_lark

    if not isinstance(pattern, str) or not pattern:
        raise EdgeLLMError(f"regex must be a string that is not empty, not {pattern!r}.")
    if len(pattern) > MAX_PATTERN:
        raise EdgeLLMError(f"regex is over the limit of {MAX_PATTERN:,} characters. Shorten it.")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise EdgeLLMError("regex ends in a backslash that escapes nothing.")
    expression = f"/{regex_to_lark(check_unicode(pattern, 'regex'), 'dws')}/"
    if fault := _fault(expression):
        raise EdgeLLMError(f"regex cannot be enforced: {fault}")
    return expression


def schema_fault(schema: Schema) -> str:
    """Why a grammar cannot enforce all of the schema. Empty if it can."""
    if fault := _too_complex(schema):
        return fault
    if outside := [ref for ref in references(schema) if not ref.startswith("#")]:
        return f"the $ref {outside[0]!r:.200} points outside the schema, and nothing is fetched. Put it in $defs."
    for part in subschemas(schema):
        if "x-guidance" in part:
            return "x-guidance could turn checks off. Leave it out."
        least = part.get("minProperties")
        if isinstance(least, int | float) and least > max(1, len(listed(part, "required"))):
            return "minProperties counts keys that are not required, which a grammar cannot keep from repeating."
        for key in part.keys() & {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}:
            numbers = (value for value, _ in _values(part[key]) if isinstance(value, int) and abs(value) > 2**53)
            if any(key in _DATA or (number > 0) == key.lower().endswith("minimum") for number in numbers):
                return f"{key} asks for a whole number past 2**53, which llguidance would round."
    return _fault(json_expression(schema))


def check_schema(setting: str, schema: Schema) -> Schema:
    if fault := schema_fault(schema):
        raise EdgeLLMError(f"{setting} cannot be enforced: {fault}")
    return schema


def references(schema: Any) -> set[str]:
    return {part["$ref"] for part in subschemas(schema) if isinstance(part.get("$ref"), str)}


def subschemas(schema: Any) -> Iterator[Schema]:
    """It, and all that it holds. A property's name, or a key of a constant, is no keyword."""
    waiting = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            yield part
            for key, value in part.items():
                if key not in _DATA:
                    waiting += value.values() if key in _SCHEMA_MAPS and isinstance(value, dict) else [value]


def _too_complex(schema: Schema) -> str:
    """llguidance recurses through each $ref with no bound, and is quadratic in a pattern and in an object's keys.

    A $ref may lead anywhere, so every object counts here, and not only those that stand where a schema does.
    """
    objects = [(value, depth) for value, depth in _values(schema) if isinstance(value, dict)]
    rebased = any(depth and isinstance(part.get(key), str) for part, depth in objects for key in ("$id", "id"))
    depths: dict[object, int] = {}  # a path goes through each target once. Under an $id, one $ref may name several
    keys = key_patterns = 0
    for part, depth in objects:
        if isinstance(ref := part.get("$ref"), str):
            target = id(part) if rebased else ref
            depths[target] = max(depths.get(target, 0), depth + 1)
        keys += max(len(listed(part, "properties")), len(listed(part, "required")))
        key_patterns += len(listed(part, "patternProperties"))
        patterns = (part.get("pattern"), *listed(part, "patternProperties"))
        if any(isinstance(pattern, str) and len(pattern) > MAX_PATTERN for pattern in patterns):
            return f"a pattern is over the limit of {MAX_PATTERN:,} characters."
    if key_patterns > MAX_PATTERN_PROPERTIES:
        return f"it has {key_patterns:,} patternProperties, and the limit is {MAX_PATTERN_PROPERTIES}."
    if sum(depths.values()) > MAX_REF_DEPTH:
        return (
            f"the depths of its different $ref add up to {sum(depths.values()):,}, and the limit is {MAX_REF_DEPTH:,}."
        )
    return f"it has {keys:,} properties, and the limit is {MAX_PROPERTIES:,}." if keys > MAX_PROPERTIES else ""


def _values(whole: Any) -> Iterator[tuple[Any, int]]:
    """All that is in a JSON value, each with its depth."""
    waiting = [(whole, 0)]
    while waiting:
        yield (pair := waiting.pop())
        value, depth = pair
        if isinstance(value, dict | list):
            waiting += ((item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def listed(schema: Schema, key: str) -> Collection[Any]:
    return value if isinstance(value := schema.get(key), dict | list) else ()


@lru_cache(maxsize=256)
def _fault(expression: str) -> str:
    """Without the lines of the grammar that llguidance quotes."""
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(f"start: {expression}")
    if not failed and not messages:
        return ""
    cause = re.split(r"\n\s+\d+ \|", messages[0])[0]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", cause)
    cause = " ".join(re.sub(r"Enable 'coerce_one_of'.*", "Their choices may overlap. Use anyOf.", cause).split())
    return cause if len(cause) <= 400 else f"{cause[:200]} ... {cause[-200:]}"


def _check_size(setting: str, size: int) -> None:
    if size > MAX_SIZE:
        raise EdgeLLMError(f"{setting} is over the limit of {MAX_SIZE:,} characters. Shorten it.")


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"a {type(value).__name__}")
    return dict(value)
