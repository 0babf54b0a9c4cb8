"""Learns whether a model takes a video as images: a frame, or a few stacked frames, at a time through the same tower.

The result is the task's "video":

class            the processor that writes a video's tokens
stacked          how many frames share each patch
rate             with multimodal RoPE, how far time moves in a second. If 0, it moves by one for each stack
frame_settings   what the image processor is told for a frame
tile_shapes      the shapes that a frame's arrays are padded to
refusal          in place of all those, why the model takes no video
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.modeling_outputs import BaseModelOutputWithPooling

from edgellm.errors import UnsupportedError, first_line
from edgellm.frontend.checkpoint.vision_settings import PUBLISHED
from edgellm.frontend.families.vision.probe import call
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.vision_step import feature_owner
from edgellm.frontend.source import Source
from edgellm.generation.image_layout import rope_shift, video_runs
from edgellm.generation.image_processor import VIDEO, Clip, Processed, Processor
from edgellm.ir import Value
from edgellm.ir.graph import ancestors

# The processors of tiles whose frames are images that are not cut.
_FRAME_SETTINGS = {"InternVLProcessor": {"crop_to_patches": False}, "Gemma4Processor": {"max_soft_tokens": 70}}


def probe_video(
    source: Source, settings: Mapping[str, Any], probes: list[Processed], masks: list[Value]
) -> dict[str, Any]:
    """`masks` say where the decoder merges an image's rows."""
    if any(node.op == "cumsum" for node in ancestors(masks)):
        return {"refusal": "its decoder tells a frame from an image by the tokens around it"}
    try:
        return _probe(source, settings, probes)
    except Exception as error:  # a model's code may raise anything, and its images still work
        return {"refusal": first_line(error).rstrip(".")}


def _probe(source: Source, settings: Mapping[str, Any], probes: list[Processed]) -> dict[str, Any]:
    model_type, owner = source.model.config.model_type, feature_owner(source.model)
    path = settings["processor"]["class"]
    if model_type in PUBLISHED:  # which share one for images
        path = compat.class_path(compat.processor_name(model_type) or "")
    if (tokenizer := source.tokenizer()) is None:
        raise UnsupportedError("it came with no tokenizer")
    processor = Processor({**settings["processor"], "class": path}, tokenizer, settings["image_token"])
    if not processor.video_token or set(settings["by_token"]) - {"mm_token_type_ids"}:
        raise UnsupportedError("its processor for images takes none")
    video: dict[str, Any] = {"class": path, "stacked": 1, "rate": 0, "frame_settings": {}}
    if (frame_settings := _FRAME_SETTINGS.get(path.rpartition(".")[2])) is not None:
        shapes = {name: probes[0].array(name).shape[1:] for name in settings["arrays"]}
        return video | {"frame_settings": frame_settings, "tile_shapes": shapes}
    if settings["layout"] != "patches" or settings["mixes_frames"] or not _shares_tower(owner, settings):
        raise UnsupportedError("it does not encode frames as it does images")
    video["stacked"] = _stacked(processor.image_processor, settings)
    if settings["multimodal_rope"] and "second_per_grid_ts" in inspect.signature(owner.get_rope_index).parameters:
        video["rate"] = source.model.config.vision_config.tokens_per_second
    _check_tokens(owner, processor, settings, video)
    return video


def _shares_tower(owner: Any, settings: Mapping[str, Any]) -> bool:
    """Whether both of its methods only hand their patches to one module, and give back its rows."""
    merge, rows, calls = settings["merge_size"], torch.arange(12.0).view(6, 2), []
    patches = torch.zeros(len(rows) * merge**2, settings["patch_values"])

    def record(name: str, *_: Any, **__: Any) -> Any:
        calls.append(name)
        outputs = BaseModelOutputWithPooling(pooler_output=rows)
        outputs.deepstack_features = []
        return outputs

    with ExitStack() as stack, suppress(AttributeError, TypeError):  # from code that expects more of those modules
        for name, child in owner.named_children():
            stack.enter_context(compat.patch(child, "forward", partial(record, name)))
        images = owner.get_image_features(patches, torch.tensor([[1, merge, 2 * merge]] * 3))
        frames = owner.get_video_features(patches, torch.tensor([[3, merge, 2 * merge]]))
        given = ([x] if torch.is_tensor(x := each.pooler_output) else list(x) for each in (images, frames))
        return calls == calls[:1] * 2 and all(torch.equal(torch.cat(each), rows) for each in given)
    return False


def _stacked(image_processor: Any, settings: Mapping[str, Any]) -> int:
    """An image fills each frame's place in a patch, which shows where those lie."""
    side = 2 * settings["patch_size"] * settings["merge_size"]
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8))
    patches = np.asarray(image_processor([noise])["pixel_values"])
    patches = patches.reshape(len(patches), 3, -1, settings["patch_size"] ** 2)
    if (patches != patches[:, :, :1]).any():
        raise UnsupportedError("it has its own way to stack frames in a patch")
    return int(patches.shape[2])


def _check_tokens(owner: Any, processor: Processor, settings: Mapping[str, Any], video: Mapping[str, Any]) -> None:
    """Their number and their positions, for three stacks.

    Before transformers 5.27, a stack's seconds were rounded down, and the text after a long video overlapped its time.
    The host follows the mended rule, so those releases are shown a video for which both agree.
    """
    seconds, rows = (4.75, 2) if compat.release("transformers") >= (5, 27) else (1, 3 + 2 * int(video["rate"]))
    grid = 3, rows * settings["merge_size"], 3 * settings["merge_size"]
    clip = Clip(3 * video["stacked"], video["stacked"] / seconds, 3 * rows, grid)
    processed = processor(processor.render([{"role": "user", "content": [{"type": "video"}]}]), [], [clip])
    places = np.flatnonzero(np.equal(processed.tokens, VIDEO))
    if len(places) != 9 * rows:
        raise UnsupportedError("its chat template and processor leave no room for one")
    if settings["multimodal_rope"]:
        ids = torch.tensor([processed.tokens])
        types = torch.zeros_like(ids).index_fill(1, torch.tensor(places), 2)
        given = {"input_ids": ids, "mm_token_type_ids": types, "video_grid_thw": torch.tensor([grid])}
        stock, _ = call(owner.get_rope_index, given | {"second_per_grid_ts": torch.tensor([seconds])})
        shift, _ = rope_shift(ids.shape[1], video_runs(places, rows, 3, seconds, video["rate"]))
        if not np.array_equal(shift.T + np.arange(ids.shape[1]), stock[:, 0]):
            raise UnsupportedError("it has its own way to number a video's tokens")
