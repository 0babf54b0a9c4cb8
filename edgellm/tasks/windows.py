"""Decodes windows of audio, with Whisper's guards against silence, repetition and nonsense, and times their words."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.generation.request import Request
from edgellm.generation.session import Session
from edgellm.runtime.sampling import Pick, Sampling
from edgellm.tasks.alignment import first_positions
from edgellm.tasks.encoder_decoder import Source, cross_attention, last_logits
from edgellm.tasks.mel import Features
from edgellm.tasks.transcribe_options import TranscribeOptions
from edgellm.tasks.transcript import FRAMES_PER_STAMP, Word
from edgellm.tasks.words import Span, split_words


@dataclass(frozen=True)
class Impression:
    """What Whisper says of a window before it writes anything."""

    languages: dict[str, float]  # the probability of each; empty unless they were asked for
    no_speech: float


@dataclass(frozen=True)
class Window:
    features: Features
    start: int  # frames into its clip
    frames: int  # that are not padding
    prompt: list[int]
    timestamps: bool
    language: str | None
    no_speech: float
    settled: Sequence[Pick] = ()  # the text begins with these
    limit: int | None = None  # of the tokens after them
    lead: int = 0  # frames of earlier speech before `start`, whose text ends the prompt


@dataclass(frozen=True)
class Attempt:
    picks: list[Pick]  # with the settled ones, and no end token
    logprob: float  # the mean over its tokens, the end token too
    ended: bool
    temperature: float
    compression_ratio: float

    @property
    def tokens(self) -> list[int]:
        return [pick.token for pick in self.picks]

    def scores(self, window: Window) -> dict[str, Any]:
        """As `Segment` names them."""
        own = {"temperature": float(self.temperature), "compression_ratio": self.compression_ratio}
        return {"avg_logprob": self.logprob, "no_speech_prob": window.no_speech, "seek": window.start, **own}


class WindowDecoder:
    def __init__(self, session: Session, settings: Mapping[str, Any], tokenizer: Any, asked: TranscribeOptions) -> None:
        self.session, self.settings, self.tokenizer, self.asked = session, settings, tokenizer, asked

    def impressions(self, features: list[Features], openings: list[list[int]], detect: bool) -> list[Impression]:
        """Both come straight after the start token, which ends each opening. Earlier text must not sway a language."""
        bare, token = [[self.settings["start"]]] * len(features), self.settings["no_speech"]
        logits = first = self._next_logits(features, bare if detect else openings)
        if detect and openings != bare:
            logits = self._next_logits(features, openings)
        known = self.settings["languages"] if detect else {}
        return [
            Impression(
                dict(zip(known, _softmax(alone[list(known.values())]).tolist(), strict=True)) if known else {},
                0.0 if token is None else float(_softmax(row)[token]),
            )
            for alone, row in zip(first, logits, strict=True)
        ]

    def decode(self, windows: Sequence[Window]) -> list[Attempt | None]:
        """Each window's text, or None if it holds no speech."""
        firsts = self.attempts(windows, 0)
        return [self.settle(window, first) for window, first in zip(windows, firsts, strict=True)]

    def settle(self, window: Window, first: Attempt) -> Attempt | None:
        """Goes on from the `first` attempt to hotter ones, until one passes the guards."""
        tried: list[Attempt] = []
        for turn in range(len(self.asked.temperatures)):
            attempt = self.attempts([window], turn)[0] if turn else first
            if self.is_unlikely(attempt):
                if self.lacks_speech(window):
                    return None
            elif not self.is_repetitive(attempt):
                return attempt
            tried.append(attempt)
        # Speech may really be unclear, or repeat itself, and then the hottest attempt is the worst. Only one that
        # repeats until it is cut off is surely wrong.
        return max(tried, key=lambda attempt: (attempt.ended or not self.is_repetitive(attempt), attempt.logprob))

    def attempts(self, windows: Sequence[Window], turn: int) -> list[Attempt]:
        """At the temperature of that number, with no guard."""
        group = object()
        requests = [self._request(window, turn, group) for window in windows]
        self.session.complete(requests)
        attempts = []
        for window, request in zip(windows, requests, strict=True):
            picks = [*window.settled, *request.output]
            logprob = fmean(pick.logprob or 0.0 for pick in picks)
            if ended := picks[-1].token == self.settings["end"]:
                picks.pop()
            text = self.text([pick.token for pick in picks]).encode()
            ratio = len(text) / len(zlib.compress(text))
            attempts.append(Attempt(picks, logprob, ended, self.asked.temperatures[turn], ratio))
        return attempts

    def text(self, tokens: Sequence[int]) -> str:
        return self._spell(tokens).strip()

    def split(self, tokens: Sequence[int], language: str | None) -> list[Span]:
        """A translation is English, whatever was spoken."""
        translated = (self.asked.task or self.settings["task"]) == "translate"
        return split_words(tokens, self._spell, "en" if translated else language)

    def token_times(self, window: Window, attempt: Attempt) -> list[float]:
        """Token n runs from the nth of these to the next, in seconds of the clip.

        A token ends when attention moves on to the row that it is fed in, since that row predicts the next. The first
        row is that of the opening timestamp or, if there are none, of the prompt's last token.
        """
        settings, text = self.settings, window.prompt + attempt.tokens
        fed, first = text[: len(text) - (not attempt.ended)], len(window.prompt) - (not window.timestamps)
        positions = [0] * window.timestamps
        if len(fed) > first:
            weights = cross_attention(self.session, Source(window.features, settings), fed)
            heard = weights[first:, :, window.lead // FRAMES_PER_STAMP :][..., : window.frames // FRAMES_PER_STAMP or 1]
            positions += first_positions(heard, settings["median_filter_width"]).tolist()
        positions += positions[-1:] * (not attempt.ended)
        return [(window.start + FRAMES_PER_STAMP * at) * settings["hop"] / settings["rate"] for at in positions]

    def is_unlikely(self, attempt: Attempt) -> bool:
        return self.asked.logprob_threshold is not None and attempt.logprob < self.asked.logprob_threshold

    def is_repetitive(self, attempt: Attempt) -> bool:
        threshold = self.asked.compression_ratio_threshold
        return threshold is not None and attempt.compression_ratio > threshold

    def is_sound(self, attempt: Attempt) -> bool:
        return not (self.is_unlikely(attempt) or self.is_repetitive(attempt))

    def lacks_speech(self, window: Window) -> bool:
        threshold = self.asked.no_speech_threshold
        return threshold is not None and window.no_speech > threshold and not window.settled

    def _spell(self, tokens: Sequence[int]) -> str:
        if self.tokenizer is None:
            return ""
        words = [token for token in tokens if token < self.settings["first_timestamp"]]
        return str(self.tokenizer.decode(words, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _request(self, window: Window, turn: int, group: object) -> Request:
        """Its noise follows from its place in its clip, so a clip draws the same whatever it came with."""
        seed = int(np.random.SeedSequence([self.asked.seed, window.start, turn]).generate_state(1)[0])
        sampling = Sampling(self.asked.temperatures[turn], seed=seed, stop_tokens=[self.settings["end"]], logprobs=0)
        positions, text = self.settings["positions"], window.prompt + [pick.token for pick in window.settled]
        source = Source(window.features, self.settings, prompt_length=len(window.prompt), timestamps=window.timestamps)
        limit = min(positions - len(text), self.asked.max_new_tokens or positions, window.limit or positions)
        return Request(text, sampling, limit, source, group=group)

    def _next_logits(self, features: Sequence[Features], prompts: list[list[int]]) -> NDArray[np.float32]:
        return last_logits(self.session, [Source(each, self.settings) for each in features], prompts, 1)[:, 0]


def timed_words(spans: Sequence[Span], picks: Sequence[Pick], times: Sequence[float]) -> list[Word]:
    """A word's probability is the mean of its tokens'."""
    odds = [math.exp(pick.logprob or 0.0) for pick in picks]
    return [Word(text.strip(), times[start], times[end], fmean(odds[start:end])) for text, start, end in spans]


def _softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    odds: NDArray[np.float32] = np.exp(logits - logits.max())
    return odds / np.float32(odds.sum())
