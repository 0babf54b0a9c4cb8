"""Arrays on the GPU for a process with no torch. All their work is on the legacy default stream."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.base.artifacts import Artifacts
from edgellm.base.driver import Gpu, call
from edgellm.errors import EdgeLLMError, OutOfMemoryError
from edgellm.ir import DType
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.interchange import LEGACY_STREAM, dlpack_device, to_dlpack

MAX_IDLE_BLOCKS = 64


class Pool:
    """Reuses blocks by size, so that a loop's addresses recur and so do its CUDA graphs. Its arrays may outlive it."""

    def __init__(self, gpu: Gpu) -> None:
        self.device = Device(gpu, Artifacts([]))  # keeps the context alive
        self._idle = deque[tuple[int, int]]()  # size and address, oldest first. Any thread may append
        self._closed = False
        weakref.finalize(self, _close, self.device, self._idle)

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        """Not thread-safe, and the context must be current."""
        size = max(math.prod(shape) * dtype.itemsize, 1)
        block = min((block for block in self._idle.copy() if block[0] == size), default=None)
        if block:
            self._idle.remove(block)
        else:
            _free(self._idle, keep=MAX_IDLE_BLOCKS)
            try:
                block = size, int(call("cuMemAlloc", size))
            except OutOfMemoryError:
                _free(self._idle)
                block = size, int(call("cuMemAlloc", size))
        array = DeviceArray(block[1], shape, dtype, self.device)
        weakref.finalize(array, self._release, block).atexit = False
        return array

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        """Pinned memory must last until the stream is idle. Any other may be dropped at once."""
        made, dense = self.empty(array.shape, DType(array.dtype.name)), np.ascontiguousarray(array)
        if dense.size:
            call("cuMemcpyHtoDAsync", made.address, dense.ctypes.data, dense.nbytes, LEGACY_STREAM)
            if self.device.target.shares_memory:  # a board's driver may read it later
                call("cuStreamSynchronize", LEGACY_STREAM)
        return made

    def close(self) -> None:
        """Frees the idle blocks now, and each other one when its array goes."""
        self._closed = True
        with self.device.current():
            _free(self._idle)

    def _release(self, block: tuple[int, int]) -> None:
        if self._closed:
            with self.device.current():
                call("cuMemFree", block[1])
        else:
            self._idle.append(block)


def _free(idle: deque[tuple[int, int]], keep: int = 0) -> None:
    while len(idle) > keep:
        call("cuMemFree", idle.popleft()[1])


def _close(device: Device, idle: deque[tuple[int, int]]) -> None:
    with device.current():
        _free(idle)
    device.close()


class DeviceArray:
    """A finished result on the GPU. CuPy, Numba, JAX and others take it with no copy, and `numpy()` downloads it."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: DType, device: Device) -> None:
        self.address, self.shape, self.dtype, self._type, self._device = address, shape, dtype.numpy, dtype, device
        self.nbytes = math.prod(shape) * dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        array = np.empty(self.shape, self.dtype)
        if self.nbytes:
            with self._device.current():
                call("cuMemcpyDtoHAsync", array.ctypes.data, self.address, self.nbytes, LEGACY_STREAM)
                call("cuStreamSynchronize", LEGACY_STREAM)
        return array

    def copy_from(self, address: int) -> None:
        if self.nbytes:
            call("cuMemcpyDtoDAsync", self.address, address, self.nbytes, LEGACY_STREAM)

    def copy_to(self, address: int) -> None:
        if self.nbytes:
            call("cuMemcpyDtoDAsync", address, self.address, self.nbytes, LEGACY_STREAM)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self._type is DType.BF16:
            raise AttributeError("__cuda_array_interface__ has no bfloat16. Use DLPack.")
        data = self.address if self.nbytes else 0, False
        return {"version": 3, "data": data, "shape": self.shape, "typestr": self.dtype.str, "strides": None}

    def __dlpack__(self, *, copy: bool | None = None, dl_device: tuple[int, int] | None = None, **_: Any) -> Any:
        if copy or tuple(dl_device or dlpack_device()) != dlpack_device():
            raise _NoCopyError("A result is shared where it is, on the GPU. For a copy on the host, call numpy().")
        return to_dlpack(self.address, self.shape, self._type, self)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_device()

    def __repr__(self) -> str:
        return f"DeviceArray({self._type.value} {list(self.shape)})"


class _NoCopyError(EdgeLLMError, BufferError):
    """Also the error that DLPack asks for."""
