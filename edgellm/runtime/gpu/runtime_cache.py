"""TensorRT-RTX's runtime cache: the kernels that it has finished for one engine, kept from one load to the next.

The artifact is a line of JSON, which lists the sizes that the kernels cover, and then TensorRT's own bytes. So a load
that meets only those sizes serializes and writes nothing.
"""

from __future__ import annotations

import json
from typing import Any

from edgellm.base.artifacts import Artifacts

SUFFIX = "runtime"
Sizes = tuple[int, ...]
# By engine, TensorRT's cache and the sizes that it covers. Reading or writing one takes host memory that TensorRT-RTX
# 1.6 never gives back, so a process keeps each for later loads.
_LOADED: dict[str, tuple[Any, set[Sizes]]] = {}


class RuntimeCache:
    def __init__(self, key: str, artifacts: Artifacts) -> None:
        """`key` is the engine's."""
        self._key, self._artifacts = key, artifacts
        header, _, self._kernels = (artifacts.find(key, SUFFIX) or b"[]").partition(b"\n")
        self._saved = {tuple(sizes) for sizes in json.loads(header)}

    def attach(self, config: Any) -> None:
        """To an `IRuntimeConfig`."""
        if self._key not in _LOADED:
            cache = config.create_runtime_cache()
            if self._kernels and not cache.deserialize(self._kernels):  # another GPU's, or another driver's
                cache.reset()
                self._saved = set()
            _LOADED[self._key] = cache, set(self._saved)
        self._kernels = b""
        config.set_runtime_cache(_LOADED[self._key][0])

    def save(self, sizes: Sizes) -> None:
        """Once the engine has run at these sizes."""
        cache, covered = _LOADED[self._key]
        covered.add(sizes)
        if sizes not in self._saved:
            header = json.dumps(sorted(covered), default=int).encode()
            self._artifacts.remember(self._key, SUFFIX, b"\n".join([header, bytes(cache.serialize())]))
            self._saved = set(covered)
