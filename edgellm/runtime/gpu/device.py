"""One stream on the GPU, and everything that was allocated, loaded or captured for it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from edgellm.base.artifacts import Artifacts
from edgellm.base.driver import Gpu, call
from edgellm.errors import OutOfMemoryError
from edgellm.ir import Graph
from edgellm.ir.ops import in_place
from edgellm.kernels.launch import Kernel
from edgellm.kernels.loader import Argument, launch_function, load_function
from edgellm.kernels.nvrtc import compile_kernel, cubin_key, require_driver
from edgellm.lowering.build import Standalone
from edgellm.lowering.library import find_tensorrt
from edgellm.passes.memory import amount
from edgellm.runtime.gpu.engine import Engine
from edgellm.runtime.gpu.overlap import keep_overlap

MAX_PITCH = 2**31 - 1  # of a 2D copy
# On a board, the host waits for the stream once uploads hold this many bytes. A small one counts as the second.
UPLOADING_BYTES, LEAST_UPLOAD = 8 << 20, 256


class Device:
    """Work is queued in order. Every method but `close` must be called inside `current()`."""

    def __init__(self, gpu: Gpu, artifacts: Artifacts, context: Any = None) -> None:
        """`context` is that of a `partition`."""
        self.target, self.artifacts, self._driver = gpu.target, artifacts, gpu.driver
        self._uploading: list[NDArray[Any]] = []  # copies that queued uploads may still read
        self._uploading_bytes = 0
        self._owned = ExitStack()
        self._handle = call("cuDeviceGet", 0)
        primary = call("cuDevicePrimaryCtxRetain", self._handle)
        self._context = primary if context is None else context
        self._functions: dict[Kernel, Any] = {}
        self._graphs: dict[Hashable, Any] = {}
        self._follows_kernel = self.capturing = self._closed = False
        self.stream: Any = None
        with self.closing_on_error():
            self.stream = self._own(
                "cuStreamDestroy", call("cuStreamCreate", cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            )

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """`current`, for a load, which must give back what it took if it fails."""
        try:
            with self.current():
                yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._closed:  # a second release would take the context from under the process's other models
            return
        self._closed = True
        with self.current():
            if self.stream is not None:
                cuda.cuStreamSynchronize(self.stream)
            self._owned.close()
        call("cuDevicePrimaryCtxRelease", self._handle)

    def free_memory(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def allocate(self, size: int, owner: ExitStack | None = None) -> int:
        """Zeroed. It is freed with `owner`, which must not close while the stream uses it, or else with the device."""
        try:
            address = int(self._own("cuMemFree", call("cuMemAlloc", max(size, 1)), owner))
        except OutOfMemoryError as error:
            free = amount(self.free_memory())
            raise OutOfMemoryError(
                f"The GPU is out of memory: {amount(size)} was asked for, with {free} free."
            ) from error
        self.zero(address, size)
        return address

    def allocate_shared(self, count: int) -> tuple[NDArray[np.int32], int]:
        """Host memory that kernels can write: as an array, and at its address on the GPU."""
        host = self._own("cuMemFreeHost", call("cuMemHostAlloc", 4 * count, cuda.CU_MEMHOSTALLOC_DEVICEMAP))
        array = np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(host))
        return array, int(call("cuMemHostGetDevicePointer", host, 0))

    def zero(self, address: int, size: int) -> None:
        self._queue("cuMemsetD8Async", address, 0, size)

    def copy(self, to: int, source: int, size: int) -> None:
        self._queue("cuMemcpyDtoDAsync", to, source, size)

    def copy_strided(self, to: int, source: int, size: int, count: int, stride: int) -> None:
        """`count` runs of `size` bytes, which start `stride` bytes apart at both ends."""
        if stride > MAX_PITCH:
            for offset in range(0, count * stride, stride):
                self.copy(to + offset, source + offset, size)
            return
        how = cuda.CUDA_MEMCPY2D()
        how.srcMemoryType = how.dstMemoryType = cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        how.dstDevice, how.srcDevice, how.WidthInBytes, how.Height = to, source, size, count
        how.srcPitch = how.dstPitch = stride
        self._queue("cuMemcpy2DAsync", how)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """`array` may then be changed or dropped, unless it is from `allocate_shared`.

        A card's driver stages pageable memory before it returns. A board's need not, so there a copy is kept.
        """
        array = np.ascontiguousarray(array)
        if self.target.shares_memory and array.nbytes < UPLOADING_BYTES:
            self._uploading.append(array := array.copy())
        self._queue("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes)
        self._uploading_bytes += self.target.shares_memory * max(array.nbytes, LEAST_UPLOAD)
        if self._uploading_bytes >= UPLOADING_BYTES:
            self._synchronize()

    def download(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        self._queue("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes)
        self._synchronize()
        return array

    def event(self, timed: bool = False) -> Any:
        flags = 0 if timed else cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return self._own("cuEventDestroy", call("cuEventCreate", flags))

    def seconds(self, start: Any, end: Any) -> float:
        """Between two timed events that have passed."""
        return float(call("cuEventElapsedTime", start, end)) / 1e3

    def record(self, event: Any) -> None:
        self._queue("cuEventRecord", event)

    def wait(self, event: Any) -> None:
        call("cuEventSynchronize", event)

    def load_engine(self, network: Graph, frozen: Standalone | None = None) -> Engine:
        engine = Engine(network, find_tensorrt(gpu_present=True), self.target, self.artifacts, frozen)
        self._owned.callback(engine.close)
        return engine

    def enqueue(self, engine: Engine, sizes: dict[str, int], addresses: Sequence[int], workspace: int) -> None:
        """Where kernels can overlap, an engine's result comes from a graph if it can; see `keep_overlap`."""
        self._follows_kernel, run = False, partial(engine.enqueue, sizes, addresses, workspace, int(self.stream))
        if self.capturing or not (self.target.dependent_launch and engine.capturable):
            run()
            return
        if not engine.has_run(sizes):  # as it must have before a capture
            call("cuStreamSynchronize", self.stream)
            run()
            if in_place(engine.network):  # it has moved its state on, and cannot run twice
                return
        with ExitStack() as owner:  # the driver keeps a graph until it has run
            self._queue("cuGraphLaunch", self.capture(run, owner))

    def load_kernel(self, kernel: Kernel) -> None:
        key, build = cubin_key(kernel, self.target), partial(compile_kernel, kernel, self.target)

        def again() -> bytes:
            require_driver(self._driver)
            return self.artifacts.rebuild(key, "cubin", build)

        module, self._functions[kernel] = load_function(kernel, self.artifacts.get(key, "cubin", build), again)
        self._own("cuModuleUnload", module)

    def launch(self, kernel: Kernel, grid: Sequence[int], arguments: Sequence[Argument]) -> None:
        early = self._follows_kernel and self.target.dependent_launch
        launch_function(self._functions[kernel], kernel, grid, arguments, self.stream, early)
        self._follows_kernel = True

    def replay(self, key: Hashable, work: Callable[[], object]) -> None:
        """Queue `work` as one CUDA graph. The first call runs it directly, as TensorRT needs before a capture."""
        if key in self._graphs:
            self._queue("cuGraphLaunch", self._graphs[key])
            return
        work()
        self._graphs[key] = self.capture(work, self._owned)
        self._queue("cuGraphUpload", self._graphs[key])

    def capture(self, work: Callable[[], object], owner: ExitStack) -> Any:
        """What `work` queues on our stream, as a graph that can be launched until `owner` closes."""
        return self._own("cuGraphExecDestroy", call("cuGraphInstantiate", self.record_graph(work, owner), 0), owner)

    def record_graph(self, work: Callable[[], object], owner: ExitStack) -> Any:
        """As `capture`, but not instantiated."""
        self._follows_kernel, self.capturing = False, True
        try:
            call("cuStreamBeginCapture", self.stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            work()
            graph = self._own("cuGraphDestroy", call("cuStreamEndCapture", self.stream), owner)
        except BaseException:
            # A stream left capturing would run nothing more. If it is not, this fails and does no harm.
            status, unfinished = cuda.cuStreamEndCapture(self.stream)
            if status == cuda.CUresult.CUDA_SUCCESS:
                cuda.cuGraphDestroy(unfinished)
            raise
        finally:
            self._follows_kernel = self.capturing = False
        if self.target.dependent_launch:
            keep_overlap(int(graph), {int(function) for function in self._functions.values()})
        return graph

    def _synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)
        self._uploading, self._uploading_bytes = [], 0

    def _queue(self, name: str, *arguments: Any) -> None:
        self._follows_kernel = False
        call(name, *arguments, self.stream)

    def _own(self, destructor: str, handle: Any, owner: ExitStack | None = None) -> Any:
        (owner or self._owned).callback(getattr(cuda, destructor), handle)
        return handle
