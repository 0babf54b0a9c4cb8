"""Drafts with a smaller language model. It needs only tokens, so it rests during plain steps and catches up later."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from edgellm.generation.drafting.network import NetworkDrafter
from edgellm.generation.request import Request
from edgellm.generation.slots import keeps_windows
from edgellm.generation.state import SlotState
from edgellm.generation.steps import Admit, Decode, Prefill, fit_chunk
from edgellm.generation.traits import Traits
from edgellm.runtime.machine import Cursor, Machine, Round, Sampler

STEPWISE = 2  # tokens that are quicker as decode steps than as a prefill


class SecondModel(NetworkDrafter):
    """Its state for a request is in the slot of the same number as the target model's."""

    def __init__(self, machine: Machine, sampler: Sampler, cursor: Cursor, logits: int, traits: Traits) -> None:
        super().__init__(machine, sampler, cursor, logits, traits)
        self.state = SlotState(machine, ["draft"], traits.slots, {})
        rows = max(rows for rows, _ in traits.drafting.shapes)
        self._saved = {name: self.device.allocate(rows * self.state.sizes[name]) for name in self.state.recurrent}
        self.reset()

    def reset(self) -> None:
        self._held = [0] * self.traits.slots  # how many of each slot's tokens it has the state of
        self._written = [0] * self.traits.slots  # as in `Slot`

    def first_inputs(self) -> dict[str, int]:
        return {}

    def later_inputs(self, state: int) -> dict[str, int]:
        return {"count": self.ones}

    def admit(self, step: Admit) -> None:
        """It takes what it can of the prefix that the target model takes. It has no snapshots."""
        super().admit(step)
        held, written = self._held[step.source], self._written[step.source]
        resume = min(held, step.resume)
        if (self._saved and resume < held) or not keeps_windows(self.traits.drafting.rings, resume, written):
            resume = 0
        self.state.admit(replace(step, resume=resume, snapshot=None, inherited=()))
        self._held[step.slot], self._written[step.slot] = resume, written if resume else 0

    def follow_prefill(self, step: Prefill, start: int, length: int, hidden: int) -> None:
        """A chunk for a chunk, so that no round waits for a whole prompt. The last would delay the first token."""
        if not step.samples and step.request.speculate != 0 and self._held[step.slot] < step.end:
            self._prefill(step.request, step.slot, step.end)

    def begin(self, step: Decode, round: Round) -> list[int]:
        counts = []
        for request, slot in zip(step.requests, step.slots, strict=True):
            while len(request.tokens) - self._held[slot] > round.width:
                self._prefill(request, slot, len(request.tokens) - round.width)
            counts.append(len(request.tokens) - self._held[slot])
        return self.restart(step, round, counts)

    def propose(self, step: Decode, round: Round) -> None:
        """Recurrent state cannot forget a draft, so it is saved after the tokens that are sure, and then put back."""
        if not self._saved or step.drafts == 1:
            super().propose(step, round)
            return
        for numbers, saving in ((range(1), True), (range(1, step.drafts), False)):
            self.device.replay(("draft", round, numbers), partial(self.draft, round, numbers))
            for row, slot in enumerate(step.slots):
                self.device.replay(("draft_state", row, slot, saving), partial(self._copy_state, row, slot, saving))

    def hear(self, request: Request, slot: int, drafts: int, kept: int) -> None:
        super().hear(request, slot, drafts, kept)
        self._held[slot] = len(request.tokens)
        self._written[slot] = max(self._written[slot], len(request.tokens) + drafts)

    def _copy_state(self, row: int, slot: int, saving: bool) -> None:
        for name, saved in self._saved.items():
            size = self.state.sizes[name]
            ends = saved + row * size, self.state.address(name, slot)
            self.device.copy(ends[not saving], ends[saving], size)

    def _prefill(self, request: Request, slot: int, end: int) -> None:
        """One chunk, or one token, on the way to `end`."""
        start, traits = self._held[slot], self.traits
        count, padded = fit_chunk(start, end - start, traits.chunk, traits.context, STEPWISE)
        program, count, padded = ("draft_prefill", count, padded) if padded else ("draft", 1, 1)
        self.feed(program, slot, start, request.tokens[start : start + count], padded, len(request.tokens))
        self._held[slot], self._written[slot] = start + count, max(self._written[slot], start + padded)
