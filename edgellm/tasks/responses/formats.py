"""Finds out how a model writes reasoning and tool calls, from its chat template and its vocabulary."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from edgellm.generation.chat_template import PROBE, rendered, text_messages
from edgellm.generation.grammar import is_kept_from_text
from edgellm.tasks.responses.calls import CALL_FORMS, HARMONY, HERMES, CallForm
from edgellm.tasks.responses.cursor import Markers

TAIL = 32  # tokens at the end of a prompt that are read for the start of the answer


class Reasoning(NamedTuple):
    opening: str
    closing: str
    gap: str = ""  # between it and the content
    label: str = ""  # after the opening


REASONING_FORMS = (
    Reasoning("<think>", "</think>", gap="\n\n"),
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|channel>", "<channel|>", label="thought\n"),
)

_NAME, _ID, _RESULT = "zq_probe", "zq1234567", "Zq result"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Zq tool", "parameters": _PARAMETERS}}]
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {"a": "Zq argument"}}}
_ROUND = (
    {"role": "user", "content": PROBE},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME},
)


@dataclass(frozen=True)
class Format:
    """Of one answer."""

    markers: Markers
    reasoning: Reasoning | None = None
    opened: bool = False  # the prompt has opened the reasoning
    closed: bool = False  # the prompt has closed it
    calls: CallForm | None = None  # None with no tools
    harmony: bool = False


class ChatFormat:
    """Of one model. Its chat template is rendered with sample messages, and judged by what it writes."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added = {token.content: (n, token.special) for n, token in tokenizer.added_tokens_decoder.items()}
        self._markers: dict[tuple[str, ...], Markers] = {}

    @cached_property
    def native(self) -> CallForm | None:
        """The form of the template's own calls, if it shows tools and the form is a known one."""
        forms = CALL_FORMS if self.shows_tools else ()
        return next((form for form in forms if re.search(form.signature.replace("NAME", _NAME), self._round)), None)

    @cached_property
    def shows_tools(self) -> bool:
        return all(text in self._round for text in ("Zq tool", "Zq argument", _RESULT))

    @cached_property
    def shows_calls(self) -> bool:
        """When it is given no tools."""
        text = self._rendered(_ROUND)
        return "Zq argument" in text and _RESULT in text

    @cached_property
    def shows_system(self) -> bool:
        return _RESULT in self._rendered([{"role": "system", "content": _RESULT}, _ROUND[0]])

    @cached_property
    def reasoning(self) -> Reasoning | None:
        template = str(self.tokenizer.chat_template or "")
        known = next((form for form in REASONING_FORMS if form.closing in template or form.closing in self.added), None)
        fields = (self.response_template or {}).get("fields", {})
        own: Mapping[str, Any] = next(
            (fields[name] for name in ("thinking", "reasoning", "reasoning_content") if name in fields), {}
        )
        literal = all(isinstance(own.get(key), str) for key in ("open", "close"))
        return known or (Reasoning(own["open"], own["close"]) if literal else None)

    @cached_property
    def harmony(self) -> bool:
        return all(marker in self.added for marker in HARMONY.markers)

    @property
    def response_template(self) -> Mapping[str, Any] | None:
        return getattr(self.tokenizer, "response_template", None) or None

    def tail(self, prompt: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(prompt[-TAIL:]), clean_up_tokenization_spaces=False))

    def of_answer(self, prompt: Sequence[int], tools: bool) -> Format:
        calls, reasoning = (self.native or HERMES) if tools else None, self.reasoning
        tail = self.tail(prompt).rstrip() if reasoning or self.harmony else ""
        if calls is HARMONY or (self.harmony and calls is None and tail.endswith(HARMONY.turn)):
            return Format(self._markers_of(HARMONY.markers), calls=calls, harmony=True)
        markers = self._markers_of((*(reasoning[:2] if reasoning else ()), *(calls.markers if calls else ())))
        if reasoning is None:
            return Format(markers, calls=calls)
        opened = tail.endswith((reasoning.opening + reasoning.label).rstrip())
        return Format(markers, reasoning, opened, tail.endswith(reasoning.closing), calls)

    def endings(self) -> set[int]:
        """Tokens that end an answer with calls, which not every checkpoint lists as stop tokens."""
        return {self.added[name][0] for name in (self.native or HERMES).endings if name in self.added}

    @cached_property
    def _round(self) -> str:
        return self._rendered(_ROUND, {"tools": _TOOLS})

    def _rendered(self, messages: Sequence[Any], variables: Mapping[str, Any] | None = None) -> str:
        return rendered(text_messages(messages, self.tokenizer, variables), self.tokenizer, variables)

    def _markers_of(self, names: tuple[str, ...]) -> Markers:
        if names not in self._markers:
            added = {name: entry for name, entry in self.added.items() if any(name in marker for marker in names)}
            tokens = {name: n for name, (n, special) in added.items() if is_kept_from_text(name, special)}
            self._markers[names] = Markers(tokens)
        return self._markers[names]
