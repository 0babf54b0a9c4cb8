"""Tools, earlier calls and their results, in the form that a chat template can render."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from edgellm.errors import EdgeLLMError
from edgellm.generation.chat_template import REASONING
from edgellm.tasks.responses.calls import HARMONY, CallForm

Message = dict[str, Any]

_CALL = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
_INSTRUCTIONS = """You can call these functions. Each line describes one in JSON.
<tools>
{}
</tools>
To call a function, write its name and arguments as JSON in this form:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
The result comes back between <tool_response> and </tool_response>."""


def normalized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """With each call's arguments as a dict, each result named, and none of the None that OpenAI's clients send."""
    result: list[Message] = []
    names: dict[str, str] = {}
    for n, given in enumerate(messages):
        message = {key: value for key, value in given.items() if value is not None or key in ("role", "content")}
        if message["role"] in ("assistant", "tool") and message.get("content") is None:
            message["content"] = ""
        calls = message.pop("tool_calls", [])
        if not isinstance(calls, list | tuple):
            raise EdgeLLMError(f"tool_calls in messages[{n}] must be a list, with each call as {_CALL}.")
        if calls:
            message["tool_calls"] = [_call(call, f"messages[{n}].tool_calls[{k}]") for k, call in enumerate(calls)]
            names |= {str(call["id"]): call["function"]["name"] for call in message["tool_calls"] if "id" in call}
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        result.append(message)
    return result


def for_template(messages: list[Message], form: CallForm | None) -> list[Message]:
    """For a template that renders calls itself, within its limits."""
    if form and form.short_ids:
        messages = _with_short_ids(messages)
    if form and form.single:
        messages = _one_call_each(messages)
    if form is HARMONY:  # its template refuses a call that has both content and reasoning
        return [
            {key: m[key] for key in m if key not in REASONING} if m.get("tool_calls") and m.get("content") else m
            for m in messages
        ]
    return messages


def described(messages: list[Message], tools: Sequence[Any], system: bool) -> list[Message]:
    """In Hermes' form, as plain messages, for any other template. Without `system` it takes no system message."""
    result: list[Message] = []
    after_result = False
    for given in messages:
        message = {key: value for key, value in given.items() if key != "tool_calls"}
        for call in given.get("tool_calls", ()):
            text = f"<tool_call>\n{_json(call['function'])}\n</tool_call>"
            message["content"] = _joined(message.get("content"), "\n", text)
        if is_result := given["role"] == "tool":
            content = given["content"] if _is_text(given["content"]) else _json(given["content"])
            content = _joined(_joined("<tool_response>\n", "", content), "", "\n</tool_response>")
            message = {"role": "user", "content": content}
        if after_result and message["role"] == "user":  # many templates want the roles to alternate
            result[-1]["content"] = _joined(result[-1]["content"], "\n", message.get("content"))
        else:
            result.append(message)
        after_result = is_result
    if not tools:
        return result
    instructions = _INSTRUCTIONS.format("\n".join(map(_json, tools)))
    if result[0]["role"] in ("system", "developer"):
        instructions = _joined(result.pop(0).get("content"), "\n\n", instructions)
    if not system and result and result[0]["role"] == "user":
        return [result[0] | {"content": _joined(instructions, "\n\n", result[0].get("content"))}, *result[1:]]
    return [{"role": "system" if system else "user", "content": instructions}, *result]


def _call(call: Any, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise EdgeLLMError(f"{where} must be {_CALL}.")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise EdgeLLMError(f"The arguments of {where} are not JSON ({error}).") from None
    if not isinstance(arguments, Mapping):
        raise EdgeLLMError(f"The arguments of {where} must be a JSON object, or a dict.")
    named = {"name": function["name"], "arguments": dict(arguments)}
    return {**(named if function is call else {}), **call, "type": "function", "function": named}


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """A call with no id gets one by its place, and the results with none follow in order."""

    def short(given: Any) -> str:
        text = str(given)
        return text if re.fullmatch("[a-zA-Z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    result, place, results = [], 0, 0
    for n, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            place, results = n, 0
            message = message | {"tool_calls": [c | {"id": short(c.get("id", (n, k)))} for k, c in enumerate(calls)]}
        elif message["role"] == "tool":
            message = message | {"tool_call_id": short(message.get("tool_call_id", (place, results)))}
            results += 1
        result.append(message)
    return result


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Parallel calls become a message each, with its own result after it."""
    result, at = [], 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        places = {str(call["id"]): k for k, call in enumerate(calls) if "id" in call}
        rounds = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        rounds[0], first = [message | {"tool_calls": calls[:1]}], at
        while at < len(messages) and messages[at]["role"] == "tool":
            place = places.get(str(messages[at].get("tool_call_id")), min(at - first, len(calls) - 1))
            rounds[place].append(messages[at])
            at += 1
        result += [each for one in rounds for each in one]
    return result


def _is_text(content: Any) -> bool:
    """Or parts of a message. A tool's result may also be any data."""
    typed = ("text", "image", "image_url", "input_image", "video")
    parts = isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") in typed for p in content)
    return isinstance(content, str) or (parts and bool(content))


def _joined(first: Any, between: str, second: Any) -> Any:
    """Of two contents, each a string or parts."""
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + between + second
    return [*_parts(first), *(_parts(between) if between else ()), *_parts(second)]


def _parts(content: Any) -> Sequence[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list | tuple) else [content]


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise EdgeLLMError(f"A tool call or result in the messages holds what JSON cannot ({error}).") from None
