"""What a route is given: the served models, and places in their queues that end with the request."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import Depends, Request

from edgellm.server.channel import Channel
from edgellm.server.errors import ApiError, api_error, bad_field
from edgellm.server.options import ServerOptions
from edgellm.server.served import Served


class RequestContext:
    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        self.scope, self.cleanup = request.scope, cleanup
        self.models: Mapping[str, Served] = request.app.state.models
        self.names: Mapping[str, Served] = request.app.state.names  # with the adapters'
        self.options: ServerOptions = request.app.state.options

    def named(self, name: str) -> Served:
        if name not in self.names:
            message = f"model: This server has {', '.join(self.names)}, and no {name!r}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.names[name]

    def find(self, name: str | None, task: str) -> Served:
        """The name may be left out where only one model can do the task."""
        able = [each for each in self.models.values() if each.task == task]
        found = [self.named(name)] if name else able
        if len(found) == 1 and found[0] in able:
            return found[0]
        way_out = f"Choose from {', '.join(each.name for each in able)}." if able else f"No served model can {task}."
        raise bad_field("model", f"{name} cannot {task}. {way_out}" if name else way_out)

    def admit(self, served: Served, count: int = 1) -> Channel[Any]:
        channel = served.admit(count)
        self.cleanup.callback(channel.close)
        return channel

    def failed_midway(self, error: Exception) -> ApiError:
        """For a stream, whose status has gone out already. The metrics count the error's."""
        failure = api_error(error)
        self.scope["failed_with"] = failure.status_code
        return failure


async def _context(request: Request) -> AsyncIterator[RequestContext]:
    with ExitStack() as cleanup:  # FastAPI leaves it once the response has been sent, or cancelled
        yield RequestContext(request, cleanup)


Context = Annotated[RequestContext, Depends(_context)]
