"""Reads text that is still arriving. A reader is a generator, which yields whenever it needs more."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Mapping
from typing import TypeVar

from edgellm.generation.detokenizer import MARK

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACES = re.compile(r"\s*")


class MalformedError(Exception):
    """What has been read is not a call after all."""


class Markers:
    """A format's markup. A marker that is a token counts only as that token, and not where text spells it."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self._token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._patterns: dict[tuple[str, ...], re.Pattern[str]] = {}

    def split(self, marker: str) -> list[str]:
        """Into tokens, and the text between them."""
        return [part for part in self._token.split(marker) if part]

    def pattern(self, markers: tuple[str, ...]) -> re.Pattern[str]:
        """Has a group for each marker. With no group, it matches the start of one at the end of the text."""
        if markers not in self._patterns:
            marked = [self._token.sub(MARK + r"\1", marker) for marker in markers]
            whole = [f"({re.escape(marker)})" for marker in marked]
            starts = {re.escape(marker[:n]) for marker in marked for n in range(len(marker))}
            self._patterns[markers] = re.compile("|".join([*whole, rf"(?:{'|'.join(sorted(starts))})\Z"]))
        return self._patterns[markers]


class Cursor:
    """Keeps only the text that has not been read, so each character is looked at a bounded number of times."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.text, self.at, self.ended = "", 0, False
        self.record: list[str] | None = None  # gets all that is read

    def feed(self, text: str, last: bool) -> None:
        self.text, self.at, self.ended = self.text[self.at :] + text, 0, last

    @property
    def exhausted(self) -> bool:
        return self.ended and self.at == len(self.text)

    def take(self, end: int) -> str:
        text, self.at = self.text[self.at : end].replace(MARK, ""), end
        if self.record is not None:
            self.record.append(text)
        return text

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first marker, and reads that too. None if the answer ends first."""
        pattern = self.markers.pattern(markers)
        while True:
            found = pattern.search(self.text, self.at)
            assert found  # at the end, if nowhere else
            sink(self.take(found.start() if found.lastindex or not self.ended else found.end()))
            if found.lastindex:
                self.take(found.end())
                return markers[found.lastindex - 1]
            if self.ended:
                return None
            yield

    def before(self, *markers: str) -> Reading[tuple[str, str]]:
        """The text up to the first marker, and that marker, which must come."""
        parts: list[str] = []
        if (marker := (yield from self.until(markers, parts.append))) is None:
            raise MalformedError
        return "".join(parts), marker

    def accept(self, *markers: str) -> Reading[str | None]:
        """Reads one of the markers, if it comes next."""
        pattern = self.markers.pattern(markers)
        while (found := pattern.match(self.text, self.at)) and not found.lastindex and not self.ended:
            yield
        if not found or not found.lastindex:
            return None
        self.take(found.end())
        return markers[found.lastindex - 1]

    def expect(self, *markers: str) -> Reading[str]:
        """One of the markers must come next, after any whitespace."""
        yield from self.spaces()
        if (marker := (yield from self.accept(*markers))) is None:
            raise MalformedError
        return marker

    def closing(self, marker: str) -> Reading[None]:
        """As `expect`, for the marker after a whole call. The answer may end before it, or inside it."""
        yield from self.spaces()
        if not (yield from self.accept(marker)):
            if not self.markers.pattern((marker,)).match(self.text, self.at):
                raise MalformedError
            self.take(len(self.text))

    def spaces(self) -> Reading[str]:
        parts = []
        while True:
            found = _SPACES.match(self.text, self.at)
            assert found
            parts.append(self.take(found.end()))
            if self.at < len(self.text) or self.ended:
                return "".join(parts)
            yield
