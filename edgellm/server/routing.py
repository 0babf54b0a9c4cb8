"""Routers whose routes read JSON strictly, and within bounds."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any

import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from edgellm.server.errors import ApiError

# Each becomes an object while the GIL is held, so millions would stall every stream for seconds.
MAX_VALUES = 2**18


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Unlike Python's parser, this one refuses NaN, half of a surrogate pair, and nesting that has no end."""
        if _has_too_many_values(body := await self.body()):
            raise ApiError(413, f"The body holds over {MAX_VALUES:,} JSON values. Send fewer.")
        try:
            return pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None


class _StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictRequest(request.scope, request.receive))

        return handle_strictly


def new_router() -> APIRouter:
    return APIRouter(route_class=_StrictRoute)


def _has_too_many_values(body: bytes) -> bool:
    """Counts the commas and opening brackets outside strings."""
    if len(body) <= MAX_VALUES:
        return False
    body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if body.count(b'"') > 4 * MAX_VALUES:
        return True
    outside = b"".join(body.split(b'"')[::2])
    return sum(map(outside.count, (b",", b"[", b"{"))) > MAX_VALUES
