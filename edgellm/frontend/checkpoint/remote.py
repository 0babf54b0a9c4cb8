"""The names and shapes of a hub model's tensors, from the first bytes of its safetensors files."""

from __future__ import annotations

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NoReturn

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from edgellm.frontend.checkpoint.files import WEIGHTS, origin, weight_files
from edgellm.frontend.checkpoint.formats import Header
from edgellm.frontend.checkpoint.tensor_files import Stored

_PREFIX = 8  # bytes that give a header's length
_LONGEST_HEADER = 100_000_000  # that safetensors reads
_CONNECTIONS = 8


class NotFetchedError(Exception):
    """What was asked cannot be told until the weights are downloaded."""


def remote_tensors(model: str, snapshot: Path, under: str = "") -> dict[str, Stored]:
    """`snapshot` holds the model's small files, and is named for their commit. The tensors' values cannot be read."""
    listed = partial(_listed, *origin(model, snapshot))
    try:
        try:
            return listed(under + WEIGHTS[0])
        except EntryNotFoundError:
            shards = [path.relative_to(snapshot).as_posix() for path in weight_files(snapshot / under, WEIGHTS[:1])]
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return {key: stored for shard in pool.map(listed, shards) for key, stored in shard.items()}
    except Exception as error:  # pickles have no header; any other fault recurs in the download, which names it
        logging.getLogger("edgellm").debug("The headers of %s were not read: %r", model, error)
        raise NotFetchedError from error


def _listed(model: str, commit: str, file: str) -> dict[str, Stored]:
    entries = json.loads(_header(hf_hub_url(model, file, revision=commit)))
    entries.pop("__metadata__", None)
    return {key: Stored(Header(each["dtype"], tuple(each["shape"])), _not_fetched) for key, each in entries.items()}


def _header(url: str) -> bytearray:
    """Hangs up at the header's end, since a mirror may ignore the range and send the whole file."""
    headers, start = build_hf_headers() | {"Range": f"bytes=0-{_PREFIX + _LONGEST_HEADER}"}, bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        for chunk in response.iter_bytes():
            start += chunk
            if (length := int.from_bytes(start[:_PREFIX], "little")) > _LONGEST_HEADER:
                break
            if len(start) >= _PREFIX + length:
                return start[_PREFIX : _PREFIX + length]
    raise ValueError(f"{url} has no whole header")


def _not_fetched() -> NoReturn:
    raise NotFetchedError
