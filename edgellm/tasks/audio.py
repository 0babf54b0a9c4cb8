"""Reads audio a chunk at a time, so that its length costs no memory."""

from __future__ import annotations

import io
import logging
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgellm.base.paths import user_path
from edgellm.errors import first_line
from edgellm.tasks.samples import LOUDEST, AudioError, Converter, Samples, as_columns, check_rate, checked_rate, pyav

Audio = str | os.PathLike[str] | bytes | bytearray | IO[bytes] | ArrayLike

CHUNK = 2**16
FORMATS = "Give a WAV, FLAC, MP3, M4A or OGG file."
STATING_LENGTH = ("flac", "aiff", "mov", "matroska")  # FFmpeg only guesses that of most other containers
OPEN_ENDED = 0x7FFF0000  # a WAV that was written to a pipe states about 2 or 4 GiB
log = logging.getLogger("edgellm")


def is_encoded(audio: object) -> bool:
    """Whether it is a file in some form, and not samples."""
    return isinstance(audio, str | os.PathLike | bytes | bytearray) or hasattr(audio, "read")


def open_audio(audio: Any, sample_rate: int | None = None) -> AudioFile | AudioArray:
    """`sample_rate` is an array's. A file states its own."""
    if not is_encoded(audio):
        return AudioArray(audio, sample_rate)
    return AudioPath(Path(audio)) if isinstance(audio, str | os.PathLike) else AudioBytes(audio)


class AudioFile:
    """Audio in a container, which PyAV decodes. A subclass says where the bytes come from."""

    name = "The audio"
    advice = FORMATS
    live = False  # each frame is passed on as it comes
    _warned = _inverted = False  # a second reading does not warn again

    def chunks(self, rate: int) -> Iterator[Samples]:
        """The first audio stream from its start, in mono at `rate`."""
        av, converter = pyav(), Converter(rate, self.name, self._inverted)
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can send it anywhere else.
        options = {"protocol_whitelist": "none"} | ({"analyzeduration": "100000"} if self.live else {})
        try:
            with self._open() as file:
                cut = hasattr(file, "seek") and _is_cut_wav(file)
                with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
                    if not container.streams.audio:
                        raise AudioError(f"{self.name} has no audio stream. {self.advice}")
                    floats = container.streams.audio[0].codec_context.name.startswith("pcm_f")
                    pieces = self._columns(self._frames(container, cut))
                    yield from _converted(converter, pieces, LOUDEST if floats else np.inf)
                    self._inverted = converter.inverted
        except (av.FFmpegError, OSError, ValueError) as error:
            raise AudioError(f"Cannot decode {_in_a_sentence(self.name)} ({_reason(error)}). {self.advice}") from error

    def _open(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def _frames(self, container: Any, cut: bool) -> Iterator[Any]:
        """Sound MP3s often hold a packet that is not audio, such as a tag where two were joined."""
        damaged, decoded, seconds = 0, 0, 0.0
        for packet in container.demux(audio=0):
            try:
                frames = packet.decode()
            except pyav().InvalidDataError:
                damaged += 1
            else:
                decoded += len(frames)
                for frame in frames:
                    check_rate(frame.sample_rate, self.name)
                    seconds += frame.samples / frame.sample_rate
                    yield frame
        if damaged > decoded:
            raise AudioError(
                f"Cannot decode most of {_in_a_sentence(self.name)}. It is damaged: copy or record it again."
            )
        if not self._warned and decoded and (cut or seconds < _stated_seconds(container) - 0.25):
            log.warning("%s is cut short: it holds %.1f s of audio, and its header states more.", self.name, seconds)
        elif not self._warned and damaged:
            log.warning("%s: left out %d damaged packets of audio.", self.name, damaged)
        self._warned = True

    def _columns(self, frames: Iterable[Any]) -> Iterator[tuple[NDArray[Any], int]]:
        # Joined recordings may change their form midway, and a resampler takes only one.
        for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            to_floats = pyav().AudioResampler("flt", frame_size=None if self.live else CHUNK)
            for frame in chain(alike, [None]):
                for made in to_floats.resample(frame):
                    yield made.to_ndarray().reshape(made.samples, -1), made.sample_rate


class AudioPath(AudioFile):
    def __init__(self, path: Path) -> None:
        self.path, self.name = user_path(path), str(path)
        try:
            status = self.path.stat()
        except (OSError, ValueError) as error:
            raise AudioError(f"Cannot open {path} ({_reason(error)}). Give the path of a local file.") from error
        if not stat.S_ISREG(status.st_mode):  # long audio is read twice, which a pipe does not allow
            raise AudioError(f"{path} is a folder, a pipe or a device. {FORMATS}")
        if not status.st_size:
            raise AudioError(f"{path} is empty. {FORMATS}")

    def _open(self) -> AbstractContextManager[Any]:
        return self.path.open("rb")


class AudioBytes(AudioFile):
    """A file's bytes, or an open file, which stays open. Long audio is read twice, so a pipe goes to disk first."""

    advice = f"{FORMATS} Raw PCM goes in as an array, from numpy.frombuffer."

    def __init__(self, source: bytes | bytearray | IO[bytes]) -> None:
        self.file: IO[bytes] = io.BytesIO(source) if isinstance(source, bytes | bytearray) else source
        try:
            if not isinstance(self.file.read(0), bytes):
                raise AudioError('The audio file is open as text. Open it with "rb".')
            if not getattr(self.file, "seekable", bool)():
                pipe, self.file = self.file, tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self.file.close)
                shutil.copyfileobj(pipe, self.file)
            self.file.seek(0, os.SEEK_END)
            if not self.file.tell():
                raise AudioError(f"The audio is empty. {FORMATS}")
        except (OSError, ValueError) as error:
            raise AudioError(f"Cannot read the audio file ({_reason(error)}).") from error

    def _open(self) -> AbstractContextManager[Any]:
        return nullcontext(_Cursor(self.file))


