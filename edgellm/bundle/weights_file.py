"""A safetensors file, written and read a block at a time, with each tensor's CRC-32 in its metadata.

It is never mapped: a mapping shows whatever is later written to the file, and faults if the file is cut.
"""

from __future__ import annotations

import json
import os
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.ir import DType, Value

Blocks = Callable[[Value], Iterable[NDArray[Any]]]  # gives a weight in consecutive pieces
Block = tuple[str, int, NDArray[np.uint8]]  # a tensor's name, an offset into its bytes, and the bytes from there
BLOCK_BYTES = 8 << 20
_READERS = min(os.cpu_count() or 1, 16)
_CACHED_BLOCKS = 8
_MAX_HEADER = 100_000_000  # as in the safetensors library
_SUMS = "edgellm_crc32"
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31  # CRC-32's, and 1, with x^0 as the highest bit


def write(path: Path, weights: Sequence[Value], blocks: Blocks) -> None:
    """The library's own writer needs every tensor in memory at once."""
    weights = sorted(weights, key=lambda value: -value.dtype.itemsize)  # keeps each aligned with no gaps
    tensors, sums, end = {}, dict.fromkeys((value.name for value in weights), 0), 0
    for value in weights:
        start, end = end, end + value.type.nbytes()
        tensors[value.name] = {**_description(value), "data_offsets": (start, end)}

    def header() -> bytes:
        """Of one length, whatever the sums are."""
        metadata = {_SUMS: " ".join(f"{crc:08x}" for crc in sums.values())}
        text = json.dumps({"__metadata__": metadata, **tensors}).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with path.open("wb") as file, ThreadPoolExecutor(1) as beside:
        file.write(header())
        for value in weights:
            for block in blocks(value):
                data = block.reshape(-1).view(np.uint8).data
                summing = beside.submit(zlib.crc32, data, sums[value.name])
                file.write(data)
                sums[value.name] = summing.result()
        file.seek(0)
        file.write(header())


def _description(value: Value) -> dict[str, Any]:
    return {"dtype": "BOOL" if value.dtype is DType.BOOL else value.dtype.name, "shape": list(value.type.concrete())}


class WeightsFile:
    """Held open, so it outlasts its name. Damage, or a change since it was opened, is a ValueError or a LookupError."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe would wait
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        if length > _MAX_HEADER:
            raise ValueError("it has no safetensors header")
        self.header = os.pread(self._descriptor, length, 8)
        self._tensors = json.loads(self.header)
        sums = (self._tensors.pop("__metadata__", None) or {}).get(_SUMS)
        self.has_checksums = sums is not None
        # A file with none is held to what each tensor was when it was first read.
        self._sums = {} if sums is None else dict(zip(self._tensors, sums.split(), strict=True))
        self._spans: dict[str, range] = {}  # in the file's order
        end = 0
        for (start, stop), name in sorted((tensor["data_offsets"], name) for name, tensor in self._tensors.items()):
            if start != end or stop < start:
                raise ValueError(f"{name} does not follow the tensor before it")
            self._spans[name], end = range(8 + length + start, 8 + length + stop), stop
        if (size := os.fstat(self._descriptor).st_size) != 8 + length + end:
            raise ValueError(f"it has {size:,} bytes, and its header says {8 + length + end:,}")
        self._in_memory = weakref.WeakValueDictionary[str, NDArray[np.uint8]]()

    def require(self, wanted: Iterable[Value]) -> None:
        for value in wanted:
            described = _description(value).items() <= self._tensors.get(value.name, {}).items()
            if not described or len(self._spans[value.name]) != value.type.nbytes():
                raise ValueError(f"it does not hold {value!r}")

    def read(self, wanted: Sequence[Value]) -> dict[str, NDArray[Any]]:
        """Into memory. Callers that hold the same tensor at the same time share it."""
        held = {value.name: data for value in wanted if (data := self._in_memory.get(value.name)) is not None}
        new = {v.name: np.empty(len(self._spans[v.name]), np.uint8) for v in wanted if v.name not in held}
        for name, offset, block in self.blocks(new):
            new[name][offset : offset + len(block)] = block
        self._in_memory.update(new)
        held |= new
        return {v.name: held[v.name].view(v.dtype.numpy).reshape(v.type.concrete()) for v in wanted}

    def blocks(self, names: Iterable[str]) -> Iterator[Block]:
        """Each is valid until the next is asked for. A tensor is checked before its last block is given.

        Threads read and sum the blocks ahead, into a ring of buffers, while the caller uses this one.
        """
        jobs = [(name, offset) for name in names for offset in range(0, len(self._spans[name]), BLOCK_BYTES)]
        ring = cycle([np.empty(BLOCK_BYTES, np.uint8) for _ in jobs[: _READERS + 2]])
        with ThreadPoolExecutor(_READERS) as pool:
            submitted = (pool.submit(self._read_block, *job, next(ring)) for job in jobs)
            ahead, total = deque(islice(submitted, _READERS + 1)), 0
            for name, offset in jobs:
                ahead.extend(islice(submitted, 1))
                block, crc = ahead.popleft().result()
                total = _multiply(total, _shift(len(block))) ^ crc if offset else crc
                is_last = offset + len(block) == len(self._spans[name])
                if is_last and self._sums.setdefault(name, f"{total:08x}") != f"{total:08x}":
                    raise ValueError(f"{name} does not match its checksum")
                yield name, offset, block

    def uncached(self, blocks: Iterator[Block]) -> Iterator[Block]:
        """Drops the file's pages from the page cache: now, and again as the blocks pass."""

        def drop() -> None:
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

        def dropping() -> Iterator[Block]:
            since = 0
            for block in blocks:
                if (since := since + len(block[2])) >= _CACHED_BLOCKS * BLOCK_BYTES:
                    since = 0
                    drop()
                yield block
            drop()

        with suppress(OSError):  # a file that was just written has dirty pages. Some read-only file systems refuse this
            os.fdatasync(self._descriptor)
        drop()
        return dropping()

    def contents(self) -> Iterator[bytes | memoryview]:
        """The whole file as it was opened, in pieces."""
        yield len(self.header).to_bytes(8, "little") + self.header
        yield from (block.data for _, _, block in self.blocks(self._spans))

    def _read_block(self, name: str, offset: int, buffer: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], int]:
        span = self._spans[name][offset : offset + BLOCK_BYTES]
        block, done = buffer[: len(span)], 0
        while done < len(span):
            if not (count := os.preadv(self._descriptor, [block[done:].data], span.start + done)):
                raise ValueError(f"it is cut off at {name}")
            done += count
        return block, zlib.crc32(block.data)


# crc(a + b) = crc(a) * x^(8 len(b)) + crc(b), modulo the polynomial. Python's zlib lacks crc32_combine.


@lru_cache(1024)
def _shift(count: int) -> int:
    """x^(8 count)."""
    if count <= 1:
        return _ONE >> 8 * count
    return _multiply(_shift(count // 2), _shift(count - count // 2))


def _multiply(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        if a & _ONE >> power:
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product
