"""Traces a model's own `get_image_features` as a program on one image or tile.

All that depends on an image's shape is among the program's inputs. Its result has a row for each token.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from edgellm.errors import UnsupportedError
from edgellm.frontend.export import decomposed, export, refusing, tracing
from edgellm.frontend.families.vision.probe import normalisation, probe
from edgellm.frontend.families.vision.video import probe_video
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.naflex import traceable_grids
from edgellm.frontend.hf.vision_hooks import PatchHooks, TileHooks
from edgellm.frontend.hf.vision_step import check_merge, feature_owner, image_features, unusable
from edgellm.frontend.source import Source
from edgellm.frontend.trace import to_graph, trace
from edgellm.generation.image_processor import Processed
from edgellm.ir import Graph, Module, Node, Range
from edgellm.ir.graph import ancestors


class PatchTower(nn.Module):
    """One image -> [tokens, width], in the prompt's order. Zeros pad each input along its first axis.

    patches[tokens, merged, values]        the `merged` patches that become each token
    patch_positions[tokens, merged, 2]     the row and column of each patch
    patch_count[1]                         how many are real
    patch_grid[1, 3]                       their number in time, height and width

    With window attention:
    window_patches[windows, most]          the patches in each window
    window_lengths[windows]                how many it has: those at the image's edges have fewer
    window_slots[tokens, merged]           where each patch lies in `window_patches`

    With a learned table of positions:
    taps, tap_weights[tokens, merged, 4]   the entries that each patch blends
    """

    def __init__(self, model: Any, settings: dict[str, Any]) -> None:
        """`model` is the whole model, so that paths and weights are named as in its decoder."""
        super().__init__()
        self.model, self.found = model, settings.update
        both = normalisation(settings) if settings["layout"] == "patches" else None
        settings["raw_pixels"] = both is not None
        self.settings, self.normalisation = dict(settings), [] if both is None else both.tolist()

    def forward(
        self,
        patches: Tensor,
        patch_positions: Tensor,
        patch_count: Tensor,
        patch_grid: Tensor,
        taps: Tensor,
        tap_weights: Tensor,
        window_patches: Tensor | None = None,
        window_lengths: Tensor | None = None,
        window_slots: Tensor | None = None,
    ) -> Tensor:
        settings, tokens = self.settings, patches.shape[0]
        windows = [] if window_patches is None else [window_patches, window_lengths, window_slots]
        hooks = PatchHooks(
            self.model, settings, grid := patch_grid.long(), patch_positions, patch_count, (taps, tap_weights), windows
        )
        if self.normalisation:
            patches = patches * torch.tensor(self.normalisation[0]) + torch.tensor(self.normalisation[1])
        given: dict[str, Any] = {"pixel_values": patches.flatten(0, 1), "image_grid_thw": grid}
        if settings["layout"] == "pixels":  # an image that is one token wide, whose patches get their true positions
            merge, size = settings["merge_size"], settings["patch_size"]
            strip = patches.view(tokens * merge, merge, 3, size, size).permute(2, 0, 3, 1, 4)
            strip = strip.reshape(1, 3, tokens * merge * size, merge * size)
            given = {"pixel_values": strip, "image_sizes": [strip.shape[2:]]}
        with hooks.installed():
            rows, structure = image_features(self.model, given)
        if hooks.kept or rows.shape[0] != tokens:
            raise UnsupportedError("a tower that does not give a row for each block of patches")
        self.found(features=structure, table_side=hooks.table_side, window_side=hooks.window_side)
        self.found(mixes_frames=hooks.mixes_frames)
        return rows


class TileTower(nn.Module):
    """The processor's arrays for one tile -> [rows, width].

    If the model drops the rows of a tile's padding, one more column says which it keeps. A mosaic's last row is its
    newline.
    """

    def __init__(self, model: Any, settings: dict[str, Any], types: Mapping[str, torch.dtype]) -> None:
        super().__init__()
        self.model, self.found, self.types = model, settings.update, types
        self.mosaic = settings["layout"] == "mosaic"
        buffers = ((module, *each) for module in model.modules() for each in module.named_buffers(recurse=False))
        self.complex = [(module, name, torch.view_as_real(x).tolist()) for module, name, x in buffers if x.is_complex()]

    def forward(self, tile: Mapping[str, Tensor]) -> Tensor:
        hooks, given = TileHooks(self.model), dict[str, Any]()
        given |= {name: array.to(self.types[name]) for name, array in tile.items()}
        with hooks.installed(), traceable_grids(self.model), ExitStack() as stack:
            for module, name, pairs in self.complex:  # a weight cannot be complex, but a traced value can
                table = {name: torch.view_as_complex(torch.tensor(pairs))}
                stack.enter_context(mock.patch.dict(compat.tensor_table(module, name), table))
            if self.mosaic:
                given["image_sizes"] = unusable(next(iter(tile.values())), (1, 2), "a tower that reads image_sizes")
                stack.enter_context(compat.patch(feature_owner(self.model), "pack_image_features", _unjoined))
                stack.enter_context(compat.patch_functions(hooks.files, {"image_size_to_num_patches": _one}))
            rows, structure = image_features(self.model, given)
        if [mask.shape[0] for mask in hooks.kept] not in ([], [rows.shape[0]]):
            raise UnsupportedError("a tower that drops patches")
        self.found(features=structure, drops_rows=bool(hooks.kept))
        return torch.cat([rows, *(mask[:, None].to(rows.dtype) for mask in hooks.kept)], 1)


def _unjoined(features: list[Tensor], *_: Any, image_newline: Tensor, **__: Any) -> tuple[list[Tensor], None]:
    return [torch.cat([features[0][0], image_newline[None].to(features[0].dtype)])], None


def _one(**_: Any) -> int:
    return 1


def trace_with_tower(source: Source) -> Module:
    """The decoder and the graph "tower". It fills in `source.images`."""
    with refusing(source.model, refusal):
        settings, probes = probe(source)
    tower = (_trace_patches if "max_tokens" in settings else _trace_tiles)(source, settings, probes)
    source.images = settings
    module = trace(source)
    with refusing(source.model, refusal):
        masks = check_merge(module["decoder"])
        settings["block_types"] = _block_types(module["decoder"], settings)
    settings["by_token"] = [name for name in settings["by_token"] if f"image_{name}" in module.inputs("input")]
    settings["video"] = probe_video(source, settings, probes, masks)
    source.tower_weights = {value.name for value in tower.inputs} - module.inputs("weight").keys()
    module.graphs["tower"] = tower
    return module


def _block_types(decoder: Graph, settings: Mapping[str, Any]) -> list[str]:
    """The input whose runs of equal values are the blocks of tokens that see each other, if there are any."""
    masks = [mask for node in decoder.nodes if node.op == "causal_mask" for mask in node.inputs[1:]]
    read = {value.name for node in ancestors(masks) for value in node.inputs}
    types = [f"image_{name}" for name in settings["by_token"] if f"image_{name}" in read]
    if masks and (len(types) != 1 or "tokens" in read):
        raise UnsupportedError("blocks of tokens that no token type marks")
    if masks and any(value.role == "recurrent" for value in decoder.inputs):
        raise UnsupportedError("both recurrent state and attention that is bidirectional inside an image")
    return types


def _trace_patches(source: Source, settings: dict[str, Any], probes: list[Processed]) -> Graph:
    merged = settings["merge_size"] ** 2
    inputs: dict[str, tuple[str, tuple[int, ...], torch.dtype]] = {  # the first axis, the others, and the type
        "patches": ("image_tokens", (merged, settings["patch_values"]), torch.float32),
        "patch_positions": ("image_tokens", (merged, 2), torch.int32),
        "patch_count": ("", (), torch.int32),
        "patch_grid": ("", (3,), torch.int32),
        "taps": ("image_tokens", (merged, 4), torch.int32),
        "tap_weights": ("image_tokens", (merged, 4), torch.float32),
    }
    largest = {"image_tokens": settings["max_tokens"]}
    if side := settings["window_side"]:
        largest["windows"] = settings["max_windows"]
        inputs["window_patches"] = ("windows", (side**2 * merged,), torch.int32)
        inputs["window_lengths"] = ("windows", (), torch.int32)
        inputs["window_slots"] = ("image_tokens", (merged,), torch.int32)
    ranges = {axis: Range(1, most, most) for axis, most in largest.items() if most > 1}
    dims = {axis: torch.export.Dim(axis, min=1, max=bounds.max) for axis, bounds in ranges.items()}
    examples = {
        name: torch.zeros(min(largest.get(axis, 1), 3), *rest, dtype=dtype)
        for name, (axis, rest, dtype) in inputs.items()
    }
    shapes = {name: {0: dims[axis]} if axis in dims else None for name, (axis, _, _) in inputs.items()}
    with tracing(source.model, refusal):
        program = decomposed(export(PatchTower(source.model, settings), (), examples, shapes))
    axes = {name: [axis] for name, (axis, _, _) in inputs.items()}
    with refusing(source.model, refusal):
        graph = to_graph("tower", "vision", program, axes, ranges, source.constants, root="model.")
        if node := next(filter(_mixes_patches, graph.nodes), None):
            raise UnsupportedError(f"its own way to mix patches in {node.place}")
        for each in probes:
            sizes = each.array("image_grid_thw" if settings["layout"] == "patches" else "image_sizes")
            per_token = merged * (1 if settings["layout"] == "patches" else settings["patch_size"] ** 2)
            _check_count(each, settings, sizes.prod() // per_token)
    if not settings["window_side"]:
        graph.ranges.pop("windows", None)
    return graph


def _mixes_patches(node: Node) -> bool:
    """Whether padding could reach a real patch through it."""
    if not node.inputs or not node[0].dtype.is_float or node.op in ("index_select", "gather"):
        return False
    axes = node.attrs.get("axes", [node.attrs["axis"]] if "axis" in node.attrs else ())
    axes = {"conv": range(2, node[0].rank), "matmul": [-1], "sdpa": [1]}.get(node.op, axes)
    whole = node.op in ("slice", "cat") and node.output.shape == node[0].shape
    return not whole and any(not isinstance(node[0].shape[axis], int) for axis in axes)


def _trace_tiles(source: Source, settings: dict[str, Any], probes: list[Processed]) -> Graph:
    axes, mosaic = settings["tile_axes"], settings["layout"] == "mosaic"
    arrays = {name: probes[0].array(name) for name in (["pixel_values"] if mosaic else settings["arrays"])}
    floats = {name for name, array in arrays.items() if array.dtype.kind == "f"}
    types = {name: torch.bool if a.dtype == np.bool_ else torch.int64 for name, a in arrays.items()}
    types |= dict.fromkeys(floats, source.model.dtype)
    tile = {
        name: torch.zeros((1,) * axes + array.shape[axes:], dtype=torch.float32 if name in floats else torch.int32)
        for name, array in arrays.items()
    }
    with tracing(source.model, refusal):
        program = decomposed(export(TileTower(source.model, settings, types), (tile,), {}, None))
    with refusing(source.model, refusal):
        graph = to_graph("tower", "vision", program, {}, {}, source.constants, root="model.")
        rows = graph.outputs[0].dim(0) - mosaic
        if settings.setdefault("tile_rows", rows) != rows:
            raise UnsupportedError("its own way to join tiles")
        for each in () if mosaic or settings["drops_rows"] else probes:
            _check_count(each, settings, rows * math.prod(each.array(next(iter(arrays))).shape[:axes]))
    return graph


def _check_count(processed: Processed, settings: Mapping[str, Any], rows: int) -> None:
    if (count := processed.tokens.count(settings["image_token"])) != rows:
        raise UnsupportedError(f"a processor that leaves room for {count} rows where the tower gives {rows}")


def refusal(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"Cannot compile the vision tower: {type(model).__name__} has {cause.rstrip('.')}. docs/vision.md lists those "
        "that compile, and vision=False (--no-vision) compiles its text model."
    )
