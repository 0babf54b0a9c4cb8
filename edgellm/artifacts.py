"""Engines and cubins, found by what they were built from, and checked against their own digest.

They are only ever a cache of the IR: whatever is missing, stale or damaged is built again.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from edgellm.errors import BundleError


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgellm"
    return Path(os.environ.get("EDGELLM_CACHE") or default)


@contextmanager
def private_folder() -> Iterator[Path]:
    """A path for a bundle that is not to be kept. Not in /tmp, which may be held in memory."""
    path = cache_folder() / "unsaved" / uuid.uuid4().hex
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


class Artifacts:
    def __init__(self, folders: Sequence[Path]) -> None:
        """Writes to the last folder, and searches it first, so that a rebuilt copy wins."""
        self.folders = folders
        self.built = 0
        self._used: set[tuple[str, str]] = set()

    def get(self, key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
        self._used.add((key, suffix))
        return self.find(key, suffix) or self.rebuild(key, suffix, build)

    def copy_used(self, folder: Path) -> None:
        for key, suffix in self._used:
            if data := self.find(key, suffix):
                Artifacts([folder]).store(key, suffix, data)

    def rebuild(self, key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
        data = build()
        self.store(key, suffix, data)
        self.built += 1
        return data

    def find(self, key: str, suffix: str) -> bytes | None:
        for path in (path for folder in reversed(self.folders) for path in folder.glob(f"{suffix}s/{key}.*.{suffix}")):
            try:
                data = path.read_bytes()
            except OSError:  # another process has just replaced it
                continue
            if path.name == _name(key, suffix, data):
                return data
        return None

    def store(self, key: str, suffix: str, data: bytes) -> None:
        path = self.folders[-1] / f"{suffix}s" / _name(key, suffix, data)
        partial = path.with_name(f".{uuid.uuid4().hex}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(data)
            for stale in path.parent.glob(f"{key}.*.{suffix}"):
                stale.unlink(missing_ok=True)
            partial.replace(path)
        except OSError as error:
            raise BundleError(f"Cannot write {path}: {error}. Free some space, or set EDGELLM_CACHE.") from error


def _name(key: str, suffix: str, data: bytes) -> str:
    return f"{key}.{hashlib.sha256(data).hexdigest()[:12]}.{suffix}"
