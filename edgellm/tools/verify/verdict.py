"""The result of a comparison with PyTorch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT32_LIMIT = 1e-4
TOKENS, DECODE_STEPS = 96, 24
Results = Mapping[str, NDArray[Any]]  # by layer, and under "logits"


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Cost:
    """Of quantizing, as means over the tokens."""

    kl_divergence: float  # of the bundle's prediction from the float model's, in nats
    top1_agreement: float  # the share at which both find the same token likeliest
    tokens: int


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison]  # any tower, each layer, then the logits of prefill and of decode
    checkpoint_fault: str
    cost: Cost | None = None

    @property
    def first_difference(self) -> str | None:
        """The tower and the logits decide whether there is one. The layers say where it starts."""
        if all(each.passed for each in self.comparisons if each.name == "tower" or each.name.endswith("logits")):
            return None
        return next(each.name for each in self.comparisons if not each.passed)

    @property
    def passed(self) -> bool:
        return not self.checkpoint_fault and not self.first_difference

    @property
    def message(self) -> str:
        if self.checkpoint_fault:
            return f"The checkpoint looks corrupt or untrained: in PyTorch itself, {self.checkpoint_fault}."
        if self.first_difference:
            return f"The bundle differs from PyTorch, first in {self.first_difference}."
        return "The bundle agrees with PyTorch."


def relative_error(out: NDArray[Any], expected: NDArray[Any]) -> float:
    out, expected = out.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(out - expected) / np.linalg.norm(expected))


def original_fault(exact: Results, text: list[int] | None) -> str:
    """What is wrong with the original's own results; empty if nothing is."""
    if broken := next((name for name, result in exact.items() if not np.isfinite(result).all()), None):
        return f"{broken} is not finite"
    if text is None or len(text) < DECODE_STEPS:
        return ""
    logits = exact["logits"][:-1]
    surprise = np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), text[1:]])
    return "it predicts plain English no better than chance" if surprise > 0.9 * math.log(logits.shape[1]) else ""
