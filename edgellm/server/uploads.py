"""A client's audio, transcribed a window at a time."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

from edgellm.api.model import Model
from edgellm.base.folders import temporary_folder
from edgellm.server.errors import bad_field
from edgellm.tasks.audio import AudioError, AudioFile
from edgellm.tasks.transcribe import transcribe_by_window
from edgellm.tasks.transcribe_options import TranscribeOptions
from edgellm.tasks.transcript import Transcript

# A small file can hold days of silence, or a rate so low that one frame fills the memory once it is resampled.
MAX_HOURS, LOWEST_RATE = 4, 1000


class _Upload(AudioFile):
    def __init__(self, path: Path, abandoned: Callable[[], bool]) -> None:
        super().__init__(path)
        self.abandoned = abandoned

    def _frames(self, container: Any) -> Iterator[Any]:
        seconds = 0.0
        for frame in super()._frames(container):
            if frame.sample_rate < LOWEST_RATE:
                raise AudioError(f"The audio's sample rate is under {LOWEST_RATE:,} Hz.")
            if (seconds := seconds + frame.samples / frame.sample_rate) > 3600 * MAX_HOURS:
                raise AudioError(f"The audio is over {MAX_HOURS} hours long. Send it in parts.")
            if self.abandoned():
                raise AudioError("The client has gone.")
            yield frame


def transcripts(
    model: Model, data: bytes, asked: TranscribeOptions, abandoned: Callable[[], bool]
) -> Generator[Transcript, None, None]:
    """The transcript so far, after each window. The name that the client gave its file is never used."""
    with temporary_folder() as folder, model.turn() as session:
        (path := folder / "audio").write_bytes(data)
        try:
            yield from transcribe_by_window(
                session, model.manifest.task, model.tokenizer, _Upload(path, abandoned), asked
            )
        except AudioError as error:
            raise bad_field("file", str(error).replace(str(path), "the file")) from None
