"""The CUDA driver and TensorRT's runtime over `EmulatedDevice`, so that `load` runs the real `Device` and `Engine`.

It is as strict as the driver where a fault could show: about a thread's context, and about a stream that is capturing.
"""

import copy
import ctypes
import dataclasses
import functools
import gc
import itertools
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as cuda

from edgellm.base.driver import Gpu
from edgellm.ir.sizes import solve
from edgellm.kernels.loader import launch_function, load_function
from edgellm.lowering.build import input_name, lower, output_name
from edgellm.lowering.library import find_tensorrt
from edgellm.runtime.gpu.device import Device

from .device import TARGET, EmulatedDevice

GPU = Gpu("Emulated GPU", TARGET.sm, TARGET.multiprocessors, 2**30, "13.0")
CUBIN, ENGINE = b"\x7fELF", b"ftrt"  # how real ones start
_BYTE = np.dtype(np.uint8)
_NEED_NO_CONTEXT = ("cuDevice", "cuCtxPush")


class Failure(Exception):
    """Holds the end of a CUresult's name."""


def require(condition, status):
    if not condition:
        raise Failure(status)


class Driver:
    """Each method whose name starts with "cu" stands for the driver's function. All streams are one."""

    def __init__(self):
        self.device, self.objects, self.numbers = EmulatedDevice(), {}, itertools.count(1)
        self.thread = threading.local()  # its depth of contexts, and what the driver would read from raw bytes
        self.capturing, self.waited = set(), []  # of the caller's streams: those in a capture, and those made to wait

    def install(self, patch):
        gc.collect()  # or an earlier test's model might be freed through this driver
        patch.setenv("EDGELLM_CANARY", "0")  # it is slow here, and has tests of its own
        for name in (name for name in dir(self) if name.startswith("cu")):
            patch.setattr(cuda, name, functools.partial(self._call, name))
        tensorrt, load_engine = copy.copy(find_tensorrt(gpu_present=False)), Device.load_engine
        tensorrt.api = SimpleNamespace(**vars(tensorrt.api) | {"Runtime": lambda _: Runtime(self)})

        def noting(function, place):
            def call(*arguments):
                self.thread.noted = arguments[place]
                return function(*arguments)

            return call

        patch.setattr("edgellm.runtime.gpu.device.keep_overlap", lambda *_: None)  # it edits a real graph's edges
        patch.setattr("edgellm.runtime.gpu.runtime_cache._LOADED", {})
        patch.setattr("edgellm.api.model.require_gpu", lambda _: GPU)
        patch.setattr("edgellm.api.modules.executable.require_gpu", lambda _: GPU)
        patch.setattr("edgellm.api.modules.lean.require_gpu", lambda _: GPU)
        patch.setattr("edgellm.api.loading.require_gpu", lambda _: GPU)
        patch.setattr("edgellm.runtime.gpu.device.find_tensorrt", lambda **_: tensorrt)
        patch.setattr("edgellm.runtime.gpu.device.compile_kernel", lambda *_: CUBIN + bytes(60))
        patch.setattr("edgellm.runtime.gpu.engine.build_apart", lambda *_: ENGINE + bytes(60))
        patch.setattr("edgellm.runtime.gpu.device.load_function", noting(load_function, 0))
        patch.setattr("edgellm.runtime.gpu.device.launch_function", noting(launch_function, 3))
        patch.setattr(Device, "load_engine", noting(load_engine, slice(1, None)))

    def _call(self, name, *arguments):
        try:
            require(name.startswith(_NEED_NO_CONTEXT) or vars(self.thread).get("depth"), "INVALID_CONTEXT")
            results = getattr(self, name)(*arguments)
        except Failure as failure:
            return getattr(cuda.CUresult, f"CUDA_ERROR_{failure}"), None
        return cuda.CUresult.CUDA_SUCCESS, *(results if isinstance(results, tuple) else [results])

    def _make(self, thing=None):
        self.objects[number := next(self.numbers)] = thing
        return number

    def _create(self, *_):
        return self._make(SimpleNamespace())

    def _destroy(self, handle):
        del self.objects[handle]

    def _idle(self, *_):
        require(self.device.captured is None, "STREAM_CAPTURE_UNSUPPORTED")

    def _nothing(self, *_):
        return 0

    def _same(self, handle, _):
        return handle

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuDevicePrimaryCtxRelease = cuCtxGetDevice = _nothing
    cuFuncSetAttribute = cuFuncGetAttribute = _nothing
    cuStreamCreate = cuEventCreate = _create
    cuStreamDestroy = cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy
    cuStreamSynchronize = cuEventSynchronize = _idle
    cuModuleGetFunction = cuMemHostGetDevicePointer = _same

    def cuDeviceGetAttribute(self, attribute, _):
        return {"CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": TARGET.shared_memory + 1024}[attribute.name]

    def cuCtxPushCurrent(self, _):
        self.thread.depth = vars(self.thread).get("depth", 0) + 1

    def cuCtxPopCurrent(self):
        self.thread.depth -= 1

    def cuMemGetInfo(self):
        return GPU.memory - sum(map(len, self.device.blocks)), GPU.memory

    def cuMemAlloc(self, size, *_):
        require(size <= self.cuMemGetInfo()[0], "OUT_OF_MEMORY")
        address = self.device.allocate(size)
        self.objects[address] = self.device.blocks[-1]
        return address

    def cuMemFree(self, address):
        freed = self.objects.pop(address)
        self.device.blocks = [block for block in self.device.blocks if block is not freed]

    cuMemHostAlloc, cuMemFreeHost = cuMemAlloc, cuMemFree

    def cuMemsetD8Async(self, address, value, size, _):
        self.device.queue(lambda: self.device.view(address, (size,), _BYTE).fill(value))

    def cuMemcpyDtoDAsync(self, to, source, size, _):
        self.device.copy(to, source, size)

    def cuMemcpy2DAsync(self, how, _):
        require(how.WidthInBytes <= how.srcPitch == how.dstPitch, "INVALID_VALUE")
        self.device.copy_strided(int(how.dstDevice), int(how.srcDevice), how.WidthInBytes, how.Height, how.srcPitch)

    def cuMemcpyHtoDAsync(self, to, source, size, _):
        self._idle()
        ctypes.memmove(self.device.view(to, (size,), _BYTE).ctypes.data, source, size)

    def cuMemcpyDtoHAsync(self, to, source, size, _):
        self._idle()
        ctypes.memmove(to, self.device.view(source, (size,), _BYTE).ctypes.data, size)

    def cuEventRecord(self, event, _):
        self.device.record(self.objects[event])

    def cuEventElapsedTime(self, start, end):
        return 1e3 * self.device.seconds(self.objects[start], self.objects[end])

    def cuModuleLoadData(self, cubin):
        require(cubin.startswith(CUBIN), "INVALID_IMAGE")
        return self._make(self.thread.noted)

    def cuLaunchKernelEx(self, config, function, *_):
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        if not config.numAttrs:  # our only attribute is the one that allows an early start
            self.device.queue(self._nothing)
        self.device.launch(self.objects[function], grid, self.thread.noted)

    def cuStreamWaitEvent(self, stream, *_):
        require(stream not in self.capturing, "STREAM_CAPTURE_ISOLATION")
        self.waited.append(stream)

    def cuStreamIsCapturing(self, stream):
        return cuda.CUstreamCaptureStatus(int(stream in self.capturing))

    def cuStreamBeginCapture(self, *_):
        require(self.device.captured is None, "ILLEGAL_STATE")
        self.device.captured = []

    def cuStreamEndCapture(self, _):
        require(self.device.captured is not None, "ILLEGAL_STATE")
        steps, self.device.captured = self.device.captured, None
        return self._make(steps)

    def cuGraphInstantiate(self, graph, _):
        return self._make(self.objects[graph])

    def cuGraphUpload(self, graph, _):
        assert graph in self.objects

    def cuGraphLaunch(self, graph, _):
        self.device.launch_graph(self.objects[graph])


