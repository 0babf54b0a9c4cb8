"""What the three chat APIs share on the way in: messages, tools and reasoning, as `Model.prepare` takes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pydantic import Field

from edgellm.api.model import Model
from edgellm.generation.chat_template import PROBE, rendered
from edgellm.server.errors import bad_field
from edgellm.server.fields import Function, Sampled
from edgellm.server.wire import Json
from edgellm.tasks.responses.formats import REASONING_FORMS

Content = str | Sequence[Json]


class Templated(Sampled):
    chat_template_kwargs: Json = Field({})


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, content: Content, **more: object) -> None:
        """Many templates take one system message and know no developer, so those that follow each other are joined."""
        role, content = "system" if role == "developer" else role, _plain(content)
        last = self.messages[-1] if self.messages else {}
        if role == last.get("role") == "system" and isinstance(content, str) and isinstance(last["content"], str):
            last["content"] += f"\n\n{content}"
        else:
            self.messages.append({"role": role, "content": content} | {k: v for k, v in more.items() if v})

    def add_to_answer(self, text: str = "", reasoning: str = "", calls: Iterable[Json] = ()) -> None:
        """For the APIs in which one turn of the assistant's comes as several blocks or items."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add("assistant", "")
        message = self.messages[-1]
        message["content"] += text
        if reasoning:
            message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
        for call in calls:
            message.setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, content: Content, name: str | None = None) -> None:
        self.add("tool", content, tool_call_id=call_id, name=name)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_settings(functions: Sequence[Function], choice: str | None, named: str | None, parallel: bool | None) -> Json:
    """Clients send a choice, or an empty list, even when they have no tools."""
    if not functions:
        if named is not None or choice == "required":
            raise bad_field("tool_choice", "It asks for a call, and there are no tools. Give some, or leave it out.")
        return {}
    return {
        "tools": [function.tool() for function in functions],
        "tool_choice": choice if named is None else {"type": "function", "function": {"name": named}},
        "parallel_tool_calls": parallel,
    }


def can_switch_reasoning(model: Model) -> bool:
    return "enable_thinking" in _template(model)


def reasoning_variables(model: Model, field: str, on: bool | None, effort: str | None = None) -> Json:
    """The chat template's variables that turn reasoning on or off, and set its effort. None leaves it as it is."""
    template = _template(model)
    has_switch, has_effort = can_switch_reasoning(model), "reasoning_effort" in template
    if on and not (has_switch or has_effort or any(form.closing in template for form in REASONING_FORMS)):
        raise bad_field(field, "This model does not reason. Leave it out.", "unsupported_value")
    if on is False and not has_switch and (has_effort or _opens_reasoning(model)):
        raise bad_field(field, "This model cannot turn its reasoning off. Leave it out.", "unsupported_value")
    variables: Json = {"enable_thinking": on} if has_switch and on is not None else {}
    return variables | ({"reasoning_effort": effort} if has_effort and effort and on is not False else {})


def effort_variables(model: Model, field: str, effort: str | None) -> Json:
    return reasoning_variables(model, field, None if effort is None else effort != "none", effort)


def _opens_reasoning(model: Model) -> bool:
    """Some templates know the markers only for the sake of earlier turns, so it is the prompt's end that tells."""
    prompt = rendered([{"role": "user", "content": PROBE}], model.tokenizer, None).rstrip()
    return prompt.endswith(tuple(form.opening for form in REASONING_FORMS))


def _template(model: Model) -> str:
    return str(getattr(model.tokenizer, "chat_template", ""))


def _plain(content: Content) -> Content:
    """Every template reads a string, so parts stay only where there is an image."""
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return content
    return "\n".join(part["text"] for part in content)
