"""OpenAI's /v1/responses, with no state: each request brings the whole conversation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Discriminator, Field, Tag

from edgellm.server.answering import Asked, answer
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
from edgellm.server.errors import bad_field
from edgellm.server.fields import (
    Effort,
    Fields,
    Function,
    Items,
    Limit,
    NamedSchema,
    OpenAiHints,
    PlainFormat,
    SomeItems,
    StreamOptions,
)
from edgellm.server.images import Images
from edgellm.server.routes.response_events import ResponseWriter
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json

router = new_router()
FIELDS = {"prompt": "input", "json_schema": "text.format"}


class InputText(Fields):
    type: Literal["input_text", "output_text"]
    text: str
    annotations: Items[Json] | None = None
    logprobs: Items[Json] | None = None
    parsed: Any = None  # the openai package adds it to an output that it has parsed


class InputImage(Fields):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


InputParts = str | Items[Annotated[InputText | InputImage, Field(discriminator="type")]]


class Item(Fields):
    id: str | None = None
    status: str | None = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputParts
    phase: str | None = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class OutputItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: InputParts
    name: str | None = None


class Thought(Fields):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(Item):
    type: Literal["reasoning"]
    summary: Items[Thought] = Field([])
    content: Items[Thought] = Field([])


def _item_type(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[OutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_item_type),
]


class Typed(Fields):
    type: Literal["function"]


class FunctionTool(Function, Typed):
    pass


class NamedFunction(Typed):
    name: str


class TextSchema(NamedSchema):
    type: Literal["json_schema"]

    def wanted(self) -> Json:
        return self.json_schema


class TextOptions(Fields):
    format: Annotated[PlainFormat | TextSchema, Field(discriminator="type")] = PlainFormat(type="text")
    verbosity: Literal["medium"] | None = None


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None


class ResponseRequest(Templated, OpenAiHints):
    input: str | SomeItems[InputItem]
    instructions: str | None = None
    max_output_tokens: Limit | None = None
    tools: Items[FunctionTool] = Field([])
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    # Stateless clients ask for this so that they can send the reasoning back. They get it as plain text.
    include: Items[Literal["reasoning.encrypted_content"]] | None = None
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    stream_options: StreamOptions | None = None

    def ask(self, images: Images, served: Served) -> Asked:
        choice = self.tool_choice
        mode, named = (None, choice.name) if isinstance(choice, NamedFunction) else (choice, None)
        variables = effort_variables(served.model, "reasoning.effort", self.reasoning.effort)
        settings = tool_settings(self.tools, mode, named, self.parallel_tool_calls) | {
            "json_schema": self.text.format.wanted(),
            "chat_template_kwargs": variables | self.chat_template_kwargs or None,
        }
        return Asked([self._messages(images)], self.max_output_tokens, settings)

    def echoed(self) -> Json:
        """The fields that a response repeats."""
        names = {"instructions", "max_output_tokens", "tools", "tool_choice", "parallel_tool_calls", "text"}
        names |= {"reasoning", "temperature", "top_p", "truncation", "background", "store", "user"}
        return self.model_dump(include=names, by_alias=True) | {"metadata": self.metadata or {}}

    def _messages(self, images: Images) -> list[Json]:
        chat = Conversation()
        if self.instructions:
            chat.add("system", self.instructions)
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            if isinstance(item, CallItem):
                chat.add_to_answer(calls=[tool_call(item.call_id, item.name, item.arguments)])
            elif isinstance(item, ReasoningItem):
                chat.add_to_answer(reasoning="".join(each.text for each in item.content or item.summary))
            elif isinstance(item, OutputItem):
                chat.add_result(item.call_id, _content(item.output, images), item.name)
            elif item.role == "assistant":
                chat.add_to_answer(_text(item.content))
            else:
                chat.add(item.role, _content(item.content, images))
        return chat.messages


def _content(given: str | Sequence[InputText | InputImage], images: Images) -> Content:
    if isinstance(given, str):
        return given
    return [text_part(part.text) if isinstance(part, InputText) else images.from_url(part.image_url) for part in given]


def _text(given: str | Sequence[InputText | InputImage]) -> str:
    if any(isinstance(part, InputImage) for part in given):
        raise bad_field("input", "An assistant's message cannot hold an image.")
    return given if isinstance(given, str) else "".join(part.text for part in given if isinstance(part, InputText))


@router.post("/v1/responses")
async def create_response(body: ResponseRequest, context: Context) -> Response:
    ask = partial(body.ask, Images(context.options, "input"))
    return await answer(context, body, ask, FIELDS, partial(ResponseWriter, body.echoed()))
