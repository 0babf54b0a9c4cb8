"""A call's arguments, as JSON, as Qwen's XML parameters, or in Gemma's notation: their readers and their grammars.

The last two write strings with no escapes, so llguidance's JSON compiler cannot enforce them. Their grammars are
written here for plain objects, arrays and strings. Any other part of a schema is enforced as JSON in its place, which
the readers take too.
"""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple, NoReturn

from edgellm.tasks.responses.cursor import Cursor, MalformedError, Reading
from edgellm.tasks.responses.lark import Lark, literal
from edgellm.tasks.responses.schemas import MAX_SIZE, Schema, json_expression, listed, references, subschemas
from edgellm.tasks.responses.structure import ANNOTATIONS, OBJECT_KEYWORDS

QUOTE = '<|"|>'  # Gemma's, on both sides of a string
MAX_CHAIN = 100  # of Gemma's keys. Each one's rule names the next, and llguidance recurses through them
_KEY = re.compile(r"[\w.-]+")
_DEFINITION = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them, and so as models learn them


def loads(text: str) -> Any:
    try:
        value = json.loads(text, strict=False, parse_constant=_not_json)
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half of a character
    except (ValueError, RecursionError):
        raise MalformedError from None
    return value


def read_object(cursor: Cursor, gemma: bool = False) -> Reading[dict[str, Any]]:
    """From after its opening brace. It is parsed once, when its braces balance."""
    parts, depth = ["{"], 1
    markers = ('"', "{", "}", *((QUOTE, "[", "]", ",", ":") if gemma else ()), "<")
    while depth:
        text, marker = yield from cursor.before(*markers)
        if gemma and (word := text.strip()):
            text = json.dumps(word) if marker == ":" else _PYTHON.get(word, word)
        parts.append(text)
        if marker == "<":
            raise MalformedError
        if marker == QUOTE:
            parts.append(json.dumps((yield from cursor.before(QUOTE))[0]))
            continue
        parts.append(marker)
        depth += (marker == "{") - (marker == "}")
        in_string = marker == '"'
        while in_string:
            parts += yield from cursor.before('"', '\\"', "\\\\")
            in_string = parts[-1] != '"'
    return dict(loads("".join(parts)))


def read_xml(cursor: Cursor, schema: Schema, enforced: bool) -> Reading[dict[str, Any]]:
    """From after `<function=name>`, through `</function>`."""
    arguments: dict[str, Any] = {}
    properties = schema.get("properties")
    while (marker := (yield from cursor.expect("<parameter=", "</function>", "{"))) != "</function>":
        if marker == "{":
            arguments |= yield from read_object(cursor)
            continue
        key, _ = yield from cursor.before(">")
        # The grammar always ends the line there, which no JSON string can.
        text, _ = yield from cursor.before("</parameter>\n" if enforced else "</parameter>")
        part = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = _xml_value(text.removeprefix("\n").removesuffix("\n"), part, schema, enforced)
    return arguments


def xml_rule(lark: Lark, schema: Schema) -> str:
    if not _is_plain(schema) or not all(map(_KEY.fullmatch, schema.get("properties", ()))):
        return f'{lark.rule(json_expression(schema))} "\\n"'
    rules = []
    for key, part in schema.get("properties", {}).items():
        if (strings := _strings(part, schema)) is None:
            value = f'{_json_rule(lark, part, schema)} "\\n</parameter>"'
        elif strings.choices is None:
            value = lark.through("</parameter>")
        else:
            choices = [*strings.choices, *["null"] * strings.nullable]
            value = lark.either(literal(f"{choice}\n</parameter>") for choice in choices)
        opening = literal(f"<parameter={key}>\n")
        rules.append(lark.rule(f'{opening} {value} "\\n"') + "?" * (key not in schema.get("required", ())))
    return " ".join(rules)


def gemma_rule(lark: Lark, schema: Schema) -> str:
    few = sum(len(listed(part, "properties")) for part in subschemas(schema)) <= MAX_CHAIN
    return _gemma_value(lark, schema, schema) if few and _is_plain(schema) else lark.rule(json_expression(schema))


class _Strings(NamedTuple):
    choices: list[str] | None  # None for any string
    nullable: bool


