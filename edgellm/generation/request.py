"""One sequence to generate: what was asked, and how far it has come."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from edgellm.errors import EdgeLLMError, NotFiniteError
from edgellm.generation.adapters import Adapter
from edgellm.generation.grammar import Grammar
from edgellm.generation.slots import packed
from edgellm.passes.adapters import ADAPTER
from edgellm.runtime.machine import Machine
from edgellm.runtime.sampling import Pick, Sampling


class Conditioning:
    """What a request gives the model beside its tokens: images, an encoder's source, a script. This one is nothing."""

    namespace: Hashable = None  # requests share state only if theirs are equal
    row_inputs: Mapping[str, int] = {}  # by name, for the programs' inputs that hold an int32 for each row
    blocks: Sequence[range] = ()  # of tokens that see each other, and so must share a prefill chunk

    def keys(self, prompt: list[int]) -> list[int]:
        """A number for each token of the prompt. Prompts share state as far as theirs are equal."""
        return prompt

    def chunk_inputs(self, machine: Machine, start: int, length: int) -> Mapping[str, NDArray[Any]]:
        """By name, for the prefill of `length` tokens from `start`, padding included."""
        return {}


@dataclass
class Rounds:
    """Sums over a request's rounds of speculation."""

    count: int = 0
    accepted_drafts: int = 0
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    proposed_drafts: int = 0

    def add(self, drafts: int, kept: int, draft_seconds: float, verify_seconds: float) -> None:
        self.count += 1
        self.proposed_drafts += drafts
        self.accepted_drafts += kept
        self.draft_seconds += draft_seconds
        self.verify_seconds += verify_seconds


@dataclass(eq=False)
class Request:
    """The caller writes only `read` and `cancelled`. The thread that runs the steps writes the rest."""

    prompt: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    limit: int = 1  # of new tokens, within the context
    conditioning: Conditioning = field(default_factory=Conditioning)
    reuse: bool = True  # whether it takes prefixes from others, and leaves its own
    stable: int | None = None  # tokens of the prompt that the next turn's will start with; None for all
    lookahead: int | None = None  # unread tokens at which it pauses
    group: object = None  # requests of one call decode only when none of them can be prefilled
    speculate: int | None = None  # the drafts of each round, if their number is not to adapt
    grammar: Grammar | None = None  # which needs a model whose state is resumable

    output: list[Pick] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # when each of `output` came
    read: int = 0
    cancelled: bool = False
    finished: bool = False
    failed: bool = False  # its logits were not finite, or its grammar could not go on
    off_grammar: bool = False  # the second of those
    exhausted: bool = False  # its grammar ended it with no stop token, and lowered `limit` to do so
    retried: bool = False
    cached_tokens: int | None = None  # as of its first admission
    cached_source: bool = False  # the encoder's result was there already
    rounds: Rounds = field(default_factory=Rounds)
    adapter: Adapter | None = None  # the caller's
    entry: int = 0  # the adapter's in the device's tables, while the request has a slot

    def __post_init__(self) -> None:
        # These may run past `output`: a step is queued before the host knows that the one before it was the last.
        self.tokens, self.keys = list(self.prompt), packed(self.conditioning.keys(self.prompt))
        self.finished = self.is_complete()

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def over(self) -> bool:
        return self.finished or self.cancelled

    @property
    def paused(self) -> bool:
        return self.lookahead is not None and len(self.output) - self.read >= self.lookahead

    def row_input(self, name: str) -> int:
        """Its row of a program's input that holds an int32 for each."""
        return self.entry if name == ADAPTER else self.conditioning.row_inputs.get(name, 0)

    def failure(self) -> EdgeLLMError:
        """Of one that has `failed`."""
        return EdgeLLMError(self.grammar.error) if self.grammar and self.off_grammar else NotFiniteError.of()

    def append(self, pick: Pick, valid: bool = True) -> None:
        """A token that it has had before, and is only being computed again, is not put out twice."""
        self.tokens.append(pick.token)
        self.keys.append(pick.token)
        if valid and not self.finished and self.generated > len(self.output):
            if self.grammar and not self._advance_grammar(self.grammar, pick.token):
                return
            self.times.append(time.perf_counter())
            self.output.append(pick)
            self.finished = self.is_complete()

    def is_complete(self) -> bool:
        stopped = bool(self.output) and self.output[-1].token in self.sampling.stop_tokens
        return stopped or len(self.output) >= self.limit

    def rewind(self, keep_output: bool) -> None:
        """Makes `tokens` the prompt and, if asked, the output. It holds even after an interrupt in `append`."""
        kept = [pick.token for pick in self.output] if keep_output else []
        self.tokens, self.keys = self.prompt + kept, self.keys[: len(self.prompt)] + packed(kept)
        del self.times[len(self.output) :]
        self.finished |= self.is_complete()
        if self.grammar and not self.over:
            self.grammar.rewind([pick.token for pick in self.output])

    def _advance_grammar(self, grammar: Grammar, token: int) -> bool:
        if not grammar.advance(token):
            self.off_grammar = self.failed = self.finished = True
        elif grammar.exhausted:
            self.exhausted, self.limit = True, len(self.output) + 1
        return not self.failed
