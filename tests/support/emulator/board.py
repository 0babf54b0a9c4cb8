"""The emulated driver with a board's ways: late copies, a cap on an allocation, and a watch on the page cache."""

import ctypes
import mmap
import os

import numpy as np

from edgellm.base.driver import Gpu
from edgellm.base.targets import SMALL_BOARDS

from .device import EmulatedDevice
from .driver import Driver, require

ORIN = Gpu("Emulated Orin", 87, 8, SMALL_BOARDS["orin-nano"].memory, "12.6")


def cached_bytes(path):
    """Of the file, in the page cache."""
    size = os.path.getsize(path)
    with open(path, "rb") as file, mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE) as view:
        pages, start = (ctypes.c_uint8 * -(-size // mmap.PAGESIZE))(), ctypes.c_char.from_buffer(view)
        assert not ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(size), pages)
        del start
    return mmap.PAGESIZE * int((np.array(pages) & 1).sum())


def can_leave_the_cache(path):
    """Not on tmpfs, which is all cache. The file is read in again afterwards."""
    with open(path, "rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return cached_bytes(path) == 0 and bool(file.read())


class Board(Driver):
    """An upload reads the host's memory only when the stream has other work to do, or is waited for."""

    def __init__(self, largest_allocation=2**40, watched=None):
        super().__init__()
        self.device, self.largest_allocation, self.watched = EmulatedDevice(ORIN.target), largest_allocation, watched
        self.late, self.cached = [], []  # the second has the watched file's bytes at each allocation and upload

    def install(self, patch):
        super().install(patch)
        patch.setattr("edgellm.api.model.require_gpu", lambda _: ORIN)
        submit = self.device._submit
        self.device._submit = lambda step: (self._idle(False), submit(step))

    def _idle(self, waits=True):
        if waits:
            super()._idle()
        late, self.late = self.late, []
        for copy in late:
            Driver.cuMemcpyHtoDAsync(self, *copy)

    def cuStreamSynchronize(self, _):
        self._idle()

    cuEventSynchronize = cuStreamSynchronize

    def cuStreamBeginCapture(self, *_):
        self._idle(False)
        super().cuStreamBeginCapture()

    def cuMemAlloc(self, size, *_):
        require(size <= self.largest_allocation, "OUT_OF_MEMORY")
        self._watch()
        return super().cuMemAlloc(size)

    def cuMemcpyHtoDAsync(self, *copy):
        require(self.device.captured is None, "STREAM_CAPTURE_UNSUPPORTED")
        self._watch()
        self.late.append(copy)

    def _watch(self):
        self.cached += [cached_bytes(self.watched)] if self.watched else []