def _strings(schema: Any, root: Schema) -> _Strings | None:
    """For a schema that asks only for a string, or for one of some strings, and may allow null."""
    schema, nullable = _resolved(schema, root), False
    options = schema.get("anyOf")
    if _keywords(schema) == {"anyOf"} and isinstance(options, list) and len(options) == 2:
        others = [option for option in options if option != {"type": "null"}]
        schema, nullable = _resolved(others[0], root) if len(others) == 1 else {}, True
    kind = schema.get("type", "string" if "enum" in schema else None)
    either = kind in (["string", "null"], ["null", "string"])
    if not _keywords(schema) <= {"type", "enum"} or not (either or kind == "string"):
        return None
    if not isinstance(values := schema.get("enum"), list):
        return _Strings(None, nullable or either)
    choices = [value for value in values if not (either and value is None)]
    if choices and all(isinstance(c, str) and "<" not in c and c not in ("null", "None") for c in choices):
        return _Strings(choices, nullable or len(choices) < len(values))
    return None


def _xml_value(text: str, schema: Any, root: Schema, enforced: bool) -> Any:
    """Only the schema can say whether 12 is a number or a string."""
    if strings := _strings(schema, root):
        return None if strings.nullable and text in ("null", "None") else text
    if enforced:
        return loads(text)
    schema = _resolved(schema, root)
    options = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = [_resolved(option, root).get("type") for option in options]
    kinds = [kind for each in kinds for kind in (each if isinstance(each, list) else [each])]
    try:
        value = loads(_PYTHON.get(text.strip(), text))
    except MalformedError:
        return text
    is_text = all(kind in ("string", "null") for kind in kinds) and not (value is None and "null" in kinds)
    return text if is_text else value


def _gemma_value(lark: Lark, given: Any, root: Schema) -> str:
    if strings := _strings(given, root):
        quote = lark.markup(QUOTE)
        rest = f"{lark.either(map(literal, strings.choices))} {quote}" if strings.choices else lark.through(QUOTE)
        return lark.either([f"{quote} {rest}", *['"null"'] * strings.nullable])
    # A definition is followed only if it refers to no other, so that none is written out without end.
    schema = target if not references(target := _resolved(given, root)) or not isinstance(given, dict) else given
    if schema.get("type") == "array" and _keywords(schema) == {"type", "items"} and isinstance(schema["items"], dict):
        item = _gemma_value(lark, schema["items"], root)
        return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
    if not _lists_its_keys(schema) or not all(map(_KEY.fullmatch, schema.get("properties", ()))):
        return _json_rule(lark, given, root)
    first = later = '""'  # the pairs from here on, with none before them and with some
    for key, part in sorted(schema.get("properties", {}).items(), key=lambda pair: pair[0].lower(), reverse=True):
        pair = lark.rule(f"{literal(key + ':')} {_gemma_value(lark, part, root)} {later}")
        optional = key not in schema.get("required", ())
        first, later = lark.either([pair, *[first] * optional]), lark.either([f'"," {pair}', *[later] * optional])
    return lark.rule(f'"{{" {first} "}}"')


def _lists_its_keys(schema: Schema) -> bool:
    """Whether it is an object that asks nothing but to have its properties."""
    return (
        schema.get("type") == "object"
        and schema.keys() <= OBJECT_KEYWORDS
        and schema.get("additionalProperties", "properties" not in schema) is False
        and set(schema.get("required", ())) <= set(schema.get("properties", ()))
    )


def _is_plain(root: Schema) -> bool:
    """Whether its properties can be enforced one by one, each with a copy of the definitions."""
    text = json.dumps(root)
    return (
        _lists_its_keys(root)
        and all(map(_DEFINITION.fullmatch, references(root)))
        and text.count('"$ref"') * len(text) <= 10 * MAX_SIZE
    )


def _json_rule(lark: Lark, schema: Any, root: Schema) -> str:
    shared = ("$schema", "$defs", "definitions") if references(schema) else ("$schema",)
    return lark.rule(json_expression({"allOf": [schema], **{key: root[key] for key in shared if key in root}}))


def _resolved(schema: Any, root: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    if _keywords(schema) == {"$ref"} and (found := _DEFINITION.fullmatch(str(schema["$ref"]))):
        definitions = root.get(found[1])
        target = definitions.get(found[2]) if isinstance(definitions, dict) else None
        return target if isinstance(target, dict) else schema
    return schema


def _keywords(schema: Schema) -> set[str]:
    return schema.keys() - ANNOTATIONS


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)
