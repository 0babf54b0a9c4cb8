"""What was said and when, read from Whisper's timestamp tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

FRAMES_PER_STAMP = 2  # the encoder's stride


@dataclass(frozen=True)
class Word:
    text: str
    start: float  # seconds
    end: float
    probability: float = field(compare=False)


@dataclass(frozen=True)
class Segment:
    """The four scores are its window's. Their last digits depend on the batch, so `==` leaves them out."""

    start: float  # seconds
    end: float
    text: str
    tokens: list[int]  # with its timestamps
    words: list[Word] = field(default_factory=list)  # empty unless they were asked for
    avg_logprob: float = field(default=0.0, compare=False)
    no_speech_prob: float = field(default=0.0, compare=False)
    compression_ratio: float = field(default=0.0, compare=False)
    temperature: float = field(default=0.0, compare=False)
    seek: int = field(default=0, compare=False)  # where its window starts, in frames
    ends_utterance: bool = False  # in a stream, a pause or the end follows it


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None  # a code such as "en"; None if it was to be detected and the clip is silent
    seconds: float  # the clip's length
    segments: list[Segment]

    @property
    def tokens(self) -> list[int]:
        """With neither the prompt nor the end token, as transformers gives them."""
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def words(self) -> list[Word]:
        """Empty without `timestamps="word"`."""
        return [word for segment in self.segments for word in segment.words]


def cut(tokens: Sequence[int], first_stamp: int, frames: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """A window's segments as (start, end, tokens), and the start of the next window, all in frames from its own.

    Two timestamps in a row close one segment and open the next. A segment that is left open ran over the window's edge,
    so it is dropped, and the next window starts where it did.
    """

    def times(part: Sequence[int]) -> Iterator[int]:
        return ((token - first_stamp) * FRAMES_PER_STAMP for token in part if token >= first_stamp)

    stamps = [token >= first_stamp for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if stamps[at - 1] and stamps[at]]
    if not cuts:
        return [(0, max(times(tokens), default=0) or frames, list(tokens))], frames
    closed = stamps[-2:] == [False, True]
    bounds = [0, *cuts, len(tokens)] if closed else [0, *cuts]
    parts = [list(tokens[start:end]) for start, end in pairwise(bounds)]
    segments = [(min(times(part)), max(times(part)), part) for part in parts]
    if closed:
        return segments, frames
    parts[-1].append(tokens[cuts[-1]])  # transformers keeps the dropped segment's opening timestamp
    return segments, segments[-1][1]
