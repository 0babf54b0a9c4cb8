"""Runs a checkpoint's own transformers processor, which cuts and scales images and expands their placeholders.

It is built from a description in the manifest, with only its parts for images and text. So it needs no torch where
transformers has a Pillow backend for it.
"""

from __future__ import annotations

import copy
import importlib
import re
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgellm.errors import BundleError, EdgeLLMError, first_line
from edgellm.generation.chat_template import TemplateKwargs, chat_text, check_messages
from edgellm.generation.control_tokens import map_text

Description = Mapping[str, Any]  # "class" and "settings", and the same for its image processor under "image_..."
RAW_PIXELS = {"do_rescale": False, "do_normalize": False}
VIDEO = -1  # in place of an image token that is part of a video
NAFLEX = "naflex"  # in place of a class's path, for the one backend that is ours
_CLASS = re.compile(r"(transformers\.models\.\w+\.(?:image_)?processing_\w+)\.(\w+Processor(?:Pil)?)")
_MEDIA = re.compile(r"(\w*image|boi|img|video|audio)(_placeholder)?_token")
_PASSED = ("add_special_tokens", "return_token_type_ids", "return_offsets_mapping")  # so nothing is padded or cut
_importing = threading.Lock()


class Processed(NamedTuple):
    tokens: list[int]
    outputs: dict[str, Any]  # all that the processor gave

    def array(self, name: str) -> NDArray[Any]:
        value = self.outputs[name]
        value = value.float() if str(getattr(value, "dtype", "")) == "torch.bfloat16" else value
        return np.asarray(value[0])[None] if isinstance(value, list) and len(value) == 1 else np.asarray(value)

    def by_token(self, name: str) -> NDArray[np.int32]:
        """Where text was kept as text, `tokens` differ from the processor's. Each then takes the value of its id."""
        ids, values = (self.array(key)[0].tolist() for key in ("input_ids", name))
        known = dict(zip(ids, values, strict=True))
        return np.array(values if ids == self.tokens else [known.get(x, values[-1]) for x in self.tokens], np.int32)


class Clip(NamedTuple):
    """What a processor must know of a video to write its tokens."""

    frames: int
    fps: float
    tokens: int  # of each frame, or stack of frames
    grid: tuple[int, int, int]  # its stacks, and any rows and columns of patches


class Processor:
    """For one thread."""

    def __init__(self, description: Description, tokenizer: Any, image_token: int | None = None) -> None:
        kind = _unchecked(find_class(description["class"]))
        self.tokenizer, self._recorder, self._cut = tokenizer, _Recorder(tokenizer), uuid.uuid4().hex
        self.image_processor = image_processor(description)
        parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": self.image_processor}
        parts |= {"video_processor": self.image_processor} if "video_processor" in parts else {}  # for its sizes
        self._stock = kind(**parts | {"tokenizer": self._recorder}, **copy.deepcopy(description["settings"]))
        named = [str(value) for name, value in vars(self._stock).items() if _MEDIA.fullmatch(name)]
        self._image_token = image_token
        self._image_text = "" if image_token is None else str(tokenizer.convert_ids_to_tokens(image_token))
        self.placeholders = {text for text in (*named, self._image_text) if len(text) > 2 and not text[0].isalnum()}
        self.video_token = str(getattr(self._stock, "video_token", None) or "")

    def render(self, messages: Sequence[Any], chat_template_kwargs: TemplateKwargs = None) -> str:
        """A part is {"type": "image"} or "video". A message that spells a placeholder is cut there, and stays text."""
        check_messages(messages)
        spelled = re.compile(f"(?=(?:{'|'.join(map(re.escape, self.placeholders)) or '(?!)'})).")
        messages = map_text(messages, lambda text: spelled.sub(lambda found: found[0] + self._cut, text))
        if self.tokenizer.chat_template:
            return chat_text(messages, self.tokenizer, chat_template_kwargs)
        if len(messages) > 1 or chat_template_kwargs:
            raise EdgeLLMError("This model has no chat template, so it takes one message, and no chat_template_kwargs.")
        return "".join(part.get("text", str(self._stock.image_token)) for part in messages[0]["content"])

    def plain(self, text: str) -> str:
        """`render`'s text without the cuts."""
        return text.replace(self._cut, "")

    def alone(self, images: Sequence[Any], text: str = "a") -> Processed:
        """For a message that holds little else."""
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
        return self(self.render([{"role": "user", "content": content}]), images)

    def __call__(
        self, text: str, images: Sequence[Any], clips: Sequence[Clip] = (), **image_settings: Any
    ) -> Processed:
        """As the stock `apply_chat_template` calls it. A video's rows stand at tokens that are VIDEO."""
        opened = (first := self.tokenizer.bos_token) and text.startswith(first)
        settings: dict[str, Any] = {"add_special_tokens": False} if opened else {}
        settings["return_tensors"] = None if type(self.image_processor).__name__.endswith("Pil") else "pt"
        batch, mark = [list(images)] if self.tokenizer.chat_template else list(images), uuid.uuid4().hex
        try:
            if clips:
                (text,), _ = self._stock.get_text_with_replacements([text], [], [self._video(x, mark) for x in clips])
            outputs = dict(self._stock(text=[text], images=batch if images else None, **settings, **image_settings))
            (expanded,), special = self._recorder.texts, self._recorder.special
        except Exception as error:  # a processor may raise anything
            cause = self.plain(first_line(error))
            raise EdgeLLMError(f"{type(self._stock).__name__} refused the images ({cause}).") from error
        spans = expanded.split(mark)
        spans[1::2] = [self._image_text * int(count) for count in spans[1::2]]
        pieces, encode = enumerate("".join(spans).split(self._cut)), self.tokenizer.encode
        tokens = [x for n, p in pieces for x in encode(p, add_special_tokens=special and not n)]
        if clips:  # the decoder takes their tokens for those of images
            types, ids = self._stock.create_mm_token_type_ids([tokens]), np.array(tokens)
            in_video = np.repeat(np.arange(len(spans)) % 2, [span.count(self._image_text) for span in spans]) == 1
            ids[np.flatnonzero(ids == self._image_token)[in_video]] = VIDEO
            outputs |= {"input_ids": [tokens := ids.tolist()], "mm_token_type_ids": types}
        return Processed(tokens, outputs)

    def _video(self, clip: Clip, mark: str) -> str:
        """The processor's own text, with any timestamps. Each run of placeholders is its length between two marks."""
        metadata = importlib.import_module("transformers.video_utils").VideoMetadata(clip.frames, clip.fps)
        metadata.frames_indices = [*range(clip.frames)]
        given = {"video_metadata": [metadata], "video_grid_thw": np.array([clip.grid])}
        given |= {"num_soft_tokens_per_video": [clip.tokens], "pixel_values_videos": np.empty((1, clip.frames, 0))}
        text = self._stock.replace_video_token(given, 0).replace(self.video_token, one := self._image_text)
        return re.sub(f"(?:{re.escape(one)})+", lambda run: f"{mark}{len(run[0]) // len(one)}{mark}", text)


