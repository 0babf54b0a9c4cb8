"""OpenAI's /v1/audio/speech."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import AsyncIterator, Generator, Iterator
from contextlib import closing
from typing import Annotated, Literal, cast

import numpy as np
from fastapi import Response
from fastapi.responses import StreamingResponse
from numpy.typing import NDArray
from pydantic import Field

from edgellm.api.speech import SpeechModel
from edgellm.errors import EdgeLLMError
from edgellm.server.audio_formats import FORMATS, encode
from edgellm.server.channel import Channel
from edgellm.server.context import Context, RequestContext
from edgellm.server.errors import api_error, bad_field
from edgellm.server.fields import Fields, Limit, Seed, Temperature
from edgellm.server.routing import new_router
from edgellm.server.wire import event, event_stream

router = new_router()


class Voice(Fields):
    id: str


class SpeechRequest(Fields):
    model: str | None = None
    input: str
    voice: str | Voice = ""
    instructions: str | None = None
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] = "audio"
    speed: Annotated[float, Field(ge=1, le=1)] = 1
    language: str = "auto"
    temperature: Temperature | None = None
    seed: Seed | None = None
    max_frames: Limit | None = None


class Utterance:
    def __init__(self, body: SpeechRequest, model: SpeechModel) -> None:
        """Checks the request, and does no work on the device."""
        voice = body.voice if isinstance(body.voice, str) else body.voice.id
        if voice and voice.lower() not in model.speakers:
            known = ", ".join(model.speakers) or "none"
            raise bad_field("voice", f'The voices of this model are: {known}. With "" it makes one up.')
        if body.language.lower() not in model.languages:
            raise bad_field("language", f"Choose from {', '.join(model.languages)}.")
        if body.instructions and not model.voices.takes_instructions:
            raise bad_field("instructions", "This model takes none. Leave it out.", "unsupported_parameter")
        settings = {"temperature": body.temperature, "seed": body.seed and body.seed % 2**64}
        settings |= {"max_frames": body.max_frames}
        try:
            self.pieces = model.stream_speech(body.input, voice, body.language, instruct=body.instructions, **settings)
        except EdgeLLMError as error:
            raise api_error(error, "input") from None
        self.form, self.rate = FORMATS[body.response_format], model.manifest.task["rate"]
        self.tokens, self.frames = len(model.tokenizer.encode(body.input, add_special_tokens=False)), 0

    def chunks(self) -> Generator[bytes, None, None]:
        assert isinstance(self.pieces, Generator)
        with closing(self.pieces):
            yield from encode(self._samples(), self.rate, self.form)

    def _samples(self) -> Iterator[NDArray[np.float32]]:
        for piece in self.pieces:
            self.frames += len(piece.codes)
            yield piece.samples


async def _audio(channel: Channel[bytes]) -> AsyncIterator[bytes]:
    async for batch in channel.batches():
        if data := b"".join(batch):
            yield data


async def _events(channel: Channel[bytes], utterance: Utterance, context: RequestContext) -> AsyncIterator[str]:
    try:
        async for data in _audio(channel):
            yield event({"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()})
        given, made = utterance.tokens, utterance.frames
        usage = {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}
        yield event({"type": "speech.audio.done", "usage": usage})
    except Exception as error:
        yield event(context.failed_midway(error).openai_body())


@router.post("/v1/audio/speech")
async def create_speech(body: SpeechRequest, context: Context) -> Response:
    served = context.find(body.model, "speak")
    channel: Channel[bytes] = context.admit(served)
    utterance = await asyncio.to_thread(Utterance, body, cast(SpeechModel, served.model))
    served.produce(utterance.chunks(), channel)
    await channel.started()
    if body.stream_format == "sse":
        return event_stream(_events(channel, utterance, context))
    if utterance.form.streams:
        return StreamingResponse(_audio(channel), media_type=utterance.form.media_type)
    return Response(b"".join(await channel.collect()), media_type=utterance.form.media_type)
