"""Compiled encoder-decoder models: text to text, and speech to text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from edgellm.api.model import Model, finite
from edgellm.errors import EdgeLLMError
from edgellm.generation.prompts import Prompt, check_tokens
from edgellm.generation.request import Request
from edgellm.generation.runner import Runner
from edgellm.generation.traits import Traits
from edgellm.runtime.machine import Machine
from edgellm.tasks.encoder_decoder import EncoderDecoderRunner, Source, last_logits
from edgellm.tasks.generate import Answer
from edgellm.tasks.live import LiveTranscriber
from edgellm.tasks.transcribe import transcribe
from edgellm.tasks.transcribe_options import StreamOptions, Timestamps
from edgellm.tasks.transcript import Segment, Transcript


class EncoderDecoderModel(Model):
    def _runner(self, machine: Machine) -> Runner:
        self._warn_of_ignored_settings()
        return EncoderDecoderRunner(machine, self._traits)


class TextToTextModel(EncoderDecoderModel):
    """The prompt goes to the encoder. It and the answer may each be as long as the context."""

    def logits(
        self, token_ids: Sequence[int], answer: Sequence[int] | None = None, *, adapter: str | None = None
    ) -> NDArray[np.float32]:
        """The logits after each of the decoder's tokens: `answer`, or else those that open every answer."""
        self._adapters.for_each(adapter, 1)  # refuses any
        source, text = (
            self._source(check_tokens(token_ids, self.vocabulary, self.manifest.context)),
            self._opening(answer),
        )
        with self.turn() as session:
            return finite(last_logits(session, [source], [text], len(text))[0])

    def _prepare(self, prompts: Sequence[Prompt], max_new_tokens: int | None, given: dict[str, Any]) -> list[Answer]:
        opening, group = self._opening(given.pop("opening", None)), object()
        settings, answers = self._settings(max_new_tokens, given), []
        if asked := settings.structure.settings:
            raise EdgeLLMError(
                f"{asked[0]} is for decoder-only models, not {self.manifest.architecture}. Leave it out."
            )
        limit, reason = settings.limit(self.manifest.context - len(opening))
        for index, prompt in enumerate(prompts):
            tokens = self._encode(self._chat(prompt, settings), settings)[0]
            sampling = settings.sampling_of(index, len(opening))
            request = Request(opening, sampling, limit, self._source(tokens), settings.prefix_cache, group=group)
            answers.append(Answer(request, self._text_stream(settings), reason, len(tokens)))
        return answers

    def _source(self, tokens: list[int]) -> Source:
        return Source(np.array(tokens, np.int32), self.manifest.task)

    def _opening(self, given: Sequence[int] | None) -> list[int]:
        opening = self.manifest.task["opening"] if given is None else given
        return check_tokens(opening, self.vocabulary, self.manifest.context)


class SpeechToTextModel(EncoderDecoderModel):
    def transcribe_batch(
        self, audio: Any, language: str | None = None, timestamps: Timestamps = False, **settings: Any
    ) -> list[Transcript]:
        """As `transcribe`, for clips of any lengths, `max_batch` at a time."""
        settings |= {"language": language, "timestamps": timestamps}
        with self.turn() as session:
            return transcribe(session, self.manifest.task, self.tokenizer, self.manifest.max_batch, audio, **settings)

    def transcribe_stream(
        self, chunks: Iterable[Any], language: str | None = None, timestamps: Timestamps = False, **settings: Any
    ) -> Iterator[Segment]:
        """Takes arrays of samples as they are recorded, and yields each piece of text once it will not change."""
        asked = StreamOptions.of(settings | {"language": language, "timestamps": timestamps})
        return LiveTranscriber(self.turn, self.manifest.task, self.tokenizer, asked).segments(chunks)

    def logits(self, token_ids: Sequence[int], **_: Any) -> NoReturn:
        self._prepare()

    @cached_property
    def _traits(self) -> Traits:
        """All that it ever reuses is a window's encoding, between the questions about that one window."""
        return replace(super()._traits, prefix_cache=True)

    def _prepare(self, *_: Any, **__: Any) -> NoReturn:
        raise EdgeLLMError(f"{self.manifest.architecture} takes speech, not text. Use transcribe.")


MODELS: dict[str, type[Model]] = {"text_to_text": TextToTextModel, "transcribe": SpeechToTextModel}
