"""Whisper's log-mel features, equal to those of transformers' WhisperFeatureExtractor, a window at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edgellm.tasks.audio import AudioArray, AudioFile
from edgellm.tasks.samples import AudioError, Samples

Features = NDArray[np.float32]  # [mels, frames]

# Levels are log10 of a band's power.
RANGE = 8.0  # how far below the clip's peak its features reach
SILENT = -7.0  # just above the dither of 16-bit audio
TOP_HERTZ = 8000


class Spectrogram:
    """Every frame is clamped against the peak of the whole clip, so a long clip is read twice.

    A clip shorter than a window is padded with silent samples. The last window of a longer one is padded with zeros.
    """

    def __init__(self, audio: AudioFile | AudioArray, settings: Mapping[str, Any]) -> None:
        self.settings, self.size = settings, settings["window"]
        self.samples = self.frames = 0
        peak, opening = -np.inf, []
        for levels in self._levels(audio.chunks(settings["rate"])):
            peak, self.frames = max(peak, levels.max()), self.frames + levels.shape[1]
            if self.frames <= self.size:
                opening.append(levels)
        self.long, self.seconds = self.frames > self.size, self.samples / settings["rate"]
        self.end = min(self.frames, -(-self.samples // settings["hop"]))  # the first frame that is only padding
        self._floor = np.float32(peak - RANGE)
        self._coming = self._levels(audio.chunks(settings["rate"])) if self.long else iter(opening)
        self._held, self._held_from = np.zeros((settings["mels"], 0), np.float32), 0

    def window(self, start: int) -> Features:
        """`start` counts frames, and never goes back."""
        levels = self._advance(start)
        return np.pad((np.maximum(levels, self._floor) + 4) / 4, ((0, 0), (0, self.size - levels.shape[1])))

    def silent(self, start: int) -> bool:
        return bool(self._advance(start).max() < SILENT)

    def _advance(self, start: int) -> Features:
        parts, end = [self._held], self._held_from + self._held.shape[1]
        while end < min(start + self.size, self.frames):
            if (levels := next(self._coming, None)) is None:
                raise AudioError("The audio grew shorter while it was being read. Try again once it is written.")
            parts.append(levels)
            end += levels.shape[1]
        self._held, self._held_from = np.concatenate(parts, axis=1)[:, start - self._held_from :], start
        return self._held[:, : self.size]

    def _levels(self, chunks: Iterable[Samples]) -> Iterator[Features]:
        fft, hop = self.settings["fft"], self.settings["hop"]
        taper = np.hanning(fft + 1)[:-1].astype(np.float32)
        bins, weights = _bands(self.settings["mels"], fft, self.settings["rate"])
        held = np.zeros(0, np.float32)
        for chunk in self._padded(chunks):
            held = np.concatenate([held, chunk])
            # Stopping a hop early leaves out the clip's last frame, as Whisper does.
            if (count := (len(held) - fft) // hop) > 0:
                spectrum = np.fft.rfft(sliding_window_view(held, fft)[::hop][:count] * taper)
                power = (spectrum.real**2 + spectrum.imag**2).T.astype(np.float32, "C")
                yield np.log10(np.maximum(np.einsum("mbf,mb->mf", power[bins], weights), np.float32(1e-10)))
                held = held[count * hop :]

    def _padded(self, chunks: Iterable[Samples]) -> Iterator[Samples]:
        """With half a frame mirrored at each end, which centres frame n on sample n * hop."""
        half, count, tail = self.settings["fft"] // 2, 0, np.zeros(0, np.float32)
        for chunk in self._filled(chunks):
            tail = np.concatenate([tail, chunk])
            if count > half:
                yield chunk
            elif len(tail) > half:
                yield np.pad(tail, (half, 0), "reflect")
            count, tail = count + len(chunk), tail[-half - 1 :]
        yield tail[-2::-1]

    def _filled(self, chunks: Iterable[Samples]) -> Iterator[Samples]:
        count = 0
        for chunk in chunks:
            count += len(chunk)
            yield chunk
        self.samples = count
        yield np.zeros(max(0, self.size * self.settings["hop"] - count), np.float32)


@cache
def _bands(mels: int, fft: int, rate: int) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """[mels, widest] each: the few bins that a filter takes, and their weights.

    As a matmul the filters would go to BLAS, whose threads take ten times as long when a core is busy.
    """
    filters = _filters(mels, fft, rate)
    bins = np.argsort(filters == 0, kind="stable")[:, : np.count_nonzero(filters, 1).max()]
    return bins, np.take_along_axis(filters, bins, 1).astype(np.float32)


def _filters(mels: int, fft: int, rate: int) -> NDArray[np.float64]:
    """[mels, fft / 2 + 1]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, its 15th mel."""
    growth = np.log(6.4) / 27
    scale = np.linspace(0, 15 + np.log(TOP_HERTZ / 1000) / growth, mels + 2)
    corners = np.where(scale < 15, scale * 1000 / 15, 1000 * np.exp(growth * (scale - 15)))
    hertz = np.fft.rfftfreq(fft, 1 / rate)
    return np.stack([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in sliding_window_view(corners, 3)])
