"""Audio that is still being recorded: each piece is passed on as soon as it has come."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from io import BufferedIOBase
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.tasks.audio import CHUNK, AudioFile
from edgellm.tasks.samples import AudioError

CONTAINERS = (b"RIFF", b"RF64", b"OggS", b"fLaC", b"\x1aE\xdf\xa3")  # how they begin


class AudioPipe(AudioFile):
    """Any container that can be read front to back. It is read once."""

    live = True
    advice = (
        "For raw PCM, give its rate with --sample-rate. An M4A file may need to be read from its end, so give its path."
    )

    def __init__(self, pipe: BufferedIOBase) -> None:
        self.pipe, self._interrupted = pipe, False

    def _open(self) -> AbstractContextManager[Any]:
        return nullcontext(self.pipe if self.pipe.seekable() else SimpleNamespace(read=self._read))

    def _read(self, size: int) -> bytes:
        """Ctrl-C ends the audio. PyAV would swallow it, and read on."""
        try:
            return b"" if self._interrupted else self.pipe.read1(size)
        except KeyboardInterrupt:
            self._interrupted = True
            return b""


class Pcm:
    """Reads mono, 16-bit, little-endian samples from bytes that may be parted anywhere."""

    def __init__(self) -> None:
        self._held, self._started = b"", False

    def samples(self, data: bytes) -> NDArray[np.int16]:
        data = self._held + data
        if not self._started and data.startswith(CONTAINERS):
            raise AudioError("The audio has a file's header, so it is not raw PCM.")
        self._started |= len(data) >= len(CONTAINERS[0])
        count = len(data) // 2 * self._started
        self._held = data[2 * count :]
        return np.frombuffer(data, "<i2", count)


def pcm_chunks(pipe: BufferedIOBase) -> Iterator[NDArray[np.int16]]:
    """Each is all that the pipe holds, so a reader that is behind gets longer ones."""
    pcm = Pcm()
    while data := pipe.read1(CHUNK):
        try:
            yield pcm.samples(data)
        except AudioError as error:
            raise AudioError(f"{error} Leave --sample-rate out.") from None
