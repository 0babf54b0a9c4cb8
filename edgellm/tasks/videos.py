"""A video's frames, as parts that the tower encodes as it does images.

transformers' processors for video all need torchvision, so each frame goes through the one for images.
`frontend/families/vision/video.py` describes the settings.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from edgellm.errors import EdgeLLMError
from edgellm.generation.image_processor import Clip, Processed
from edgellm.tasks.image_files import read_image
from edgellm.tasks.patches import grids_of, patch_part
from edgellm.tasks.tiles import Settings, tile_part
from edgellm.tasks.tower import Part, digest_of

DEFAULT_FPS = 24  # as in transformers
LEAST_FPS, MOST_FPS = 0.001, 1000


class Video(NamedTuple):
    clip: Clip
    parts: Sequence[Part]


def video_settings(settings: Settings) -> Settings:
    video: Settings = settings.get("video") or {"refusal": "it was compiled by an older edgellm"}
    if "refusal" in video:
        raise EdgeLLMError(f"This model takes no video: {video['refusal']}. Give some of its frames as images.")
    return video


def read_video(
    part: Mapping[str, Any],
    name: str,
    settings: Settings,
    cut: Callable[[Image.Image], Processed],
    check_length: Callable[[int], None],
) -> Video:
    """`cut` runs the image processor on a frame. `check_length` hears of the tokens before a second frame is read."""
    (sources, fps), stacked = _frames(part, name), settings["video"]["stacked"]
    parts, sizes, stack, grid = [], set(), [], (0, 0)
    for number, source in enumerate(sources, 1):
        frame = read_image(source, f"frame {number} of {name}")
        sizes.add(frame.size)
        if len(sizes) > 1:
            raise EdgeLLMError(f"Frame {number} of {name} differs in size from the first. Give frames of one size.")
        stack.append(processed := cut(frame))
        if number == 1:
            grid = grids_of(processed, settings)[0] if settings["layout"] == "patches" else grid
            length = math.prod(grid) or int(
                processed.outputs.get("num_soft_tokens_per_image", [settings["tile_rows"]])[0]
            )
            check_length(length * math.ceil(len(sources) / stacked))
        if len(stack) == stacked or number == len(sources):
            stack += stack[-1:] * (stacked - len(stack))
            parts.append(_stack(stack, grid, fps, settings) if all(grid) else _tile(processed, length, settings))
            stack = []
    merge = settings.get("merge_size", 1)
    return Video(Clip(len(sources), fps, length, (len(parts), grid[0] * merge, grid[1] * merge)), parts)


def _frames(part: Mapping[str, Any], name: str) -> tuple[Any, float]:
    frames: Any = part.get("video")
    fps = DEFAULT_FPS if part.get("fps") is None else part["fps"]
    listed = isinstance(frames, Sequence) and not isinstance(frames, str | bytes | bytearray | memoryview)
    if not (listed or getattr(frames, "ndim", 0) == 4) or not len(frames):
        raise EdgeLLMError(
            f'Cannot read {name}: a video is given as its frames, and no file is decoded. Write {{"type": "video", '
            '"video": frames, "fps": 2}, with a list of images or an array of four axes.'
        )
    if not isinstance(fps, Real) or not LEAST_FPS <= float(fps) <= MOST_FPS:
        raise EdgeLLMError(f"The fps of {name} must be a number from {LEAST_FPS} to {MOST_FPS}, not {fps!r}.")
    return frames, float(fps)


def _stack(frames: Sequence[Processed], grid: tuple[int, int], fps: float, settings: Settings) -> Part:
    """Each frame takes its own place in a patch. `fps` is in the digest since positions follow from it."""
    shape = -1, 3, len(frames), settings["patch_size"] ** 2
    patches = np.stack([frame.array("pixel_values").reshape(shape)[:, :, n] for n, frame in enumerate(frames)], 2)
    return patch_part(patches, *grid, digest_of(patches, np.array([*grid, fps])), settings)


def _tile(frame: Processed, length: int, settings: Settings) -> Part:
    """A frame with fewer patches than a tile is padded as the processor pads: pixels with 0, and positions with -1."""
    tile = {}
    for name, shape in settings["video"]["tile_shapes"].items():
        own = frame.array(name)[0]
        widths = [(0, whole - size) for whole, size in zip(shape, own.shape, strict=True)]
        tile[f"tile_{name}"] = np.pad(own, widths, constant_values=0 if own.dtype.kind == "f" else -1)
    return tile_part(tile, length, settings)
