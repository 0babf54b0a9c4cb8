"""`edgellm.runtime.gpu.device.Device` in host memory."""

import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.base.targets import TARGETS
from edgellm.ir.ops import in_place
from edgellm.kernels.nvrtc import SOURCES, cubin_key
from edgellm.lowering.build import lower
from edgellm.lowering.library import find_tensorrt

from .dependent_launch import KernelChain
from .network import interpret

HERE = Path(__file__).parent
TARGET = replace(TARGETS["sm120"], multiprocessors=4)  # the least shared memory of any target
GUARD = 256
FAULTS = {
    1: "deadlocked",
    2: "wrote past its shared memory",
    3: "takes another number of arguments",
    4: "used an address that is not mapped",
}


@functools.cache
def compile_for_host(kernel):
    stamp = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HERE.glob("*.cuh")))).hexdigest()[:8]
    library = (
        Path(tempfile.gettempdir()) / f"edgellm-emulator-{os.getuid()}" / f"{cubin_key(kernel, TARGET)}-{stamp}.so"
    )
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = (
            "-std=c++17 -O1 -march=native -w -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -U_FORTIFY_SOURCE"
        )
        command = ["g++", *flags.split(), "-I", HERE, "-I", SOURCES, "-o", partial, "-x", "c++", "-"]
        subprocess.run(command, input=kernel.source + '#include "launcher.cuh"\n', text=True, check=True)
        partial.replace(library)
    return ctypes.PyDLL(str(library))  # keeps the GIL, as a launch takes over SIGSEGV for the whole process


class EmulatedDevice:
    def __init__(self, target=TARGET):
        self.target, self.blocks, self.graphs, self.captured = target, [], {}, None
        self.artifacts, self.chain = Artifacts([cache_folder()]), KernelChain()

    @property
    def capturing(self):
        return self.captured is not None

    def current(self):
        return contextlib.nullcontext()

    closing_on_error = current

    def close(self):
        self.blocks.clear()

    def allocate(self, size, owner=None):
        """On pages of its own, which a launch can make read-only."""
        self.chain.finish()
        block = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
        block[:GUARD] = block[-GUARD:] = 0xFF
        self.blocks.append(block)
        return block.ctypes.data + GUARD

    def allocate_shared(self, count):
        address = self.allocate(4 * count)
        return self.view(address, (count,), np.dtype(np.int32)), address

    def view(self, address, shape, dtype):
        size = int(np.prod(shape)) * dtype.itemsize
        for block in self.blocks:
            start = address - block.ctypes.data
            if GUARD <= start <= len(block) - GUARD - size:
                return block[start : start + size].view(dtype).reshape(shape)
        raise AssertionError("an access lies outside every allocation")

    def zero(self, address, size):
        self.upload(address, np.zeros(size, np.uint8))

    def copy(self, to, source, size):
        self.queue(lambda: self.upload(to, self.download(source, (size,), np.dtype(np.uint8))))

    def copy_strided(self, to, source, size, count, stride):
        for offset in range(0, count * stride, stride):
            self.copy(to + offset, source + offset, size)

    def upload(self, address, array):
        assert self.captured is None
        self.chain.finish()
        self.view(address, array.shape, array.dtype)[...] = array

    def download(self, address, shape, dtype):
        assert all((block[:GUARD] == 0xFF).all() and (block[-GUARD:] == 0xFF).all() for block in self.blocks)
        self.chain.finish()
        return self.view(address, shape, dtype).copy()

    def event(self, timed=False):
        return SimpleNamespace()

    def record(self, event):
        self.chain.finish()
        event.time = time.perf_counter()

    def wait(self, event):
        """Work is done as it is queued, so there is nothing to wait for."""

    def seconds(self, start, end):
        return end.time - start.time

    def load_engine(self, graph):
        return SimpleNamespace(
            graph=graph, network=lower(graph, find_tensorrt(gpu_present=False), self.target), workspace_size=0
        )

    def enqueue(self, engine, sizes, addresses, workspace):
        values, count = [*engine.graph.inputs, *engine.graph.outputs], len(engine.graph.inputs)
        arrays = [self.view(a, v.type.concrete(sizes), v.dtype.numpy) for a, v in zip(addresses, values, strict=True)]
        arrays = [array for n, array in enumerate(arrays) if n - count not in in_place(engine.graph)]
        assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) if n >= count for b in arrays[:n])

        def work():
            for out, result in zip(arrays[count:], interpret(engine.network, arrays[:count]), strict=True):
                assert (out.shape, out.dtype) == (result.shape, result.dtype)
                out[...] = result

        self.queue(work)

    def load_kernel(self, kernel):
        assert kernel.shared <= self.target.shared_memory

    def launch(self, kernel, grid, arguments):
        """Behind another kernel it starts early, as `Device.launch` has it."""

        def work():
            if not self.target.dependent_launch:
                self.chain.finish()
            pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
            with self.chain.running(kernel, self._reached_by(arguments)) as overlap:
                given = kernel.shared, len(arguments), pointers, ctypes.byref(overlap)
                fault = compile_for_host(kernel).launch(*(*grid, 1, 1)[:3], *given)
                assert not fault, f"{kernel.name} {FAULTS[fault]}"

        self._submit(work)

    def _reached_by(self, arguments):
        starts = np.array([block.ctypes.data for block in self.blocks], np.uint64)
        ends = starts + np.array([len(block) for block in self.blocks], np.uint64)
        addresses = np.array([each.value for each in arguments if ctypes.sizeof(each) == 8], np.uint64)[:, None]
        return [self.blocks[n] for n in np.flatnonzero(((starts <= addresses) & (addresses < ends)).any(0))]

    def replay(self, key, work):
        """As a CUDA graph does, this keeps the addresses and sizes of the first call."""
        if key not in self.graphs:
            self.captured = []
            work()
            self.graphs[key], self.captured = self.captured, None
        self.launch_graph(self.graphs[key])

    def launch_graph(self, steps):
        self.queue(lambda: [step() for step in steps])

    def queue(self, step):
        """Anything but a kernel: it starts when all before it has finished, and nothing starts until it has."""
        self._submit(lambda: (self.chain.finish(), step(), self.chain.finish()))

    def _submit(self, step):
        step() if self.captured is None else self.captured.append(step)
