"""The bundle: a folder with a manifest, the IR, the weights, and the tokenizer. docs/bundle.md gives the format."""

from __future__ import annotations

import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from edgellm.errors import BundleError
from edgellm.ir import DType, Module, Value
from edgellm.ir.serialize import from_json, to_json
from edgellm.noise import random_weight

FORMAT = 2
MANIFEST, IR, WEIGHTS, TOKENIZER = "manifest.json", "ir.json", "weights.safetensors", "tokenizer"
ENGINE, DESCRIPTION = "model.engine", "model.json"  # of a standalone export
_AGAIN = "Copy the bundle again, or export it again."


@dataclass
class Manifest:
    source: str  # hub id or folder; empty for a model that was never saved
    architecture: str
    target: str
    dtype: str  # empty for a plain module that kept its own types
    context: int = 0
    max_batch: int = 0
    kernels: str = "none"
    generation: dict[str, Any] = field(default_factory=dict)
    link: str = "split"
    signature: dict[str, Any] = field(default_factory=dict)  # of a plain module; empty for a language model
    engines: str = "trial"  # "built" if the bundle holds them
    random_weights: list[str] = field(default_factory=list)  # made at load, and not stored
    unused_tensors: list[str] = field(default_factory=list)
    passes: list[dict[str, Any]] = field(default_factory=list)
    speculate: int = 0
    quantize: str = ""  # the format that a float checkpoint was rounded to
    packed: dict[str, str] = field(default_factory=dict)  # the format of each low-bit matrix
    rounded_inputs: list[str] = field(default_factory=list)  # those whose prefill may round its input too
    task: dict[str, Any] = field(default_factory=dict)  # its "kind" and settings, where that is not plain generation

    @property
    def engine_note(self) -> str:
        if self.engines == "built":
            return f"The engines and kernels for {self.target} are built."
        return (
            f"The kernels for {self.target} are compiled, and every network passed a trial build with TensorRT-RTX. "
            "The first load on the device builds its engines and caches them."
        )


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not (path / MANIFEST).is_file():
            raise BundleError(f"{path} is not a bundle: it has no {MANIFEST}. Make one with `edgellm export`.")
        with self._reading(MANIFEST):
            data = json.loads((path / MANIFEST).read_bytes())
            if (version := data.pop("edgellm_format")) > FORMAT:
                raise BundleError(f"{path} has format {version}, and this edgellm reads up to {FORMAT}. Upgrade it.")
            self.manifest = Manifest(**data)

    def module(self) -> Module:
        """A fresh copy of the IR."""
        with self._reading(IR):
            return from_json(json.loads((self.path / IR).read_bytes()))

    def weights(self, wanted: Iterable[Value]) -> dict[str, NDArray[Any]]:
        """The stored ones of `wanted`, mapped from the file."""
        with self._reading(WEIGHTS):
            with safe_open(self.path / WEIGHTS, "numpy"):  # checks the header against the file's length
                data = np.memmap(self.path / WEIGHTS, mode="c")
            start = 8 + int.from_bytes(data[:8].tobytes(), "little")
            header, arrays = json.loads(data[8:start].tobytes()), {}
            for value in (value for value in wanted if value.name not in self.manifest.random_weights):
                first, last = (start + offset for offset in header[value.name]["data_offsets"])
                arrays[value.name] = data[first:last].view(value.dtype.numpy).reshape(value.type.concrete())
            return arrays

    def all_weights(self, wanted: Sequence[Value]) -> dict[str, NDArray[Any]]:
        """With the random ones made here, on the host."""
        stored = self.weights(wanted)
        return {value.name: stored[value.name] if value.name in stored else random_weight(value) for value in wanted}

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            raise BundleError(f"{self.path / name} is damaged ({type(error).__name__}: {error}). {_AGAIN}") from error


def write_description(folder: Path, manifest: Manifest, module: Module) -> None:
    (folder / IR).write_text(json.dumps(to_json(module), separators=(",", ":")))
    (folder / MANIFEST).write_text(json.dumps({"edgellm_format": FORMAT, **asdict(manifest)}, indent=1))


def write_weights(folder: Path, weights: Sequence[Value], blocks: Callable[[Value], Iterable[NDArray[Any]]]) -> None:
    """Writes safetensors a block at a time; the library's own writer needs every tensor in memory at once."""
    weights = sorted(weights, key=lambda value: -value.dtype.itemsize)  # keeps each aligned with no gaps
    header, end = {}, 0
    for value in weights:
        start, end = end, end + value.type.nbytes()
        name = "BOOL" if value.dtype is DType.BOOL else value.dtype.name
        header[value.name] = {"dtype": name, "shape": value.type.concrete(), "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / WEIGHTS).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for value in weights:
            for block in blocks(value):
                file.write(block.reshape(-1).view(np.uint8).data)


def is_bundle(path: Path) -> bool:
    """Or a standalone export."""
    marks = {path / MANIFEST: b'"edgellm_format"', path / DESCRIPTION: b'"edgellm_engine"'}
    return any(file.is_file() and mark in file.read_bytes() for file, mark in marks.items())


def _keep_users_files(old: Path, new: Path) -> None:
    def ours(folder: str, _: list[str]) -> tuple[str, ...]:
        return (
            (MANIFEST, IR, WEIGHTS, TOKENIZER, ENGINE, DESCRIPTION, "engines", "cubins") if Path(folder) == old else ()
        )

    shutil.copytree(old, new, symlinks=True, ignore=ours, dirs_exist_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty folder that becomes `path` if the block ends well. Otherwise `path` stays as it was."""
    path = path.expanduser().resolve()
    staging, old = (path.with_name(f".{path.name}.{kind}-{uuid.uuid4().hex[:8]}") for kind in ("new", "old"))

    def check() -> None:
        if path.exists() and not (path.is_dir() and (is_bundle(path) or not any(path.iterdir()))):
            raise BundleError(f"{path} exists and is not a bundle, so it will not be replaced. Choose another folder.")

    try:
        check()
        staging.mkdir(parents=True)
        yield staging
        check()
        if path.exists():
            _keep_users_files(path, staging)
            path.rename(old)
        staging.rename(path)
    except OSError as error:
        raise BundleError(f"Cannot write {path}: {error}. Free some space, or choose another folder.") from error
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
