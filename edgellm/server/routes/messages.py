"""Anthropic's /v1/messages."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import Field

from edgellm.server.answering import Asked, answer, prepare
from edgellm.server.blocks import Block, BlockWriter
from edgellm.server.context import Context
from edgellm.server.conversation import (
    Conversation,
    Templated,
    can_switch_reasoning,
    reasoning_variables,
    text_part,
    tool_call,
    tool_settings,
)
from edgellm.server.errors import ApiError, bad_field
from edgellm.server.fields import Count, Effort, Fields, Function, Items, SomeItems, Stops
from edgellm.server.images import Images
from edgellm.server.routing import new_router
from edgellm.server.served import Served
from edgellm.server.wire import Json, json_response, named_event, new_id

router = new_router()
FIELDS = {"prompt": "messages", "json_schema": "output_config.format", "stop": "stop_sequences"}
STOP_REASONS = {
    "stop_token": "end_turn",
    "stop_string": "stop_sequence",
    "max_new_tokens": "max_tokens",
    "context": "model_context_window_exceeded",
}
# The type of a block's delta, and the key of its text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Cacheable(Fields):
    cache_control: Json | None = None  # every prefix is cached, marked or not


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str
    citations: Annotated[list[Json], Field(max_length=0)] | None = None
    parsed_output: Any = None  # the anthropic package adds it to a block that it has parsed


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""
    is_error: bool = False


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json
    caller: Json | None = None


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


class UserTurn(Fields):
    role: Literal["user", "system"]
    content: str | Items[Annotated[TextBlock | ImageBlock | ToolResultBlock, Field(discriminator="type")]]

    def add_to(self, chat: Conversation, images: Images) -> None:
        """The results of tools come first, each as a message of its own."""
        results = [block for block in self.content if isinstance(block, ToolResultBlock)]
        for result in results:
            mark = [text_part("Error:")] if result.is_error else []  # chat templates have no place for the flag
            chat.add_result(result.tool_use_id, [*mark, *_parts(result.content, images)])
        if (parts := _parts(self.content, images)) or not results:
            chat.add(self.role, parts)


class AssistantTurn(Fields):
    role: Literal["assistant"]
    content: str | Items[Annotated[TextBlock | ToolUseBlock | ThinkingBlock, Field(discriminator="type")]]

    def add_to(self, chat: Conversation, images: Images) -> None:
        for block in [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content:
            if isinstance(block, ToolUseBlock):
                chat.add_to_answer(calls=[tool_call(block.id, block.name, block.input)])
            elif isinstance(block, ThinkingBlock):
                chat.add_to_answer(reasoning=block.thinking)
            else:
                chat.add_to_answer(block.text)


def _parts(content: str | Sequence[Fields], images: Images) -> list[Json]:
    parts = []
    for block in [TextBlock(type="text", text=content)] if isinstance(content, str) else content:
        if isinstance(block, TextBlock):
            parts.append(text_part(block.text))
        elif isinstance(block, ImageBlock):
            source = block.source
            parts.append(
                images.from_url(source.url) if isinstance(source, UrlSource) else images.from_base64(source.data)
            )
    return parts


class CustomTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: Literal["summarized"] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountRequest(Templated, Cacheable):
    messages: SomeItems[Annotated[UserTurn | AssistantTurn, Field(discriminator="role")]]
    system: str | Items[TextBlock] = ""
    tools: Items[CustomTool] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    speed: Literal["standard"] | None = None

    def ask(self, images: Images, served: Served, max_tokens: int = 0) -> Asked:
        choice, wanted = self.tool_choice, self.output_config.format
        if (choice.type == "tool") != (choice.name is not None):
            raise bad_field("tool_choice", 'A name goes with the type "tool", and with no other.')
        functions, mode = [tool.function() for tool in self.tools], "required" if choice.type == "any" else choice.type
        settings = tool_settings(functions, mode, choice.name, not choice.disable_parallel_tool_use) | {
            "json_schema": wanted and wanted.json_schema,
            "chat_template_kwargs": self._reasoning(served) | self.chat_template_kwargs or None,
        }
        return Asked([self._messages(images)], max_tokens, settings)

    def _reasoning(self, served: Served) -> Json:
        """In this API a model reasons only when it is asked to."""
        unasked = False if can_switch_reasoning(served.model) else None
        on = {"enabled": True, "disabled": False, "adaptive": None}[self.thinking.type] if self.thinking else unasked
        return reasoning_variables(served.model, "thinking", on, self.output_config.effort)

    def _messages(self, images: Images) -> list[Json]:
        if self.messages[-1].role == "assistant":
            raise bad_field("messages", "This server cannot continue an assistant's message. End with the user's.")
        chat = Conversation()
        if self.system:
            chat.add("system", _parts(self.system, images))
        for message in self.messages:
            message.add_to(chat, images)
        return chat.messages


class MessageRequest(CountRequest):
    max_tokens: Count
    stop_sequences: Stops | None = None
    metadata: Json | None = None
    service_tier: Literal["auto", "standard_only"] | None = None

    def settings(self) -> Json:
        return super().settings() | {"stop": self.stop_sequences or None}


class MessageWriter(BlockWriter):
    def started(self) -> Iterator[str]:
        self.head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}
        message: Json = self.head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(0)}
        yield named_event({"type": "message_start", "message": message})

    def opened(self, block: Block) -> Iterator[str]:
        yield named_event({"type": "content_block_start", "index": block.index, "content_block": _block(block)})

    def extended(self, block: Block, text: str) -> str:
        kind, key = DELTAS[block.kind]
        return named_event({"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}})

    def closed(self, block: Block) -> Iterator[str]:
        yield named_event({"type": "content_block_stop", "index": block.index})

    def body(self) -> Json:
        usage = self._usage(self.result.stats.new_tokens)
        return self.head | {"content": [_block(block) for block in self.blocks], **self._ending(), "usage": usage}

    def finish(self) -> Iterator[str]:
        usage = self._usage(self.result.stats.new_tokens)
        yield named_event({"type": "message_delta", "delta": self._ending(), "usage": usage})
        yield named_event({"type": "message_stop"})

    def fail(self, error: ApiError) -> Iterator[str]:
        yield named_event(error.anthropic_body())

    def _ending(self) -> Json:
        reason = STOP_REASONS[self.result.stop_reason]
        reason = "tool_use" if reason == "end_turn" and self.result.tool_calls else reason
        return {"stop_reason": reason, "stop_sequence": self.result.stop_string}

    def _usage(self, new_tokens: int) -> Json:
        """Here `input_tokens` leaves out those that were cached."""
        assert self.last
        cached = self.last.cached_tokens
        return {
            "input_tokens": self.result.stats.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": new_tokens,
        }


def _block(block: Block) -> Json:
    """As far as it has come."""
    if block.call:
        given = block.call.arguments if block.pieces else {}
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.call.name, "input": given}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


@router.post("/v1/messages")
async def create_message(body: MessageRequest, context: Context) -> Response:
    ask = partial(body.ask, Images(context.options, "messages"), max_tokens=body.max_tokens)
    return await answer(context, body, ask, FIELDS, MessageWriter)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(body: CountRequest, context: Context) -> Response:
    context.admit(served := context.find(body.model, "generate"))
    ask = partial(body.ask, Images(context.options, "messages"), served)
    (prepared,) = await prepare(context, served, body, ask, FIELDS)
    return json_response({"input_tokens": prepared.result.stats.prompt_tokens})
