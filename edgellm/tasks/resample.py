"""A change of sample rate by a windowed sinc, for arrays, which must work without PyAV."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

CROSSINGS = 24  # zeros of the sinc on each side
PASSBAND = 0.95  # of the lower rate's Nyquist frequency
KAISER_BETA = 8.0  # about 80 dB of rejection
BLOCK = 4096  # samples made at a time


def resample(chunks: Iterable[NDArray[np.float32]], source: int, target: int) -> Iterator[NDArray[np.float32]]:
    if source == target:
        yield from chunks
        return
    up, down = (rate // math.gcd(source, target) for rate in (target, source))
    filters = _filters(up, down)
    taps = filters.shape[1]
    silence = np.zeros(taps // 2, np.float32)
    # Output n lies at input n * down / up. With the silence in front, that is also where its taps begin.
    held, dropped, made = silence, 0, 0
    for chunk in chain(chunks, [silence]):
        held = np.concatenate([held, chunk])
        ready = -(-(dropped + len(held) - taps + 1) * up // down)
        while made < ready:
            starts, phases = np.divmod(np.arange(made, min(made + BLOCK, ready)) * down, up)
            yield np.einsum("nt,nt->n", sliding_window_view(held, taps)[starts - dropped], filters[phases])
            made += len(starts)
        used = made * down // up - dropped
        held, dropped = held[used:], dropped + used


def _filters(up: int, down: int) -> NDArray[np.float32]:
    """[up, taps]: a low-pass filter for each place that an output can have between two inputs."""
    cutoff = PASSBAND * min(1, up / down)
    reach = math.ceil(CROSSINGS / cutoff)
    distance = np.arange(-reach, reach + 1) - np.arange(up)[:, None] / up
    filters = np.sinc(cutoff * distance) * np.i0(KAISER_BETA * np.sqrt(1 - (distance / (reach + 1)) ** 2))
    return np.asarray(filters / filters.sum(axis=1, keepdims=True), np.float32)
