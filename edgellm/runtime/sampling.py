"""Sampling settings, and their meaning in numpy. score.cu and pick.cu pick the same token on the GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgellm.base.options import MAX_LOGPROBS, check_integer
from edgellm.errors import EdgeLLMError
from edgellm.kernels.noise import scramble, uniform

NOT_FINITE = -1  # stands for a token where the logits held NaN or infinity
SMALLEST, LARGEST = 1e-30, 1e30  # scores stay finite in float32 when they are scaled or shifted by these


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    index: int = 0  # the place of this sequence among all that one call was given
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # minus infinity bans a token
    begin_suppress_tokens: Collection[int] = ()  # none of these is the first new token
    stop_tokens: Collection[int] = ()
    min_new_tokens: int = 0  # that come before any stop token
    logprobs: int | None = None  # how many of the likeliest tokens to report, beside the one picked

    def __post_init__(self) -> None:
        check_integer("top_k", self.top_k, 0, 2**31 - 1)
        check_integer("seed", self.seed, 0, 2**64 - 1)
        check_integer("min_new_tokens", self.min_new_tokens, 0, 2**30)
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        _check_number("temperature", self.temperature, lambda x: 0 <= x < math.inf, "0 or more")
        _check_number("repetition_penalty", self.repetition_penalty, lambda x: 0 < x < math.inf, "more than 0")
        for name in ("top_p", "min_p"):
            _check_number(name, getattr(self, name), lambda x: 0 <= x <= 1, "from 0 to 1")
        for name in ("presence_penalty", "frequency_penalty"):
            _check_number(name, getattr(self, name), lambda x: abs(x) <= 1e6, "from -1e6 to 1e6")
        for bias in self.logit_bias.values():
            _check_number("A logit_bias", bias, lambda x: x <= LARGEST, "finite or minus infinity")
        temperature = min(self.temperature, LARGEST) if self.temperature >= SMALLEST else 0.0
        object.__setattr__(self, "temperature", temperature)
        object.__setattr__(self, "repetition_penalty", min(max(self.repetition_penalty, SMALLEST), LARGEST))

    @property
    def key(self) -> int:
        """Of the noise. Each sequence of a call draws its own, whatever runs beside it."""
        return int(np.random.SeedSequence([self.seed, self.index]).generate_state(1)[0])

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.logit_bias or self.begin_suppress_tokens or self.min_new_tokens)


class Pick(NamedTuple):
    """A new token. Log-probabilities are those of the raw logits, before any setting applies."""

    token: int
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    codes: Sequence[int] = ()  # of a frame of speech, whose first is `token`


def _check_number(name: str, value: object, valid: Callable[[float], bool], wanted: str) -> None:
    if not isinstance(value, int | float) or not valid(value):
        raise EdgeLLMError(f"{name} must be a number, {wanted}, not {value!r}.")


def pick(
    logits: NDArray[Any],
    prompt: Sequence[int],
    new: Sequence[int],
    sampling: Sampling,
    position: int,
    allowed: NDArray[np.bool_] | None = None,
) -> Pick:
    """The token that follows `prompt` and `new`. The noise depends on its position, not on the draws before it."""
    logits = logits.astype(np.float32)
    with np.errstate(all="ignore"):
        scores = _adjusted(logits.copy(), prompt, new, sampling) if sampling.adjusts_logits else logits
        scores = scores if allowed is None else np.where(allowed, scores, scores - np.float32(np.inf))
        if not np.isfinite(scores.max()):
            return Pick(NOT_FINITE)
        token = _draw(scores, sampling, position) if sampling.temperature else int(scores.argmax())
    if sampling.logprobs is None:
        return Pick(token)
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    top = np.argsort(-logits, kind="stable")[: sampling.logprobs].tolist() if sampling.logprobs else []
    return Pick(token, float(logprobs[token]), [(each, float(logprobs[each])) for each in top])


def _adjusted(scores: NDArray[Any], prompt: Sequence[int], new: Sequence[int], sampling: Sampling) -> NDArray[Any]:
    """The repetition penalty counts the prompt, as in transformers. The other two do not, as in OpenAI's API."""
    scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
    seen, penalty = np.unique(np.array([*prompt, *new], int)), np.float32(sampling.repetition_penalty)
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    generated, counts = np.unique(np.array(new, int), return_counts=True)
    scores[generated] -= (counts * sampling.frequency_penalty + sampling.presence_penalty).astype(np.float32)
    if len(new) < sampling.min_new_tokens:
        scores[list(sampling.stop_tokens)] -= np.inf
    if not new:
        scores[list(sampling.begin_suppress_tokens)] -= np.inf
    return scores


def _draw(scores: NDArray[Any], sampling: Sampling, position: int) -> int:
    scores = (scores - scores.max()) / np.float32(sampling.temperature)
    ranked = np.sort(scores)[::-1]
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[: sampling.top_k][-1]]
    if sampling.top_p < 1:
        mass = np.cumsum(np.exp(ranked, dtype=np.float64))
        ranked = ranked[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]
    floor = max(ranked[-1], np.log(np.float32(sampling.min_p)))
    noise = -np.log(-np.log(uniform(scramble((sampling.key + position) % 2**32)[0], len(scores))))
    return int(np.where(scores >= floor, scores + noise, -np.inf).argmax())
