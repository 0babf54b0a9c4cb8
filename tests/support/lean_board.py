"""The command line, with the emulator for a GPU. test_install.py runs it in an environment that has no torch.

Engines and kernels that the bundle lacks are really built, as they are on a board, though the emulator runs neither.
"""

import importlib.util
import sys
from functools import partial

from emulator.device import TARGET, EmulatedDevice

import edgellm.base.driver
import edgellm.runtime.gpu.device
from edgellm.kernels.nvrtc import compile_kernel, cubin_key
from edgellm.lowering.build import engine_key
from edgellm.lowering.library import find_tensorrt
from edgellm.lowering.worker import build_apart


class Board(EmulatedDevice):
    def __init__(self, gpu, artifacts, context=None):
        super().__init__(gpu.target)
        self.artifacts = artifacts

    def load_engine(self, graph):
        tensorrt = find_tensorrt(gpu_present=False)
        build = partial(build_apart, graph, tensorrt, self.target, False)
        self.artifacts.get(engine_key(graph, tensorrt, self.target), "engine", build)
        return super().load_engine(graph)

    def load_kernel(self, kernel):
        self.artifacts.get(cubin_key(kernel, self.target), "cubin", partial(compile_kernel, kernel, self.target))


if __name__ == "__main__":
    assert importlib.util.find_spec("torch") is None
    assert edgellm.__file__.startswith(sys.prefix)
    edgellm.base.driver.find_gpu = lambda: edgellm.base.driver.Gpu(
        "Emulator", TARGET.sm, TARGET.multiprocessors, 2**33, "13.0"
    )
    edgellm.runtime.gpu.device.Device = Board

    from edgellm.cli import main

    main()
