"""/v1/models, /health and /metrics."""

from __future__ import annotations

import asyncio
from datetime import datetime, timezone

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from edgellm.server.context import Context
from edgellm.server.errors import speaks_anthropic
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json, json_response

router = new_router()


def _model(name: str, served: Served, anthropic: bool) -> Json:
    context = served.model.manifest.context
    if anthropic:
        created = datetime.fromtimestamp(served.created, timezone.utc).isoformat()
        own = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
        return {"id": name, **own, "max_input_tokens": context, "max_tokens": context}
    own = {"object": "model", "owned_by": "edgellm", "task": served.task}
    own |= {"parent": served.name} if name in served.adapters else {}
    return {"id": name, **own, "created": served.created, "max_model_len": context}


@router.get("/v1/models")
async def list_models(context: Context) -> Response:
    names, anthropic = list(context.names), speaks_anthropic(context.scope)
    own = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else {"object": "list"}
    return json_response({**own, "data": [_model(*each, anthropic) for each in context.names.items()]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, context: Context) -> Response:
    return json_response(_model(name, context.named(name), speaks_anthropic(context.scope)))


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(context: Context) -> Response:
    for served in context.models.values():
        if not served.accepted and not served.lost:  # a busy model finds out by itself, and a probe would stall it
            await asyncio.to_thread(served.probe)
        if served.lost:
            raise served.lost_error()
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)
