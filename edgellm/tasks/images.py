"""Chat messages with images, to tokens and their positions on three axes."""

from __future__ import annotations

import logging
import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.chat_template import TemplateKwargs, chat_text
from edgellm.generation.prompts import check_text, needs_tokenizer
from edgellm.tasks.image_files import read_image
from edgellm.tasks.patches import Settings, fitted_size, grid_of, stock_size

_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url", "base64")
_OTHER_MEDIA = ("video", "video_url", "audio", "audio_url", "input_audio")


@dataclass(frozen=True)
class Placed:
    """An image, resized for the tower, that stands for the tokens from the place `start` up to `end`."""

    image: Image.Image
    start: int
    end: int


@dataclass(frozen=True)
class ImagePrompt:
    tokens: list[int]
    images: list[Placed]
    shift: NDArray[np.int32]  # [tokens, 3]: each token's time, row and column, less its place
    text_shift: int  # that of every token after the last image
    settings: Settings


def has_media(prompt: Any) -> bool:
    """Whether `prompt` is messages with an image, a video or a sound, which a chat template might drop in silence."""
    messages = prompt if isinstance(prompt, list | tuple) and needs_tokenizer(prompt) else ()
    return any(_is_image(part) or _other_medium(part) for message in messages for part in _parts(message))


def image_parts(messages: Sequence[Any]) -> list[Any]:
    return [part for message in messages for part in _parts(message) if _is_image(part)]


def encode_images(
    messages: Any, tokenizer: Any, settings: Settings, context: int, chat_template_kwargs: TemplateKwargs = None
) -> ImagePrompt:
    """For messages that `has_media`. `settings` is the manifest's task."""
    bare = [_without_images(message) for message in messages]
    if "image_token" not in settings:
        raise EdgeLLMError(
            "The prompt holds an image, and this model was compiled with no vision tower. If its checkpoint has one, "
            "compile it with vision=True (--vision)."
        )
    if tokenizer is None or not tokenizer.chat_template:
        raise EdgeLLMError("This model came with no tokenizer or no chat template, so it cannot take messages.")
    sources = [_source(part) for part in image_parts(messages)]
    tokens = _render(bare, tokenizer, settings["image_token"], context, chat_template_kwargs)
    if (count := tokens.count(settings["image_token"])) != len(sources):
        raise EdgeLLMError(
            f"The messages hold {len(sources)} image(s), but the model's chat template left room for {count}. "
            "Put images in user messages, and check that the checkpoint has its makers' chat template."
        )
    images, length = [], len(tokens)
    for number, source in enumerate(sources, 1):
        images.append(_fitted(source, _name(source, number), settings))
        if (length := length + math.prod(grid_of(images[-1], settings)) - 1) > context:
            raise ContextLengthError(
                f"With {_name(source, number)} the prompt has {length:,} tokens, and the model was compiled for "
                f"{context:,}. Give fewer or smaller images, or compile with a larger max_context or a smaller "
                "max_image_tokens."
            )
    return _expand(tokens, images, settings)


def _fitted(source: Any, name: str, settings: Settings) -> Image.Image:
    image = read_image(source, name)
    if (size := fitted_size(image.size, settings)) != stock_size(image.size, settings, settings["checkpoint_pixels"]):
        message = "Scaled %s to %d by %d pixels, since this model was compiled with max_image_tokens=%d."
        logging.getLogger("edgellm").warning(message, name, *size, settings["max_tokens"])
    return image.resize(size, settings["resample"])


def _expand(short: list[int], images: list[Image.Image], settings: Settings) -> ImagePrompt:
    """An image is one moment, whose rows and columns count from where it starts. Text goes on past the longer side."""
    tokens: list[int] = []
    placed: list[Placed] = []
    positions: list[Sequence[int]] = []
    now = 0
    for token in short:
        rows = columns = 1
        if token == settings["image_token"]:
            rows, columns = grid_of(image := images[len(placed)], settings)
            placed.append(Placed(image, len(tokens), len(tokens) + rows * columns))
        tokens += [token] * (rows * columns)
        positions += [(now, now + row, now + column) for row in range(rows) for column in range(columns)]
        now += max(rows, columns)
    shift = np.array(positions) - np.arange(len(tokens))[:, None]
    return ImagePrompt(tokens, placed, shift.astype(np.int32), now - len(tokens), settings)


def _render(
    messages: list[Any], tokenizer: Any, image_token: int, context: int, chat_template_kwargs: TemplateKwargs
) -> list[int]:
    """Where a message spells the image token, the text is tokenized in two pieces, and so stays text."""
    if not (spelling := tokenizer.convert_ids_to_tokens(image_token)):
        raise EdgeLLMError(f"The tokenizer lacks the image token {image_token}. Use the one that came with the model.")
    cut = uuid.uuid4().hex
    text = chat_text(_replace(messages, spelling, spelling[0] + cut + spelling[1:]), tokenizer, chat_template_kwargs)
    check_text(text.replace(cut, ""), tokenizer, context)
    return [token for piece in text.split(cut) for token in tokenizer.encode(piece, add_special_tokens=False)]


def _replace(value: Any, old: str, new: str) -> Any:
    if isinstance(value, Mapping):
        return {_replace(key, old, new): _replace(item, old, new) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return [content] if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else []


def _without_images(message: Any) -> Any:
    """With each part in the one form that every template knows."""
    parts = [{"type": "image"} if _is_image(part) else _text(part) for part in _parts(message)]
    return {**message, "content": parts} if parts else message


def _text(part: Any) -> dict[str, str]:
    if medium := _other_medium(part):
        way_out = "some of its frames as images" if medium.startswith("video") else "its transcript as text"
        raise EdgeLLMError(f"A message has a part of type {medium}, which is not supported. Give {way_out}.")
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise EdgeLLMError(
            'Each part of a message must be {"type": "text", "text": ...} or {"type": "image", "image": ...}.'
        )
    return {"type": "text", "text": text}


def _is_image(part: Any) -> bool:
    return _kind(part, _IMAGE_TYPES) is not None


def _other_medium(part: Any) -> str | None:
    return _kind(part, _OTHER_MEDIA)


def _kind(part: Any, kinds: Sequence[str]) -> str | None:
    """A part with no "type" is known by its key."""
    if not isinstance(part, Mapping):
        return None
    return next((kind for kind in kinds if part.get("type", kind if kind in part else None) == kind), None)


def _source(part: Mapping[str, Any]) -> Any:
    key = next((key for key in _IMAGE_KEYS if part.get(key) is not None), None)
    if key is None:
        raise EdgeLLMError('A message has an image part with no image. Write {"type": "image", "image": path}.')
    source = part[key].get("url") if isinstance(part[key], Mapping) else part[key]
    return f"data:;base64,{source}" if key == "base64" and not str(source).startswith("data:") else source


def _name(source: Any, number: int) -> str:
    short = isinstance(source, str | os.PathLike) and len(str(source)) < 200
    return f"image {number} ({source})" if short else f"image {number}"
