"""Chat messages with images and videos, to tokens and the parts that the tower encodes."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgellm.bundle.migrations import migrate_images
from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.chat_template import TemplateKwargs
from edgellm.generation.image_layout import Run, rope_shift, video_runs
from edgellm.generation.image_processor import RAW_PIXELS, VIDEO, Processed, Processor, image_processor
from edgellm.generation.prompts import check_text, needs_tokenizer
from edgellm.tasks.image_files import read_image
from edgellm.tasks.patches import fitted_size, grids_of, patch_parts
from edgellm.tasks.tiles import Settings, mosaic_parts, tile_parts
from edgellm.tasks.tower import ImagePrompt, Part
from edgellm.tasks.videos import Video, read_video, video_settings

_IMAGE_TYPES = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "image_url", "path", "url", "base64")
_VIDEO_TYPES = ("video", "video_url")
_SOUND_TYPES = ("audio", "audio_url", "input_audio")


def has_media(prompt: Any) -> bool:
    """Whether `prompt` is messages with an image, a video or a sound, which a chat template might drop in silence."""
    messages = prompt if isinstance(prompt, list | tuple) and needs_tokenizer(prompt) else ()
    return any(map(_lists_images, messages)) or bool(_parts_of(messages, (*_IMAGE_TYPES, *_VIDEO_TYPES, *_SOUND_TYPES)))


def is_bare(prompt: Any, tokenizer: Any) -> bool:
    """Whether `prompt` has an image for a model with no chat template, whose processor then frames the text."""
    return has_media(prompt) and tokenizer is not None and not tokenizer.chat_template


def image_parts(messages: Sequence[Any]) -> list[Any]:
    """Those of videos too."""
    return _parts_of(messages, (*_IMAGE_TYPES, *_VIDEO_TYPES))


def encode_images(
    messages: Any, tokenizer: Any, settings: Settings, context: int, chat_template_kwargs: TemplateKwargs = None
) -> ImagePrompt:
    """For messages that `has_media`. `settings` is the manifest's task."""
    bare = [_without_images(message) for message in messages]
    if "image_token" not in settings:
        way_out = "If its checkpoint has one, compile it with vision=True (--vision)."
        raise EdgeLLMError(
            "The prompt holds an image, and this model was compiled with no vision tower. "
            + settings.get("no_tower", way_out)
        )
    if tokenizer is None:
        raise EdgeLLMError("This model came with no tokenizer, so it cannot take messages.")
    sources, settings = [_source(part) for part in _parts_of(messages, _IMAGE_TYPES)], migrate_images(settings)
    clips = _parts_of(messages, _VIDEO_TYPES)
    description = settings["processor"] | ({"class": video_settings(settings)["class"]} if clips else {})
    processor = Processor(description, tokenizer, settings["image_token"])
    text = processor.render(bare, chat_template_kwargs)
    check_text(processor.plain(text), tokenizer, context)
    _check_room(text, processor.placeholders - {processor.video_token}, len(sources), "image")
    _check_room(text, {processor.video_token}, len(clips), "video")
    reader = _Reader(processor, settings, context)
    images, videos = reader.images(sources), [reader.video(part, f"video {n}") for n, part in enumerate(clips, 1)]
    processed = processor(text, images, [video.clip for video in videos], **reader.changes)
    _check_length(len(processed.tokens), f"video {len(clips)}" if clips else _name(sources[-1], len(sources)), context)
    return _prompt(processed, images, videos, settings)


def sample_parts(settings: Settings, tokenizer: Any) -> tuple[dict[str, Any], list[Part]]:
    """For checks: the stock model's inputs for an image with detail everywhere, and the same as the tower's parts."""
    settings = migrate_images(settings)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 36, 3), np.uint8))
    if "max_tokens" in settings:
        image = image.resize(fitted_size(image.size, {**settings, "max_tokens": min(settings["max_tokens"], 54)}))
    if settings["layout"] == "patches":  # which may have come with no tokenizer
        cut, changes = image_processor(settings["processor"]), RAW_PIXELS if settings.get("raw_pixels") else {}
        stock, processed = (Processed([], dict(cut([image], do_resize=False, **each))) for each in ({}, changes))
    else:
        stock = processed = Processor(settings["processor"], tokenizer).alone([image])
    return {name: stock.array(name) for name in settings["arrays"]}, _cut(processed, [image], settings)


