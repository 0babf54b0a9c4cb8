"""JSON and server-sent events, from plain dicts."""

from __future__ import annotations

import json
import secrets
from collections.abc import AsyncIterator, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

Json = dict[str, Any]
EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # a proxy is to pass each event on at once

# All ASCII, since some clients also end a line at U+2028 or U+0085.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def event(data: Json) -> str:
    return f"data: {_encode(data)}\n\n"


def named_event(data: Json) -> str:
    return f"event: {data['type']}\n{event(data)}"


def event_stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers=EVENT_HEADERS, media_type="text/event-stream")


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
