"""Transcribes speech as it comes, an utterance at a time, and gives out only text that will not change.

An open utterance is decoded again every `interval`, with its settled tokens forced. Words are settled once two decodes
in a row agree on them, and the rest at a pause. The encoder takes a whole window however short the utterance is, so the
last few go before it, with their text forced too: Whisper hears a voice much better once it has heard some of it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from edgellm.errors import EdgeLLMError
from edgellm.generation.session import Session
from edgellm.runtime.sampling import Pick
from edgellm.tasks.audio import CHUNK, AudioArray, is_encoded
from edgellm.tasks.mel import Features, Spectrogram
from edgellm.tasks.samples import Converter, Samples, as_columns, checked_rate
from edgellm.tasks.transcribe_options import Prompts, StreamOptions
from edgellm.tasks.transcript import Segment
from edgellm.tasks.voice_activity import FRAME_SECONDS, VoiceActivity
from edgellm.tasks.windows import Attempt, Impression, Window, WindowDecoder, timed_words
from edgellm.tasks.words import Span

# In frames of the detector.
LOOK_BACK = 20  # speech that a stream opens with is known for speech only at its first dip
LEAD = 4  # kept before the first sound
ONSET = 2  # in a row that open an utterance. One is a click
GAP = 4  # between two words, at which a long utterance may be parted
TOKENS_A_SECOND, SPARE_TOKENS = 24, 12  # more than anyone says. Audio that stops in mid-word can set off a loop


@dataclass
class _Utterance:
    settled: list[Pick] = field(default_factory=list)
    proposed: list[str] = field(default_factory=list)  # the last decode's words after those
    # Both are fixed once a word is settled.
    language: str = ""
    impression: Impression = field(default_factory=lambda: Impression({}, 0.0))
    # In frames.
    decoded: int = 0  # its length at the last decode
    spoken: int = 0  # every settled word lies before this
    quiet: int = 0  # at its end


class _Finished(NamedTuple):
    samples: Samples
    tokens: list[int]
    language: str


class LiveTranscriber:
    """It holds no slot and no lock between two calls, so other requests run while it waits for audio."""

    def __init__(
        self,
        turn: Callable[[], AbstractContextManager[Session]],
        settings: Mapping[str, Any],
        tokenizer: Any,
        asked: StreamOptions,
    ) -> None:
        self.turn, self.settings, self.tokenizer, self.asked = turn, settings, tokenizer, asked
        self.prompts, self.rate = (
            Prompts(settings, tokenizer, asked),
            checked_rate(asked.sample_rate) or settings["rate"],
        )
        self.language, self.samples = self.prompts.language, 0
        self._converter, self._activity = Converter(settings["rate"]), VoiceActivity(settings["rate"])
        self._longest = settings["window"] * settings["hop"] // self._activity.frame
        self._frames: list[Samples] = []  # of the open utterance, or else the last few
        self._first = 0  # the number of the first of those
        self._partial = np.zeros(0, np.float32)  # less than a frame
        self._channels: int | None = None
        self._open: _Utterance | None = None
        self._last: Segment | None = None
        self._recent: list[_Finished] = []  # no more than a window of them
        self._earlier: list[int] = []  # tokens, for `condition_on_previous_text`
        self._languages: Counter[str] = Counter()  # the samples of finished utterances, shared out by probability

    @property
    def seconds(self) -> float:
        return float(self.samples / self.settings["rate"])

    def segments(self, chunks: Iterable[Any]) -> Iterator[Segment]:
        if is_encoded(chunks) or hasattr(chunks, "shape") or not isinstance(chunks, Iterable):
            raise EdgeLLMError(
                "transcribe_stream takes an iterable of arrays. For a file or one array, call transcribe."
            )

        def run() -> Iterator[Segment]:
            for chunk in chunks:
                yield from self.feed(chunk)
            yield from self.finish()

        return run()

    def feed(self, chunk: object) -> Iterator[Segment]:
        """An open utterance is decoded only at a chunk's end, so a caller that is behind catches up with long ones."""
        if isinstance(chunk, bytes | bytearray):
            raise EdgeLLMError(
                "A chunk is an array of samples, not bytes. For PCM, give numpy.frombuffer(chunk, 'int16')."
            )
        columns = as_columns(chunk, self._channels)
        self._channels = columns.shape[1] if len(columns) else self._channels
        for at in range(0, len(columns), CHUNK):
            yield from self._take(self._converter.convert(columns[at : at + CHUNK], self.rate))
        utterance = self._open
        if utterance and len(self._frames) - utterance.decoded >= round(self.asked.interval / FRAME_SECONDS):
            yield from self._decode(utterance, len(self._frames), final=False)

    def finish(self) -> Iterator[Segment]:
        yield from self._take(self._converter.flush())
        if self._open:
            self._frames += [self._partial] if len(self._partial) else []
            yield from self._close(self._open, len(self._frames), paused=True)

    def _take(self, samples: Samples) -> Iterator[Segment]:
        self.samples += len(samples)
        size, held = self._activity.frame, np.concatenate([self._partial, samples])
        whole = len(held) // size * size
        self._partial = held[whole:].copy()
        for frame in held[:whole].reshape(-1, size):
            self._frames.append(frame.copy())
            self._activity.push(frame)
            if self._open:
                yield from self._follow(self._open)
            else:
                self._await_speech()

    def _await_speech(self) -> None:
        self._drop(len(self._frames) - min(LOOK_BACK, self._longest - 1))
        active = self._activity.active(len(self._frames))
        if (onset := active.tobytes().find(b"\1" * ONSET)) >= 0:
            self._drop(onset - LEAD)
            self._open = _Utterance(quiet=int(active[::-1].argmax()))

    def _follow(self, utterance: _Utterance) -> Iterator[Segment]:
        count, gap = len(self._frames), utterance.quiet
        utterance.quiet = 0 if self._activity.active(1)[0] else gap + 1
        if utterance.quiet >= round(self.asked.pause / FRAME_SECONDS):
            yield from self._close(utterance, count, paused=True)
        elif not utterance.quiet and gap >= GAP and 2 * count > self._longest:
            yield from self._close(utterance, max(count - 1 - gap // 2, utterance.spoken), paused=False)
        elif count >= self._longest:
            first = min(max(2 * count // 3, utterance.spoken), count - 1)
            power = [float(frame @ frame) for frame in self._frames[first:]]
            yield from self._close(utterance, first + int(np.argmin(power)) + 1, paused=False)

    def _close(self, utterance: _Utterance, count: int, paused: bool) -> Iterator[Segment]:
        """Settles the first `count` frames. Unless the speaker has `paused`, the rest open the next utterance."""
        heard = count > utterance.quiet or utterance.settled
        found = self._decode(utterance, count, final=True) if heard else []
        if paused and not found and (last := self._last) and not last.ends_utterance:
            found = [replace(last, start=last.end, text="", tokens=[], words=[])]
        if paused and found:
            self._last = found[0] = replace(found[0], ends_utterance=True)
        self._drop(count)
        self._open = None if paused else _Utterance(quiet=utterance.quiet)
        yield from found

    def _drop(self, count: int) -> None:
        self._first += max(count, 0)
        del self._frames[: max(count, 0)]

    def _decode(self, utterance: _Utterance, count: int, final: bool) -> list[Segment]:
        """The text that a decode of the first `count` frames settles, if any."""
        samples, done = np.concatenate(self._frames[:count]), len(utterance.settled)
        proposed, utterance.proposed = utterance.proposed, []
        decoded, utterance.decoded = utterance.decoded, count
        with self.turn() as session:
            decoder = WindowDecoder(session, self.settings, self.tokenizer, self.asked)
            window = self._window(decoder, utterance, samples)
            if (attempt := self._attempt(decoder, window, final)) is None:
                return []
            # What the model now adds to a word that has been given out comes too late.
            words = [word for word in decoder.split(attempt.tokens, window.language) if word.start >= done]
            words = list(dropwhile(lambda word: word.is_punctuation, words))
            if not final:
                agreed = _agreed(words, proposed, self.settings["positions"] - len(window.prompt))
                words, utterance.proposed = words[:agreed], [word.letters for word in words[agreed:]]
            found = bool(words) if self.tokenizer else final and len(attempt.picks) > done
            if final and (found or done):
                self._remember(utterance, samples, attempt)
            if not found:
                return []
            self.language, utterance.spoken = utterance.language, count if final else decoded
            utterance.settled = attempt.picks if final else attempt.picks[: words[-1].end]
            self._last = self._segment(decoder, window, attempt, words, utterance)
        return [self._last]

    def _remember(self, utterance: _Utterance, samples: Samples, attempt: Attempt) -> None:
        self._languages = self._votes(utterance, samples)
        self._earlier = self.prompts.remembered(self._earlier, attempt.tokens, attempt.temperature)
        trusted = self._earlier and attempt.ended and not self.prompts.conditioned
        self._recent = [*self._recent, _Finished(samples, attempt.tokens, utterance.language)] if trusted else []

    def _votes(self, utterance: _Utterance, samples: Samples) -> Counter[str]:
        """A second of speech says little about its language, so earlier utterances have a say."""
        heard = utterance.impression.languages
        return self._languages + Counter({code: round(len(samples) * odds) + 1 for code, odds in heard.items()})

    def _attempt(self, decoder: WindowDecoder, window: Window, final: bool) -> Attempt | None:
        """The guard is stricter than a file's, since a knock or a beep is alone in its window and gets a word."""
        if decoder.lacks_speech(window):
            return None
        (first,) = decoder.attempts([window], 0)
        if not final:
            return first if decoder.is_sound(first) else None
        if decoder.is_unlikely(first) and decoder.lacks_speech(replace(window, no_speech=2 * window.no_speech)):
            return None
        return decoder.settle(window, first)

    def _window(self, decoder: WindowDecoder, utterance: _Utterance, samples: Samples) -> Window:
        settings, opening, alone = self.settings, self.prompts.opening(self._earlier), None
        if not utterance.settled:  # whether it is speech at all must be asked of it alone
            alone, known = self._features([samples]), self.prompts.language
            (utterance.impression,) = decoder.impressions([alone], [opening], detect=known is None)
            utterance.language = known or self._votes(utterance, samples).most_common(1)[0][0]
        prompt = self.prompts.tokens(opening, utterance.language, timestamps=False)
        most = max(round(TOKENS_A_SECOND * len(samples) / settings["rate"]), len(utterance.settled)) + SPARE_TOKENS
        recent, hop = self._recent, settings["hop"]
        while recent and (
            recent[0].language != utterance.language
            or sum(len(each.samples) for each in recent) + len(samples) > settings["window"] * hop
            or sum(len(each.tokens) for each in recent) + len(prompt) + most > settings["positions"]
        ):
            del recent[0]
        before = [each.samples for each in recent]
        return Window(
            self._features([*before, samples]) if before or alone is None else alone,
            start=self._first * self._activity.frame // hop,
            frames=len(samples) // hop,
            prompt=prompt + [token for each in recent for token in each.tokens],
            timestamps=False,
            language=utterance.language,
            no_speech=utterance.impression.no_speech,
            settled=utterance.settled,
            limit=most - len(utterance.settled),
            lead=sum(map(len, before)) // hop,
        )

    def _features(self, parts: list[Samples]) -> Features:
        return Spectrogram(AudioArray(np.concatenate(parts), None), self.settings).window(0)

    def _segment(
        self, decoder: WindowDecoder, window: Window, attempt: Attempt, spans: list[Span], own: _Utterance
    ) -> Segment:
        """Each decode aligns anew, so a time is kept from running back behind those given out."""
        earliest = max(self._last.end if self._last else 0.0, round(self._first * FRAME_SECONDS, 3))
        start, end = earliest, max(earliest, min(round((self._first + own.spoken) * FRAME_SECONDS, 3), self.seconds))
        words = []
        if spans and self.settings.get("alignment_heads"):
            times = [max(time, earliest) for time in decoder.token_times(window, attempt)]
            words = timed_words(spans, attempt.picks, times)
            start, end = words[0].start, words[-1].end
        tokens = attempt.tokens[spans[0].start if spans else 0 : len(own.settled)]
        given = words if self.asked.timestamps == "word" else []
        return Segment(start, end, decoder.text(tokens), tokens, given, **attempt.scores(window))


def _agreed(words: list[Span], proposed: list[str], room: int) -> int:
    """How many. Never the last, which may go on or get its punctuation, nor so many that no token could follow."""
    same = [word.letters == before and word.end < room for word, before in zip(words[:-1], proposed, strict=False)]
    return [*same, False].index(False)
