"""What every route that generates text does: prepare the prompts, hand them to the driver, and write the answers."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from starlette.responses import Response

from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.prompts import Prompt
from edgellm.server.context import RequestContext
from edgellm.server.driver import Delta, Job
from edgellm.server.errors import ApiError, api_error
from edgellm.server.fields import Sampled
from edgellm.server.served import Served
from edgellm.server.wire import Json, event_stream, json_response
from edgellm.tasks.generate import Answer, Generation
from edgellm.tasks.responses.structure import ToolCall

# The settings that a refusal may name, and the fields that they come from on every route.
SAME_NAMES = "tool_choice", "tools", "regex", "logit_bias", "chat_template_kwargs", "parallel_tool_calls"
FIELDS = {name: name for name in SAME_NAMES} | {"min_new_tokens": "min_tokens", "stop_tokens": "ignore_eos"}


@dataclass(frozen=True)
class Asked:
    prompts: Sequence[Prompt]
    max_tokens: int | None
    settings: Json


class Writer(ABC):
    """One API's form of a response. Its methods run on the event loop, and `feed` runs for every token."""

    def __init__(self, served: Served, answers: Sequence[Answer]) -> None:
        self.served, self.results = served, [answer.result for answer in answers]
        self.model_name = (answers[0].request.adapter or served).name

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json:
        """The body of a response that is not streamed, from one delta for each choice."""

    @abstractmethod
    def feed(self, delta: Delta) -> Iterable[str]:
        """The events of a stream."""

    @abstractmethod
    def finish(self) -> Iterable[str]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterable[str]: ...


async def prepare(
    context: RequestContext, served: Served, body: Sampled, ask: Callable[[], Asked], fields: Mapping[str, str]
) -> list[Answer]:
    """`ask` runs on a worker, as it may fetch images. `fields` names the route's own, by setting and for "prompt"."""

    def work() -> list[Answer]:
        asked = ask()
        own = {"split_special_tokens": True, "prefix_cache": None if context.options.prefix_cache else False}
        adapter = {"adapter": body.model if body.model in served.adapters else None}
        settings = {k: v for k, v in (body.settings() | asked.settings | own | adapter).items() if v is not None}
        try:
            return served.model.prepare(asked.prompts, asked.max_tokens, **settings)
        except EdgeLLMError as error:
            raise api_error(error, _field_at_fault(error, settings, FIELDS | dict(fields))) from None

    return await served.call(work)


async def answer(
    context: RequestContext,
    body: Sampled,
    ask: Callable[[Served], Asked],
    fields: Mapping[str, str],
    write: Callable[[Served, Sequence[Answer]], Writer],
    count: int = 1,
) -> Response:
    """`count` is the number of prompts that `ask` will give."""
    served = context.find(body.model, "generate")
    assert served.driver
    channel = context.admit(served, count)
    answers = await prepare(context, served, body, lambda: ask(served), fields)
    writer = write(served, answers)
    served.driver.submit(Job(answers, body.stream, channel))
    if not body.stream:
        return json_response(writer.whole(sorted(await channel.collect(), key=lambda delta: delta.choice)))

    async def events() -> AsyncIterator[str]:
        try:
            async for batch in channel.batches():
                if text := "".join([event for delta in batch for event in writer.feed(delta)]):
                    yield text
            yield "".join(writer.finish())
        except Exception as error:
            yield "".join(writer.fail(context.failed_midway(error)))

    return event_stream(events())


def was_cut_off(result: Generation) -> bool:
    return result.stop_reason in ("max_new_tokens", "context")


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def _field_at_fault(error: EdgeLLMError, settings: Json, fields: Mapping[str, str]) -> str:
    """That of the first setting which the refusal names, and otherwise the prompt's."""
    words = [] if isinstance(error, ContextLengthError) else re.findall(r"\w+", str(error))
    return next((fields[word] for word in words if word in settings and word in fields), fields["prompt"])
