"""A transcript as text, JSON, SRT or WebVTT."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from edgellm.base.options import check_choice
from edgellm.tasks.transcript import Segment, Transcript, Word

SUFFIXES = {"text": ".txt", "json": ".json", "srt": ".srt", "vtt": ".vtt"}
VTT_HEADER = "WEBVTT\n\n"

# SRT has no escapes. An invisible joiner breaks up what a player would take for a cue's times, a tag or a style.
_SRT_SYNTAX = re.compile(r"--(?=>)|<(?=\S)|\{(?=\\|\w:)")
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")


def render(transcript: Transcript, form: str, file: str | None = None) -> str:
    """The whole of a file in that form. JSON takes one line, and names the audio `file` if there is one."""
    check_choice("format", form, tuple(SUFFIXES))
    if form == "text":
        return f"{_line(transcript.text)}\n"
    if form == "json":
        return _json(({"file": file} if file else {}) | asdict(transcript))
    return "".join(_subtitles(transcript.segments, form))


def render_live(segments: Iterable[Segment], form: str) -> Iterator[str]:
    """A piece for each segment, as it comes. Text has a line for each utterance, and JSON one for each segment."""
    if form in ("srt", "vtt"):
        yield from _subtitles(segments, form)
        return
    space = ""
    for segment in segments:
        if form == "json":
            yield _json(asdict(segment))
        else:
            text = _line(segment.text)
            yield (text and space + text) + "\n" * segment.ends_utterance
            space = "" if segment.ends_utterance else " "


def _json(document: dict[str, object]) -> str:
    text = json.dumps(document, ensure_ascii=False)
    return f"{text.encode(errors='backslashreplace').decode()}\n"  # a file's name may not be UTF-8


def _subtitles(segments: Iterable[Segment], form: str) -> Iterator[str]:
    """WebVTT has a tag for a word's time. SRT has none, so there each word is a cue."""
    if form == "vtt":
        yield VTT_HEADER
        yield from (f"{_times(each, '.')}\n{_tagged(each)}\n\n" for each in segments if _line(each.text))
        return
    cues = (cue for segment in segments for cue in _srt_cues(segment) if _line(cue.text))
    for number, cue in enumerate(cues, 1):
        yield f"{number}\n{_times(cue, ',')}\n{_SRT_SYNTAX.sub(_break_up, _line(cue.text))}\n\n"


def _srt_cues(segment: Segment) -> Sequence[Segment | Word]:
    return segment.words if segment.words else (segment,)


def _times(cue: Segment | Word, point: str) -> str:
    start, end = round(cue.start * 1000), round(cue.end * 1000)
    return f"{_clock(start, point)} --> {_clock(max(end, start + 1), point)}"  # a cue must last


def _tagged(segment: Segment) -> str:
    """A tag must lie within its cue, and after the one before."""
    rest, parts, last = _line(segment.text), [], round(segment.start * 1000)
    for word in segment.words:
        start, text = round(word.start * 1000), _line(word.text)
        before, found, rest = rest.partition(text) if text and text in rest else ("", "", rest)
        parts.append(html.escape(before, quote=False))
        if found and last < start < round(segment.end * 1000):
            parts.append(f"<{_clock(last := start, '.')}>")
        parts.append(html.escape(found, quote=False))
    return "".join(parts) + html.escape(rest, quote=False)


def _line(text: str) -> str:
    return _BLANKS.sub(" ", text).strip()


def _break_up(found: re.Match[str]) -> str:
    return f"{found[0]}\N{WORD JOINER}"


def _clock(milliseconds: int, point: str) -> str:
    seconds = milliseconds // 1000
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds % 1000:03}"
