"""Tokens back to text as they come, up to a stop string.

Each token costs the same however long the text is. tokenizers' own `DecodeStream` decodes everything since the last
whole character again, which is quadratic in a run of special tokens or broken bytes.
"""

from __future__ import annotations

import codecs
import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakKeyDictionary

BROKEN = "\N{REPLACEMENT CHARACTER}"
MARK = "\ud800"  # half of a character, which no decoded text holds
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
WINDOW = 4  # entries that hold any unfinished UTF-8 sequence
_ADDED = WeakKeyDictionary[Any, frozenset[int]]()


class TextStream:
    """Holds text back while a later token might change it, or make it the start of a stop string.

    The pieces join to the tokenizer's decoding of all the tokens. A stop string is looked for in that text, and also
    in the text with its skipped special tokens spelled out, where it counts only if it takes them in whole.

    `marked` is the last piece again, for a parser: each of the tokens in `markers` is spelled out in it, after MARK.
    """

    def __init__(
        self, tokenizer: Any, stops: Sequence[str], skip_special_tokens: bool = True, markers: Collection[int] = ()
    ) -> None:
        self.tokenizer, self.stops, self.skip_special_tokens = tokenizer, stops, skip_special_tokens
        self.stopped, self.marked = False, ""
        self.stop_string: str | None = None
        self._markers = frozenset(markers)
        self._marks: deque[tuple[int, str]] = deque()  # what `marked` has before the character at a place
        self._decoder = Detokenizer(tokenizer)
        self._spelled = StopFinder(stops)
        self._finders = [StopFinder(stops), self._spelled] if stops else []
        self._sent = 0

    def keep_first_space(self) -> None:
        """SentencePiece drops the space that opens a text, which a grammar has counted."""
        self._decoder.follow(self.tokenizer.encode("a", add_special_tokens=False))

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """The text that `tokens` settle. With `last`, all that is left."""
        if self.tokenizer is None or self.stopped:
            return ""
        decoder = self._decoder
        for token in tokens:
            if spelling := self._skipped(token):
                self._spelled.add_skipped(spelling)
            else:
                self._follow(decoder.push(token))
            if token in self._markers:
                name = self.tokenizer.convert_ids_to_tokens(token)
                place = len(decoder.text) - (0 if spelling else len(name))
                self._marks.append((place, MARK + name if spelling else MARK))
            if (end := self._find_stop()) is not None:
                return self._send(end)
        if not last:
            safe = (finder.safe(self._sent, decoder.settled) for finder in self._finders)
            return self._send(min(safe, default=decoder.settled))
        self._follow(decoder.end_bytes())
        end = self._find_stop()
        return self._send(len(decoder.text) if end is None else end)

    def _skipped(self, token: int) -> str:
        """The spelling of a special token that is left out of the text."""
        if not self.skip_special_tokens or token not in _added_tokens(self.tokenizer):
            return ""
        if _decode(self.tokenizer, [token], skip_special_tokens=True):
            return ""
        return _decode(self.tokenizer, [token])

    def _follow(self, changed: int) -> None:
        for finder in self._finders:
            finder.replace(changed, self._decoder.text[changed:])

    def _find_stop(self) -> int | None:
        found = [each for finder in self._finders for each in finder.find()]
        if not found:
            return None
        self.stopped, (place, self.stop_string) = True, min(found)
        return place

    def _send(self, end: int) -> str:
        start, self._sent = self._sent, max(end, self._sent)
        text = "".join(self._decoder.text[start:end])
        parts, at = [], 0
        while self._marks and self._marks[0][0] + self.stopped <= self._sent:
            place, mark = self._marks.popleft()
            parts += [text[at : max(place - start, at)], mark]
            at = max(place - start, at)
        self.marked = "".join([*parts, text[at:]])
        return text


