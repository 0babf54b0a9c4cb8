"""Counts what this process holds of the GPU, real or emulated, and makes its calls go wrong on request.

The card's free memory would count other processes too, and NVML cannot tell them apart inside a container.
"""

import contextlib
import ctypes
import functools
import gc
import sys
import weakref
from collections import Counter

from cuda.bindings import driver as cuda

from edgellm.runtime.gpu.engine import Engine

FREED_BY = {
    "cuDevicePrimaryCtxRetain": "cuDevicePrimaryCtxRelease",
    "cuMemAlloc": "cuMemFree",
    "cuMemHostAlloc": "cuMemFreeHost",
    "cuStreamCreate": "cuStreamDestroy",
    "cuEventCreate": "cuEventDestroy",
    "cuModuleLoadData": "cuModuleUnload",
    "cuStreamEndCapture": "cuGraphDestroy",
    "cuGraphInstantiate": "cuGraphExecDestroy",
}
WATCHED = ("cuStreamBeginCapture", "cuLaunchKernelEx", "cuGraphLaunch", "cuMemcpyHtoDAsync", "cuEventSynchronize")
MORE_THAN_ANY_CARD = 2**40


class Ledger:
    def __init__(self, patch):
        gc.collect()  # or what an earlier test left would be counted when it is freed
        self.calls, self.tensorrt = Counter(), weakref.WeakSet()
        self._awaited, self._starved = [], None
        for name in (*FREED_BY, *FREED_BY.values(), *WATCHED):
            patch.setattr(cuda, name, functools.partial(self._call, name, getattr(cuda, name)))
        load, make_context = Engine.__init__, Engine._make_context

        def loading(engine, *arguments):
            load(engine, *arguments)
            self.tensorrt.add(engine._engine)

        def preparing(engine, *arguments):
            self.tensorrt.add(context := make_context(engine, *arguments))
            self._passed("context")
            return context

        patch.setattr(Engine, "__init__", loading)
        patch.setattr(Engine, "_make_context", preparing)

    def held(self):
        """How many of each thing. What TensorRT allocates for itself goes with its engines and contexts."""
        gc.collect()
        counts = {made: self.calls[made] - self.calls[freed] for made, freed in FREED_BY.items()}
        return counts | {"engines and contexts": len(self.tensorrt)}

    @contextlib.contextmanager
    def interrupting(self, *names):
        """Ctrl-C as the last of these calls returns, once they have come in this order."""
        self._awaited = list(names)
        try:
            yield
        finally:
            self._awaited = []

    @contextlib.contextmanager
    def starving(self, granted):
        """After `granted` more allocations, the driver itself refuses: each then asks it for more than it has."""
        self._starved = self.calls["cuMemAlloc"] + granted
        try:
            yield
        finally:
            self._starved = None

    def _call(self, name, function, *arguments):
        starved = name == "cuMemAlloc" and self.calls[name] == self._starved
        results = function(MORE_THAN_ANY_CARD) if starved else function(*arguments)
        self.calls[name] += results[0] == cuda.CUresult.CUDA_SUCCESS
        self._passed(name)
        return results

    def _passed(self, name):
        if self._awaited[:1] == [name]:
            del self._awaited[0]
            if not self._awaited:
                raise KeyboardInterrupt


class _Mallinfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t)]
    _fields_ += [("between", ctypes.c_size_t * 2), ("used", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]


def host_memory():
    """Python's small objects, and the bytes that malloc has given out. Unlike the resident size, both fall again."""
    gc.collect()
    sys._clear_type_cache()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    info = mallinfo()
    return sys.getallocatedblocks(), info.used + info.mapped
