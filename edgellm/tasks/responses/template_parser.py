"""Parses an answer by the tokenizer's own response template, in transformers' format."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]

from edgellm.generation.detokenizer import MARK
from edgellm.tasks.responses.cursor import MalformedError, Markers, Reading, Sink
from edgellm.tasks.responses.parser import Parser
from edgellm.tasks.responses.structure import Structure

LONGEST_MARKER = 1024  # characters that are held back, at most, as the start of one
_REASONING = ("thinking", "reasoning", "reasoning_content")


class Delimiter(NamedTuple):
    pattern: Any
    final: bool  # no more text can make a match longer

    @classmethod
    def of(cls, field: Mapping[str, Any], key: str) -> Delimiter | None:
        if f"{key}_pattern" in field:
            return cls(regex.compile(field[f"{key}_pattern"], regex.DOTALL), False)
        if key not in field:
            return None
        texts = sorted([field[key]] if isinstance(field[key], str) else field[key], key=len, reverse=True)
        final = not any(one != other and one.startswith(other) for one in texts for other in texts)
        return cls(regex.compile("|".join(map(regex.escape, texts))), final)


class Field(NamedTuple):
    name: str
    opening: Delimiter | None  # None for the field that gets the text outside all others
    closing: Delimiter | None


class ResponseTemplate:
    def __init__(self, spec: Mapping[str, Any], added: Mapping[str, int], parse: Callable[..., Any]) -> None:
        """`parse` is the tokenizer's `parse_response`, which reads each whole call."""
        self.parse, self.anchor = parse, Delimiter.of(spec, "start_anchor")
        self.fields = [Field(n, Delimiter.of(f, "open"), Delimiter.of(f, "close")) for n, f in spec["fields"].items()]
        self.spec = {**spec, "fields": {name: {**f, "optional": True} for name, f in spec["fields"].items()}}
        text = repr(spec["fields"]).replace("\\", "")
        self.markers = Markers({name: n for name, n in added.items() if name in text})

    def begun(self, tail: str) -> str | None:
        """What the prompt has written of the answer. None if its end is not the start of one."""
        ends = [found.end() for found in self.anchor.pattern.finditer(tail)] if self.anchor else []
        return tail[ends[-1] :] if ends else None


class TemplateParser(Parser):
    def __init__(self, template: ResponseTemplate, structure: Structure, begun: str) -> None:
        super().__init__(template.markers, structure)
        self.template, self.tools = template, list(structure.tools)
        self.push(begun, last=False)

    def push(self, text: str, last: bool) -> tuple[str, str]:
        return super().push(text.replace(MARK, ""), last)

    def _read(self) -> Reading[None]:
        cursor, fields = self.cursor, self.template.fields
        outside = next((field for field in fields if field.opening is None), None)
        opened = [field for field in fields if field.opening]
        watched = [field.opening for field in opened] + [outside and outside.closing]
        prose = self.reasoning if outside and outside.name in _REASONING else self.content
        while found := (yield from self._until(watched, prose.write if outside else len)):
            prose.markup()
            if found[0] == len(opened):
                continue
            field = opened[found[0]]
            if field.name == "tool_calls":
                cursor.record = record = [found[1]]
                closed = yield from self._until([field.closing], len)
                cursor.record = None
                self._call("".join(record), field, closed is not None)
            else:
                inner = self.reasoning if field.name in _REASONING else self.content
                inner.markup()
                yield from self._until([field.closing], inner.write)
                inner.markup()

    def _call(self, text: str, field: Field, closed: bool) -> None:
        before = len(self.calls.found)
        try:
            if not closed and field.closing and not field.closing.pattern.search(text + self.stop):
                raise MalformedError
            whole = text if closed or not field.closing else text + self.stop
            calls = _flat(self.template.parse(whole, self.template.spec, prefix="", tools=self.tools)["tool_calls"])
            for call in calls:
                self.calls.add_object(call.get("function", call))
        except (MalformedError, ValueError, LookupError, AttributeError, TypeError, RecursionError):
            del self.calls.found[before:]
        self.cursor.record = None
        if len(self.calls.found) == before:
            self.content.write(text)

    def _until(self, delimiters: list[Delimiter | None], sink: Sink) -> Reading[tuple[int, str] | None]:
        """As the cursor's `until`. Returns which one came, and its text."""
        cursor = self.cursor
        while True:
            end, first = len(cursor.text), None
            for n, delimiter in enumerate(delimiters):
                found = delimiter and delimiter.pattern.search(cursor.text, cursor.at, partial=not cursor.ended)
                if delimiter and found and found[0]:
                    whole = not found.partial and (delimiter.final or cursor.ended or found.end() < end)
                    rank = (found.start(), whole, -found.end(), n)
                    first = min(first or rank, rank)
            if first and first[1]:
                sink(cursor.take(first[0]))
                return first[3], cursor.take(-first[2])
            sink(cursor.take(max(first[0], end - LONGEST_MARKER) if first else end))
            if cursor.ended:
                return None
            yield


def _flat(value: Any) -> list[Any]:
    return [call for item in value for call in _flat(item)] if isinstance(value, list) else [value]
