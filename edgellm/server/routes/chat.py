"""OpenAI's /v1/chat/completions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from edgellm.base.options import MAX_LOGPROBS
from edgellm.server.answering import Asked, answer, arguments_of
from edgellm.server.choices import IMPOSSIBLE, ChoiceFields, ChoiceWriter
from edgellm.server.context import Context
from edgellm.server.conversation import (
    Content,
    Conversation,
    Templated,
    effort_variables,
    text_part,
    tool_call,
    tool_settings,
)
from edgellm.server.driver import Delta
from edgellm.server.errors import bad_field
from edgellm.server.fields import Effort, Fields, Function, Items, Limit, NamedSchema, PlainFormat, SomeItems
from edgellm.server.images import Images
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json, new_id
from edgellm.tasks.generate import Answer
from edgellm.tasks.responses.structure import ToolCall

router = new_router()
FIELDS = {"prompt": "messages", "json_schema": "response_format", "stop": "stop"}


class TextPart(Fields):
    type: Literal["text"]
    text: str
    cache_control: Json | None = None


class ImageUrl(Fields):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl | str


Parts = str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai package adds it to a message that it has parsed


class Call(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None  # left from a stream


class Question(Fields):
    role: Literal["system", "developer", "user"]
    content: Parts
    name: str | None = None


class Reply(Fields):
    role: Literal["assistant"]
    content: str | Items[TextPart] = ""
    name: str | None = None
    tool_calls: Items[Call] = Field([])
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    annotations: Items[Json] | None = None
    parsed: Any = None


class Result(Fields):
    role: Literal["tool"]
    content: Parts = ""
    tool_call_id: str
    name: str | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class Name(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: Name


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def wanted(self) -> Json:
        return self.json_schema.json_schema


class ChatRequest(ChoiceFields, Templated):
    messages: SomeItems[Annotated[Question | Reply | Result, Field(discriminator="role")]]
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tools: Items[Tool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")
    reasoning_effort: Effort | None = None
    modalities: Items[Literal["text"]] | None = None
    verbosity: Literal["medium"] | None = None

    def ask(self, images: Images, served: Served) -> Asked:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "It needs logprobs to be true.")
        choice, functions = self.tool_choice, [tool.function for tool in self.tools]
        mode, named = (None, choice.function.name) if isinstance(choice, NamedTool) else (choice, None)
        variables = effort_variables(served.model, "reasoning_effort", self.reasoning_effort)
        settings = tool_settings(functions, mode, named, self.parallel_tool_calls) | {
            "json_schema": self.response_format.wanted(),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": variables | self.chat_template_kwargs or None,
        }
        return Asked([self._messages(images)] * self.n, self.max_completion_tokens or self.max_tokens, settings)

    def _messages(self, images: Images) -> list[Json]:
        chat = Conversation()
        for message in self.messages:
            content = _content(message.content, images)
            if isinstance(message, Reply):
                calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls]
                more = {"tool_calls": calls, "reasoning_content": message.reasoning_content or message.reasoning}
                chat.add("assistant", content or message.refusal or "", name=message.name, **more)
            elif isinstance(message, Result):
                chat.add_result(message.tool_call_id, content, message.name)
            else:
                chat.add(message.role, content, name=message.name)
        return chat.messages


def _content(given: str | Sequence[TextPart | ImagePart], images: Images) -> Content:
    def convert(part: TextPart | ImagePart) -> Json:
        if isinstance(part, TextPart):
            return text_part(part.text)
        return images.from_url(part.image_url if isinstance(part.image_url, str) else part.image_url.url)

    return given if isinstance(given, str) else [convert(part) for part in given]


class ChatWriter(ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, served: Served, answers: Sequence[Answer]) -> None:
        super().__init__(body, served, answers)
        self.logprobs = body.logprobs
        self.calls: dict[int, int] = {}  # how many each choice has streamed, once it has started

    def choice(self, delta: Delta) -> Json:
        message: Json = {
            "role": "assistant",
            "content": delta.content or (None if delta.calls else ""),
            "refusal": None,
        }
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = [_call(call) for call in delta.calls]
        return {"message": message, "logprobs": self._logprobs(delta) if self.logprobs else None}

    def changes(self, delta: Delta) -> Iterator[Json]:
        if delta.choice not in self.calls:
            self.calls[delta.choice] = 0
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        change: Json = {"content": delta.content} if delta.content else {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if change or delta.logprobs:
            yield {"delta": change, "logprobs": self._logprobs(delta) if delta.logprobs else None}
        for call in delta.calls:
            yield {"delta": {"tool_calls": [{"index": self.calls[delta.choice], **_call(call)}]}, "logprobs": None}
            self.calls[delta.choice] += 1
        if delta.result:
            yield {"delta": {}, "logprobs": None}

    def stop_name(self, delta: Delta) -> str:
        return "tool_calls" if self.results[delta.choice].tool_calls else "stop"

    def _logprobs(self, delta: Delta) -> Json:
        known = self.served.token_bytes

        def entry(token: int, logprob: float) -> Json:
            return {"token": known.text(token), "logprob": max(logprob, IMPOSSIBLE), "bytes": list(known[token])}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*each) for each in top]}
            for token, logprob, top in delta.logprobs
        ]
        return {"content": content, "refusal": None}


def _call(call: ToolCall) -> Json:
    return tool_call(new_id("call_"), call.name, arguments_of(call))


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, context: Context) -> Response:
    ask = partial(body.ask, Images(context.options, "messages"))
    return await answer(context, body, ask, FIELDS, partial(ChatWriter, body), body.n)
