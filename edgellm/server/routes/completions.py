"""OpenAI's /v1/completions: raw text or token ids, with no chat template."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from edgellm.base.options import MAX_LOGPROBS
from edgellm.server.answering import Asked, answer
from edgellm.server.choices import IMPOSSIBLE, ChoiceFields, ChoiceWriter
from edgellm.server.context import Context
from edgellm.server.driver import Delta
from edgellm.server.errors import bad_field
from edgellm.server.fields import Count, SomeItems
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json
from edgellm.tasks.generate import Answer

router = new_router()
FIELDS = {"prompt": "prompt", "stop": "stop"}
Tokens = Annotated[list[Count], Field(min_length=1, fail_fast=True)]


class CompletionRequest(ChoiceFields):
    prompt: str | SomeItems[str] | Tokens | SomeItems[Tokens]
    max_tokens: Count = 16
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """One for each choice."""
        several = isinstance(self.prompt, list) and not isinstance(self.prompt[0], int)
        return [prompt for prompt in (self.prompt if several else [self.prompt]) for _ in range(self.n)]

    def ask(self, served: Served) -> Asked:
        if self.best_of not in (None, self.n):
            raise bad_field("best_of", "This server does not rank answers. Leave it out.", "unsupported_value")
        if self.echo and self.logprobs is not None:
            raise bad_field("echo", "This server gives no logprobs for the prompt. Leave out echo or logprobs.")
        if served.model.tokenizer is None and (self.echo or self.logprobs is not None):
            raise bad_field("echo" if self.echo else "logprobs", "It needs a tokenizer, and this model came with none.")
        return Asked(self.prompts, self.max_tokens, {"raw": True, "logprobs": self.logprobs})


class CompletionWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, served: Served, answers: Sequence[Answer]) -> None:
        super().__init__(body, served, answers)
        self.logprobs, self.offsets = body.logprobs is not None, [0] * len(answers)
        self.echoes = dict(enumerate(body.prompts)) if body.echo else {}

    def choice(self, delta: Delta) -> Json:
        echo = self.echoes.pop(delta.choice, "")
        echo = echo if isinstance(echo, str) else self.served.model.tokenizer.decode(echo)
        return {"text": echo + delta.text, "logprobs": self._logprobs(delta) if self.logprobs else None}

    def changes(self, delta: Delta) -> Iterator[Json]:
        yield self.choice(delta)

    def _logprobs(self, delta: Delta) -> Json:
        known, offsets = self.served.token_bytes, []
        for each in delta.logprobs:
            offsets.append(self.offsets[delta.choice])
            self.offsets[delta.choice] += sum(byte & 0xC0 != 0x80 for byte in known[each.token])  # characters begun
        return {
            "tokens": [known.text(each.token) for each in delta.logprobs],
            "token_logprobs": [max(each.logprob, IMPOSSIBLE) for each in delta.logprobs],
            "top_logprobs": [
                {known.text(token): max(value, IMPOSSIBLE) for token, value in [*each.top, each[:2]]}
                for each in delta.logprobs
            ],
            "text_offset": offsets,
        }


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, context: Context) -> Response:
    return await answer(context, body, body.ask, FIELDS, partial(CompletionWriter, body), len(body.prompts))
