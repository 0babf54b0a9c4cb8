"""Speech in the formats that /v1/audio/speech offers."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

OGG_PAGE = "20000"  # microseconds. By default a second of sound would wait for its page to fill


class Format(NamedTuple):
    container: str  # FFmpeg's names
    codec: str
    media_type: str
    streams: bool = True  # otherwise its header holds the length, so it is sent once it is whole


FORMATS = {
    "mp3": Format("mp3", "libmp3lame", "audio/mpeg"),
    "opus": Format("ogg", "libopus", "audio/ogg"),
    "aac": Format("adts", "aac", "audio/aac"),
    "pcm": Format("s16le", "pcm_s16le", "audio/pcm"),
    "flac": Format("flac", "flac", "audio/flac", streams=False),
    "wav": Format("wav", "pcm_s16le", "audio/wav", streams=False),
}


class _Pipe(io.BytesIO):
    """FFmpeg does not go back to mend a header in a file that cannot seek."""

    def seekable(self) -> bool:
        return False

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def encode(pieces: Iterable[NDArray[np.float32]], rate: int, form: Format) -> Iterator[bytes]:
    """The bytes that are ready after each piece, which may be none, and then the rest."""
    import av

    file = _Pipe() if form.streams else io.BytesIO()
    options = {"flush_packets": "1"} | ({"page_duration": OGG_PAGE} if form.container == "ogg" else {})
    with av.open(file, "w", form.container, container_options=options) as container:
        stream = container.add_stream(form.codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        written = 0
        for samples in pieces:
            frame = av.AudioFrame.from_ndarray(np.rint(samples * 32767).astype(np.int16)[None], "s16", "mono")
            frame.sample_rate, frame.pts, written = rate, written, written + len(samples)
            container.mux(stream.encode(frame))
            yield file.take() if isinstance(file, _Pipe) else b""
        container.mux(stream.encode(None))
    yield file.getvalue()