class _Cursor:
    """Reads a file from its start, with a position of its own, since a batch may hold the same one twice."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.position = file, 0

    def read(self, size: int) -> bytes:
        self.file.seek(self.position)
        data = self.file.read(size)
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.file.seek(self.position)
        self.file.seek(offset, whence)
        self.position = self.file.tell()
        return self.position

    def tell(self) -> int:
        return self.position


class AudioArray:
    def __init__(self, audio: object, rate: int | None) -> None:
        self.rate, self.array, self._inverted = checked_rate(rate), as_columns(audio), False
        if not self.array.size:
            raise AudioError("The audio holds no samples.")

    def chunks(self, rate: int) -> Iterator[Samples]:
        """From the start, in mono at `rate`, which is taken to be the array's own if that was not given."""
        converter = Converter(rate, inverted=self._inverted)
        starts = range(0, len(self.array), CHUNK)
        yield from _converted(converter, ((self.array[at : at + CHUNK], self.rate or rate) for at in starts))
        self._inverted = converter.inverted


def _converted(
    converter: Converter, pieces: Iterable[tuple[NDArray[Any], int]], loudest: float = LOUDEST
) -> Iterator[Samples]:
    count = 0
    for columns, rate in pieces:
        count += len(chunk := converter.convert(columns, rate, loudest))
        yield chunk
    if not count + len(last := converter.flush()):
        raise AudioError(f"{converter.name} holds no samples.")
    yield last


def _is_cut_wav(file: IO[bytes]) -> bool:
    """FFmpeg takes such a file's length from its size, and says nothing. Some writers miscount by a header or so."""
    head, size = file.read(12), file.seek(0, os.SEEK_END)
    file.seek(0)
    return head[:4] + head[8:] == b"RIFFWAVE" and size + 64 < int.from_bytes(head[4:8], "little") < OPEN_ENDED


def _stated_seconds(container: Any) -> float:
    """0 if it states none. An MP3 does in the header that also gives its encoder's delay."""
    stream, form = container.streams.audio[0], container.format.name.partition(",")[0]
    if form not in STATING_LENGTH and not (form == "mp3" and stream.start_time):
        return 0.0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    start = float((stream.start_time or 0) * stream.time_base)
    return float((container.duration or 0) / pyav().time_base - start) if len(container.streams) == 1 else 0.0


def _in_a_sentence(name: str) -> str:
    return name.lower() if name == AudioFile.name else name


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or first_line(error)
