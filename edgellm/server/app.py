"""The ASGI application: the routes, behind the guard."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from edgellm.api.model import Model
from edgellm.errors import EdgeLLMError
from edgellm.server.errors import api_error
from edgellm.server.guard import Guard
from edgellm.server.metrics import Metrics
from edgellm.server.options import ServerOptions
from edgellm.server.routes import (
    chat,
    completions,
    embeddings,
    live,
    messages,
    responses,
    speech,
    status,
    transcriptions,
)
from edgellm.server.served import Served


@contextmanager
def open_app(models: Mapping[str, Model], options: ServerOptions) -> Iterator[FastAPI]:
    """Leaving the block stops the models' threads and closes the models. The event loop must still be open then."""
    # The pages of interactive docs would load their scripts from other hosts.
    app = FastAPI(title="edgellm", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    for module in (status, chat, completions, responses, messages, embeddings, transcriptions, live, speech):
        app.include_router(module.router)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    app.state.options, app.state.metrics = options, (metrics := Metrics())
    app.add_middleware(Guard, options, metrics)
    if options.origins:  # outside the guard, since a browser's preflight request has no key
        app.add_middleware(CORSMiddleware, options.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    with ExitStack() as stack:
        app.state.models = {
            name: stack.enter_context(closing(Served(name, model, options.max_queue, metrics)))
            for name, model in models.items()
        }
        app.state.names = _by_name(app.state.models.values())
        yield app


def _by_name(models: Iterable[Served]) -> dict[str, Served]:
    """Each model under its own name, and then under its adapters'."""
    names: dict[str, Served] = {}
    for served in models:
        for name in (served.name, *served.adapters):
            if name in names:
                raise EdgeLLMError(f"Two models would both be served as {name}. Give the adapter another name.")
            names[name] = served
    return names


async def _refuse(request: Request, error: Exception) -> Response:
    return api_error(error).response(request.scope)
