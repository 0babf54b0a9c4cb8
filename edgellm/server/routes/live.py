"""/v1/audio/transcriptions/live: the body is PCM that is still being recorded, and the events come while it is sent."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

from fastapi import Query, Request, Response
from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from edgellm.server.context import Context, RequestContext
from edgellm.server.errors import ApiError
from edgellm.server.fields import Fields, Share
from edgellm.server.guard import LIVE_PATH
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.uploads import checked_options
from edgellm.server.wire import EVENT_HEADERS, Json, event
from edgellm.tasks.live import LiveTranscriber
from edgellm.tasks.pipes import Pcm
from edgellm.tasks.samples import HIGHEST_RATE, LOWEST_RATE, AudioError
from edgellm.tasks.transcribe_options import StreamOptions
from edgellm.tasks.transcript import Segment

router = new_router()
Seconds = Annotated[float, Field(ge=0.1, le=30)]


class LiveQuery(Fields):
    model_config = ConfigDict(strict=False)  # a query holds only strings

    model: str | None = None
    sample_rate: Annotated[int, Field(ge=LOWEST_RATE, le=HIGHEST_RATE)] = 16000
    language: Annotated[str, Field(max_length=64)] | None = None
    task: Literal["transcribe", "translate"] | None = None
    prompt: Annotated[str, Field(max_length=2**14)] | None = None
    timestamps: Literal["segment", "word"] = "segment"
    temperature: Share = 0
    interval: Seconds = StreamOptions.interval
    pause: Seconds = StreamOptions.pause


class _Duplex(StreamingResponse):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette's own would listen for a hang-up, and so take the body from its reader."""
        await self.stream_response(send)


@router.post(LIVE_PATH)
async def transcribe_live(query: Annotated[LiveQuery, Query()], request: Request, context: Context) -> Response:
    served = context.find(query.model, "transcribe")
    context.admit(served)
    changes: dict[str, Json] = {name: {name: getattr(query, name) or None} for name in ("task", "language", "prompt")}
    changes["timestamps"] = {"timestamps": query.timestamps == "word" and "word"}
    changes["temperature"] = {"temperature": query.temperature or StreamOptions.temperature}
    asked = StreamOptions(sample_rate=query.sample_rate, interval=query.interval, pause=query.pause)
    model, body, pcm = served.model, request.stream(), Pcm()
    asked = await served.call(partial(checked_options, model, asked, changes))
    live = LiveTranscriber(model.turn, model.manifest.task, model.tokenizer, asked)
    try:  # before the status goes out, so that a client that waits for "100 Continue" gets it
        first = pcm.samples(await anext(body))
    except AudioError as error:
        raise ApiError(400, f"{error} Send a file to /v1/audio/transcriptions.") from None

    async def work() -> AsyncIterator[Iterator[Segment]]:
        yield live.feed(first)
        async for data in body:
            yield live.feed(pcm.samples(data))
        yield live.finish()

    return _Duplex(_events(work(), live, served, context), headers=EVENT_HEADERS, media_type="text/event-stream")


async def _events(
    work: AsyncIterator[Iterator[Segment]], live: LiveTranscriber, served: Served, context: RequestContext
) -> AsyncIterator[str]:
    """No thread waits for the client, and no more is read until what has come is heard."""
    try:
        async for segments in work:
            while segment := await served.call_or_fail(partial(next, segments, None)):
                yield event({"type": "transcript.text.segment", **asdict(segment)})
        yield event({"type": "transcript.done", "language": live.language, "seconds": live.seconds})
    except ClientDisconnect:
        raise
    except Exception as error:
        yield event(context.failed_midway(error).openai_body())
