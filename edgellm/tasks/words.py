"""Groups Whisper's tokens into words."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from edgellm.generation.detokenizer import BROKEN, WINDOW

UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")  # languages that put no spaces between words
Spell = Callable[[Sequence[int]], str]  # tokens to text, with its spaces


class Span(NamedTuple):
    text: str
    start: int  # tokens
    end: int

    @property
    def letters(self) -> str:
        """What stays the same when only its case or its punctuation changes."""
        return "".join(filter(str.isalnum, self.text)).casefold()

    @property
    def is_punctuation(self) -> bool:
        return all(unicodedata.category(character)[0] == "P" for character in self.text.strip())


def split_words(tokens: Sequence[int], spell: Spell, language: str | None) -> list[Span]:
    """A word is what stands between spaces, with its punctuation. Where there are none, it is a token's characters."""
    words: list[Span] = []
    for piece in _whole_characters(tokens, spell):
        if words and not _parts(words[-1].text, piece.text, language):
            words[-1] = Span(words[-1].text + piece.text, words[-1].start, piece.end)
        else:
            words.append(piece)
    return [word for word in words if word.text.strip()]


def _whole_characters(tokens: Sequence[int], spell: Spell) -> Iterator[Span]:
    """A token is bytes, which may be a part of a character. One with no text, such as a timestamp, is left out."""
    start = 0
    for end in range(1, len(tokens) + 1):
        text = spell(tokens[start:end])
        if not text.endswith(BROKEN) or end == len(tokens) or end - start > 2 * WINDOW:
            if text:
                yield Span(text, start, end)
            start = end


def _parts(word: str, piece: str, language: str | None) -> bool:
    if piece[0].isspace() or word[-1].isspace():
        return True
    before, after = unicodedata.category(word[-1]), unicodedata.category(piece[0])
    opens, latin = ("Ps", "Pi"), (word[-1] + piece[0]).isascii()
    return language in UNSPACED and not latin and before not in opens and (after in opens or after[0] not in "PM")
