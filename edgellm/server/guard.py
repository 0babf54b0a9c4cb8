"""What every request passes through: its origin, its key and its size are checked, and a hang-up cancels its work."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from edgellm.server.errors import ApiError, api_error
from edgellm.server.metrics import Metrics
from edgellm.server.options import ServerOptions

HUNG_UP = 499  # nginx's status for it, which only the metrics see
LINGER_SECONDS = 5
OPEN_PATHS = ("/health",)
LIVE_PATH = "/v1/audio/transcriptions/live"  # its body has no end, so its route reads it, a piece at a time


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: Metrics) -> None:
        self.app, self.options, self.metrics = app, options, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, reply = time.perf_counter(), _Reply(send)
        unread = True
        try:
            self._check_origin(headers := Headers(scope=scope))
            if scope["path"] not in OPEN_PATHS:
                self._check_key(headers)
            if scope["path"] == LIVE_PATH:
                unread = False
                with _draining():
                    await self.app(scope, receive, reply.send)
            else:
                body, unread = await self._body(Request(scope, receive)), False
                await self._run(scope, body, receive, reply)
        except ClientDisconnect:
            reply.status = HUNG_UP
        except Exception as error:
            refusal = api_error(error)
            if not reply.status:  # otherwise the response is left unfinished, and so the connection is cut
                await _refuse(refusal.response(scope), receive if unread else None, reply.send)
            reply.status = refusal.status_code
        route = getattr(scope.get("route"), "path", "other")
        self.metrics.count_request(route, scope.get("failed_with", reply.status), time.perf_counter() - started)

    def _check_origin(self, headers: Headers) -> None:
        """CORS alone only hides the response. It would let any page post a form, and set a model to work."""
        origin = headers.get("origin")
        if origin is not None and not {origin, "*"} & set(self.options.origins):
            raise ApiError(403, f"Requests from {origin} are not allowed. Start the server with --allow-origin.")

    def _check_key(self, headers: Headers) -> None:
        if (key := self.options.api_key) is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        if not any(secrets.compare_digest(each.encode(), key.encode()) for each in given):
            message = "The API key is missing or wrong. Send it as Authorization: Bearer KEY, or as x-api-key."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    async def _body(self, request: Request) -> list[Message]:
        limit, body = self.options.max_body_bytes, bytearray()
        too_large = ApiError(413, f"The body is over {self.options.max_body} MiB. Send less, or raise --max-body.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return [{"type": "http.request", "body": bytes(body)}]

    async def _run(self, scope: Scope, unread: list[Message], receive: Receive, reply: _Reply) -> None:
        """With the body read, all that can still come from the client is its hang-up."""

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        work, hang_up = asyncio.ensure_future(self.app(scope, replay, reply.send)), asyncio.ensure_future(receive())
        try:
            with _draining():
                await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        except ApiError:
            work.cancel()
            raise
        finally:
            hang_up.cancel()
        if not work.done() and not reply.finished:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)
            raise ClientDisconnect
        await work


@contextmanager
def _draining() -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:  # by uvicorn, once the time to drain is over
        raise ApiError(503, "The server is shutting down. Send the request again later.") from None


async def _refuse(response: Response, unread: Receive | None, send: Send) -> None:
    """Many clients read only once they have sent all. If the connection closed under them, they would see no status."""

    async def discard(receive: Receive) -> None:
        while (await receive()).get("more_body"):
            pass

    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body, "more_body": True})
    if unread:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(unread), LINGER_SECONDS)
    await send({"type": "http.response.body"})


class _Reply:
    """Notes how far the response has come."""

    def __init__(self, send: Send) -> None:
        self._send, self.status, self.finished = send, 0, False

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        await self._send(message)
        self.finished = message["type"] == "http.response.body" and not message.get("more_body")
