"""The command line on an emulated Orin with CUDA 12.6's driver. test_jetpack.py runs it in JetPack 6.2's software.

NVRTC and cuda-bindings are the real ones. Each driver call first passes through cuda-bindings to a library that has
only CUDA 12.6's functions and does nothing, and then goes to the emulator.
"""

import pkgutil

from cuda.bindings import driver as cuda
from emulator.board import ORIN, Board
from emulator.driver import require

import edgellm.base.driver

NEWEST_ABI = 7  # in a cubin's ELF header. CUDA 13 writes 8
NOT_PATCHED = ("edgellm.api.modules.executable.", "edgellm.runtime.gpu.device.compile_kernel")  # the first needs torch


class JetPack(Board):
    def __init__(self):
        super().__init__()
        self.bindings = dict(vars(cuda))

    def _call(self, name, *arguments):
        self.bindings[name](*arguments)
        return super()._call(name, *arguments)

    def cuModuleLoadData(self, cubin):
        require(cubin[8] <= NEWEST_ABI, "INVALID_IMAGE")
        return super().cuModuleLoadData(cubin)


class Patch:
    """As pytest's `monkeypatch`, for good."""

    def setenv(self, *_):
        """The canary stays on."""

    def setattr(self, *arguments):
        if not isinstance(path := arguments[0], str):
            setattr(*arguments)
        elif not path.startswith(NOT_PATCHED):
            owner, _, name = path.rpartition(".")
            setattr(pkgutil.resolve_name(owner), name, arguments[1])


if __name__ == "__main__":
    edgellm.base.driver.find_gpu = lambda: ORIN
    JetPack().install(Patch())

    from edgellm.cli import main

    main()
