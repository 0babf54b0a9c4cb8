"""Loads a cubin, and launches its kernel."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from edgellm.driver import call
from edgellm.ir import evaluate
from edgellm.kernels.launch import Kernel, Launch

Argument = ctypes.c_uint64 | ctypes.c_int | ctypes.c_uint | ctypes.c_float


def load_function(kernel: Kernel, cubin: bytes, recompile: Callable[[], bytes]) -> tuple[Any, Any]:
    """The module, and the function in it."""
    status, module = cuda.cuModuleLoadData(cubin)
    if status != cuda.CUresult.CUDA_SUCCESS:  # from an NVRTC newer than this driver
        module = call("cuModuleLoadData", recompile())
    function = call("cuModuleGetFunction", module, kernel.entry.encode())
    limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call("cuFuncSetAttribute", function, limit, kernel.shared)
    return module, function


def launch_function(
    function: Any, kernel: Kernel, grid: Sequence[int], arguments: Sequence[Argument], stream: Any, early: bool
) -> None:
    """With `early`, it may start before the kernel ahead of it has finished."""
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared, stream
    if early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)


def pack(addresses: Iterable[int], scalars: Iterable[int] = ()) -> list[Argument]:
    return [*map(ctypes.c_uint64, addresses), *map(ctypes.c_int, scalars)]


def arguments_of(
    launch: Launch,
    sizes: Mapping[str, int],
    operands: Sequence[int],
    results: Sequence[int],
    scratch: int,
    counters: int,
) -> list[Argument]:
    """In the order that `Launch` gives."""
    addresses = [*operands, *(address for n, address in enumerate(results) if n not in launch.updates)]
    addresses += [scratch] * (launch.scratch != 0) + [counters] * (launch.counters != 0)
    return pack(addresses, (evaluate(size, sizes) for size in launch.scalars))
