"""What the host must know to feed a vision tower, read from a checkpoint's small files."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from edgellm.base.options import DEFAULT_IMAGE_TOKENS, MAX_ASPECT, Options
from edgellm.errors import CheckpointError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.files import read_json

TOWER = "model.visual."  # what the names of its weights start with
_BICUBIC = 3  # Pillow's number for it
_QWEN2 = {"min_pixels": 56**2, "max_pixels": 3584**2, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
_QWEN3 = {"min_pixels": 256**2, "max_pixels": 4096**2, "image_mean": 0.5, "image_std": 0.5}
# No trace shows how a processor cuts an image or numbers its tokens. These are the models that do so as `tasks` does,
# each with its makers' settings, for a checkpoint that lacks them.
PUBLISHED: dict[str, dict[str, Any]] = {
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
}


def has_tower(config: Any) -> bool:
    return config.model_type in PUBLISHED


def includes_tower(config: Any, options: Options) -> bool:
    """By default, a checkpoint that is also a plain language model is compiled as one."""
    asked = True if options.vision is None and options.max_image_tokens else options.vision
    if asked and not has_tower(config):
        raise UnsupportedError(
            f"A {config.model_type} model has no vision tower that edgellm compiles. Those of {', '.join(PUBLISHED)} "
            "do. Leave out vision, max_image_tokens and --image."
        )
    return has_tower(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING if asked is None else asked


def _layout(config: Any) -> dict[str, int]:
    """The side of a window is in tokens, and that of the learned table of positions in entries. 0 is none."""
    vision = config.vision_config
    return {
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
        "window_side": getattr(vision, "window_size", 0) // vision.spatial_merge_size // vision.patch_size,
        "table_side": math.isqrt(getattr(vision, "num_position_embeddings", 0)),
    }


def image_settings(config: Any, folder: Path | None, options: Options, context: int) -> dict[str, Any]:
    """The manifest's task; empty if the tower is left out. "max_tokens" is the most that one image becomes."""
    if not includes_tower(config, options):
        return {}
    max_tokens = min(options.max_image_tokens or DEFAULT_IMAGE_TOKENS, context)
    stored = _read(folder, "processor_config.json").get("image_processor") or _read(folder, "preprocessor_config.json")
    layout = _layout(config)
    try:
        size = stored.get("size") or {}
        edges = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
        found = {"resample": _BICUBIC, "rescale_factor": 1 / 255, **PUBLISHED[config.model_type]}
        for source in (size, edges, stored):
            found |= {key: value for key, value in source.items() if value is not None}
        for key in ("patch_size", "temporal_patch_size", "merge_size"):
            if found.get(key, layout[key]) != layout[key]:
                raise ValueError(f"{key} is {found[key]}, and config.json has {layout[key]}")
        token_pixels = (layout["patch_size"] * layout["merge_size"]) ** 2
        max_pixels = min(int(found["max_pixels"]), max_tokens * token_pixels)
        normalised = found.get("do_normalize", True)
        mean, std = _by_channel(found["image_mean"]), _by_channel(found["image_std"])
        if max_pixels <= 0 or found["resample"] not in range(6) or not all(std):
            raise ValueError("max_pixels, resample or image_std is out of range")
        max_tokens = max(max_pixels // token_pixels, 1)
        return layout | {
            "kind": "images",
            "image_token": config.image_token_id,
            "max_tokens": max_tokens,
            "max_windows": _most_windows(max_tokens, layout["window_side"]) if layout["window_side"] else 0,
            "checkpoint_pixels": int(found["max_pixels"]),
            "min_pixels": max(int(found["min_pixels"]), 1),
            "max_pixels": max_pixels,
            "resample": found["resample"],
            "rescale": float(found["rescale_factor"]) if found.get("do_rescale", True) else 1.0,
            "mean": mean if normalised else [0.0] * 3,
            "std": std if normalised else [1.0] * 3,
        }
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"Cannot use the image processor's settings in {folder} ({first_line(error)}). "
            "Use the preprocessor_config.json that came with these weights."
        ) from error


def processor_template(folder: Path | None) -> dict[str, Any]:
    """As a tokenizer's argument: the chat template that a processor prefers, in a file that tokenizers do not read."""
    template = _read(folder, "chat_template.json").get("chat_template")
    return {"chat_template": template} if template else {}


def _most_windows(tokens: int, side: int) -> int:
    """Rounding its sides to whole tokens makes an image at most twice as thin."""
    grids = ((rows, min(tokens // rows, 2 * MAX_ASPECT * rows)) for rows in range(1, math.isqrt(tokens) + 1))
    return max(math.ceil(rows / side) * math.ceil(columns / side) for rows, columns in grids)


def _by_channel(value: Any) -> list[float]:
    red, green, blue = value if isinstance(value, list) else [value] * 3
    return [float(red), float(green), float(blue)]


def _read(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).exists() else {}
