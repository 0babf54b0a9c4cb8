"""The parts of a prompt's images, for a tower that takes any number of patches.

`frontend/families/vision/tower.py` describes that tower's inputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgellm.errors import EdgeLLMError
from edgellm.generation.image_processor import Processed
from edgellm.runtime.machine import Machine
from edgellm.tasks.tiles import Settings
from edgellm.tasks.tower import Part, digest_of, run_tower


def fitted_size(size: tuple[int, int], settings: Settings) -> tuple[int, int]:
    """The most whole tokens that the tower takes, in as near the same shape as may be."""
    side, most = _token_side(settings), settings["max_tokens"]
    shrink = math.sqrt(math.prod(size) / (most * side**2))
    counts = [max(1, math.floor(length / shrink / side)) for length in size]
    return min(counts[0], most) * side, min(counts[1], most) * side


def grids_of(processed: Processed, settings: Settings) -> list[tuple[int, int]]:
    """The rows and columns of tokens in each image."""
    if settings["layout"] == "pixels":
        grids, rests = np.divmod(processed.array("image_sizes"), _token_side(settings))
        if rests.any():
            raise EdgeLLMError("The processor did not scale an image to whole tokens. Check its patch_size.")
        return list(map(tuple, grids.tolist()))
    return list(map(tuple, (processed.array("image_grid_thw")[:, 1:] // settings["merge_size"]).tolist()))


def patch_parts(processed: Processed, images: Sequence[Image.Image], settings: Settings) -> list[Part]:
    pixels, merge, size = processed.array("pixel_values"), settings["merge_size"], settings["patch_size"]
    parts, start = [], 0
    for n, (rows, columns) in enumerate(grids_of(processed, settings)):
        if settings["layout"] == "pixels":
            own = pixels[n, :, : rows * merge * size, : columns * merge * size]
            own = own.reshape(3, rows, merge, size, columns, merge, size).transpose(1, 4, 2, 5, 0, 3, 6)
        else:
            own = pixels[start : (start := start + rows * columns * merge**2)]
        digest = digest_of(np.asarray(images[n]), np.array([rows, columns]))
        parts.append(patch_part(own, rows, columns, digest, settings))
    return parts


def patch_part(patches: NDArray[Any], rows: int, columns: int, digest: bytes, settings: Settings) -> Part:
    if (tokens := rows * columns) > settings["max_tokens"]:
        raise EdgeLLMError(f"The processor made {tokens:,} tokens of an image, past max_image_tokens. Crop it.")
    return Part(digest, tokens, partial(_encode, patches, rows, columns, settings))


def _encode(patches: NDArray[Any], rows: int, columns: int, settings: Settings, machine: Machine) -> NDArray[Any]:
    merge = settings["merge_size"]
    row, column, inner_row, inner_column = np.indices((rows, columns, merge, merge)).reshape(4, rows * columns, -1)
    positions = np.stack([row * merge + inner_row, column * merge + inner_column], -1)
    tokens = _bucket(rows * columns, settings["max_tokens"])
    by_token = {"patches": patches.reshape(rows * columns, merge**2, -1), "patch_positions": positions}
    inputs = {"patch_count": np.array([row.size]), "patch_grid": np.array([[1, rows * merge, columns * merge]])}
    sizes = {"image_tokens": tokens}
    if side := settings["window_side"]:
        members, lengths, by_token["window_slots"] = _windows(row // side * -(-columns // side) + column // side, side)
        # Most images need no more than the first count, which leaves one set of sizes for each bucket.
        usual = math.ceil(1.5 * tokens / side**2)
        sizes["windows"] = windows = min(usual * math.ceil(len(members) / usual), settings["max_windows"])
        inputs |= {"window_patches": _padded(members, windows), "window_lengths": _padded(lengths, windows).clip(1)}
    if side := settings["table_side"]:
        by_token["taps"], by_token["tap_weights"] = _taps(positions, side)
    inputs |= {name: _padded(array, tokens) for name, array in by_token.items()}
    return run_tower(machine, inputs, sizes, rows * columns)


def _bucket(tokens: int, most: int) -> int:
    """The tower runs at few sizes, since TensorRT prepares each anew: 16, 24, 32, 48, 64 and so on."""
    step = max(1 << (tokens - 1).bit_length() >> 2, 8)
    return min(max(math.ceil(tokens / step) * step, 16), most)


def _token_side(settings: Settings) -> int:
    return int(settings["patch_size"] * settings["merge_size"])


def _windows(window: NDArray[Any], side: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """From the window[tokens, merged] of each patch: each window's patches, their number, and each patch's slot."""
    lengths, order = np.bincount(window.flat), np.argsort(window, None, kind="stable")
    taken = np.arange(side**2 * window.shape[1]) < lengths[:, None]
    members, slots = np.zeros(taken.shape, int), np.empty_like(order)
    members[taken], slots[order] = order, np.flatnonzero(taken)
    return members, lengths, slots.reshape(window.shape)


def _taps(positions: NDArray[Any], side: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Bilinear interpolation in a square table whose corners lie on the image's."""
    exact = positions * (side - 1) / np.maximum(positions.max((0, 1)), 1)
    below, corners = np.floor(exact).astype(int), np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    entries = below[..., None, :] + corners
    return np.minimum(entries, side - 1) @ (side, 1), (1 - abs(exact[..., None, :] - entries)).prod(-1)


def _padded(array: NDArray[Any], length: int) -> NDArray[Any]:
    padded = np.zeros((length, *array.shape[1:]), np.float32 if array.dtype.kind == "f" else np.int32)
    padded[: len(array)] = array
    return padded
