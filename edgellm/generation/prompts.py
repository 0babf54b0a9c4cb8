"""Prompts to tokens."""

from __future__ import annotations

import operator
import struct
from bisect import bisect_left
from collections.abc import Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.chat_template import TemplateKwargs, chat_text, check_template_kwargs, next_turn, text_messages
from edgellm.generation.slots import packed

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]

CHUNK = 2**16  # characters that are tokenized at a time, to count a long text's tokens
REACH = 256  # cutting a text changes no more than this many tokens or characters around the cut


def needs_tokenizer(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, Sequence) and any(isinstance(x, Mapping) for x in prompt[:1]))


def encode(
    prompt: Any, tokenizer: Any, raw: bool, context: int | None = None, chat_template_kwargs: TemplateKwargs = None
) -> list[int]:
    """The tokens of a string or of chat messages. Token ids pass through, and need no tokenizer."""
    if needs_tokenizer(prompt) and tokenizer is None:
        raise EdgeLLMError("This model came with no tokenizer, so a prompt must be a list of token ids.")
    if (messages := chat_messages(prompt, tokenizer, raw)) is not None:
        text = chat_text(text_messages(messages, tokenizer, chat_template_kwargs), tokenizer, chat_template_kwargs)
        tokens = _tokens(check_text(text, tokenizer, context), tokenizer)
    elif check_template_kwargs(chat_template_kwargs):
        raise EdgeLLMError(
            "chat_template_kwargs has no effect on token ids, on raw text, or with a model that has no chat template. "
            "Leave it out."
        )
    elif isinstance(prompt, str):
        tokens = _tokens(check_text(prompt, tokenizer, context), tokenizer, add_special_tokens=True)
    else:
        tokens = _ids(prompt, context)
    _check_length(len(tokens), context)
    return tokens


def check_text(text: str, tokenizer: Any, context: int | None) -> str:
    """Refuses a text that is not Unicode, or is far past the context, without tokenizing all of it.

    A tokenizer takes some 200 bytes for each character, so a long text is first counted in chunks. Its length alone
    proves nothing: one token may stand for any run of spaces or unknown characters.
    """
    check_unicode(text)
    if context is not None and len(text) > max(CHUNK, 8 * context):
        count = 0
        for start in range(0, len(text), CHUNK):
            count += max(len(_tokens(text[start : start + CHUNK], tokenizer)) - REACH, 0)
            if count > 2 * context:
                raise _too_long(f"{len(text):,} characters, which is over {2 * context:,} tokens", context)
    return text


def stable_length(
    prompt: Any, tokens: Sequence[int], tokenizer: Any, raw: bool, chat_template_kwargs: TemplateKwargs = None
) -> int:
    """How many of `tokens`, the encoded prompt, will also open the prompt of the chat's next turn.

    Some templates end a prompt with text, such as `<think>`, that they leave out once the turn has been answered.
    """
    messages = chat_messages(prompt, tokenizer, raw)
    if messages is None or (texts := next_turn(messages, tokenizer, chat_template_kwargs)) is None:
        return len(tokens)
    now, later = texts
    if later.startswith(now):
        return len(tokens)
    shared = _shared_length(now, later)
    start = max(shared - REACH, 0)
    tail, later_tail = _tokens(now[start:], tokenizer), _tokens(later[start : shared + REACH], tokenizer)
    length = len(tokens)
    for n in reversed(range(_shared_length(tail, later_tail), len(tail))):
        length -= 1
        # `tokens` repeats an image's placeholder, which the text has once.
        while length > 0 and tokens[length - 1] == tail[n] and tail[n - 1 : n] != [tail[n]]:
            length -= 1
    return max(length, 0)


def check_unicode(text: str, what: str = "prompt") -> str:
    """Python hands on the bytes of an argument that is not UTF-8 as halves of characters."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.end]
        raise EdgeLLMError(
            f"The {what} is not valid UTF-8: {near!a} does not end in a Unicode character. Give it as UTF-8."
        ) from None
    return text


def check_tokens(tokens: Any, vocabulary: int, context: int) -> list[int]:
    ids = _ids(tokens, context)
    _check_length(len(ids), context)
    return check_vocabulary(ids, vocabulary)


def check_vocabulary(ids: list[int], vocabulary: int) -> list[int]:
    """All of `check_tokens` that is left to do after `encode`."""
    if not ids:
        raise EdgeLLMError("The prompt is empty. Give at least one token.")
    with suppress(struct.error):  # which an id of over 64 bits raises
        if np.frombuffer(packed(ids), np.uint64).max() < vocabulary:
            return ids
    outside = next(token for token in ids if not 0 <= token < vocabulary)
    raise EdgeLLMError(f"The token id {outside} is outside the vocabulary, which runs from 0 to {vocabulary - 1}.")


def chat_messages(prompt: Any, tokenizer: Any, raw: bool) -> list[Any] | None:
    """None for a prompt that does not go through the chat template."""
    if isinstance(prompt, str):
        return None if raw or not tokenizer.chat_template else [{"role": "user", "content": prompt}]
    if not needs_tokenizer(prompt):
        return None
    if not tokenizer.chat_template:
        raise EdgeLLMError("This model has no chat template, so it cannot take messages. Give the prompt as a string.")
    return list(prompt)


def _tokens(text: str, tokenizer: Any, add_special_tokens: bool = False) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return bisect_left(range(len(one)), True, key=lambda n: one[: n + 1] != other[: n + 1])


def _ids(tokens: Any, context: int | None) -> list[int]:
    if isinstance(tokens, bytes | bytearray | memoryview):
        raise EdgeLLMError(
            f"The prompt is a {type(tokens).__name__} object. Decode it to a string, or give a list of token ids."
        )
    try:
        if isinstance(tokens, Sized) and not isinstance(tokens, str):
            _check_length(len(tokens), context)
        return list(map(operator.index, tokens))
    except TypeError:
        raise EdgeLLMError("A prompt is a string, a list of chat messages, or a flat list of token ids.") from None


def _check_length(length: int, context: int | None) -> None:
    if context is not None and length > context:
        raise _too_long(f"{length:,} tokens", context)


def _too_long(size: str, context: int) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {size}, and the model was compiled for {context:,}. "
        "Shorten it, or compile with a larger max_context."
    )
