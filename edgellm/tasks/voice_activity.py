"""Tells speech from a room's steady noise, with no model, so that silence costs no decoding."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from edgellm.tasks.samples import Samples

FRAME_SECONDS = 0.05
BANDS = (150, 650, 1300, 2500, 4500)  # their edges, in hertz. Speech stands out in one while noise covers the others
MEMORY = 80  # frames. Speech falls silent in each band within that time, and noise does not
# In dB. A band of steady noise stays within about 9 of its lowest.
ABOVE_NOISE = 11
BELOW_PEAK = 35  # what is quieter than that is an echo or a breath
QUIETEST = -70  # of full scale


class VoiceActivity:
    """Holds the levels of the last few seconds. A frame is judged by all of them, so also by those after it."""

    def __init__(self, rate: int) -> None:
        self.frame = round(rate * FRAME_SECONDS)  # samples
        hertz, taper = np.fft.rfftfreq(self.frame, 1 / rate), np.hanning(self.frame)
        self._taper = taper / np.sqrt(self.frame * (taper**2).sum() / 2)  # a band's sum is then its mean power
        self._bands = np.digitize(hertz, BANDS)[:, None] == np.arange(1, len(BANDS))
        self._levels = np.zeros((0, len(BANDS) - 1))

    def push(self, frame: Samples) -> None:
        power = np.abs(np.fft.rfft(frame * self._taper)) ** 2 @ self._bands
        self._levels = np.concatenate([self._levels[1 - MEMORY :], 10 * np.log10(power[None] + 1e-12)])

    def active(self, count: int) -> NDArray[np.bool_]:
        """Whether each of the last `count` frames stands out."""
        least = np.maximum(self._levels.min(0) + ABOVE_NOISE, max(self._levels.max() - BELOW_PEAK, QUIETEST))
        return np.asarray((self._levels[-count:] > least).any(1))
