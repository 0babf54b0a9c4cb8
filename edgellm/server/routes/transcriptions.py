"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Annotated, Literal

from fastapi import File, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict, Field

from edgellm.errors import EdgeLLMError
from edgellm.generation.detokenizer import BROKEN
from edgellm.server.channel import Channel
from edgellm.server.context import Context, RequestContext
from edgellm.server.errors import api_error, bad_field
from edgellm.server.fields import Fields, Share
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.uploads import transcripts
from edgellm.server.wire import Json, event, event_stream, json_response
from edgellm.tasks.subtitles import render
from edgellm.tasks.transcribe_options import Prompts, TranscribeOptions
from edgellm.tasks.transcript import Transcript

router = new_router()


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
    granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] | None = None


def _options(form: TranslationForm, task: str, served: Served) -> TranscribeOptions:
    """Each field is tried in turn, so that a refusal names the one at fault."""
    if form.stream and form.response_format not in ("json", "text"):
        raise bad_field("stream", f"A stream has only text, so it does not go with {form.response_format}.")
    asked = TranscribeOptions()
    changes: dict[str, Json] = {
        "model": {"task": task},
        "language": {"language": form.language or None},
        "prompt": {"prompt": form.prompt},
        "response_format": {"timestamps": form.response_format not in ("json", "text")},
        # As in OpenAI's API, 0 rises where a window goes wrong.
        "temperature": {"temperature": form.temperature or asked.temperature},
    }
    for field, change in changes.items():
        try:
            Prompts(served.model.manifest.task, served.model.tokenizer, asked := replace(asked, **change))
        except EdgeLLMError as error:
            raise api_error(error, field) from None
    return asked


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
        segments = [{"id": number, **asdict(segment)} for number, segment in enumerate(transcript.segments)]
        body |= {"task": task, "language": language, "duration": transcript.seconds, "segments": segments}
    return json_response(body)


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
