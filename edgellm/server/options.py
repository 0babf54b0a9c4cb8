"""What the server allows. The command line reads the defaults, so this imports no web framework."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from edgellm.base.options import check_integer
from edgellm.errors import EdgeLLMError


@dataclass(frozen=True)
class ServerOptions:
    api_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()  # of web pages that may call the server; "*" is any
    image_origins: Sequence[str] = ()  # that images may be fetched from
    max_body: int = 32  # MiB
    max_queue: int = 128  # requests of each model that wait for a slot
    drain_seconds: int = 30
    prefix_cache: bool = True
    access_log: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise EdgeLLMError("The API key is empty, or holds a space or a character outside ASCII. Choose another.")
        check_integer("--max-body", self.max_body, 1, 2048)
        check_integer("--max-queue", self.max_queue, 0, 2**16)
        check_integer("--drain-seconds", self.drain_seconds, 0, 86400)
        pages = [each if each == "*" else _origin("--allow-origin", each, r"[a-z][a-z+.-]*") for each in self.origins]
        images = [_origin("--allow-images-from", each, "https?") for each in self.image_origins]
        object.__setattr__(self, "origins", tuple(pages))
        object.__setattr__(self, "image_origins", tuple(images))

    @property
    def max_body_bytes(self) -> int:
        return self.max_body * 2**20


def _origin(flag: str, given: str, scheme: str) -> str:
    if not re.fullmatch(rf"{scheme}://[\w.:\[\]-]+", origin := given.lower().removesuffix("/")):
        raise EdgeLLMError(f"{flag} takes a scheme, a host and a port, as in http://localhost:3000, not {given!r}.")
    return origin