class StopFinder:
    """Finds stop strings in characters that each have a place in the output text.

    A skipped token's characters all have the place of the next character that is shown.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops, self.longest = stops, max(map(len, stops), default=0)
        self._length = 0  # of the output text
        self._characters: list[str] = []
        self._places: list[int] = []
        self._inside: list[bool] = []  # whether the character goes on with a skipped token
        self._searched = 0

    def add_skipped(self, spelling: str) -> None:
        self._characters += spelling
        self._places += [self._length] * len(spelling)
        self._inside += [n > 0 for n in range(len(spelling))]

    def replace(self, place: int, characters: Sequence[str]) -> None:
        """The output text from `place` on is now `characters`."""
        end, self._length = self._index(place), place + len(characters)
        self._characters[end:] = characters
        self._places[end:] = range(place, self._length)
        self._inside[end:] = [False] * len(characters)
        self._searched = min(self._searched, end)

    def find(self) -> list[tuple[int, str]]:
        """The stop strings that end in what has been added since the last call, each after its place."""
        start, self._searched = max(self._searched - self.longest, 0), len(self._characters)
        text, inside = "".join(self._characters[start:]), [*self._inside[start:], False]
        return [
            (self._places[start + at], stop)
            for stop in self.stops
            if stop in text
            for at in range(len(text))
            if text.startswith(stop, at) and not inside[at] and not inside[at + len(stop)]
        ]

    def safe(self, sent: int, settled: int) -> int:
        """The first place from `sent` on where a stop string may yet start, whatever follows `settled`."""
        end = self._index(settled)
        start = max(bisect_left(self._places, sent), end - self.longest)
        text = "".join(self._characters[start:end])
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in self.stops))
        return next((self._places[start + n] for n in starts), settled)

    def _index(self, place: int) -> int:
        """Of the character that is shown at `place`, which comes after the skipped ones there."""
        return bisect_right(self._places, place) - (place < self._length)


class Detokenizer:
    """`text` is the characters so far, and the first `settled` of them are final.

    A token's text depends on those just before it, so it is decoded behind a short window of them. SentencePiece's
    byte tokens reach further: one broken byte turns each byte of its whole run into U+FFFD.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.text: list[str] = []
        self.settled = 0
        # Each entry is a token, or the byte tokens of one character.
        self._window: list[list[int]] = []
        self._decoded: str | None = None  # the window's text, if it is known
        # Of the run of byte tokens that the text ends in:
        self._utf8 = codecs.getincrementaldecoder("utf-8")()
        self._unfinished: list[int] = []
        self._run_start = self._run_bytes = 0
        self._run_broken = False

    def follow(self, tokens: list[int]) -> None:
        """Decode as if these had come first."""
        self._window.append(tokens)
        self._decoded = None

    def push(self, token: int) -> int:
        """Returns the first place in `text` that has changed, which is its old length if it only grew."""
        name = self.tokenizer.convert_ids_to_tokens(token)
        if name is None:  # a row that only pads the embedding
            return len(self.text)
        if (byte := BYTE_TOKEN.fullmatch(name)) and name not in _decode(self.tokenizer, [token]):
            return self._push_byte(token, bytes.fromhex(byte[1]))
        changed = min(self.end_bytes(), self._append([token]))
        self.settled = len(self.text) - (self.text[-1:] == [BROKEN])
        return changed

    def end_bytes(self) -> int:
        """Close the run of byte tokens, if there is one. Returns what `push` does."""
        changed = self._break_run() if self._unfinished else len(self.text)
        self._run_bytes, self._run_broken = 0, False
        return changed

    def _append(self, tokens: list[int]) -> int:
        if len(self._window) >= 3 * WINDOW:  # it is cut back only now and then, so most tokens take one decoding
            self._window, self._decoded = self._window[-WINDOW:], None
        window = [token for entry in self._window for token in entry]
        before = _decode(self.tokenizer, window) if self._decoded is None else self._decoded
        after = self._decoded = _decode(self.tokenizer, window + tokens)
        self._window.append(tokens)
        completed = before.endswith(BROKEN) and not after.startswith(before)
        changed = len(self.text) - completed
        self.text[changed:] = after[len(before) - completed :]
        return changed

    def _push_byte(self, token: int, byte: bytes) -> int:
        end = len(self.text)
        if not self._run_bytes:
            self._run_start = self.settled = end
        self._run_bytes += 1
        if self._run_broken:
            self.text.append(BROKEN)
            self.settled += 1
            return end
        self._unfinished.append(token)
        try:
            character = self._utf8.decode(byte)
        except UnicodeDecodeError:
            return self._break_run()
        if not character:
            self.text.append(BROKEN)
            return end
        tokens, self._unfinished = self._unfinished, []
        del self.text[end - len(tokens) + 1 :]
        return self._append(tokens)

    def _break_run(self) -> int:
        changed = self._run_start
        while changed < len(self.text) and self.text[changed] == BROKEN:
            changed += 1
        self.text[self._run_start :] = BROKEN * self._run_bytes
        self._window, self._decoded = [self._unfinished], None
        self._utf8.reset()
        self._unfinished, self._run_broken, self.settled = [], True, len(self.text)
        return changed


def _added_tokens(tokenizer: Any) -> frozenset[int]:
    """No other token can be special."""
    if tokenizer not in _ADDED:
        _ADDED[tokenizer] = frozenset([*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])
    return _ADDED[tokenizer]


def _decode(tokenizer: Any, tokens: list[int], skip_special_tokens: bool = False) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False))
