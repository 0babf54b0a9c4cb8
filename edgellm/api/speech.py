"""A compiled model that speaks."""

from __future__ import annotations

import io
import os
import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from edgellm.api.model import Model
from edgellm.base.options import check_integer, check_names
from edgellm.base.outputs import write_output
from edgellm.errors import EdgeLLMError
from edgellm.generation.session import LOOKAHEAD, Session
from edgellm.runtime.machine import Machine
from edgellm.runtime.sampling import Sampling
from edgellm.tasks.script import Script, Voices
from edgellm.tasks.speak import SpeechRunner, speak

CHOICE = ("temperature", "top_k", "top_p")
SETTINGS = (
    *(*CHOICE, "repetition_penalty", "seed", "max_frames", "max_new_tokens"),
    *(f"subtalker_{name}" for name in CHOICE),
)
CLONING = ("ref_audio", "ref_text", "voice_clone_prompt", "x_vector_only_mode")


@dataclass(frozen=True)
class Speech:
    samples: NDArray[np.float32]  # one channel, from -1 to 1
    rate: int
    codes: NDArray[np.int32]  # [frames, groups]
    stop_reason: str = ""  # "stop_token", "max_frames" or "context"; empty in a piece of a stream

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a WAV file of 16 bits."""
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, self.rate, len(self.samples), "NONE", ""))
            sound.writeframes(np.rint(self.samples * 32767).astype(np.int16).tobytes())
        write_output(path, file.getvalue())


@dataclass(frozen=True)
class SpeechRequest:
    script: Script
    talker: Sampling
    predictor: Sampling
    limit: int  # of frames


class SpeechModel(Model):
    @property
    def voices(self) -> Voices:
        return Voices(**self.manifest.task["voices"])

    @property
    def speakers(self) -> list[str]:
        return sorted(self.voices.speakers)

    @property
    def languages(self) -> list[str]:
        return ["auto", *sorted(self.voices.languages)]

    def speak(
        self, text: str | Sequence[int], speaker: str | None = None, language: str | None = None, **settings: Any
    ) -> Speech:
        """Say a string, or its token ids. docs/tts.md explains the settings."""
        asked = self._utterance(text, speaker, language, settings)
        with self.turn() as session:
            pieces = list(self._pieces(session, asked, None))
        codes, reason = np.concatenate([piece.codes for piece in pieces]), "stop_token"
        if len(codes) == asked.limit:
            reason = "context" if len(asked.script) + len(codes) == self.manifest.context else "max_frames"
        return Speech(np.concatenate([piece.samples for piece in pieces]), pieces[0].rate, codes, reason)

    def stream_speech(
        self, text: str | Sequence[int], speaker: str | None = None, language: str | None = None, **settings: Any
    ) -> Iterator[Speech]:
        """As `speak`, but yields the sound a few frames at a time. The pieces join to exactly what `speak` returns."""
        asked = self._utterance(text, speaker, language, settings)
        return self._pieces(self.start(), asked, LOOKAHEAD)

    def logits(self, *_: Any, **__: Any) -> NoReturn:
        self._prepare()

    def _prepare(self, *_: Any) -> NoReturn:
        raise EdgeLLMError("This model makes speech, not text. Call speak, or run `edgellm speak`.")

    def _pieces(self, session: Session, asked: SpeechRequest, lookahead: int | None) -> Iterator[Speech]:
        for codes, samples in speak(session, asked.script, asked.talker, asked.predictor, asked.limit, lookahead):
            yield Speech(samples, self.manifest.task["rate"], codes)

    def _utterance(self, text: Any, speaker: str | None, language: str | None, given: dict[str, Any]) -> SpeechRequest:
        given = {name: value for name, value in given.items() if value is not None}
        instruct, context = given.pop("instruct", None), self.manifest.context
        if given.keys() & CLONING:
            raise EdgeLLMError("Voice cloning is not supported. Choose one of the checkpoint's speakers.")
        check_names("setting", given, ("instruct", *SETTINGS))
        greedy = {"subtalker_temperature": 0} if given.get("temperature") == 0 else {}
        settings: dict[str, Any] = {"max_new_tokens": context} | self._defaults(SETTINGS) | greedy | given
        check_integer("max_new_tokens", settings["max_new_tokens"], 2, 2**63)
        limit = settings.get("max_frames", settings["max_new_tokens"] - 1)  # the makers make no frame of the last token
        check_integer("max_frames", limit, 1, 2**63)
        talker = Sampling(
            **{name: settings[name] for name in settings.keys() & (*CHOICE, "repetition_penalty", "seed")}
        )
        own = {name.removeprefix("subtalker_"): value for name, value in settings.items() if "subtalker_" in name}
        predictor = Sampling(**own, seed=talker.seed)
        script = self.voices.script(text, speaker, language, instruct, self.tokenizer, context)
        return SpeechRequest(script, talker, predictor, min(limit, context - len(script)))

    def _runner(self, machine: Machine) -> SpeechRunner:
        return SpeechRunner(machine, self.manifest.context, self.manifest.task)
