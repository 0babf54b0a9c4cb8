"""The parts of a prompt's images, for a tower that takes one tile at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.errors import EdgeLLMError
from edgellm.generation.image_layout import Mosaic
from edgellm.generation.image_processor import Processed
from edgellm.runtime.machine import Machine
from edgellm.tasks.tower import Part, digest_of, run_tower

Settings = Mapping[str, Any]  # as `frontend/families/vision/probe.py` makes them
Tile = Mapping[str, NDArray[Any]]


def tile_parts(processed: Processed, settings: Settings) -> list[Part]:
    """A tile that is partly padding has fewer rows: as many as the next run of image tokens."""
    arrays = {name: processed.array(name) for name in settings["arrays"]}
    arrays = {f"tile_{name}": x.reshape(-1, *x.shape[settings["tile_axes"] :]) for name, x in arrays.items()}
    tiles = [dict(zip(arrays, own, strict=True)) for own in zip(*arrays.values(), strict=True)]
    lengths = [settings["tile_rows"]] * len(tiles)
    if settings["drops_rows"]:
        edges = np.flatnonzero(np.diff(np.r_[0, np.equal(processed.tokens, settings["image_token"]), 0]))
        lengths = np.diff(edges)[::2].tolist() if len(edges) == 2 * len(tiles) else lengths
    return [tile_part(tile, length, settings) for tile, length in zip(tiles, lengths, strict=True)]


def tile_part(tile: Tile, length: int, settings: Settings) -> Part:
    return Part(digest_of(*tile.values()), length, partial(_encode, tile, length, settings))


def mosaic_parts(processed: Processed, settings: Settings) -> list[Part]:
    """A processor that gives `batch_num_images` cuts an image only if it is alone."""
    sizes, parts = processed.array("image_sizes").tolist(), []
    for pixels, size in zip(processed.array("pixel_values"), sizes, strict=True):
        mosaic = Mosaic(size, settings, len(sizes) == 1 or "batch_num_images" not in processed.outputs)
        tiles = pixels[: mosaic.tiles]
        parts.append(Part(digest_of(tiles, np.array(size)), mosaic.length, partial(_join, mosaic, tiles, settings)))
    return parts


def _encode(tile: Tile, length: int, settings: Settings, machine: Machine) -> NDArray[Any]:
    rows = _run(machine, tile, settings["tile_rows"])
    rows = rows[rows[:, -1] != 0, :-1] if settings["drops_rows"] else rows
    if len(rows) != length:
        raise EdgeLLMError(f"The vision tower gave {len(rows)} rows where the processor left room for {length}.")
    return rows


def _join(mosaic: Mosaic, tiles: NDArray[Any], settings: Settings, machine: Machine) -> NDArray[Any]:
    return mosaic.join(np.stack([_run(machine, {"tile_pixel_values": x}, settings["tile_rows"] + 1) for x in tiles]))


def _run(machine: Machine, tile: Tile, rows: int) -> NDArray[Any]:
    for value in machine.programs["tower"].inputs:
        if value.role == "input" and tile[value.name].size != value.type.numel:
            raise EdgeLLMError(f"The processor gave a tile of shape {tile[value.name].shape}, unlike the tower's.")
    return run_tower(machine, tile, {}, rows)
