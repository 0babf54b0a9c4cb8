"""A plain module's bundle, run on the GPU with no torch."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm import bundle
from edgellm.api.modules.executable import Executable, Shapes, stored_constants
from edgellm.base.driver import call, require_gpu
from edgellm.base.options import USE_CPU
from edgellm.bundle.signature import Signature, rebuild, result_of, strided_input
from edgellm.errors import EdgeLLMError, OutOfMemoryError
from edgellm.ir import DType, Value
from edgellm.passes.memory import ALIGNMENT
from edgellm.runtime.gpu.arrays import DeviceArray, Pool
from edgellm.runtime.gpu.interchange import LEGACY_STREAM, View, host_array, is_on_gpu, view_of

Given = NDArray[Any] | View


class LeanModule:
    """Has `CompiledModule`'s methods. Results are numpy arrays, or `DeviceArray`s if an input is on the GPU."""

    device = "cuda"

    def __init__(self, stored: bundle.Bundle, manifest: bundle.Manifest) -> None:
        self.manifest, self.module, self._bundle = manifest, stored.module(), stored
        self.signature = Signature(**manifest.signature)
        constants = stored_constants(stored, self.module) if manifest.frozen else None
        self._executable = Executable(self.module, self.signature, stored.artifacts(), constants)
        self._paths = [value.name for value in self._executable.inputs]
        self._pool: Pool | None = None
        self._weights: dict[str, DeviceArray] = {}
        self._addresses: tuple[int, ...] | None = None  # of the weights that the engine reads
        self._lock = threading.Lock()
        self.fallbacks: list[str] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return rebuild(self.signature.structure, self.run(self.signature.bind(args, kwargs, self._paths)))

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """A call with its arrays, and its results, in flat order."""
        with self._lock, self._started() as pool:
            given = {path: self._read_input(path, x) for path, x in zip(self._paths, arrays, strict=True)}
            shapes = self._executable.shapes_of(tuple((x.dtype, x.shape) for x in given.values()))
            try:
                outputs: list[Any] = self._run(pool, given, shapes)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(self._executable.out_of_memory(shapes.sizes)) from error
            if not any(isinstance(x, View) for x in given.values()):
                returned = {how.get("output") for how in self.signature.results}
                outputs = [x.numpy() if n in returned else x for n, x in enumerate(outputs)]
        return [result_of(how, outputs, shapes.sizes) for how in self.signature.results]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bundle, with the buffers that calls change as they are now."""

        def read(value: Value) -> list[NDArray[Any]]:
            changed = value.name in self.signature.written_weights and value.name in self._weights
            return [self._weights[value.name].numpy() if changed else self._bundle.weights([value])[value.name]]

        with self._lock, bundle.replacing(Path(path)) as folder:
            bundle.write_weights(folder, list(self.module.inputs("weight").values()), read)
            bundle.write_description(folder, self.manifest, self.module)
            self._executable.artifacts.copy_used(folder)

    def start(self) -> None:
        """Put the engine and the weights on the GPU, if they are not there yet."""
        with self._lock, self._started():
            pass

    def close(self) -> None:
        """Free the engine and the weights that no call changes. A later call loads them again."""
        with self._lock:
            self._executable.close()
            self._weights = {name: x for name, x in self._weights.items() if name in self.signature.written_weights}
            if self._pool:
                self._pool.close()
            self._pool = self._addresses = None

    @contextmanager
    def _started(self) -> Iterator[Pool]:
        """With the context current. The block's work is finished when it ends, so its inputs are free to go."""
        pool = self._pool = self._pool or Pool(require_gpu(USE_CPU))
        with pool.device.current():
            try:
                if self._addresses is None:
                    self._load(pool)
                yield pool
            finally:
                call("cuStreamSynchronize", LEGACY_STREAM)

    def _load(self, pool: Pool) -> None:
        try:
            self._executable.start()
            for name, value in self._executable.weights.items():
                if name not in self._weights:
                    self._weights[name] = pool.upload(self._bundle.weights([value])[name])
        except OutOfMemoryError as error:
            smallest = {name: bounds.min for name, bounds in self._executable.graph.ranges.items()}
            raise OutOfMemoryError(self._executable.out_of_memory(smallest)) from error
        self._addresses = tuple(self._weights[name].address for name in self._executable.read_weights)

    def _read_input(self, path: str, x: Any) -> Given:
        given = view_of(x, path) if is_on_gpu(x) else host_array(x, path)
        if self.signature.reads_strides and isinstance(given, np.ndarray) and not given.flags.c_contiguous:
            raise strided_input(path)  # `view_of` refuses every strided array on the GPU
        if path in self.signature.written_inputs and not (
            given.writable if isinstance(given, View) else given.flags.writeable
        ):
            raise EdgeLLMError(f"The module changes {path} in place, and that array is read-only. Pass a copy.")
        if self.manifest.dtype and isinstance(given, np.ndarray) and "float" in given.dtype.name:
            return given.astype(DType(self.manifest.dtype).numpy, copy=False)
        return given

    def _run(self, pool: Pool, given: dict[str, Given], shapes: Shapes) -> list[DeviceArray]:
        executable, signature = self._executable, self.signature
        inputs = [_on_gpu(pool, given[self._paths[n]]) for n in executable.read_inputs]
        pairs = zip(shapes.outputs, executable.graph.outputs, strict=True)
        outputs = [pool.empty(shape, value.dtype) for shape, value in pairs]
        written = tuple(outputs[n].address for n in executable.written_outputs)
        executable.launch(LEGACY_STREAM, shapes, tuple(x.address for x in inputs), self._addresses or (), written)
        for name, index in signature.written_weights.items():
            outputs[index].copy_to(self._weights[name].address)
        for path, index in signature.written_inputs.items():
            if isinstance(target := given[path], View):
                outputs[index].copy_to(target.address)
            else:
                target[...] = outputs[index].numpy()
        return outputs


def _on_gpu(pool: Pool, x: Given) -> View | DeviceArray:
    if not isinstance(x, View):
        return pool.upload(x)
    if x.address % ALIGNMENT == 0:
        return x
    (aligned := pool.empty(x.shape, DType(x.dtype))).copy_from(x.address)
    return aligned
