"""The forms in which models write tool calls. Each has a reader, and a grammar whose text that reader takes."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from edgellm.tasks.responses import arguments
from edgellm.tasks.responses.cursor import Cursor, MalformedError, Reading
from edgellm.tasks.responses.lark import Lark, literal
from edgellm.tasks.responses.schemas import Schema, json_expression
from edgellm.tasks.responses.structure import ToolCall


@dataclass
class Calls:
    """Those of one answer."""

    cursor: Cursor
    parameters: Mapping[str, Schema]
    enforced: bool
    found: list[ToolCall] = field(default_factory=list)

    def add(self, name: Any, given: Any) -> None:
        given = arguments.loads(given) if isinstance(given, str) else given
        if not isinstance(name, str) or name not in self.parameters or not isinstance(given, dict):
            raise MalformedError
        self.found.append(ToolCall(name, given))
        self.cursor.record = []

    def add_object(self, call: Mapping[str, Any]) -> None:
        """Arguments under any other key would be lost, so only a call with no other key may have none."""
        none: dict[str, Any] | None = {} if call.keys() <= {"name", "id", "type"} else None
        self.add(call.get("name"), call.get("arguments", call.get("parameters", none)))


class CallForm(ABC):
    signature: str  # a regex for what its chat templates write for a call of NAME
    opening: str
    markers: tuple[str, ...]  # each may be a token of the vocabulary
    endings: tuple[str, ...] = ()  # tokens with which the model asks for the results
    separator = ""  # between two calls
    single = False  # its templates hold one call in a message
    short_ids = False  # its templates take only ids of nine letters and digits

    @abstractmethod
    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """From after the opening."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        """From after the opening."""

    def rule(self, lark: Lark, parameters: Mapping[str, Schema], parallel: bool) -> str:
        """One call or more, from after the first opening."""
        call = lark.either(self.call_rule(lark, name, schema) for name, schema in parameters.items())
        more = f" ({lark.markup(self.separator + self.opening)} {call})*"
        return call + more * (parallel and not self.single)


class Hermes(CallForm):
    """<tool_call> {"name": "f", "arguments": {"a": 1}} </tool_call>. Qwen2.5 and Qwen3 write it too."""

    signature = r'<tool_call>\s*\{\s*"name":\s*"NAME",\s*"arguments"'
    opening, markers, separator = "<tool_call>", ("<tool_call>", "</tool_call>"), "\n"

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        if (yield from cursor.expect("{", "<function=")) == "{":
            call = yield from arguments.read_object(cursor)
        else:
            name, _ = yield from cursor.before(">")
            given = yield from arguments.read_xml(cursor, calls.parameters.get(name, {}), calls.enforced)
            call = {"name": name, "arguments": given}
        yield from cursor.closing("</tool_call>")
        calls.add_object(call)

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f'"\\n" {_object_rule(lark, name, "arguments", schema)} "\\n" {lark.markup("</tool_call>")}'


class QwenXml(Hermes):
    """<tool_call> <function=f> <parameter=a> 1 </parameter> </function> </tool_call>, of Qwen3.5 and Qwen3-Coder."""

    signature = r"<tool_call>\s*<function=NAME>\s*<parameter="

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        opening, closing = literal(f"\n<function={name}>\n"), lark.markup("</function>\n</tool_call>")
        return f"{opening} {arguments.xml_rule(lark, schema)} {closing}"


class Llama(CallForm):
    """{"name": "f", "parameters": {"a": 1}}, at the start of the answer or after <|python_tag|>."""

    signature = r'(<\|end_header_id\|>|<\|python_tag\|>)\s*\{"name":\s*"NAME",\s*"parameters"'
    opening, markers, endings, single = "<|python_tag|>", ("<|python_tag|>",), ("<|eom_id|>",), True

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("{")
        while True:
            call = yield from arguments.read_object(cursor)
            if not call.keys() & {"parameters", "arguments"}:  # with no markup, it may well be an answer
                raise MalformedError
            calls.add_object(call)
            yield from cursor.spaces()
            yield from cursor.accept(";")
            yield from cursor.spaces()
            if not (yield from cursor.accept("{")):
                return

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return _object_rule(lark, name, "parameters", schema)


class Mistral(CallForm):
    """[TOOL_CALLS]f[ARGS]{"a": 1}. Some models put [CALL_ID] and an id before [ARGS]."""

    signature = r"\[TOOL_CALLS\]NAME(\[CALL_ID\]\w+)?\[ARGS\]"
    opening, markers, short_ids = "[TOOL_CALLS]", ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), True

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        name, marker = yield from cursor.before("[ARGS]", "[CALL_ID]")
        if marker == "[CALL_ID]":
            yield from cursor.before("[ARGS]")
        yield from cursor.expect("{")
        calls.add(name.strip(), (yield from arguments.read_object(cursor)))

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        call_id = f"({lark.markup('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?" if "[CALL_ID]" in lark.markers.tokens else ""
        return f"{literal(name)} {call_id} {lark.markup('[ARGS]')} {lark.rule(json_expression(schema))}"


class MistralList(Mistral):
    """[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}], of Mistral's earlier models."""

    signature = r'\[TOOL_CALLS\]\s*\[\s*\{"name":\s*"NAME"'

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("[")
        while True:
            yield from cursor.expect("{")
            calls.add_object((yield from arguments.read_object(cursor)))
            if (yield from cursor.expect(",", "]")) == "]":
                return

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return _object_rule(lark, name, "arguments", schema)

    def rule(self, lark: Lark, parameters: Mapping[str, Schema], parallel: bool) -> str:
        call = super().rule(lark, parameters, parallel=False)
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} "]"'


class Gemma(CallForm):
    """<|tool_call>call:f{a:1,b:<|"|>text<|"|>}<tool_call|>, of Gemma 4."""

    signature = r"<\|tool_call>call:NAME\{"
    opening, markers = "<|tool_call>", ("<|tool_call>", "<tool_call|>", arguments.QUOTE)
    endings = ("<|tool_response>",)

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("call:")
        name, _ = yield from cursor.before("{")
        given = yield from arguments.read_object(cursor, gemma=True)
        yield from cursor.closing("<tool_call|>")
        calls.add(name, given)

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        return f"{literal('call:' + name)} {arguments.gemma_rule(lark, schema)} {lark.markup('<tool_call|>')}"


class Harmony(CallForm):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>, of gpt-oss.

    Reasoning and content are messages with such headers too, so the parser reads the header.
    """

    signature = r"to=functions\.NAME\b"
    opening, endings, single = "<|channel|>", ("<|call|>",), True
    markers = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>")
    turn = "<|start|>assistant"
    recipient = re.compile(r"to=(?:functions\.)?([^\s<]*)")

    def read(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """From after the header, which the cursor has recorded."""
        found = self.recipient.search("".join(cursor.record or ()))
        yield from cursor.expect("{")
        calls.add(found and found[1], (yield from arguments.read_object(cursor)))

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        header = f"{literal(f'commentary to=functions.{name} ')} {lark.markup('<|constrain|>json<|message|>')}"
        return f"{header} {lark.rule(json_expression(schema))}"


HERMES, HARMONY = Hermes(), Harmony()
CALL_FORMS = (HERMES, QwenXml(), Llama(), Mistral(), MistralList(), Gemma(), HARMONY)


def _object_rule(lark: Lark, name: str, key: str, schema: Schema) -> str:
    opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
    return f'{literal(opening)} {lark.rule(json_expression(schema))} "}}"'
