"""What a transcription is asked for, checked before any work starts, and the tokens that ask Whisper for it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from edgellm.base.options import check_choice, check_flag, check_integer, check_names
from edgellm.errors import EdgeLLMError
from edgellm.generation.prompts import check_unicode
from edgellm.runtime.sampling import Sampling

if TYPE_CHECKING:
    from typing_extensions import Self

Timestamps = bool | Literal["word"]


@dataclass(frozen=True)
class TranscribeOptions:
    """`transcribe`'s options. docs/speech.md explains each."""

    language: str | None = None
    timestamps: Timestamps = False
    task: str | None = None
    prompt: str | None = None
    sample_rate: int | None = None
    max_new_tokens: int | None = None
    temperature: float | Sequence[float] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
    seed: int = 0
    compression_ratio_threshold: float | None = 2.4
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6
    condition_on_previous_text: bool = False

    def __post_init__(self) -> None:
        check_choice("task", self.task, (None, "transcribe", "translate"))
        if self.timestamps not in (False, True, "word"):
            raise EdgeLLMError(f'timestamps must be False, True for segments, or "word", not {self.timestamps!r}.')
        check_flag("condition_on_previous_text", self.condition_on_previous_text)
        for name in ("language", "prompt"):
            if not isinstance(value := getattr(self, name), str | None):
                raise EdgeLLMError(f"{name} must be a string or None, not {value!r}.")
        for name in ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | float) or math.isnan(value)):
                raise EdgeLLMError(f"{name} must be a number, or None to turn its guard off, not {value!r}.")
        if self.max_new_tokens is not None:
            check_integer("max_new_tokens", self.max_new_tokens, 1, 2**63)
        if not self.temperatures:
            raise EdgeLLMError("temperature must be a number, or a list of at least one to try in turn.")
        for temperature in self.temperatures:
            Sampling(temperature, seed=self.seed)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        check_names("setting", options, [field.name for field in fields(cls)])
        return cls(**options)

    @property
    def temperatures(self) -> Sequence[float]:
        return self.temperature if isinstance(self.temperature, Sequence) else [self.temperature]


@dataclass(frozen=True)
class StreamOptions(TranscribeOptions):
    """`transcribe_stream` has two more, both in seconds of audio."""

    interval: float = 1.0
    pause: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("interval", "pause"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0.1 <= value <= 30:
                raise EdgeLLMError(f"{name} must be from 0.1 to 30 seconds, not {value!r}.")


class Prompts:
    """A window's prompt is [previous, the user's text, earlier text], start, [language, task], [no timestamps]."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Any, asked: TranscribeOptions) -> None:
        self.settings, self.task = settings, asked.task or settings["task"]
        self.language = self._code(asked.language or settings["language"])  # None: detect it for each clip
        if self.task == "translate" and not settings["languages"]:
            raise EdgeLLMError("This model knows only English, so it cannot translate. Use a multilingual one.")
        if asked.timestamps and settings["no_timestamps"] is None:
            raise EdgeLLMError("This model's vocabulary has no timestamps. Ask for plain text.")
        if asked.timestamps == "word":
            _check_words(settings, tokenizer)
        if asked.condition_on_previous_text and settings["previous"] is None:
            raise EdgeLLMError("This model has no token for earlier text. Leave condition_on_previous_text out.")
        self.conditioned, self.longest = asked.condition_on_previous_text, settings["positions"] // 2 - 1
        self.context = self._context((asked.prompt or "").strip(), tokenizer)

    def opening(self, earlier: Sequence[int]) -> list[int]:
        """Up to the start token. The end of the `earlier` text fills what room the user's leaves."""
        room = (self.longest - len(self.context)) * self.conditioned
        context = [*self.context, *earlier[max(0, len(earlier) - room) :]]
        return [*([self.settings["previous"], *context] if context else []), self.settings["start"]]

    def remembered(self, earlier: Sequence[int], tokens: Sequence[int], temperature: float) -> list[int]:
        """The earlier text of the next window. Text that took a high temperature may be wrong, and would spread."""
        return [*earlier, *tokens][-self.longest :] if temperature <= 0.5 else []

    def tokens(self, opening: list[int], language: str | None, timestamps: bool) -> list[int]:
        settings, tokens = self.settings, list(opening)
        if settings["languages"]:
            tokens += [settings["languages"][language], settings["tasks"][self.task]]
        if not timestamps and settings["no_timestamps"] is not None:
            tokens.append(settings["no_timestamps"])
        return tokens

    def _code(self, language: str | None) -> str | None:
        known = self.settings["languages"]
        if language is None:
            return None if known else "en"
        name = language.strip().lower().removeprefix("<|").removesuffix("|>")
        code: str = self.settings["language_names"].get(name, name)
        if not known and code != "en":
            raise EdgeLLMError(f"This model knows only English, not {language!r}. Use a multilingual one.")
        if known and code not in known:
            raise EdgeLLMError(
                f"This model has no language {language!r}. Give an English name, or one of {', '.join(sorted(known))}."
            )
        return code

    def _context(self, text: str, tokenizer: Any) -> list[int]:
        if not text:
            return []
        if tokenizer is None or self.settings["previous"] is None:
            raise EdgeLLMError("This model came without Whisper's tokenizer, so it takes no prompt. Leave it out.")
        tokens = tokenizer.encode(f" {check_unicode(text)}", add_special_tokens=False)
        if special := [token for token in tokens if token >= self.settings["end"]]:
            name = tokenizer.convert_ids_to_tokens(special[0])
            raise EdgeLLMError(f"The prompt holds {name}, which is one of the model's own tokens. Take it out.")
        if len(tokens) > (limit := self.longest):
            raise EdgeLLMError(f"The prompt has {len(tokens):,} tokens, and the model takes {limit}. Shorten it.")
        return list(tokens)


def _check_words(settings: Mapping[str, Any], tokenizer: Any) -> None:
    if "alignment_heads" not in settings:
        raise EdgeLLMError('This bundle was made before there were word times. Export it again for timestamps="word".')
    if not settings["alignment_heads"]:
        raise EdgeLLMError(
            'timestamps="word" needs alignment_heads, and this checkpoint has none that fit. '
            "Copy them into its generation_config.json from the Whisper model that it was made from, and compile again."
        )
    if tokenizer is None:
        raise EdgeLLMError('This model came without a tokenizer, so it knows no words. Leave timestamps="word" out.')
