"""Compares a compiled model with PyTorch, layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.session import Session

FLOAT32_LIMIT = 1e-4


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def relative_error(out: NDArray[Any], expected: NDArray[Any]) -> float:
    out, expected = out.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(out - expected) / np.linalg.norm(expected))


def compare(
    session: Session,
    tokens: list[int],
    stepwise: int,
    exact: Mapping[str, NDArray[Any]],
    rounded: Mapping[str, NDArray[Any]] | None,
) -> list[Comparison]:
    """Each layer over the prefilled tokens, then the logits of prefill and of decode.

    `exact` holds PyTorch's results in float32, by layer and under "logits"; `rounded` those in a 16-bit model's type.
    """
    chunks: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def observe(layer: str, result: NDArray[Any]) -> None:
        if layer in exact and result.ndim == 3 and result.shape[2:] == exact[layer].shape[1:]:
            chunks[layer].append(result[0])

    (logits,), cut = session.logits([tokens], stepwise, observe), len(tokens) - stepwise
    layers = {layer: np.concatenate(parts) for layer, parts in chunks.items()}
    cases = [(layer, layer, result, slice(cut)) for layer, result in layers.items() if len(result) == cut]
    cases += [("prefill logits", "logits", logits, slice(cut)), ("decode logits", "logits", logits, slice(cut, None))]
    return [
        Comparison(
            name,
            relative_error(result[rows], exact[key][rows]),
            2 * relative_error(rounded[key][rows], exact[key][rows]) if rounded else FLOAT32_LIMIT,
        )
        for name, key, result, rows in cases
    ]
