"""An image, however it was given, as upright 8-bit RGB. Nothing is ever fetched."""

from __future__ import annotations

import base64
import io
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from edgellm.base.options import MAX_ASPECT
from edgellm.base.paths import user_path
from edgellm.errors import EdgeLLMError, first_line

MAX_PIXELS = 2**26  # past this, an image is reduced by a whole factor as it is read
_STRIP = 128  # rows
_WAYS = "Give a path, a PIL image, an array, a file's bytes or a data: URL."


def read_image(source: Any, name: str) -> Image.Image:
    """`name` is what a refusal calls it."""
    try:
        if isinstance(source, Image.Image):
            return _rgb(source)
        if hasattr(source, "__array__"):
            array = _channels_last(np.asarray(source))
            return _rgb(Image.fromarray(_eight_bits(array, _white([array]))))
        with Image.open(_file(source)) as image:
            return _rgb(image)
    except UnidentifiedImageError as error:
        raise EdgeLLMError(f"Cannot read {name}: Pillow knows no such format. Save it as PNG or JPEG.") from error
    except Image.DecompressionBombError as error:
        raise EdgeLLMError(f"Cannot read {name}: it has too many pixels to decode. Scale it down first.") from error
    except _Refusal as error:
        raise EdgeLLMError(f"Cannot read {name}: {error}") from None
    except Exception as error:  # a decoder may raise anything
        cause = getattr(error, "strerror", None) or first_line(error)  # without the path, which may be bare base64
        raise EdgeLLMError(f"Cannot read {name}: {cause}. Check that it is there and whole.") from error


class _Refusal(Exception):
    """A cause and the way out, which lack only the image's name."""


def _file(source: Any) -> Any:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if hasattr(source, "read"):
        return source
    if not isinstance(source, str | os.PathLike):
        raise _Refusal(f"it is of type {type(source).__name__}. {_WAYS}")
    text = os.fspath(source)
    if text[:5].lower() == "data:":
        header, _, body = text.partition(",")
        data = unquote_to_bytes(body)
        return io.BytesIO(base64.b64decode(data + b"==", b"-_") if header.lower().endswith(";base64") else data)
    if text[:7].lower() == "file://" and (url := urlsplit(text)).netloc in ("", "localhost"):
        return Path(unquote(url.path))
    if re.match(r"\w[\w+.-]*://", text):
        raise _Refusal("it is a URL, and edgellm fetches none. Download it, and give its path or its bytes.")
    return user_path(text)


def _rgb(image: Image.Image) -> Image.Image:
    if not min(image.size) or max(image.size) > MAX_ASPECT * min(image.size):
        raise _Refusal(
            f"it is {image.width:,} by {image.height:,} pixels. Crop or pad it, so that no side is 0 or over "
            f"{MAX_ASPECT} times the other."
        )
    if image.format == "EPS":
        raise _Refusal("it is PostScript, which Pillow would run in Ghostscript. Save it as PNG or JPEG.")
    image.load()
    orientation = 1
    with suppress(Exception):  # viewers show an image whose EXIF is damaged, and Pillow may raise anything for it
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    # A strip at a time, so that only the decoded image is ever held at its full size.
    factor = math.ceil(math.sqrt(image.width * image.height / MAX_PIXELS))
    flat = Image.new("RGB", (-(-image.width // factor), -(-image.height // factor)))
    tops = range(0, image.height, step := _STRIP * factor)
    boxes = [(0, top, image.width, min(top + step, image.height)) for top in tops]
    white = _white(np.asarray(image.crop(box)) for box in boxes) if image.mode[0] in "IF" else 0
    for top, strip in zip(tops, map(image.crop, boxes), strict=True):
        if white:  # `convert` would clip these
            strip = Image.fromarray(_eight_bits(np.asarray(strip), white))
        if strip.has_transparency_data:  # the colour under a clear pixel is arbitrary, and often that of the drawing
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        flat.paste(strip.convert("RGB").reduce(factor), (0, top // factor))
    flat.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(flat, in_place=True)
    return flat


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise _Refusal(f"the array has shape {list(array.shape)}. Give one image, as [height, width, channels].")
    return array


def _white(strips: Iterable[NDArray[Any]]) -> int:
    """uint8 and uint16 have their own. For other types it is the first usual value that fits the pixels."""
    types, lows, highs = zip(*((strip.dtype, strip.min(), strip.max()) for strip in strips), strict=True)
    if types[0].kind == "u" and types[0].itemsize <= 2:
        return int(np.iinfo(types[0]).max)
    low, high = np.min(lows), np.max(highs)
    most = {255: 255, 65535: 65535} if types[0].kind in "iu" else {1: 2, 255: 255}  # scaling floats overshoots 1
    if not (whites := [white for white in most if high <= most[white]]) or low < 0:
        raise _Refusal(f"its values run from {low} to {high}. Give pixels from 0 to 255, not normalised.")
    return whites[0]


def _eight_bits(array: NDArray[Any], white: int) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    return np.asarray(np.rint(array.astype(np.float32) * (255 / white)).clip(max=255), np.uint8)
