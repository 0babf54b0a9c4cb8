"""What drafters with weights share. They draft on the device, so a round can be queued before the last one is read.

Each draft is picked with the request's own settings and noise, so it is likely to match even where it is sampled.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from edgellm.base.options import MAX_DRAFTS
from edgellm.generation.drafting.drafter import Acceptance, Drafter
from edgellm.generation.request import Request
from edgellm.generation.steps import Admit, Decode
from edgellm.generation.traits import Traits
from edgellm.passes.rounds import round_suffix
from edgellm.passes.specialise import batch_bucket
from edgellm.runtime.machine import Cursor, Machine, Round, Sampler

PRIOR = 0.75  # the acceptance that is assumed before the first round


class NetworkDrafter(Drafter):
    """Its programs read their inputs from buffers of its own, and leave the target model's as they are."""

    def __init__(self, machine: Machine, sampler: Sampler, cursor: Cursor, logits: int, traits: Traits) -> None:
        self.machine, self.device, self.traits = machine, machine.device, traits
        self.sampler, self.cursor, self.logits = sampler, cursor, logits
        allocate, self.row_bytes = self.device.allocate, machine.programs["draft"].outputs[0].type.nbytes()
        self.fed = {name: allocate(4 * traits.chunk) for name in ("slot", "tokens", "past", "count", "length")}
        self.states = [allocate(self.row_bytes * max(traits.chunk, traits.slots, MAX_DRAFTS)) for _ in range(2)]
        self.drafted, self.ones = allocate(4 * MAX_DRAFTS), allocate(4 * MAX_DRAFTS)
        self.put(self.ones, [1] * MAX_DRAFTS)
        self._acceptances, self._latest = WeakKeyDictionary[Request, Acceptance](), PRIOR

    @abstractmethod
    def first_inputs(self) -> dict[str, int]:
        """Those of "draft_first", beside the round's own."""

    @abstractmethod
    def later_inputs(self, state: int) -> dict[str, int]:
        """Those of "draft". `state` is the result of the draft before."""

    def admit(self, step: Admit) -> None:
        """A request starts from the last one's acceptance, so that short ones need not each find a drafter poor."""
        self._acceptances.setdefault(step.request, Acceptance(self._latest))

    def acceptance(self, request: Request) -> float:
        return self._acceptances[request].chance

    def hear(self, request: Request, slot: int, drafts: int, kept: int) -> None:
        (own := self._acceptances[request]).add(drafts, kept)
        self._latest = own.chance

    def propose(self, step: Decode, round: Round) -> None:
        self.device.replay(("draft", round), partial(self.draft, round, range(step.drafts)))

    def restart(self, step: Decode, round: Round, counts: Sequence[int]) -> list[int]:
        """For `begin`: as if a round had picked the last `counts` tokens of each request."""
        picked, past = np.zeros((round.rows, round.width), np.int32), [0] * round.rows
        for row, (request, count) in enumerate(zip(step.requests, counts, strict=True)):
            picked[row, :count], past[row] = request.tokens[-count:], len(request.tokens) - count
            self._acceptances[request].age()
        self.device.upload(round.picked, picked)
        self.put(round.past, past)
        return [count - 1 for count in counts]

    def draft(self, round: Round, numbers: range) -> None:
        suffix, sizes = batch_bucket(round.rows, self.traits.slots)[1], {"batch": round.rows}
        for n in numbers:
            state, before = self.states[n % 2], self.states[1 - n % 2]
            if n:
                given = {"tokens": self.drafted, "past": round.past, **self.later_inputs(before)}
                self.machine.run(f"draft{suffix}", sizes, state, **given)
            else:
                self.take_in(round)
            self.machine.run(f"draft_head{suffix}", sizes, self.logits, hidden=state)
            self.sampler.draft(n, self.logits, self.cursor, round, self.drafted)

    def take_in(self, round: Round) -> None:
        """Runs the tokens that the last round picked."""
        given = {"tokens": round.picked, "past": round.past, "kept": round.kept, **self.first_inputs()}
        suffix = round_suffix(round.rows, round.width - 1, self.traits.drafts)
        self.machine.run(f"draft_first{suffix}", {}, self.states[0], **given)

    def feed(
        self, program: str, slot: int, start: int, tokens: list[int], padded: int, length: int, **more: int
    ) -> None:
        """Runs one sequence's `tokens`, from the position `start`. `length` is that of its whole text."""
        for name, value in {"slot": slot, "past": start, "count": len(tokens), "length": length}.items():
            self.put(self.fed[name], [value])
        self.put(self.fed["tokens"], tokens + tokens[-1:] * (padded - len(tokens)))
        run = partial(self.machine.run, program, {"tokens": padded}, self.states[0], **self.fed, **more)
        self.device.replay((program, padded, *more.values()), run)

    def put(self, address: int, values: Sequence[int]) -> None:
        self.device.upload(address, np.array(values, np.int32))
