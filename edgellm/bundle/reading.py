"""An open bundle, which is a snapshot of its folder."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgellm import ops  # noqa: F401 (stored IR holds fused ops)
from edgellm.base.artifacts import Artifacts, cache_folder, is_artifact, is_intact
from edgellm.base.folders import is_at
from edgellm.base.paths import user_path
from edgellm.bundle.layout import (
    ARTIFACT_FOLDERS,
    CANARY,
    IR,
    MANIFEST,
    TOKENIZER,
    WEIGHTS,
    files_under,
    is_tokenizer_file,
    write_files,
)
from edgellm.bundle.manifest import FORMAT, FORMAT_KEY, Manifest
from edgellm.bundle.migrations import migrate_ir
from edgellm.bundle.replacement import replacing
from edgellm.bundle.weights_file import Block, WeightsFile
from edgellm.errors import BundleError
from edgellm.ir import Module, Value
from edgellm.ir.serialize import from_json
from edgellm.kernels.noise import random_weight

log = logging.getLogger("edgellm")

_ATTEMPTS = 20  # to read a folder that is being replaced


class Bundle:
    """Reads every file but the weights into memory, and holds the weights' file open. `path` is never read again."""

    def __init__(self, path: Path) -> None:
        self.path = path
        for _ in range(_ATTEMPTS):
            if self._snapshot():
                return
        raise BundleError(f"{path} was replaced {_ATTEMPTS} times while it was being read. Load a copy of it.")

    def module(self) -> Module:
        """A fresh copy of the IR."""
        with self._reading(IR):
            return from_json(
                migrate_ir(json.loads(self._ir), self.format, self.manifest.context, self.manifest.speculate)
            )

    def weights(self, wanted: Iterable[Value]) -> dict[str, NDArray[Any]]:
        """The stored ones of `wanted`, read into the host's memory. Callers may share them, so none may write."""
        with self._reading(WEIGHTS):
            return self._weights.read(self._stored(wanted))

    def all_weights(self, wanted: Sequence[Value]) -> dict[str, NDArray[Any]]:
        """With the random ones made here, on the host."""
        stored = self.weights(wanted)
        return {value.name: stored[value.name] if value.name in stored else random_weight(value) for value in wanted}

    def weight_blocks(self, wanted: Iterable[Value], uncached: bool = False) -> Iterator[Block]:
        """`weights` as (name, offset, bytes), for an upload that keeps no copy on the host.

        Each block is valid until the next. A fault in the header is refused at once, and one in a tensor on the way.
        With `uncached`, the file leaves the page cache now, and does not stay there as it is read.
        """
        with self._reading(WEIGHTS):
            blocks = self._weights.blocks([value.name for value in self._stored(wanted)])
            return self._guarded(self._weights.uncached(blocks) if uncached else blocks)

    def artifacts(self) -> Artifacts:
        """Its engines and cubins. Those that it lacks go to the cache."""
        return Artifacts([cache_folder()], self._artifacts)

    def copy_to(self, path: Path) -> None:
        """Writes it as it was opened, in the format that it has."""
        if self.path in Path(os.path.realpath(user_path(path))).parents and (self.path / MANIFEST).exists():
            raise BundleError(f"{path} is inside the bundle itself. Choose another folder.")
        with replacing(path) as folder:
            with (folder / WEIGHTS).open("wb") as file:
                file.writelines(self._guarded(self._weights.contents()))
            intact = {name: data for name, data in self._artifacts.items() if is_intact(name, data)}
            canary = {CANARY: self.canary} if self.canary else {}
            write_files(folder, {IR: self._ir, **self.tokenizer_files, **canary, **intact, MANIFEST: self._text})

    def _snapshot(self) -> bool:
        """False if the folder was replaced meanwhile, since the files may then be of two bundles."""
        with self._reading(MANIFEST):
            if not (self.path / MANIFEST).is_file():
                raise BundleError(f"{self.path} is not a bundle: it has no {MANIFEST}. Make one with `edgellm export`.")
            folder = os.open(self.path, os.O_PATH)
        try:
            self._read_files()
            return is_at(folder, self.path)
        except BundleError:
            if is_at(folder, self.path):
                raise
            return False
        finally:
            os.close(folder)

    def _read_files(self) -> None:
        with self._reading(MANIFEST):
            self._text = (self.path / MANIFEST).read_bytes()
            data = json.loads(self._text)
            if (version := data[FORMAT_KEY]) > FORMAT:
                raise BundleError(
                    f"{self.path} has format {version}, and this edgellm reads up to {FORMAT}. Upgrade it."
                )
            self.format, self.manifest = version, Manifest.parse(data)
        self._ir = self._checked(IR)
        self.canary = self._checked(CANARY) if CANARY in self.manifest.digests else None
        self._opened: WeightsFile | BundleError
        try:
            with self._reading(WEIGHTS):
                self._opened = WeightsFile(self.path / WEIGHTS)
        except BundleError as error:  # `inspect` needs no weights
            self._opened = error
        with self._reading(TOKENIZER):
            found = files_under(self.path, TOKENIZER)
        self.tokenizer_files = self._listed_tokenizer(found) if self.format >= 3 else self._unlisted_tokenizer(found)
        self._artifacts: dict[str, bytes] = {}
        for part in ARTIFACT_FOLDERS:
            with suppress(OSError):  # they are a cache, and what cannot be read is built again
                for name in filter(is_artifact, files_under(self.path, part)):
                    with suppress(OSError):
                        self._artifacts[name] = (self.path / name).read_bytes()

    def _listed_tokenizer(self, found: list[str]) -> dict[str, bytes]:
        """A link is as good as a file here, since what it leads to must match the digest."""
        listed = [name for name in self.manifest.digests if name.startswith(f"{TOKENIZER}/")]
        for name in (name for name in listed if name not in found):
            raise BundleError(f"{self.path / name} is missing. Copy the bundle again, or export it again.")
        for name in (name for name in found if name not in listed and is_tokenizer_file(name)):
            log.warning("%s was not exported with the bundle, so it is ignored.", self.path / name)
        return {name: self._checked(name) for name in listed}

    def _unlisted_tokenizer(self, found: list[str]) -> dict[str, bytes]:
        """Formats 1 and 2 have no digest to vouch for a link. A hub snapshot's lead to where its manifest's does."""
        files, homes = {}, (self.path.resolve(), (self.path / MANIFEST).resolve().parent)
        for name in filter(is_tokenizer_file, found):
            with self._reading(name):
                if not any(map((target := (self.path / name).resolve()).is_relative_to, homes)):
                    raise BundleError(
                        f"{self.path / name} links to {target}, outside the bundle. Put the file itself there."
                    )
                files[name] = target.read_bytes()
        return files

    def _checked(self, name: str) -> bytes:
        with self._reading(name):
            self.manifest.check(name, data := (self.path / name).read_bytes())
            return data

    @cached_property
    def _weights(self) -> WeightsFile:
        if isinstance(self._opened, BundleError):
            raise self._opened
        if self._opened.has_checksums:
            with self._reading(WEIGHTS):
                self.manifest.check(WEIGHTS, self._opened.header)
        elif self.manifest.digests:
            message = "%s was written by another program, so it has no checksums and is taken as it is."
            log.warning(message, self.path / WEIGHTS)
        return self._opened

    def _stored(self, wanted: Iterable[Value]) -> list[Value]:
        random = set(self.manifest.random_weights)
        stored = [value for value in wanted if value.name not in random]
        self._weights.require(stored)
        return stored

    def _guarded(self, pieces: Iterator[Any]) -> Iterator[Any]:
        with self._reading(WEIGHTS):
            yield from pieces

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:
            raise BundleError(f"Cannot read {self.path / name}: {error.strerror}. Check its permissions.") from error
        except (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError) as error:
            raise BundleError(
                f"{self.path / name} is damaged ({type(error).__name__}: {error}). "
                "Copy the bundle again, or export it again, and load that."
            ) from error
