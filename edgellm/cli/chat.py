"""The chat of `edgellm run`, which drops its oldest turns when the context is full."""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from edgellm.base.text_files import NUL_BYTES
from edgellm.cli.answer import print_answer, user_message
from edgellm.errors import ContextLengthError, EdgeLLMError
from edgellm.generation.prompts import encode
from edgellm.tasks.images import encode_images

if TYPE_CHECKING:
    from edgellm.api.model import Model


def hold_chat(model: Model, settings: dict[str, Any], images: list[Any]) -> None:
    """A model with no chat template continues each line on its own."""
    if model.tokenizer is None:
        raise EdgeLLMError("This model came with no tokenizer, so it takes token ids, from Python.")
    chat, terminal = Chat(model, settings, images), sys.stdin.isatty()
    remembers = images or (model.tokenizer.chat_template and not settings["raw"])
    if terminal:
        _say("Type a message. /new starts again, and Ctrl-D ends.")
    for line in _lines("> " if terminal else ""):
        try:
            if line == "/new":
                chat.turns.clear()
            elif remembers:
                chat.ask(line)
            else:
                print_answer(model, line, settings)
        except EdgeLLMError as error:
            if not terminal and not isinstance(error, ContextLengthError):
                raise
            _say(f"{error} The chat is kept; /new starts again.")


class Chat:
    """The images go with the first message that is kept, so they outlast any turn."""

    def __init__(self, model: Model, settings: dict[str, Any], images: list[Any]) -> None:
        self.model, self.settings, self.images = model, settings, images
        self.turns: list[tuple[str, str]] = []  # each a question and its answer
        self.context = model.manifest.context
        self.variables = settings.get("chat_template_kwargs")
        # A text-to-text model's answer has a context of its own.
        self.shares_context = model.manifest.task.get("kind") != "text_to_text"

    def ask(self, question: str) -> None:
        if self._length(question, 0) > self.context - self._answer_room:
            if self._length(question, len(self.turns)) > self.context - self.shares_context:
                raise ContextLengthError(
                    f"This message does not fit in the context, {self.context:,} tokens. Shorten it, or compile with "
                    "a larger max_context."
                )
            self._drop_turns(question)
        answer, cut = print_answer(self.model, self._messages(question, 0, self.images), self.settings)
        self.turns.append((question, answer))
        if cut and self.shares_context:
            self._drop(min(self._surplus(""), len(self.turns) - 1))

    def _drop_turns(self, question: str) -> None:
        """The newest turn stays if there is room for it, even above half of the context."""
        count, all_but_one = self._surplus(question), max(len(self.turns) - 1, 0)
        if count > all_but_one and self._length(question, all_but_one) <= self.context - self._answer_room:
            count = all_but_one
        self._drop(count)

    def _surplus(self, question: str) -> int:
        """How many turns to drop to get down to half of the context.

        A drop changes the prompt's start, so all of it is computed again. Dropping many at once makes that rare.
        """
        fits = self.context // 2
        return bisect_left(range(len(self.turns)), True, key=lambda first: self._length(question, first) <= fits)

    def _drop(self, count: int) -> None:
        if count:
            del self.turns[:count]
            dropped = "oldest turn" if count == 1 else f"{count} oldest turns"
            _say(f"The context, {self.context:,} tokens, is full. Dropped the {dropped}, and kept {len(self.turns)}.")

    def _messages(self, question: str, first: int, images: list[Any]) -> list[dict[str, Any]]:
        messages = []
        for asked, answer in self.turns[first:]:
            messages += [user_message(asked, images), {"role": "assistant", "content": answer}]
            images = []
        return [*messages, user_message(question, images)]

    def _length(self, question: str, first: int) -> int:
        """Of the prompt that starts at the turn `first`. Any that is too long counts as one over the context."""
        images = self._image_tokens
        try:
            return images + len(self._encode(self._messages(question, first, [])))
        except ContextLengthError:
            return self.context + 1

    def _encode(self, messages: list[dict[str, Any]]) -> list[int]:
        return encode(messages, self.model.tokenizer, False, self.context, self.variables)

    @cached_property
    def _answer_room(self) -> int:
        most = self.settings["max_new_tokens"]
        most = self.model.manifest.generation.get("max_new_tokens") if most is None else most
        room = min(most, self.context // 4) if isinstance(most, int) else self.context // 4
        return max(room, 1) if self.shares_context else 0

    @cached_property
    def _image_tokens(self) -> int:
        if not self.images:
            return 0
        shown, model = [user_message("a", self.images)], self.model
        prompt = encode_images(shown, model.tokenizer, model.manifest.task, self.context, self.variables)
        return len(prompt.tokens) - len(self._encode([user_message("a", [])]))


def _lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt).removeprefix("\N{BYTE ORDER MARK}").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise EdgeLLMError(f"Standard input is not UTF-8 ({error}). Give it as UTF-8.") from error
        if "\0" in line:
            raise EdgeLLMError(f"Standard input is not UTF-8: {NUL_BYTES}. Give it as UTF-8.")
        if line:
            yield line


def _say(message: str) -> None:
    print(message, file=sys.stderr)
