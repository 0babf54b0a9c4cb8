"""Chat messages to text, through the model's chat template."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from edgellm.errors import EdgeLLMError

TemplateKwargs = Mapping[str, Any] | None

# transformers takes these for itself, so they would never reach the template.
RESERVED = (
    *("self", "messages", "conversation", "conversations", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs", "sanitize_control_tokens"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
)
REASONING = ("reasoning_content", "thinking", "reasoning")  # what messages and templates call it
PROBE = "Zq probe"  # text that no template writes by itself
NEXT_TURN = ({"role": "assistant", "content": PROBE}, {"role": "user", "content": PROBE})


def chat_text(messages: Sequence[Any], tokenizer: Any, chat_template_kwargs: TemplateKwargs = None) -> str:
    """The messages in the model's chat template, up to where its answer starts."""
    check_messages(messages)
    variables = check_template_kwargs(chat_template_kwargs)
    messages = [_with_reasoning_aliases(message) for message in messages]
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables))
    except Exception as error:  # a template may raise anything
        raise EdgeLLMError(f"The model's chat template refused these messages: {error}") from error


def check_template_kwargs(given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise EdgeLLMError(
            f'chat_template_kwargs maps the template\'s variables to values, as in {{"enable_thinking": False}}. '
            f"It cannot be {given!r}."
        )
    if reserved := [name for name in given if name in RESERVED]:
        raise EdgeLLMError(
            f"chat_template_kwargs cannot set {reserved[0]}, which decides how the template is applied. Leave it out."
        )
    return dict(given)


def text_messages(messages: Sequence[Any], tokenizer: Any, chat_template_kwargs: TemplateKwargs) -> list[Any]:
    """With each message's text in the form that the template reads, whether it came as a string or as parts.

    Most templates read only a string, and a few only a list of parts. Given the other, they may drop it in silence.
    """
    check_messages(messages)
    for message in messages:
        if message["role"] in ("system", "user") and _has_other_parts(message):
            raise EdgeLLMError('A message\'s content must be a string, or a list of {"type": "text", "text": ...}.')
    return _as_read(messages, tokenizer, chat_template_kwargs)


def next_turn(messages: Sequence[Any], tokenizer: Any, chat_template_kwargs: TemplateKwargs) -> tuple[str, str] | None:
    """The chat's text now, and after one more answer and question. None if the template refuses that."""
    longer = _as_read([*map(_with_bare_images, messages), *NEXT_TURN], tokenizer, chat_template_kwargs)
    now, later = (rendered(chat, tokenizer, chat_template_kwargs) for chat in (longer[: len(messages)], longer))
    return (now, later) if now and later else None


def _as_read(messages: Sequence[Any], tokenizer: Any, chat_template_kwargs: TemplateKwargs) -> list[Any]:
    question = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    for form in (str, _as_parts):
        probe = [{**message, "content": form(PROBE)} for message in messages[: question + 1]]
        text = rendered(probe, tokenizer, chat_template_kwargs)
        if PROBE in text:
            return [m if (own := _text(m)) is None else {**m, "content": form(own)} for m in messages]
    return list(messages)


def rendered(messages: Sequence[Any], tokenizer: Any, chat_template_kwargs: TemplateKwargs) -> str:
    """Empty if the template refuses the messages."""
    try:
        return chat_text(messages, tokenizer, chat_template_kwargs)
    except EdgeLLMError:
        return ""


def check_messages(messages: Sequence[Any]) -> None:
    if not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise EdgeLLMError('Each chat message must be a dict with a "role" and a "content".')
    if any(isinstance(message.get("content"), bytes | bytearray) for message in messages):
        raise EdgeLLMError("A message's content is bytes. Decode it to a string.")


def _with_reasoning_aliases(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """As later releases of transformers do by themselves, so that a prompt is the same under each."""
    reasoning = next((message[key] for key in REASONING if message.get(key) is not None), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _parts(message: Mapping[str, Any]) -> Sequence[Any] | None:
    content = message.get("content")
    return [content] if isinstance(content, Mapping) else content if isinstance(content, list | tuple) else None


def _part_text(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) else part
    return text if isinstance(text, str) else None


def _text(message: Mapping[str, Any]) -> str | None:
    """None if the content is not all text. A tool's result may be any data, so only typed parts count there."""
    if (parts := _parts(message)) is None:
        return _part_text(message.get("content"))
    typed = parts and all(isinstance(part, Mapping) and part.get("type") == "text" for part in parts)
    if _has_other_parts(message) or (message["role"] == "tool" and not typed):
        return None
    return "".join(_part_text(part) or "" for part in parts)


def _has_other_parts(message: Mapping[str, Any]) -> bool:
    return any(_part_text(part) is None for part in _parts(message) or ())


def _with_bare_images(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """In a question that has been encoded, a part that is not text is an image."""
    if message["role"] != "user" or not _has_other_parts(message):
        return message
    texts = map(_part_text, _parts(message) or ())
    return {**message, "content": [{"type": "image"} if t is None else {"type": "text", "text": t} for t in texts]}
