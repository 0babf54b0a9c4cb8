"""`generate`'s settings, checked before any work starts. docs/generation.md explains each."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

from edgellm.base.options import check_flag, check_integer
from edgellm.errors import EdgeLLMError
from edgellm.runtime.sampling import Sampling
from edgellm.tasks.responses.structure import STRUCTURE, Structure

_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("seed", "min_new_tokens", "logprobs"),
)
SETTINGS = (
    *_SAMPLING,
    *("max_new_tokens", "min_length", "logit_bias", "suppress_tokens", "begin_suppress_tokens", "stop", "stop_tokens"),
    *("raw", "chat_template_kwargs", "skip_special_tokens", "prefix_cache", "speculate", "split_special_tokens"),
    *STRUCTURE,
    "adapter",
)


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_new_tokens: int | None
    min_length: int
    stop: list[str]
    raw: bool
    chat_template_kwargs: Mapping[str, Any] | None
    skip_special_tokens: bool
    prefix_cache: bool
    speculate: int | None
    split_special_tokens: bool
    structure: Structure

    @classmethod
    def of(cls, given: Mapping[str, Any], vocabulary: int, drafts: int = 0) -> Settings:
        """`given` holds only names in SETTINGS. None stands for a setting's default. `drafts` is the compile's."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in given.keys() & {"max_new_tokens", "min_length"}:
            check_integer(name, given[name], 0, 2**63)
        for name in given.keys() & {"skip_special_tokens", "prefix_cache", "split_special_tokens"}:
            check_flag(name, given[name])
        if given.get("speculate") and not drafts:
            raise EdgeLLMError("The model has no drafter. Compile it with draft or speculate, or leave speculate out.")
        check_integer("speculate", given.get("speculate", 0), 0, drafts)
        stop, stop_tokens = _several(given.get("stop", ())), _several(given.get("stop_tokens", ()))
        if wrong := [token for token in stop_tokens if not isinstance(token, SupportsIndex | None)]:
            raise EdgeLLMError(f"stop_tokens takes token ids, not {wrong[0]!r}. For text, use stop.")
        if not all(isinstance(text, str) and text for text in stop):
            raise EdgeLLMError("stop takes strings that are not empty. For ids, use stop_tokens.")
        bias = given.get("logit_bias", {})
        if not isinstance(bias, Mapping):
            raise EdgeLLMError(f"logit_bias must be a dict from token ids to numbers, not {bias!r}.")

        def ids(name: str, tokens: Iterable[Any]) -> list[int]:
            return [_token(name, token, vocabulary) for token in tokens]

        banned, not_first = (
            ids(name, _several(given.get(name, ()))) for name in ("suppress_tokens", "begin_suppress_tokens")
        )
        sampling = Sampling(
            **{name: given[name] for name in given.keys() & _SAMPLING},
            logit_bias=dict(zip(ids("logit_bias", bias), bias.values(), strict=True))
            | dict.fromkeys(banned, -math.inf),
            begin_suppress_tokens=not_first,
            stop_tokens={int(token) for token in stop_tokens if token is not None and 0 <= int(token) < vocabulary},
        )
        return cls(
            sampling,
            given.get("max_new_tokens"),
            given.get("min_length", 0),
            stop,
            bool(given.get("raw")),
            given.get("chat_template_kwargs"),
            given.get("skip_special_tokens", True),
            given.get("prefix_cache", True),
            given.get("speculate"),
            given.get("split_special_tokens", False),
            Structure.of(given),
        )

    def sampling_of(self, index: int, prompt_length: int) -> Sampling:
        """For the prompt at `index` in a call."""
        least = min(max(self.sampling.min_new_tokens, self.min_length - prompt_length), 2**30)
        return replace(self.sampling, index=index, min_new_tokens=least)

    def limit(self, room: int) -> tuple[int, str]:
        """The most new tokens where the context has `room` for so many, and the stop reason on reaching them."""
        if self.max_new_tokens is not None and self.max_new_tokens <= room:
            return self.max_new_tokens, "max_new_tokens"
        return room, "context"


def _several(value: Any) -> list[Any]:
    """For a setting that takes one thing or a list of them."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _token(setting: str, token: Any, vocabulary: int) -> int:
    """JSON writes an id that is a key as a string."""
    try:
        number = int(token) if isinstance(token, str) else operator.index(token)
    except (TypeError, ValueError):
        raise EdgeLLMError(f"{setting} takes token ids, not {token!r}.") from None
    check_integer(f"A token id in {setting}", number, 0, vocabulary - 1)
    return number
