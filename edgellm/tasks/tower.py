"""What images add to a prompt, as the inputs of the decoder's steps, and the vision tower that computes it.

image_end[B]             the place after the last image. The inputs for each token are read only before it
image_rows[B, S, width]  what stands for the embedding of each image token
image_NAME[B, S]         what the processor gives for each token, such as its type
image_shift[B, S, 3]     with multimodal RoPE, each token's time, row and column, less its place
image_text_shift[B]      the one shift of every token from `image_end` on

A decode step is past `image_end`, so none of them changes between tokens, and an image token that the model generates
is a token like any other.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.generation.request import Conditioning
from edgellm.runtime.machine import Machine

KEPT_BYTES = 2**26  # of the rows of recent images: seven of a megapixel, for a model of 7B


@dataclass(frozen=True)
class Part:
    """An image or a tile, which the tower encodes on its own."""

    digest: bytes
    length: int  # its rows
    encode: Callable[[Machine], NDArray[Any]]


@dataclass(frozen=True)
class ImagePrompt:
    tokens: list[int]
    parts: Sequence[Part]
    places: Sequence[NDArray[Any]]  # of each part's rows
    by_token: Mapping[str, NDArray[np.int32]] = field(default_factory=dict)  # by the name of the decoder's input
    text_shift: int = 0
    blocks: Sequence[range] = ()  # of tokens that see each other
    end: int = 0


class RecentRows:
    """The rows of the parts that were encoded last. Only the thread that runs the steps may use it."""

    def __init__(self) -> None:
        self._rows: dict[bytes, NDArray[Any]] = {}

    def get(self, part: Part, machine: Machine) -> NDArray[Any]:
        rows = self._rows.pop(part.digest, None)
        self._rows[part.digest] = rows = part.encode(machine) if rows is None else rows
        while sum(each.nbytes for each in self._rows.values()) > KEPT_BYTES:
            del self._rows[next(iter(self._rows))]
        return rows


class ImageConditioning(Conditioning):
    """The tower runs when prefill reaches a part, so not at all for one that a reused prefix covers."""

    def __init__(self, prompt: ImagePrompt, recent: RecentRows | None = None) -> None:
        self.prompt, self.blocks, self.recent = prompt, prompt.blocks, recent or RecentRows()
        self.row_inputs = {"image_end": prompt.end, "image_text_shift": prompt.text_shift}
        self._rows: dict[int, NDArray[Any]] = {}  # of the parts in the last chunk, by their number

    def keys(self, prompt: list[int]) -> list[int]:
        """An image's tokens become a negative hash of its pixels, so that equal ids do not pass for equal images.

        Each token of a block depends on all of it, and so takes a hash of the whole.
        """
        keys = np.array(prompt, np.int64)
        for part, places in zip(self.prompt.parts, self.prompt.places, strict=True):
            keys[places] = _key(part.digest)
        for block in self.blocks:
            keys[block.start : block.stop] = _key(digest_of(keys[block.start : block.stop]))
        return list(keys.tolist())

    def chunk_inputs(self, machine: Machine, start: int, length: int) -> Mapping[str, NDArray[Any]]:
        prompt, last = self.prompt, self._rows
        inside = {n: (start <= places) & (places < start + length) for n, places in enumerate(prompt.places)}
        numbers = [n for n, mask in inside.items() if mask.any()]
        self._rows = {n: last[n] if n in last else self.recent.get(prompt.parts[n], machine) for n in numbers}
        if start >= prompt.end:
            return {}
        given = next(value for value in machine.programs["prefill"].inputs if value.name == "image_rows")
        rows = np.zeros((length, given.dim(2)), given.dtype.numpy)
        for n, own in self._rows.items():
            rows[prompt.places[n][inside[n]] - start] = own[inside[n]]
        places = np.minimum(np.arange(start, start + length), prompt.end - 1)
        return {"image_rows": rows} | {name: values[places] for name, values in prompt.by_token.items()}


def run_tower(machine: Machine, arrays: Mapping[str, NDArray[Any]], sizes: dict[str, int], rows: int) -> NDArray[Any]:
    """The first `rows` of its result."""
    tower, device, inputs = machine.programs["tower"], machine.device, machine.inputs
    result = tower.outputs[0]
    with device.current():
        if "tower_rows" not in inputs:
            inputs["tower_rows"] = device.allocate(result.type.nbytes(tower.largest))
        for value in (value for value in tower.inputs if value.role == "input"):
            device.upload(inputs[value.name], np.ascontiguousarray(arrays[value.name], value.dtype.numpy))
        device.replay(("tower", *sizes.values()), partial(machine.run, "tower", sizes, inputs["tower_rows"]))
        return device.download(inputs["tower_rows"], (rows, result.dim(1)), result.dtype.numpy)


def digest_of(*arrays: NDArray[Any]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _key(digest: bytes) -> int:
    return -2 - int.from_bytes(digest[:8], "little") // 4
