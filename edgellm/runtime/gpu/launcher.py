"""Runs a plain module's engine on the caller's stream and the caller's memory, from CUDA graphs that it keeps.

A CUDA graph fixes shapes and addresses, so both are its key. Allocators hand out the same few addresses again and
again, and a steady loop needs a few graphs. A tensor that keeps moving goes through a staging buffer instead.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from cuda.bindings import driver as cuda

from edgellm.base.driver import call
from edgellm.errors import DeviceError, EdgeLLMError, OutOfMemoryError
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.gpu.engine import Engine
from edgellm.runtime.gpu.overlap import append_to_capture

# A shape's graphs need an execution context of their own, for which TensorRT-RTX compiles kernels. The first shapes get
# one at once, and later ones when they recur. None is ever dropped, since a caller's own graph may use it.
FIRST_SHAPES, CALLS_TO_KEEP, MAX_SHAPES = 8, 3, 32
MAX_COUNTED_SHAPES = 1024
MAX_GRAPHS = 128
MAX_PLACEMENTS = 8  # graphs that differ only in where the inputs and outputs are
MAX_STAGING_BYTES = 2**28

Addresses = tuple[int, ...]


class _Key(NamedTuple):
    shape: tuple[int, ...]
    weights: Addresses
    tensors: Addresses  # the inputs, then the outputs


class Launcher:
    """Not thread-safe. Launches share one workspace, so those on different streams are ordered by an event."""

    def __init__(self, device: Device, engine: Engine, input_count: int) -> None:
        """The engine's first `input_count` inputs come with each call, and the others are weights."""
        self.device, self.engine, self._input_count = device, engine, input_count
        self._values = [*engine.network.inputs[:input_count], *engine.network.outputs]
        self._graphs: OrderedDict[_Key, tuple[Any, ExitStack]] = OrderedDict()  # least recently used first
        self._staging: dict[tuple[int, ...], dict[int, tuple[int, int]]] = {}  # shape -> tensor -> address, bytes
        self._shapes: set[tuple[int, ...]] = set()  # those with a context of their own
        self._calls = Counter[tuple[int, ...]]()  # of the others
        self._shared_shape: tuple[int, ...] | None = None  # what the shared context last ran
        self._stream: int | None = None  # of the last launch
        self._done = device.event()
        self._workspace = self._allocate(engine.workspace_size)

    def launch(
        self, stream: int, sizes: dict[str, int], inputs: Addresses, weights: Addresses, outputs: Addresses
    ) -> None:
        key = _Key(tuple(sizes.values()), weights, inputs + outputs)
        with self.device.current():
            if call("cuStreamIsCapturing", stream) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
                self._join_capture(stream, sizes, key)
                return
            if stream != self._stream:
                call("cuStreamWaitEvent", stream, self._done, 0)
                self._stream = stream
            try:
                if key.shape in self._shapes or (self.engine.capturable and self._admit(stream, sizes, key)):
                    self._replay(stream, sizes, key)
                else:
                    self._run_shared(stream, sizes, key)
            finally:
                call("cuEventRecord", self._done, stream)

    def close(self) -> None:
        with self.device.current():
            with suppress(DeviceError):  # after a fault there is nothing to wait for
                self.device.wait(self._done)
            while self._graphs:
                self._drop(next(iter(self._graphs)))
        self.device.close()

    def _admit(self, stream: int, sizes: dict[str, int], key: _Key) -> bool:
        """Gives a new shape a context, if it is due one."""
        if len(self._calls) >= MAX_COUNTED_SHAPES:
            self._calls.clear()
        self._calls[key.shape] += 1
        if len(self._shapes) >= (MAX_SHAPES if self._calls[key.shape] >= CALLS_TO_KEEP else FIRST_SHAPES):
            return False
        self._enqueue(stream, sizes, key)  # TensorRT must run a shape once before it can be captured
        self._shapes.add(key.shape)
        return True

    def _replay(self, stream: int, sizes: dict[str, int], given: _Key) -> None:
        if (key := self._staged(given)) not in self._graphs:
            self._stage_moving(sizes, key)
            self._capture(sizes, key := self._staged(given))
        self._graphs.move_to_end(key)
        staging = self._staging.get(key.shape, {}).items()
        for n, (address, size) in staging:
            if n < self._input_count:
                call("cuMemcpyDtoDAsync", address, given.tensors[n], size, stream)
        call("cuGraphLaunch", self._graphs[key][0], stream)
        for n, (address, size) in staging:
            if n >= self._input_count:
                call("cuMemcpyDtoDAsync", given.tensors[n], address, size, stream)

    def _staged(self, key: _Key) -> _Key:
        if not (staging := self._staging.get(key.shape)):
            return key
        return key._replace(tensors=tuple(staging[n][0] if n in staging else x for n, x in enumerate(key.tensors)))

    def _stage_moving(self, sizes: dict[str, int], key: _Key) -> None:
        """If a shape has too many graphs, each tensor in which they differ gets a staging buffer."""
        placements = [other for other in self._graphs if other[:2] == key[:2]]
        if len(placements) < MAX_PLACEMENTS:
            return
        staging = self._staging.setdefault(key.shape, {})
        for n, value in enumerate(self._values):
            moves = n not in staging and any(other.tensors[n] != key.tensors[n] for other in placements)
            used = sum(size for buffers in self._staging.values() for _, size in buffers.values())
            if moves and 0 < (size := value.type.nbytes(sizes)) <= MAX_STAGING_BYTES - used:
                with suppress(OutOfMemoryError):  # it is then read where it is, by a new graph each time
                    staging[n] = self._allocate(size), size
        for other in placements:
            self._drop(other)

    def _capture(self, sizes: dict[str, int], key: _Key) -> None:
        if len(self._graphs) >= MAX_GRAPHS:
            self._drop(next(iter(self._graphs)))
        with ExitStack() as owner:
            graph = self.device.capture(partial(self._enqueue, int(self.device.stream), sizes, key), owner)
            self._graphs[key] = graph, owner.pop_all()

    def _drop(self, key: _Key) -> None:
        self._graphs.pop(key)[1].close()  # the driver keeps a graph until it has run

    def _run_shared(self, stream: int, sizes: dict[str, int], key: _Key) -> None:
        """For a rare shape. Where kernels can overlap, the result still comes from a graph; see `keep_overlap`."""
        run = partial(self._enqueue, sizes=sizes, key=key, shared=True)
        overlaps = self.device.target.dependent_launch and self.engine.capturable
        if self._shared_shape != key.shape or not overlaps:
            self._shared_shape = None
            run(stream)
            self._shared_shape = key.shape
        if overlaps:
            with ExitStack() as owner:
                call("cuGraphLaunch", self.device.capture(partial(run, int(self.device.stream)), owner), stream)

    def _join_capture(self, stream: int, sizes: dict[str, int], key: _Key) -> None:
        """As a child graph, since the edges that `keep_overlap` changes must be ours alone."""
        if not self.engine.capturable:
            raise EdgeLLMError(
                "A recurrent layer whose length varies cannot be captured in a CUDA graph. Compile for a fixed length."
            )
        if key.shape not in self._shapes:
            raise EdgeLLMError(
                "The module has not been warmed up for these shapes, so it cannot be captured in a CUDA graph. "
                f"Call it {CALLS_TO_KEEP} times with them before the capture. It keeps at most {MAX_SHAPES} shapes."
            )
        with ExitStack() as owner:
            graph = self.device.record_graph(partial(self._enqueue, int(self.device.stream), sizes, key), owner)
            append_to_capture(stream, int(graph))

    def _enqueue(self, stream: int, sizes: dict[str, int], key: _Key, shared: bool = False) -> None:
        count = self._input_count
        addresses = [x or self._workspace for x in (*key.tensors[:count], *key.weights, *key.tensors[count:])]
        self.engine.enqueue(sizes, addresses, self._workspace, stream, shared)  # an empty tensor needs an address too

    def _allocate(self, size: int) -> int:
        address = self.device.allocate(size)
        call("cuStreamSynchronize", self.device.stream)  # it is zeroed there, and used on other streams
        return address