def _check_room(text: str, placeholders: set[str], wanted: int, kind: str) -> None:
    if wanted and wanted not in (counts := [text.count(each) for each in placeholders] or [wanted]):
        raise EdgeLLMError(
            f"The messages hold {wanted} {kind}(s), but the model's chat template left room for {max(counts)}. "
            f"Put {kind}s in user messages, and check that the checkpoint has its makers' chat template."
        )


class _Reader:
    """Reads the images and videos of one prompt. It stops soon after the context is full."""

    def __init__(self, processor: Processor, settings: Settings, context: int) -> None:
        self.processor, self.settings, self.context, self.length = processor, settings, context, 0
        self.changes = dict[str, Any](RAW_PIXELS if settings.get("raw_pixels") else {})  # to the processor's settings
        self._scaled: set[str] = set()

    def images(self, sources: Sequence[Any]) -> list[Image.Image]:
        images, any_size = [], "max_tokens" in self.settings
        for number, source in enumerate(sources, 1):
            image, tokens = self._fitted(read_image(source, name := _name(source, number)), name)
            images.append(image)
            if not any_size and 4 <= number < len(sources) and number.bit_count() == 1:
                self.length = self.processor.alone(images).tokens.count(self.settings["image_token"])
            self._add(name, tokens)
        return images

    def video(self, part: Mapping[str, Any], name: str) -> Video:
        def cut(frame: Image.Image) -> Processed:
            frame, own = self._fitted(frame, name)[0], self.settings["video"]["frame_settings"]
            return Processed([], dict(self.processor.image_processor([frame], **self.changes, **own)))

        return read_video(part, name, self.settings, cut, partial(self._add, name))

    def _add(self, name: str, tokens: int) -> None:
        self.length += tokens
        _check_length(self.length, name, self.context)

    def _fitted(self, image: Image.Image, name: str) -> tuple[Image.Image, int]:
        """With its tokens, for a tower that takes any size."""
        settings = self.settings
        if "max_tokens" not in settings:
            return image, 0
        if (tokens := _count(image, self.processor, settings)) <= settings["max_tokens"]:
            return image, tokens
        image = image.resize(fitted_size(image.size, settings), self.processor.image_processor.resample)
        if name not in self._scaled:
            self._scaled.add(name)
            message = "Scaled %s to %d by %d pixels, since this model was compiled with max_image_tokens=%d."
            logging.getLogger("edgellm").warning(message, name, *image.size, settings["max_tokens"])
        bounds = self.changes.get("size") or settings["processor"]["image_settings"].get("size") or {}
        if (pixels := image.width * image.height) < (
            bounds.get("shortest_edge") or 0
        ):  # or it would be scaled up again
            self.changes["size"] = {**bounds, "shortest_edge": pixels}
        return image, pixels // (settings["patch_size"] * settings["merge_size"]) ** 2


