"""Brings samples of any type, rate and number of channels to mono floats at the model's rate."""

from __future__ import annotations

import logging
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.base.options import check_integer
from edgellm.errors import EdgeLLMError, first_line

Samples = NDArray[np.float32]

LOWEST_RATE, HIGHEST_RATE = 1000, 768_000  # at a lower one, a small file would fill the memory once it is resampled
LOUDEST = 64  # float audio may overshoot 1, but not as far as integer PCM that was cast and never scaled
MOST_CHANNELS = 64
CANCELLED = 0.05  # of the power that unrelated channels would leave in their mean
SHORTEST_COMPARED = 128  # samples. Fewer may cancel by chance


class AudioError(EdgeLLMError):
    """Audio is missing, empty or damaged."""


def pyav() -> ModuleType:
    try:
        import av
    except ImportError as error:
        raise EdgeLLMError("Decoding or resampling audio needs PyAV. Run `pip install av`.") from error
    return av


def check_rate(rate: int, name: str) -> None:
    """The one that a file states."""
    if not LOWEST_RATE <= rate <= HIGHEST_RATE:
        side = f"under {LOWEST_RATE:,}" if rate < LOWEST_RATE else f"over {HIGHEST_RATE:,}"
        raise AudioError(f"{name}'s sample rate is {side} Hz.")


def checked_rate(rate: Any) -> int | None:
    """The one that a caller gives."""
    if rate is not None:
        rate = int(rate) if isinstance(rate, np.integer) else rate
        check_integer("sample_rate", rate, LOWEST_RATE, HIGHEST_RATE)
    return rate and int(rate)


def as_columns(audio: object, channels: int | None = None) -> NDArray[Any]:
    """[samples, channels], from floats or integer PCM. Of two axes, the shorter holds the channels.

    The last piece of a stream may be shorter than its number of `channels`, which is known by then.
    """
    try:
        array = np.asarray(audio)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AudioError(f"Cannot read the audio as an array ({first_line(error)}).") from error
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu":
        raise AudioError(
            "Audio is a path, or an array of samples with one axis, or two if it has channels. "
            f"This {type(audio).__name__} holds {array.dtype.name} in the shape {list(array.shape)}."
        )
    if array.dtype.kind != "f" and array.itemsize > 4:
        raise AudioError(f"{array.dtype} samples have no usual scale. Give int16, int32, or floats from -1 to 1.")
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    across = array.shape[1] != channels if channels in array.shape else len(array) < array.shape[1]
    return array.T if across else array


class Converter:
    """Takes one recording, a piece at a time. `name` stands for it in messages. `inverted` is warned of once."""

    def __init__(self, target: int, name: str = "The audio", inverted: bool = False) -> None:
        self.target, self.name, self.inverted = target, name, inverted
        self._signs = np.ones(0, np.float32)  # of each channel in the mix
        self._resampler: Any = None
        self._rate = target

    def convert(self, columns: NDArray[Any], rate: int, loudest: float = LOUDEST) -> Samples:
        """`columns` are [samples, channels]. Joined recordings may change their rate or their channels midway."""
        if columns.shape[1] > MOST_CHANNELS:
            raise AudioError(f"{self.name} has {columns.shape[1]:,} channels, and the limit is {MOST_CHANNELS}.")
        if not len(columns):
            return np.zeros(0, np.float32)
        mono, held = self._mix(self._scaled(columns, loudest)), [self.flush()] if rate != self._rate else []
        self._rate = rate
        return np.concatenate([*held, mono if rate == self.target else self._resample(mono)])

    def flush(self) -> Samples:
        """What the resampler still holds."""
        resampler, self._resampler = self._resampler, None
        return _joined(resampler.resample(None) if resampler else [])

    def _scaled(self, columns: NDArray[Any], loudest: float) -> Samples:
        if columns.dtype.kind != "f":
            return np.asarray(columns / 2.0 ** (8 * columns.itemsize - 1) - (columns.dtype.kind == "u"), np.float32)
        if not np.isfinite(peak := np.abs(columns).max()):
            raise AudioError(f"{self.name} holds NaN or infinite samples. Check what made it.")
        if peak > loudest:
            raise AudioError(
                f"{self.name} reaches {peak:g}, but floats run from -1 to 1. Scale it, or give integer PCM."
            )
        return columns.astype(np.float32, copy=False)

    def _mix(self, columns: Samples) -> Samples:
        """The mean, but a channel that is wired the wrong way round would cancel the others, so it is inverted."""
        if (count := columns.shape[1]) == 1:
            return columns[:, 0]
        if len(self._signs) != count:
            self._signs = np.ones(count, np.float32)
        varying = columns - columns.mean(0)
        products = varying.T @ varying
        if len(columns) >= SHORTEST_COMPARED and self._signs @ products @ self._signs < CANCELLED * products.trace():
            signs = np.where(products[products.diagonal().argmax()] < 0, np.float32(-1), np.float32(1))
            if not self.inverted:
                logging.getLogger("edgellm").warning("%s has channels in antiphase. They are turned back.", self.name)
            self._signs, self.inverted = signs * signs[0], True
        return columns @ (self._signs / np.float32(count))

    def _resample(self, mono: Samples) -> Samples:
        av = pyav()
        self._resampler = self._resampler or av.AudioResampler("flt", "mono", self.target)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(mono)[None], "flt", "mono")
        frame.sample_rate = self._rate
        return _joined(self._resampler.resample(frame))


def _joined(frames: list[Any]) -> Samples:
    return np.concatenate([np.zeros(0, np.float32), *(frame.to_ndarray()[0] for frame in frames)])
