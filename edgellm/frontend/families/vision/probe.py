"""Learns how a model takes images, by running its processor on a few. The result is the manifest's task.

Its "layout" is one of:

patches   any number of patches, with their grid beside them. The tower takes one image at a time
pixels    an image of any size, whole. The tower takes its patches too
tiles     crops of one fixed shape, which the tower takes one at a time
mosaic    tiles whose rows are then joined as `Mosaic` does

Wherever the host will follow a rule of its own, that rule is compared here with the model's code.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from edgellm.base.options import DEFAULT_IMAGE_TOKENS, MAX_ASPECT
from edgellm.errors import EdgeLLMError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.vision_settings import PUBLISHED, bad_settings, describe_processor
from edgellm.frontend.hf.vision_step import feature_owner
from edgellm.frontend.source import Source
from edgellm.generation.image_layout import Mosaic, rope_shift
from edgellm.generation.image_processor import RAW_PIXELS, Processed, Processor, image_processor

_TEXT = ("input_ids", "attention_mask", "labels")
_GRID = {"pixel_values": 2, "image_grid_thw": 2}
_SIZES = ((90, 60), (500, 1100))  # an image that no processor cuts, and one that most do


def probe(source: Source) -> tuple[dict[str, Any], list[Processed]]:
    """The settings, and the processor's results. A model that compiles from its config alone has none of those."""
    model, config, vision = source.model, source.model.config, getattr(source.model.config, "vision_config", None)
    owner, description = feature_owner(model), describe_processor(config, source.folder)
    if not isinstance(token := getattr(config, "image_token_id", None), int):
        raise UnsupportedError("no image_token_id that stands for an image's rows")
    settings: dict[str, Any] = {"kind": "images", "processor": description, "image_token": token}
    probes = [] if config.model_type in PUBLISHED else _run(description, source.tokenizer(), token)
    settings |= _inputs(model, probes) if probes else {"arrays": _GRID, "by_token": []}
    if "image_grid_thw" in settings["arrays"]:
        settings |= _patches(source, settings)
    elif hasattr(owner, "pack_image_features"):
        settings |= _mosaic(config, owner)
    elif "image_sizes" in settings["arrays"] and getattr(vision, "model_type", "") == "pixtral":
        merge, size = getattr(config, "spatial_merge_size", 1), config.vision_config.patch_size
        settings |= {"layout": "pixels", "patch_size": size, "merge_size": merge, "patch_values": 3 * size**2}
        settings |= {"max_tokens": _max_tokens(source), "window_side": 0}
        if any((each.array("image_sizes") % (merge * size)).any() for each in probes):
            raise UnsupportedError("a processor that does not scale images to whole tokens")
    else:
        settings |= _tiles(probes, settings["arrays"])
    if "max_tokens" not in settings and source.options.max_image_tokens:
        raise EdgeLLMError(
            f"max_image_tokens does not go with {config.model_type}, whose processor decides how many tiles an image "
            "becomes. Leave it out, and set the size in preprocessor_config.json."
        )
    settings["multimodal_rope"] = hasattr(owner, "get_rope_index")
    if settings["multimodal_rope"]:
        _check_positions(owner, settings, probes)
    return settings, probes


def _run(description: dict[str, Any], tokenizer: Any, token: int) -> list[Processed]:
    if tokenizer is None:
        raise UnsupportedError("no tokenizer, which its processor needs")
    with _refusing("a processor that fails"):
        processor = Processor(description, tokenizer)
        probes = [processor.alone([Image.new("RGB", size, "teal")]) for size in _SIZES]
        stock = [each.array("input_ids")[0].tolist() for each in probes]
    if stock != [each.tokens for each in probes]:
        raise UnsupportedError("a processor that makes tokens of its own")
    if not all(token in each.tokens for each in probes):
        raise UnsupportedError("a processor or a chat template that gives no image token")
    return probes


def _inputs(model: Any, probes: list[Processed]) -> dict[str, Any]:
    """Of the processor's results that the model takes: those with a value for each token, and the ranks of the rest."""
    functions = (model.forward, model.base_model.forward, feature_owner(model).get_image_features)
    taken = {name for function in functions for name in inspect.signature(function).parameters}
    names = [name for name, value in probes[0].outputs.items() if name in taken and value is not None]
    with _refusing("a processor that gives images of several shapes"):
        shapes = {name: [each.array(name).shape for each in probes] for name in names if name not in _TEXT}
    by_token = [name for name, own in shapes.items() if own == [(1, len(each.tokens)) for each in probes]]
    return {"arrays": {name: len(own[0]) for name, own in shapes.items() if name not in by_token}, "by_token": by_token}


def _max_tokens(source: Source) -> int:
    return min(source.options.max_image_tokens or DEFAULT_IMAGE_TOKENS, source.context)