def _count(image: Image.Image, processor: Processor, settings: Settings) -> int:
    """The tokens that the processor would make of it."""
    if settings["layout"] == "patches":
        with suppress(AttributeError, TypeError, ValueError):  # without this shortcut, the whole processor tells
            patches = processor.image_processor.get_number_of_image_patches(image.height, image.width, {})
            return int(patches // settings["merge_size"] ** 2)
    return processor.alone([image]).tokens.count(settings["image_token"])


def _check_length(length: int, name: str, context: int) -> None:
    if length > context:
        raise ContextLengthError(
            f"With {name} the prompt has at least {length:,} tokens, and the model was compiled for {context:,}. Give "
            "fewer or smaller images, or compile with a larger max_context."
        )


def _cut(processed: Processed, images: Sequence[Image.Image], settings: Settings) -> list[Part]:
    if "max_tokens" in settings:
        return patch_parts(processed, images, settings)
    return (mosaic_parts if settings["layout"] == "mosaic" else tile_parts)(processed, settings)


def _prompt(
    processed: Processed, images: Sequence[Image.Image], videos: Sequence[Video], settings: Settings
) -> ImagePrompt:
    """The decoder takes a video's tokens for those of images."""
    ids, stills = np.array(processed.tokens), _cut(processed, images, settings) if images else []
    frames = [part for video in videos for part in video.parts]
    places = _places(ids == settings["image_token"], stills) + _places(ids == VIDEO, frames)
    pictured = (ids == settings["image_token"]) | (ids == VIDEO)
    tokens, found = np.where(pictured, settings["image_token"], ids).tolist(), np.flatnonzero(pictured)
    by_token = {f"image_{name}": processed.by_token(name) for name in settings["by_token"]}
    blocks = []
    for name in settings.get("block_types", ()):  # a run of one type that holds an image
        stops = accumulate((len(list(run)) for _, run in groupby(by_token[name])), initial=0)
        blocks += [range(start, stop) for start, stop in pairwise(stops) if pictured[start:stop].any()]
    last = [found[-1], *(block[-1] for block in blocks), *(n for x in by_token.values() for n in x.nonzero()[0][-1:])]
    text_shift = 0
    if settings["multimodal_rope"]:
        own, video = iter(places), settings.get("video", {})
        runs: list[Run] = [
            (int(next(own)[0]), *grid, [0]) for grid in (grids_of(processed, settings) if images else ())
        ]
        for clip, parts in videos:
            rows, columns = (length // settings["merge_size"] for length in clip.grid[1:])
            runs += video_runs(
                np.concatenate([next(own) for _ in parts]), rows, columns, video["stacked"] / clip.fps, video["rate"]
            )
        by_token["image_shift"], text_shift = rope_shift(len(tokens), runs)
    return ImagePrompt(tokens, stills + frames, places, by_token, text_shift, blocks, int(max(last)) + 1)


def _places(marked: NDArray[np.bool_], parts: Sequence[Part]) -> list[NDArray[Any]]:
    found, edges = np.flatnonzero(marked), [0, *accumulate(part.length for part in parts)]
    if len(found) != edges[-1]:
        raise EdgeLLMError(
            f"The prompt has {len(found):,} image tokens, and its images have {edges[-1]:,} rows. Check that the "
            "checkpoint has its makers' tokenizer and processor."
        )
    return [found[start:stop] for start, stop in pairwise(edges)]


def _parts_of(messages: Sequence[Any], kinds: Sequence[str]) -> list[Any]:
    return [part for message in messages for part in _parts(message) if _kind(part, kinds)]


def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return [content] if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else []


def _lists_images(message: Any) -> bool:
    """Beside its content, as Ollama's API has them."""
    return isinstance(message, Mapping) and isinstance(listed := message.get("images"), list | tuple) and bool(listed)


def _without_images(message: Any) -> Any:
    """With each part in the one form that every template knows."""
    if _lists_images(message):
        raise EdgeLLMError('A message has a key "images". Put each in its content, as {"type": "image", "image": ...}.')
    parts = list(map(_bare, _parts(message)))
    return {**message, "content": parts} if parts else message


def _bare(part: Any) -> dict[str, str]:
    if kind := _kind(part, (*_IMAGE_TYPES, *_VIDEO_TYPES)):
        return {"type": "image" if kind in _IMAGE_TYPES else "video"}
    if kind := _kind(part, _SOUND_TYPES):
        raise EdgeLLMError(f"A message has a part of type {kind}, which is not supported. Give its transcript as text.")
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise EdgeLLMError(
            'Each part of a message must be {"type": "text", "text": ...} or {"type": "image", "image": ...}.'
        )
    return {"type": "text", "text": text}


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