class Runtime:
    def __init__(self, driver):
        self.driver = driver

    def deserialize_cuda_engine(self, data):
        return Engine(self.driver.device, *self.driver.thread.noted) if data.startswith(ENGINE) else None


class Engine:
    device_memory_size_v2 = 0

    def __init__(self, device, graph, frozen=None):
        self.device, self.whole, self.frozen = device, graph, frozen
        self.graph = dataclasses.replace(graph, inputs=[v for v in graph.inputs if not frozen or v.role != "weight"])

    @functools.cached_property
    def lowered(self):
        network = lower(self.whole, find_tensorrt(gpu_present=False), self.device.target, self.frozen)
        return SimpleNamespace(graph=self.graph, network=network)

    def create_runtime_config(self):
        cache = SimpleNamespace(serialize=lambda: b"finished kernels", deserialize=lambda _: True)
        return SimpleNamespace(
            set_execution_context_allocation_strategy=id, set_runtime_cache=id, create_runtime_cache=lambda: cache
        )

    def create_execution_context(self, _):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.shapes, self.addresses = engine, {}, {}

    def set_device_memory(self, address, size):
        self.workspace = address

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, _):
        graph = self.engine.graph
        loops = [node for node in graph.nodes if node.op == "rnn" and not isinstance(node[0].shape[0], int)]
        if loops and self.engine.device.capturing:  # "this TRT engine is not stream capturable"
            return False
        varying = [
            (value.shape, self.shapes[input_name(n)]) for n, value in enumerate(graph.inputs) if value.type.symbols
        ]
        sizes = solve(axis for pair in varying for axis in zip(*pair, strict=True))
        names = [*map(input_name, range(len(graph.inputs))), *map(output_name, range(len(graph.outputs)))]
        self.engine.device.enqueue(self.engine.lowered, sizes, [self.addresses[name] for name in names], self.workspace)
        return True