def image_processor(description: Description) -> Any:
    return find_class(description["image_class"]).from_dict(copy.deepcopy(description["image_settings"]))


def find_class(path: str) -> Any:
    """From its own module, since transformers' index hides some that need no torchvision behind a check for it."""
    if path == NAFLEX:
        from edgellm.generation.naflex_processor import NaflexImageProcessorPil  # transformers is slow to import

        return NaflexImageProcessorPil
    if not (found := _CLASS.fullmatch(path)):
        raise BundleError(f"{path!r} is not a processor of transformers. Export the bundle again.")
    try:
        return getattr(_import(found[1]), found[2])
    except (ImportError, AttributeError) as error:
        package = (getattr(error, "name", None) or "").partition(".")[0]
        needed = package if package in ("torch", "torchvision") else "a newer transformers"
        raise EdgeLLMError(f"{found[2]}, which prepares this model's images, needs {needed}. Install it.") from error


def _import(module: str) -> Any:
    """Some processors import a helper from their torchvision backend. Without torchvision, the Pillow one stands in."""
    with _importing:
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            backend = module.replace(".processing_", ".image_processing_")
            pillow = module.replace(".processing_", ".image_processing_pil_")
            if error.name not in ("torch", "torchvision") or backend == module or not find_spec(pillow):
                raise
        sys.modules[backend] = importlib.import_module(pillow)
        try:
            return importlib.import_module(module)
        finally:
            del sys.modules[backend]


@cache
def _unchecked(kind: Any) -> Any:
    """The part for sound is left out, and the tokenizer and the part for video are stand-ins."""
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})


class _Recorder:
    """The processor's tokenizer. It keeps the expanded text, and the processor's changes from the real one."""

    add_bos_token = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.texts, self.special = tokenizer, list[str](), False

    def __getattr__(self, name: str) -> Any:
        return (lambda *_, **__: 0) if name in ("add_tokens", "add_special_tokens") else getattr(self._tokenizer, name)

    def __call__(self, text: Any, **settings: Any) -> Any:
        self.texts = [text] if isinstance(text, str) else list(text)
        self.special = bool(settings.get("add_special_tokens", True) and self.add_bos_token)
        settings = {name: settings[name] for name in _PASSED if name in settings}
        return self._tokenizer.__call__(text, **settings | {"add_special_tokens": self.special, "verbose": False})
