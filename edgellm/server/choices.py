"""What OpenAI's chat completions and plain completions share: the fields, and a response made of choices."""

from __future__ import annotations

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated

from pydantic import Field

from edgellm.server.answering import Writer, was_cut_off
from edgellm.server.driver import Delta
from edgellm.server.errors import ApiError
from edgellm.server.fields import MAX_CHOICES, OpenAiHints, Sampled, Stop, Stops, StreamOptions
from edgellm.server.served import Served
from edgellm.server.wire import Json, event, new_id
from edgellm.tasks.generate import Answer

DONE = "data: [DONE]\n\n"
IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log-probability of minus infinity, which JSON lacks


class ChoiceFields(Sampled, OpenAiHints):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stop | Stops | None = None
    stream_options: StreamOptions = StreamOptions()

    def settings(self) -> Json:
        return super().settings() | {"stop": self.stop or None}


class ChoiceWriter(Writer):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: ChoiceFields, served: Served, answers: Sequence[Answer]) -> None:
        super().__init__(served, answers)
        self.n, self.include_usage = body.n, body.stream_options.include_usage
        self.head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": self.model_name}
        self.chunk = self.head | {"object": self.chunk_object} | ({"usage": None} if self.include_usage else {})
        self.reasoning_tokens = 0

    @abstractmethod
    def choice(self, delta: Delta) -> Json:
        """The whole of one, less its index and its finish reason."""

    @abstractmethod
    def changes(self, delta: Delta) -> Iterator[Json]:
        """The same for each chunk of a stream, which ends with one for the finish reason."""

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [{"index": d.choice, **self.choice(d), "finish_reason": self._finish(d)} for d in deltas]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def feed(self, delta: Delta) -> Iterator[str]:
        choices = [{"index": delta.choice, **change, "finish_reason": None} for change in self.changes(delta)]
        if delta.result:
            choices[-1]["finish_reason"] = self._finish(delta)
        for choice in choices:
            yield event({**self.chunk, "choices": [choice]})

    def finish(self) -> Iterator[str]:
        if self.include_usage:
            yield event(self.chunk | {"choices": [], "usage": self._usage()})
        yield DONE

    def fail(self, error: ApiError) -> Iterator[str]:
        yield event(error.openai_body())
        yield DONE

    def _finish(self, delta: Delta) -> str:
        assert delta.result
        self.reasoning_tokens += delta.reasoning_tokens
        return "length" if was_cut_off(delta.result) else self.stop_name(delta)

    def stop_name(self, delta: Delta) -> str:
        return "stop"

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [result.stats for result in self.results[:: self.n]]
        prompt, new = sum(s.prompt_tokens for s in firsts), sum(result.stats.new_tokens for result in self.results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in firsts)},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }
