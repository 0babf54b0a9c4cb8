"""When each token was said, by dynamic time warping over the weights of Whisper's alignment heads."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


def first_positions(weights: NDArray[np.float32], filter_width: int) -> NDArray[np.int64]:
    """For weights[tokens, heads, positions], the position at which attention reaches each token's row.

    The steps are transformers': standardise over the tokens, take a running median over time, and average the heads.
    """
    total = np.zeros(weights[:, 0].shape)
    for head in weights.transpose(1, 0, 2):
        scores = (head - head.mean(0)) / np.maximum(head.std(0), np.finfo(np.float32).tiny)
        total += _median_filter(scores, filter_width)
    return _warp(-total)


def _median_filter(rows: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    if rows.shape[1] <= (half := width // 2):
        return rows
    return np.sort(sliding_window_view(np.pad(rows, ((0, 0), (half, half)), "reflect"), width, 1))[..., half]


def _warp(costs: NDArray[np.float64]) -> NDArray[np.int64]:
    """The column at which the cheapest path from corner to corner enters each row. It moves right, down or both.

    Within a row a path only moves right, so a running minimum over prefix sums does the whole row at once.
    """
    sums = costs.cumsum(1)
    best, entries, diagonals = sums[0], [], []
    for row, summed in zip(costs[1:], sums[1:], strict=True):
        before = np.concatenate([[np.inf], best[:-1]])
        diagonals.append(before < best)
        entries.append(np.minimum(before, best) - (summed - row))
        best = summed + np.minimum.accumulate(entries[-1])
    found, column = np.zeros(len(costs), np.int64), costs.shape[1] - 1
    for row in range(len(costs) - 1, 0, -1):
        found[row] = entered = int(entries[row - 1][: column + 1].argmin())
        column = entered - int(diagonals[row - 1][entered])
    return found