def _patches(source: Source, settings: dict[str, Any]) -> dict[str, Any]:
    if others := settings["arrays"].keys() - _GRID.keys():
        raise UnsupportedError(f"a tower that takes {min(others)}")
    vision = source.model.config.vision_config
    if not hasattr(stock := image_processor(settings["processor"]), "patch_size"):
        raise UnsupportedError("a processor that states no patch_size")
    try:
        size, merge = stock.patch_size, getattr(stock, "merge_size", 1)
        for key, own in {"patch_size": size, "spatial_merge_size": merge}.items():
            if getattr(vision, key, own) != own:
                raise ValueError(f"{key} is {own}, and config.json has {getattr(vision, key)}")
        with np.errstate(all="raise"):
            shape = np.shape(stock([Image.new("RGB", (2 * size * merge,) * 2, "teal")])["pixel_values"])
        bounds = settings["processor"]["image_settings"].get("size") or {}
        most = bounds["longest_edge"] // (size * merge) ** 2 if bounds.get("shortest_edge") else math.inf
    except Exception as error:  # a processor may raise anything
        raise bad_settings(source.folder, first_line(error)) from error
    if len(shape) != 2:
        raise UnsupportedError("a processor that does not flatten its patches")
    max_tokens = max(int(min(_max_tokens(source), most)), 1)
    window = getattr(vision, "window_size", 0)
    side = window // merge // size if isinstance(window, int) else 0
    # Rounding its sides to whole tokens makes an image at most twice as thin.
    grids = ((n, min(max_tokens // n, 2 * MAX_ASPECT * n)) for n in range(1, math.isqrt(max_tokens) + 1))
    windows = max(math.ceil(rows / side) * math.ceil(columns / side) for rows, columns in grids) if side else 0
    layout = {"layout": "patches", "patch_size": size, "merge_size": merge, "patch_values": shape[1]}
    return layout | {"max_tokens": max_tokens, "window_side": side, "max_windows": windows}


def normalisation(settings: dict[str, Any]) -> NDArray[np.float32] | None:
    """The factor and the offset that the processor gives each value of a patch, if that is all it does after cutting.

    The tower then applies them, since they are a third of the processor's time.
    """
    stock, side = image_processor(settings["processor"]), 2 * settings["patch_size"] * settings["merge_size"]
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))
    images = Image.new("RGB", noise.size, "black"), Image.new("RGB", noise.size, "white"), noise
    black, white, normalised = (np.asarray(stock([image])["pixel_values"], np.float64) for image in images)
    both = np.stack([(white[0] - black[0]) / 255, black[0]]).astype(np.float32)
    raw = np.asarray(stock([noise], **RAW_PIXELS)["pixel_values"])
    return both if np.allclose(raw * both[0] + both[1], normalised, rtol=0, atol=1e-6) else None


def _tiles(probes: list[Processed], arrays: dict[str, int]) -> dict[str, Any]:
    """The first `tile_axes` of every array count tiles."""
    if not arrays:
        raise UnsupportedError("a processor that gives nothing that the model takes")
    pixels = max(arrays, key=lambda name: probes[0].array(name).size)
    axes = 2 if arrays[pixels] == 5 else 1
    for name in arrays:
        shapes = [each.array(name).shape for each in probes]
        if [shape[:axes] for shape in shapes] != [each.array(pixels).shape[:axes] for each in probes]:
            raise UnsupportedError(f"a tower that takes {name}, which is not given for each tile")
        if len({shape[axes:] for shape in shapes}) > 1:
            raise UnsupportedError(f"a tower that takes {name} in any size")
    return {"layout": "tiles", "tile_axes": axes}


def _mosaic(config: Any, owner: Any) -> dict[str, Any]:
    vision, limit = config.vision_config, getattr(config, "vision_aspect_ratio", "0")
    with _refusing("its own way to join tiles"):
        settings = {"resolutions": config.image_grid_pinpoints, "tile_size": vision.image_size}
        settings |= {"tile_rows": (vision.image_size // vision.patch_size) ** 2}
        settings |= {"max_tiles": int(limit.removeprefix("anyres_max_"))}
        given = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": limit}
        for size in (*_SIZES, (3001, 2000), (700, 5000)):
            mosaic = Mosaic(size, settings)
            tiles = np.random.default_rng(0).random((mosaic.tiles, settings["tile_rows"] + 1, 2), np.float32)
            given |= {"image_features": [torch.tensor(tiles[:, :-1])], "image_newline": torch.tensor(tiles[0, -1])}
            (stock,), _ = call(owner.pack_image_features, given | {"image_sizes": [size]})
            if len(stock) != mosaic.length or not np.allclose(mosaic.join(tiles), stock.numpy(), atol=1e-4):
                raise ValueError("it differs from LLaVA-NeXT's")
    return settings | {"layout": "mosaic", "tile_axes": 2}


def _check_positions(owner: Any, settings: dict[str, Any], probes: list[Processed]) -> None:
    """On the prompts of all the probes, one after another."""
    with _refusing("its own way to number an image's tokens"):
        if settings["layout"] != "patches":
            raise ValueError("it has no grid of patches")
        if not probes:
            return
        ids = torch.tensor([[token for each in probes for token in each.tokens]])
        grids = np.concatenate([each.array("image_grid_thw") for each in probes])
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "image_grid_thw": torch.tensor(grids)}
        for name in settings["by_token"]:
            given[name] = torch.tensor(np.concatenate([each.by_token(name) for each in probes]))[None].long()
        stock, _ = call(owner.get_rope_index, given)
        images, offset = [], 0
        for each, (rows, columns) in zip(probes, grids[:, 1:] // settings["merge_size"], strict=True):
            images.append((offset + each.tokens.index(settings["image_token"]), rows, columns, [0]))
            offset += len(each.tokens)
        if not np.array_equal(rope_shift(offset, images)[0].T + np.arange(offset), stock[:, 0]):
            raise ValueError("it is not by time, row and column")


def call(function: Callable[..., Any], given: dict[str, Any]) -> Any:
    """With those of `given` that it takes."""
    return function(**{name: value for name, value in given.items() if name in inspect.signature(function).parameters})


@contextmanager
def _refusing(cause: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's code may raise anything
        raise UnsupportedError(f"{cause} ({first_line(error)})") from error
