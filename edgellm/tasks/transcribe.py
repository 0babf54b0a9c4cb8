"""Speech to text: moves a window along each clip, each time to where the last whole segment ended."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from edgellm.errors import EdgeLLMError
from edgellm.generation.session import Session
from edgellm.tasks.audio import Audio, AudioFile, is_encoded, open_audio
from edgellm.tasks.mel import Spectrogram
from edgellm.tasks.transcribe_options import Prompts, TranscribeOptions
from edgellm.tasks.transcript import Segment, Transcript, cut
from edgellm.tasks.windows import Attempt, Window, WindowDecoder, timed_words


def transcribe(
    session: Session, settings: Mapping[str, Any], tokenizer: Any, max_batch: int, audio: Any, /, **options: Any
) -> list[Transcript]:
    """A transcript for each clip in `audio`. `settings` are the task's, and `options` fill `TranscribeOptions`.

    Only `max_batch` clips are open at a time. When one ends, the next takes its place.
    """
    if is_encoded(audio) or hasattr(audio, "shape") or not isinstance(audio, Iterable):
        raise EdgeLLMError("transcribe_batch takes a list of paths or arrays. For one, call transcribe.")
    asked = TranscribeOptions.of(options)
    prompts, decoder = Prompts(settings, tokenizer, asked), WindowDecoder(session, settings, tokenizer, asked)
    clips: list[Audio] = list(audio)
    sources = [open_audio(clip, asked.sample_rate) for clip in clips]
    waiting = (Clip(at, Spectrogram(source, settings), prompts, decoder) for at, source in enumerate(sources))
    active: list[Clip] = []
    done: dict[int, Transcript] = {}
    while active := active + list(islice(waiting, max_batch - len(active))):
        if running := [clip for clip in active if clip.running]:
            _step(running, prompts, decoder)
        done |= {clip.place: clip.transcript() for clip in active if not clip.running}
        active = [clip for clip in active if clip.running]
    return [done[place] for place in range(len(sources))]


def transcribe_by_window(
    session: Session, settings: Mapping[str, Any], tokenizer: Any, audio: AudioFile, asked: TranscribeOptions
) -> Iterator[Transcript]:
    """One clip's transcript so far, after each window. The last is the whole."""
    prompts, decoder = Prompts(settings, tokenizer, asked), WindowDecoder(session, settings, tokenizer, asked)
    clip = Clip(0, Spectrogram(audio, settings), prompts, decoder)
    if not clip.running:  # all of it is silent
        yield clip.transcript()
    while clip.running:
        _step([clip], prompts, decoder)
        yield clip.transcript()


def _step(clips: list[Clip], prompts: Prompts, decoder: WindowDecoder) -> None:
    features = [clip.spectrogram.window(clip.seek) for clip in clips]
    openings = [prompts.opening(clip.earlier) for clip in clips]
    # Asked of the whole batch, so that it is encoded once.
    impressions = decoder.impressions(features, openings, any(clip.language is None for clip in clips))
    windows = []
    for clip, heard, opening, impression in zip(clips, features, openings, impressions, strict=True):
        clip.language = clip.language or max(impression.languages, key=impression.languages.__getitem__)
        prompt = prompts.tokens(opening, clip.language, clip.timestamps)
        frames = min(clip.spectrogram.size, clip.spectrogram.end - clip.seek)
        windows.append(Window(heard, clip.seek, frames, prompt, clip.timestamps, clip.language, impression.no_speech))
    for clip, window, attempt in zip(clips, windows, decoder.decode(windows), strict=True):
        clip.accept(window, attempt)


class Clip:
    """One clip and its transcript so far."""

    def __init__(self, place: int, spectrogram: Spectrogram, prompts: Prompts, decoder: WindowDecoder) -> None:
        self.place, self.spectrogram, self.decoder, self.settings = place, spectrogram, decoder, decoder.settings
        self.prompts, self.language, self.seek = prompts, prompts.language, 0
        timed = bool(decoder.asked.timestamps) or spectrogram.long
        self.timestamps = self.settings["no_timestamps"] is not None and timed
        self.segments: list[Segment] = []
        self.earlier: list[int] = []  # tokens that the next window may be shown
        self._pass_silence()

    @property
    def running(self) -> bool:
        return self.seek < self.spectrogram.end

    def accept(self, window: Window, attempt: Attempt | None) -> None:
        frames = min(self.spectrogram.size, self.spectrogram.frames - self.seek)
        if attempt and (tokens := attempt.tokens):
            parts = [(0, frames, tokens)]
            if self.timestamps:
                parts, frames = cut(tokens, self.settings["first_timestamp"], frames)
            self._add(window, attempt, parts)
        self.seek += frames
        self._pass_silence()

    def transcript(self) -> Transcript:
        text = self.decoder.text([token for segment in self.segments for token in segment.tokens])
        return Transcript(text, self.language, self.spectrogram.seconds, self.segments)

    def _add(self, window: Window, attempt: Attempt, parts: list[tuple[int, int, list[int]]]) -> None:
        decoder, at = self.decoder, 0
        times = decoder.token_times(window, attempt) if decoder.asked.timestamps == "word" else []
        for start, end, part in parts:
            words = timed_words(decoder.split(part, self.language), attempt.picks[at:], times[at:]) if times else []
            text, at = decoder.text(part), at + len(part)
            self.segments.append(
                Segment(self._time(start), self._time(end), text, part, words, **attempt.scores(window))
            )
        kept = attempt.tokens[:at]
        if len(kept) > 2 and kept[-2] >= self.settings["first_timestamp"]:
            kept.pop()  # it opens the segment that was dropped
        self.earlier = self.prompts.remembered(self.earlier, kept, attempt.temperature)

    def _time(self, frame: int) -> float:
        return float(min((self.seek + frame) * self.settings["hop"] / self.settings["rate"], self.spectrogram.seconds))

    def _pass_silence(self) -> None:
        """Whisper hears words in digital silence, and is sure enough of them to get past the no-speech guard."""
        if self.decoder.asked.no_speech_threshold is not None:
            while self.running and self.spectrogram.silent(self.seek):
                self.seek += self.spectrogram.size
