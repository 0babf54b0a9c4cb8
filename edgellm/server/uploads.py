"""A client's options and audio, transcribed a window at a time."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from edgellm.api.model import Model
from edgellm.errors import EdgeLLMError
from edgellm.server.errors import api_error, bad_field
from edgellm.server.wire import Json
from edgellm.tasks.audio import FORMATS, AudioBytes
from edgellm.tasks.samples import AudioError
from edgellm.tasks.transcribe import transcribe_by_window
from edgellm.tasks.transcribe_options import Prompts, TranscribeOptions
from edgellm.tasks.transcript import Transcript

Asked = TypeVar("Asked", bound=TranscribeOptions)
MAX_HOURS = 4  # a small file can hold days of silence


def checked_options(model: Model, asked: Asked, changes: Mapping[str, Json]) -> Asked:
    """The change that each field makes is tried in turn, so that a refusal names the one at fault."""
    for field, change in changes.items():
        try:
            Prompts(model.manifest.task, model.tokenizer, asked := replace(asked, **change))
        except EdgeLLMError as error:
            raise api_error(error, field) from None
    return asked


class _Upload(AudioBytes):
    advice = FORMATS

    def __init__(self, data: bytes, abandoned: Callable[[], bool]) -> None:
        super().__init__(data)
        self.abandoned = abandoned

    def _frames(self, container: Any, cut: bool) -> Iterator[Any]:
        seconds = 0.0
        for frame in super()._frames(container, cut):
            if (seconds := seconds + frame.samples / frame.sample_rate) > 3600 * MAX_HOURS:
                raise AudioError(f"The audio is over {MAX_HOURS} hours long. Send it in parts.")
            if self.abandoned():
                raise AudioError("The client has gone.")
            yield frame


def transcripts(
    model: Model, data: bytes, asked: TranscribeOptions, abandoned: Callable[[], bool]
) -> Generator[Transcript, None, None]:
    """The transcript so far, after each window. The name that the client gave its file is never used."""
    with model.turn() as session:
        try:
            audio = _Upload(data, abandoned)
            yield from transcribe_by_window(session, model.manifest.task, model.tokenizer, audio, asked)
        except AudioError as error:
            raise bad_field("file", str(error)) from None
