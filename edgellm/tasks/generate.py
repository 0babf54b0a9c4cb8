"""Text generation: turns each request's tokens into text, and finds its stop strings."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

from edgellm.generation.detokenizer import TextStream
from edgellm.generation.request import Request
from edgellm.generation.session import Session
from edgellm.tasks.responses.parser import Parser
from edgellm.tasks.responses.structure import ToolCall


@dataclass
class Stats:
    prompt_tokens: int
    new_tokens: int = 0
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0  # from the first token to the last
    stop_reason: str = ""  # "stop_token", "stop_string", "max_new_tokens", "context", "cancelled" or "error"
    # Of speculation, and 0 without it. The times are sums over the rounds.
    rounds: int = 0
    accepted_drafts: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    cached_tokens: int = 0  # of the prompt, which were not computed again
    proposed_drafts: int = 0

    @property
    def acceptance_length(self) -> float:
        """The mean of the tokens that a round gave: its accepted drafts, and one of the target model's own."""
        return 1 + self.accepted_drafts / self.rounds if self.rounds else 0.0

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


class Logprob(NamedTuple):
    """Of one new token, under the model's raw logits."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, from the first down


@dataclass
class Generation:
    stats: Stats
    text: str = ""
    tokens: list[int] = field(default_factory=list)  # the new ones, a closing stop token included
    logprobs: list[Logprob] | None = None  # one for each of them, if they were asked for
    content: str = ""  # the answer without its reasoning and its calls
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one that ended it

    @property
    def stop_reason(self) -> str:
        return self.stats.stop_reason


class Piece(str):
    """The text that one token completed, which may be none. `generation` is everything so far."""

    token: int
    generation: Generation
    content: str  # what it adds to the generation's
    reasoning: str


class Answer:
    """A request, and the `Generation` that its caller sees."""

    def __init__(
        self,
        request: Request,
        text: TextStream,
        limit_reason: str,
        source_tokens: int = 0,
        parser: Parser | None = None,
        content_only: bool = False,
    ) -> None:
        """`limit_reason` names the request's limit. An encoder-decoder model's prompt is its `source_tokens`.

        With no `parser`, all of the text is content. With `content_only`, the text is only the content.
        """
        self.parser, self.content_only = parser, content_only
        self.request, self.text, self.limit_reason, self.source_tokens = request, text, limit_reason, source_tokens
        stats = Stats(source_tokens or len(request.prompt), stop_reason=limit_reason if request.finished else "")
        self.result = Generation(stats, logprobs=None if request.sampling.logprobs is None else [])

    def accept(self, started: float) -> Piece:
        """Takes the token that the request has just read."""
        request, result, stats = self.request, self.result, self.result.stats
        pick, rounds = request.output[request.read - 1], request.rounds
        result.tokens.append(pick.token)
        if result.logprobs is not None and pick.logprob is not None:
            result.logprobs.append(Logprob(pick.token, pick.logprob, list(pick.top)))
        stats.new_tokens, stats.first_token_seconds = request.read, request.times[0] - started
        stats.decode_seconds = request.times[request.read - 1] - request.times[0]
        stats.rounds, stats.accepted_drafts = rounds.count, rounds.accepted_drafts
        stats.draft_seconds, stats.verify_seconds = rounds.draft_seconds, rounds.verify_seconds
        stats.proposed_drafts = rounds.proposed_drafts
        cached_source = self.source_tokens * request.cached_source
        stats.cached_tokens = cached_source if self.source_tokens else request.cached_tokens or 0
        ends = pick.token in request.sampling.stop_tokens
        at_limit = "stop_token" if request.exhausted else self.limit_reason  # a grammar's end is as good as one
        reason = "stop_token" if ends else at_limit if request.read == request.limit else ""
        text = self.text.push([] if ends else [pick.token], last=bool(reason))
        stats.stop_reason = "stop_string" if self.text.stopped else reason
        request.cancelled |= self.text.stopped
        result.stop_string = self.text.stop_string
        content, reasoning = self._parse(self.parser, pick.token if ends else None) if self.parser else (text, "")
        piece = Piece(content if self.content_only else text)
        piece.token, piece.generation, piece.content, piece.reasoning = pick.token, result, content, reasoning
        result.text += piece
        result.content = result.content + content if self.parser and not self.content_only else result.text
        if reasoning:
            result.reasoning = (result.reasoning or "") + reasoning
        return piece

    def _parse(self, parser: Parser, stop_token: int | None) -> tuple[str, str]:
        if stop_token is not None:
            parser.stop = self.text.tokenizer.convert_ids_to_tokens(stop_token) or ""
        deltas = parser.push(self.text.marked, last=bool(self.result.stop_reason))
        self.result.tool_calls += parser.calls.found[len(self.result.tool_calls) :]
        return deltas


def generate(session: Session, answers: Sequence[Answer]) -> Iterator[Piece]:
    """One that fails stops no other. The error comes once they have all ended, and holds their generations."""
    started, by_request = time.perf_counter(), {answer.request: answer for answer in answers}
    try:
        with closing(session.generate(by_request)) as news:
            for request in news:
                answer = by_request[request]
                if request.read > answer.result.stats.new_tokens:
                    yield answer.accept(started)
                else:
                    answer.result.stats.stop_reason = "error"
    finally:
        for answer in answers:
            answer.result.stats.stop_reason = answer.result.stop_reason or "cancelled"
    if failed := [answer.request for answer in answers if answer.result.stop_reason == "error"]:
        error = failed[0].failure()
        error.generations = [answer.result for answer in answers]
        raise error
