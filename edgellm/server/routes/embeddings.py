"""OpenAI's /v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

from __future__ import annotations

import base64
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from fastapi import Response
from pydantic import field_validator

from edgellm.api.text_encoder import Counted, EmbeddingModel, RerankingModel
from edgellm.server.context import Context, RequestContext
from edgellm.server.errors import bad_field
from edgellm.server.fields import Fields, Limit, SomeItems
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json, json_response, new_id
from edgellm.tasks.embed import EncoderSession

router = new_router()
BATCHES = 8  # that run before it looks whether the client is still there. Texts are sorted by length among them


class EncoderFields(Fields):
    model: str | None = None
    prompt_name: str | None = None
    user: str | None = None


class EmbeddingRequest(EncoderFields):
    input: str | SomeItems[str]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Limit | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _no_token_ids(cls, given: Any) -> Any:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("Token ids are not supported, since a client's are of another tokenizer. Send text")
        return given


class Document(Fields):
    text: str


class RerankRequest(EncoderFields):
    query: str
    documents: SomeItems[str | Document]
    top_n: Limit | None = None
    return_documents: bool = True


async def _encode(
    context: RequestContext, served: Served, encode: Callable[[Sequence[str]], Counted], texts: Sequence[str]
) -> Counted:
    def parts() -> Generator[Counted, None, None]:
        size = BATCHES * served.model.manifest.max_batch
        for start in range(0, len(texts), size):
            yield encode(texts[start : start + size])

    served.produce(parts(), channel := context.admit(served))
    rows, counts = zip(*await channel.collect(), strict=True)
    return np.concatenate(rows), sum(counts)


def _check_prompt(model: EmbeddingModel | RerankingModel, name: str | None) -> None:
    if name is not None and name not in model.prompts:
        raise bad_field("prompt_name", f"The checkpoint's prompts are: {', '.join(model.prompts) or 'none'}.")


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest, context: Context) -> Response:
    served = context.find(body.model, "embed")
    model, texts = cast(EmbeddingModel, served.model), [body.input] if isinstance(body.input, str) else body.input
    _check_prompt(model, body.prompt_name)
    if body.dimensions not in (None, width := cast(EncoderSession, served.session).width):
        raise bad_field("dimensions", f"This model gives {width}. Leave it out.", "unsupported_value")
    embed = partial(model.embed_and_count, prompt_name=body.prompt_name, prompt=None, split_special_tokens=True)
    vectors, tokens = await _encode(context, served, embed, texts)
    packed = body.encoding_format == "base64"
    rows = [base64.b64encode(row.tobytes()).decode() for row in vectors.astype("<f4")] if packed else vectors.tolist()
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
    return json_response({"object": "list", "model": served.name, "data": data, "usage": _usage(tokens)})


@router.post("/v1/rerank")
async def rerank(body: RerankRequest, context: Context) -> Response:
    served = context.find(body.model, "rerank")
    model, texts = cast(RerankingModel, served.model), [d if isinstance(d, str) else d.text for d in body.documents]
    _check_prompt(model, body.prompt_name)
    score = partial(
        model.rerank_and_count, body.query, prompt_name=body.prompt_name, prompt=None, split_special_tokens=True
    )
    logits, tokens = await _encode(context, served, score, texts)
    scores = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))  # the sigmoid, as clients set thresholds from 0 to 1
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index in np.argsort(-logits, kind="stable")[: body.top_n].tolist()
    ]
    return json_response({"id": new_id("rerank-"), "model": served.name, "results": results, "usage": _usage(tokens)})
