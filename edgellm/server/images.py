"""A client's images. The model is handed only opened images, never a string that it might take for a path."""

from __future__ import annotations

import base64
import http.client
import io
import re
import time
from contextlib import closing
from urllib.parse import urlsplit

from PIL import Image

from edgellm.server.errors import bad_field
from edgellm.server.options import ServerOptions
from edgellm.server.wire import Json

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # the vendors' four. For some others, Pillow would start a program
MAX_PIXELS = 2**26  # of a request's images together, since a small file can hold a huge one
FETCH_SECONDS = 10
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class Images:
    """Those of one request. The methods block, and give a part of a message."""

    def __init__(self, options: ServerOptions, field: str) -> None:
        self.options, self.field = options, field
        self._pixels, self._bytes_left = 0, options.max_body_bytes
        self._deadline: float | None = None

    def from_url(self, url: str) -> Json:
        if header := _DATA_URL.match(url):
            return self.from_base64(url[header.end() :])
        if not any(url[: len(origin) + 1].lower() == f"{origin}/" for origin in self.options.image_origins):
            raise bad_field(
                self.field,
                "An image URL must be a data: URL in base64. The server reads no file, and fetches only from the "
                "origins in --allow-images-from.",
            )
        try:
            return self._open(self._fetch(url))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise bad_field(self.field, f"An image could not be fetched ({type(error).__name__}).") from None

    def from_base64(self, text: str) -> Json:
        try:
            return self._open(base64.b64decode(text + "==", "-_"))
        except ValueError:
            raise bad_field(self.field, "An image is not valid base64.") from None

    def _open(self, data: bytes) -> Json:
        """Reads only the header."""
        too_many = bad_field(self.field, f"The images have over {MAX_PIXELS:,} pixels together. Scale them down.")
        try:
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        except Image.DecompressionBombError:
            raise too_many from None
        except Exception:  # a decoder may raise anything
            raise bad_field(self.field, "An image is damaged, or is not PNG, JPEG, WebP or GIF.") from None
        self._pixels += image.width * image.height
        if self._pixels > MAX_PIXELS:
            raise too_many
        return {"type": "image", "image": image}

    def _fetch(self, url: str) -> bytes:
        """http.client follows no redirect and uses no proxy, so only the allowed origin is ever reached."""
        self._deadline = deadline = self._deadline or time.monotonic() + FETCH_SECONDS
        parts, data = urlsplit(url), bytearray()
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        with closing(connect(parts.netloc, timeout=FETCH_SECONDS)) as connection:
            connection.request("GET", parts._replace(scheme="", netloc="", fragment="").geturl())
            with connection.getresponse() as response:
                if response.status != 200:
                    raise bad_field(self.field, f"An image's server answered with status {response.status}, not 200.")
                while chunk := response.read1(2**16):
                    data += chunk
                    self._bytes_left -= len(chunk)
                    if self._bytes_left < 0:
                        raise bad_field(self.field, f"The images to fetch are over {self.options.max_body} MiB.")
                    if time.monotonic() > deadline:
                        raise TimeoutError
        return bytes(data)
