"""Whether a checkpoint's vision tower is compiled, and the description of its processor, from its small files."""

from __future__ import annotations

import inspect
import json
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from edgellm.base.options import Options
from edgellm.errors import CheckpointError, EdgeLLMError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.files import read_json
from edgellm.frontend.hf import compat
from edgellm.generation.image_processor import NAFLEX, find_class, image_processor

_QWEN2 = {"min_pixels": 56**2, "max_pixels": 3584**2, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
_QWEN3 = {"min_pixels": 256**2, "max_pixels": 4096**2, "image_mean": 0.5, "image_std": 0.5}
# These compile with their towers from a config alone. Their makers' settings stand in for any that are missing.
PUBLISHED: dict[str, dict[str, Any]] = {
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
}
_FILES = ("processor_config.json", "preprocessor_config.json")
_OWN_BACKENDS = {"Lfm2VlImageProcessor": NAFLEX}
_SAME_FOR_IMAGES = {"SmolVLMProcessor": "Idefics3Processor"}  # the first needs a package that only its videos use


def is_asked_for(options: Options) -> bool | None:
    return True if options.vision is None and options.max_image_tokens else options.vision


def includes_tower(config: Any, options: Options, folder: Path | None) -> bool:
    """By default, a checkpoint that is also a plain language model, or has no processor, is compiled for text."""
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if (asked := is_asked_for(options)) and not sees:
        raise UnsupportedError(
            f"A {config.model_type} model has no vision tower that edgellm compiles. docs/vision.md lists those that "
            "do. Leave out vision, max_image_tokens and --image."
        )
    if asked is not None or not sees or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return bool(asked)
    return config.model_type in PUBLISHED or any((folder / name).exists() for name in _FILES if folder)


def describe_processor(config: Any, folder: Path | None) -> dict[str, Any]:
    """As `edgellm.generation.image_processor` takes it. It holds every setting, so no later default changes it."""
    own, stored = (_read(folder, name) for name in _FILES)
    stored = own.get("image_processor") or stored
    if not stored and config.model_type not in PUBLISHED:
        raise UnsupportedError(f"This {config.model_type} model came with no preprocessor_config.json for its images.")
    try:
        if config.model_type in PUBLISHED:
            own, stored = {"processor_class": "Qwen2VLProcessor"}, _with_published(config, stored)
        name = own.get("processor_class") or stored.get("processor_class") or compat.processor_name(config.model_type)
        path = _path(_SAME_FOR_IMAGES.get(name or "", name))
        image_name = stored.get("image_processor_type") or compat.image_processor_name(config.model_type)
        image_path = image_class(image_name)
        kind = find_class(path)
        taken = inspect.signature(kind.__init__).parameters.keys() - {*kind.get_attributes(), "chat_template"}
        settings = json.loads(image_processor({"image_class": image_path, "image_settings": stored}).to_json_string())
    except EdgeLLMError as error:
        raise UnsupportedError(str(error)) from error
    except Exception as error:  # a processor may raise anything
        raise bad_settings(folder, first_line(error)) from error
    own = {key: value for key, value in own.items() if key in taken}
    return {"class": path, "settings": own, "image_class": image_path, "image_settings": settings}


def image_class(name: str) -> str:
    """The backend of this image processor that needs no torch, if it has one."""
    name = name.removesuffix("Fast").removesuffix("Pil")
    return compat.class_path(f"{name}Pil") or _OWN_BACKENDS.get(name) or _path(name)


def bad_settings(folder: Path | None, cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot use the image processor's settings in {folder} ({cause}). "
        "Use the preprocessor_config.json that came with these weights."
    )


def processor_template(folder: Path | None) -> dict[str, Any]:
    """As a tokenizer's argument: the chat template that a processor prefers, in a file that tokenizers do not read."""
    template = _read(folder, "chat_template.json").get("chat_template")
    return {"chat_template": template} if template else {}


def _path(name: str | None) -> str:
    if not name or not (path := compat.class_path(name)):
        raise UnsupportedError(f"transformers has no {name or 'processor'} to prepare this model's images.")
    return path


def _with_published(config: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Published files give the bounds in three ways."""
    vision, size = config.vision_config, stored.get("size") or {}
    found = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
    found |= {"merge_size": vision.spatial_merge_size, **PUBLISHED[config.model_type]}
    for source in (size, {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}, stored):
        found |= {key: value for key, value in source.items() if value is not None and not key.endswith("_edge")}
    size = {"shortest_edge": max(int(found.pop("min_pixels")), 1), "longest_edge": int(found.pop("max_pixels"))}
    return found | {"size": size, "image_processor_type": "Qwen2VLImageProcessor"}


def _read(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).exists() else {}
