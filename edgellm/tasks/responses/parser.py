"""Splits an answer into content, reasoning and tool calls as it arrives.

transformers' own streaming parser is not used. It keeps and copies the whole answer for each token, raises at a
malformed call, ends a call at a marker inside a JSON string, and cannot tell a control token from its spelling.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection

from edgellm.tasks.responses.calls import HARMONY, Calls, Llama
from edgellm.tasks.responses.cursor import Cursor, MalformedError, Markers, Reading
from edgellm.tasks.responses.formats import Format
from edgellm.tasks.responses.structure import Structure


class Prose:
    """Content or reasoning, without the whitespace that only sets markup apart from it."""

    def __init__(self, verbatim: bool = False) -> None:
        self._verbatim = verbatim
        self._new: list[str] = []
        self._held: list[str] = []  # whitespace, which is dropped if only markup follows
        self._started = self._after_markup = False

    def write(self, text: str) -> None:
        if self._verbatim:
            self._new.append(text)
            return
        if self._after_markup:
            text = text.lstrip()
        if words := text.rstrip():
            self._new += [*self._held, words]
            self._held, self._started, self._after_markup = [], True, False
        if len(words) < len(text):
            self._held.append(text[len(words) :])

    def markup(self) -> None:
        self._held, self._after_markup = (self._held or ["\n"]) if self._started else [], True

    def delta(self, last: bool) -> str:
        new, self._new = self._new + self._held if last and not self._after_markup else self._new, []
        return "".join(new)


class Parser(ABC):
    def __init__(self, markers: Markers, structure: Structure) -> None:
        self.cursor = Cursor(markers)
        self.content, self.reasoning = Prose(verbatim=bool(structure.answer)), Prose()
        self.calls = Calls(self.cursor, structure.parameters, structure.enforced)
        self.stop = ""  # the spelling of the stop token, which may be what closes a call
        self._reader = self._read()

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The content and the reasoning that `text` settles. It is a `TextStream`'s `marked`."""
        self.cursor.feed(text, last)
        next(self._reader, None)
        return self.content.delta(last), self.reasoning.delta(last)

    @abstractmethod
    def _read(self) -> Reading[None]: ...


class FormatParser(Parser):
    def __init__(self, form: Format, structure: Structure, hidden: Collection[str]) -> None:
        """`hidden` are the markers that the text leaves out. One that is out of place is left out here too."""
        super().__init__(form.markers, structure)
        self.form, self.exact = form, bool(structure.answer)
        thinking = form.reasoning[:2] if form.reasoning else ()
        self._strays = tuple(name for name in form.markers.tokens if name in hidden or name in thinking)

    def _read(self) -> Reading[None]:
        cursor, form = self.cursor, self.form
        if form.harmony:
            yield from self._messages()
            return
        if form.reasoning and not form.closed:
            yield from self._leading_spaces()
            if (yield from cursor.accept(form.reasoning.opening)) or form.opened:
                yield from self._reasoning()
        if isinstance(form.calls, Llama):
            yield from self._leading_spaces()
            yield from self._call("")
        openings = (form.calls.opening,) if form.calls else ()
        if self.exact:  # it is calls, or else content in which nothing is markup
            while openings and (yield from cursor.accept(*openings)) and (yield from self._call(openings[0])):
                yield from cursor.spaces()
            yield from cursor.until((), self.content.write)
        while marker := (yield from cursor.until((*openings, *self._strays), self.content.write)):
            if marker in openings:
                yield from self._call(marker)
            elif form.reasoning and marker == form.reasoning.opening:
                yield from self._reasoning()

    def _leading_spaces(self) -> Reading[None]:
        if not self.exact:
            self.content.write((yield from self.cursor.spaces()))

    def _reasoning(self) -> Reading[None]:
        reasoning = self.form.reasoning
        assert reasoning
        self.content.markup()
        self.reasoning.markup()
        if reasoning.label:
            yield from self.cursor.accept(reasoning.label)
        yield from self._prose(self.reasoning, reasoning.closing)
        self.reasoning.markup()
        if reasoning.gap and not (yield from self.cursor.accept(reasoning.gap)) and self.exact:
            yield from self.cursor.spaces()  # the answer ended inside the gap

    def _prose(self, prose: Prose, *closings: str) -> Reading[str | None]:
        while (marker := (yield from self.cursor.until((*closings, *self._strays), prose.write))) not in closings:
            if marker is None:
                break
        return marker

    def _call(self, opening: str) -> Reading[bool]:
        """What turns out to be no call, or is cut off, is content."""
        cursor, before = self.cursor, len(self.calls.found)
        cursor.record = [opening]
        try:
            yield from (self.form.calls or HARMONY).read(cursor, self.calls)
            left = ""
        except MalformedError:
            left = "".join(cursor.record)
        cursor.record = None
        if found := len(self.calls.found) > before:
            self.content.markup()
        self.content.write(left)
        return found

    def _messages(self) -> Reading[None]:
        """Harmony's. Each has a header, which names its channel and any recipient."""
        cursor = self.cursor
        start = yield from cursor.accept("<|channel|>", " to=", "<|start|>")
        while not cursor.exhausted:
            prose = self.content
            if start:
                cursor.record = record = [start]
                yield from cursor.until(("<|message|>",), len)
                header, cursor.record = "".join(record), None
                if "to=" in header:
                    yield from self._call(header)
                else:
                    prose = self.reasoning if "analysis" in header else self.content
                    prose.markup()
            start = yield from self._prose(prose, "<|end|>", "<|start|>", "<|channel|>")
            if start:
                prose.markup()
            if start == "<|end|>":
                start = yield from cursor.accept("<|start|>", "<|channel|>")
