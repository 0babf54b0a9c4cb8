"""Two rules of a model's own code that the host follows without torch. A compile checks both against that code."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Run = tuple[int, int, int, Sequence[int]]  # its first place, its rows and columns of tokens, and each moment's time


def rope_shift(length: int, runs: Sequence[Run]) -> tuple[NDArray[np.int32], int]:
    """Multimodal RoPE: each token's time, row and column less its place, and that shift for all text after the runs.

    All three count from where a run starts, and text goes on past the greatest. An image is one moment.
    """
    shift, now, end = np.zeros((length, 3), np.int32), 0, 0
    for start, rows, columns, times in sorted(runs):
        own = np.stack(np.meshgrid(times, range(rows), range(columns), indexing="ij"), -1).reshape(-1, 3)
        shift[end:start], end = now, start + len(own)
        shift[start:end] = now + own - np.arange(len(own))[:, None]
        now += int(own.max()) + 1 - len(own)
    shift[end:] = now
    return shift, now


def video_runs(places: NDArray[Any], rows: int, columns: int, seconds: float, rate: float) -> list[Run]:
    """Moments that are `seconds` apart. If text stands between them, such as a timestamp, each is a run of its own."""
    starts = places[:: rows * columns].tolist()
    if places[-1] - places[0] >= len(places):
        return [(start, rows, columns, [0]) for start in starts]
    step = np.float32(rate) * np.float32(seconds) if rate else 1
    return [(starts[0], rows, columns, (np.arange(len(starts), dtype=np.float32) * step).astype(int).tolist())]


class Mosaic:
    """The rows of an image that was cut at "any resolution": a thumbnail's, then those of a grid of tiles.

    The grid's are read line by line, without the padding around the image, and each line ends in a newline row.
    """

    def __init__(self, size: Sequence[int], settings: Mapping[str, Any], tiled: bool = True) -> None:
        """`size` is the image's height and width. One that is not `tiled` has only its thumbnail."""
        from transformers.image_processing_utils import select_best_resolution  # slow to import

        self.side = side = math.isqrt(settings["tile_rows"])
        best = select_best_resolution(size, settings["resolutions"]) if tiled else (0, 0)
        self.grid = rows, columns = [length // settings["tile_size"] for length in best]
        self.tiles, self.margins = 1 + rows * columns, [0, 0]
        if tiled:
            axis = int(size[1] / size[0] <= columns / rows)
            covered = int(round(size[axis] * (self.grid[1 - axis] * side / size[1 - axis]), 7))
            self.margins[axis] = (self.grid[axis] * side - covered) // 2
        self.shape = [count * side - 2 * margin for count, margin in zip(self.grid, self.margins, strict=True)]
        if (most := settings["max_tiles"]) and (ratio := math.sqrt(math.prod(self.shape) / (most * side**2))) > 1.1:
            self.shape = [int(length // ratio) for length in self.shape]
        self.length = side**2 + (self.shape[0] * (self.shape[1] + 1) if tiled else 1)

    def join(self, tiles: NDArray[Any]) -> NDArray[Any]:
        """tiles[tiles, rows + 1, width], where the last row of each is the newline."""
        if len(tiles) == 1:
            return np.asarray(tiles[0])
        (rows, columns), side, width = self.grid, self.side, tiles.shape[2]
        grid = tiles[1:, :-1].reshape(rows, columns, side, side, width).swapaxes(1, 2).reshape(rows * side, -1, width)
        for axis, (margin, length) in enumerate(zip(self.margins, self.shape, strict=True)):
            grid = _resized(grid.take(np.arange(margin, grid.shape[axis] - margin), axis), axis, length)
        newlines = np.broadcast_to(tiles[0, -1], (len(grid), 1, width))
        lines = np.concatenate([grid.astype(tiles.dtype), newlines], 1)
        return np.concatenate([tiles[0, :-1], lines.reshape(-1, width)])


def _resized(x: NDArray[Any], axis: int, length: int) -> NDArray[Any]:
    """By linear interpolation between the centres of its elements."""
    if (old := x.shape[axis]) == length:
        return x
    exact = ((np.arange(length) + 0.5) * old / length - 0.5).clip(0)
    below, share = exact.astype(int), (exact % 1).astype(np.float32).reshape(-1, *[1] * (x.ndim - 1 - axis))
    low, high = (x.take(index, axis).astype(np.float32) for index in (below, np.minimum(below + 1, old - 1)))
    return np.asarray(low + (high - low) * share)
