"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import File, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field

from edgellm.generation.detokenizer import BROKEN
from edgellm.server.channel import Channel
from edgellm.server.context import Context, RequestContext
from edgellm.server.errors import bad_field
from edgellm.server.fields import Fields, Share
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.uploads import checked_options, transcripts
from edgellm.server.wire import Json, event, event_stream, json_response
from edgellm.tasks.subtitles import render
from edgellm.tasks.transcribe_options import TranscribeOptions
from edgellm.tasks.transcript import Segment, Transcript, Word

router = new_router()
GRANULARITIES = "timestamp_granularities[]"


class TranslationForm(Fields):
    model_config = ConfigDict(strict=False)  # a form holds only strings

    file: UploadFile
    model: str | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    prompt: Annotated[str, Field(max_length=2**14)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Share = 0
    stream: bool = False


class TranscriptionForm(TranslationForm):
    granularities: list[Literal["segment", "word"]] = Field([], alias="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] | None = None


def _options(form: TranslationForm, task: str, served: Served) -> TranscribeOptions:
    if form.stream and form.response_format not in ("json", "text"):
        raise bad_field("stream", f"A stream has only text, so it does not go with {form.response_format}.")
    changes: dict[str, Json] = {
        "model": {"task": task},
        "language": {"language": form.language or None},
        "prompt": {"prompt": form.prompt},
        "response_format": {"timestamps": form.response_format not in ("json", "text")},
        # As in OpenAI's API, 0 rises where a window goes wrong.
        "temperature": {"temperature": form.temperature or TranscribeOptions.temperature},
    }
    if isinstance(form, TranscriptionForm) and "word" in form.granularities:
        if form.response_format in ("json", "text"):
            raise bad_field(GRANULARITIES, "Word times need the response_format verbose_json, srt or vtt.")
        changes[GRANULARITIES] = {"timestamps": "word"}
    return checked_options(served.model, TranscribeOptions(), changes)


async def _respond(form: TranslationForm, task: str, context: RequestContext) -> Response:
    served = context.find(form.model, "transcribe")
    channel: Channel[Transcript] = context.admit(served)
    asked = await asyncio.to_thread(_options, form, task, served)
    served.produce(transcripts(served.model, await form.file.read(), asked, lambda: channel.closed), channel)
    if form.stream:
        await channel.started()
        return event_stream(_events(channel, context))
    async for batch in channel.batches():
        transcript = batch[-1]
    if form.response_format in ("text", "srt", "vtt"):
        return PlainTextResponse(render(transcript, form.response_format))
    body: Json = {"text": transcript.text, "usage": {"type": "duration", "seconds": transcript.seconds}}
    if form.response_format == "verbose_json":
        names = {code: name for name, code in reversed(served.model.manifest.task["language_names"].items())}
        language = "english" if task == "translate" else names.get(transcript.language, transcript.language or "")
        segments = [_segment(number, segment) for number, segment in enumerate(transcript.segments)]
        body |= {"task": task, "language": language, "duration": transcript.seconds, "segments": segments}
        if asked.timestamps == "word":
            body["words"] = [_word(word) for word in transcript.words]
    return json_response(body)


def _segment(number: int, segment: Segment) -> Json:
    fields = {name: value for name, value in asdict(segment).items() if name not in ("words", "ends_utterance")}
    return {"id": number, **fields} | ({"words": list(map(_word, segment.words))} if segment.words else {})


def _word(word: Word) -> Json:
    return {"word": word.text, "start": word.start, "end": word.end, "probability": word.probability}


async def _events(channel: Channel[Transcript], context: RequestContext) -> AsyncIterator[str]:
    text, sent = "", 0
    try:
        async for batch in channel.batches():
            text = batch[-1].text
            if delta := text.rstrip(BROKEN)[sent:]:  # the next window may complete a character
                sent += len(delta)
                yield event({"type": "transcript.text.delta", "delta": delta})
        if text[sent:]:
            yield event({"type": "transcript.text.delta", "delta": text[sent:]})
        yield event({"type": "transcript.text.done", "text": text})
    except Exception as error:
        yield event(context.failed_midway(error).openai_body())


@router.post("/v1/audio/transcriptions")
async def create_transcription(form: Annotated[TranscriptionForm, File()], context: Context) -> Response:
    return await _respond(form, "transcribe", context)


@router.post("/v1/audio/translations")
async def create_translation(form: Annotated[TranslationForm, File()], context: Context) -> Response:
    return await _respond(form, "translate", context)
