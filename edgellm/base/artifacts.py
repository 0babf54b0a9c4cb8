"""Engines and cubins, found by what they were built from, and checked against their own digest.

They are only ever a cache of the IR: whatever is missing, stale or damaged is built again.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from edgellm.base.folders import scratch
from edgellm.base.outputs import replace_file
from edgellm.errors import BundleError

log = logging.getLogger("edgellm")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "edgellm"
    return Path(os.environ.get("EDGELLM_CACHE") or default)


@contextmanager
def private_folder() -> Iterator[Path]:
    """A path for a bundle that is not to be kept. Not in /tmp, which may be held in memory."""
    with ExitStack() as stack:
        try:
            path = stack.enter_context(scratch(cache_folder() / "unsaved", ""))
        except OSError as error:
            raise _unwritable(cache_folder(), error) from error
        yield path


class Artifacts:
    def __init__(self, folders: Sequence[Path], bundled: Mapping[str, bytes] | None = None) -> None:
        """Writes to the last folder, and searches it first, so that a rebuilt copy wins.

        `bundled` is searched last. It holds a bundle's own, by their paths in it.
        """
        self.folders, self._bundled = folders, bundled or {}
        self.given: set[str] = set()  # the file name, with its digest, of each that `get` or `rebuild` gave
        self._used: set[tuple[str, str]] = set()
        # Since the last report.
        self._missing: set[tuple[str, str]] = set()
        self._unfit: set[tuple[str, str]] = set()
        self._writable = True

    def get(self, key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
        self._used.add((key, suffix))
        if data := self.find(key, suffix):
            self.given.add(_name(key, suffix, data))
            return data
        self._missing.add((key, suffix))
        return self._build(key, suffix, build)

    def rebuild(self, key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
        """For one that is whole, but that the driver or TensorRT will not load."""
        self._unfit.add((key, suffix))
        return self._build(key, suffix, build)

    def report(self, loading: bool = True) -> None:
        """One line for all that had to be built. To a compile, those that were merely missing are no news."""
        missing, unfit = len(self._missing - self._unfit) * loading, len(self._unfit)
        causes = {
            "damaged or would not load": unfit,
            "missing, or made for another GPU or another release of TensorRT or edgellm": missing,
        }
        if missing or unfit:
            why = " and ".join(f"{n} {'was' if n == 1 else 'were'} {cause}" for cause, n in causes.items() if n)
            log.warning(
                "Built engines and kernels from the IR, since %s. They are cached in %s.", why, self.folders[-1]
            )
        self._missing, self._unfit = set(), set()

    def copy_used(self, folder: Path) -> None:
        """With the bundle's own, which a load on the CPU or on another GPU does not use."""
        bundled = {(Path(name).name.rsplit(".", 2)[0], name.rpartition(".")[2]) for name in self._bundled}
        for key, suffix in self._used | bundled:
            if data := self.find(key, suffix):
                Artifacts([folder]).store(key, suffix, data)

    def find(self, key: str, suffix: str) -> bytes | None:
        """A damaged entry of the cache is deleted, so that it is reported once."""
        damaged = False
        for folder in reversed(self.folders):
            for path in folder.glob(f"{suffix}s/{key}.*.{suffix}"):
                with suppress(OSError):  # another process has just replaced it, or it is not ours to read or delete
                    if path.name == _name(key, suffix, data := path.read_bytes()):
                        return data
                    damaged = True
                    if folder == cache_folder():
                        path.unlink()
        for name, data in self._bundled.items():
            if name.startswith(f"{suffix}s/{key}."):
                if is_intact(name, data):
                    return data
                damaged = True
        if damaged:
            self._unfit.add((key, suffix))
        return None

    def store(self, key: str, suffix: str, data: bytes) -> None:
        path = self.folders[-1] / f"{suffix}s" / _name(key, suffix, data)
        try:
            for stale in set(path.parent.glob(f"{key}.*.{suffix}")) - {path}:
                stale.unlink(missing_ok=True)
            replace_file(path, data)
        except OSError as error:
            raise _unwritable(path, error) from error

    def remember(self, key: str, suffix: str, data: bytes) -> None:
        """`store`, for what only saves time and is made in the middle of a call, which must not fail for it."""
        try:
            if self._writable:
                self.store(key, suffix, data)
        except BundleError as error:
            self._writable = False
            log.warning("%s Until then, each load will start slowly.", error)

    def _build(self, key: str, suffix: str, build: Callable[[], bytes]) -> bytes:
        data = build()
        self.store(key, suffix, data)
        self.given.add(_name(key, suffix, data))
        return data


def is_artifact(name: str) -> bool:
    """Whether `store` could have given a file this path within its folder."""
    return bool(re.fullmatch(r"(\w+)s/[^/]+\.[0-9a-f]{12}\.\1", name))


def is_intact(name: str, data: bytes) -> bool:
    key, _, suffix = Path(name).name.rsplit(".", 2)
    return Path(name).name == _name(key, suffix, data)


def _unwritable(path: Path, error: OSError) -> BundleError:
    way_out = "set EDGELLM_CACHE" if path.is_relative_to(cache_folder()) else "choose another folder"
    return BundleError(f"Cannot write {path}: {error.strerror}. Free some space, or {way_out}.")


def _name(key: str, suffix: str, data: bytes) -> str:
    return f"{key}.{hashlib.sha256(data).hexdigest()[:12]}.{suffix}"
