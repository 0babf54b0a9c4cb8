"""Drafts with a head that reads the target model's hidden states: a checkpoint's own MTP head, or EAGLE-3.

Its KV cache has an entry for each hidden state, paired with the token after it. Those states are not kept, so the head
follows every step, with or without drafts. Its cache lies among the target model's, and is copied with a prefix.
"""

from __future__ import annotations

from functools import partial

from edgellm.generation.drafting.network import NetworkDrafter
from edgellm.generation.request import Request
from edgellm.generation.steps import Admit, Decode, Prefill
from edgellm.generation.traits import Traits
from edgellm.passes.specialise import batch_bucket
from edgellm.runtime.machine import Cursor, Machine, Round, Sampler


class DraftHead(NetworkDrafter):
    def __init__(
        self, machine: Machine, sampler: Sampler, cursor: Cursor, logits: int, traits: Traits, verified: int
    ) -> None:
        """`verified` has the target model's hidden states after a round. After a plain step they are in "hidden"."""
        super().__init__(machine, sampler, cursor, logits, traits)
        self.verified, self.hidden, self.zero = verified, machine.inputs["hidden"], self.device.allocate(4)
        self.hidden_bytes = machine.programs["decode"].outputs[0].type.nbytes()
        # Recurrent state cannot go back a token to compute a slot's last hidden state again, so that one is kept.
        self._last = self.device.allocate(traits.slots * self.hidden_bytes) if traits.recurrent else 0
        self._rows: tuple[int, ...] = ()  # the slots whose last hidden states are in "hidden"

    def reset(self) -> None:
        self._rows = ()

    def first_inputs(self) -> dict[str, int]:
        return {"hidden": self.verified, "again": self.zero}

    def later_inputs(self, state: int) -> dict[str, int]:
        return {"hidden": state, "again": self.ones}

    def admit(self, step: Admit) -> None:
        """A prefix's last entry was paired with another text's next token. Without recurrent state, it runs again."""
        super().admit(step)
        if self._last and step.resume:
            if step.snapshot is None:
                self._copy(self.hidden, 0, self._last, step.source)
            self._rows = (step.slot,)
            self._pair(step.request.tokens, step.slot, step.resume - 1, 1, self.hidden)

    def follow_prefill(self, step: Prefill, start: int, length: int, hidden: int) -> None:
        self._rows = (step.slot,)
        self._pair(step.request.tokens, step.slot, start, length, hidden)

    def follow_step(self, requests: tuple[Request, ...], slots: tuple[int, ...]) -> None:
        """Requests that turn drafts off pay nothing. One that goes on from their answers gets worse drafts."""
        self._rows, (rows, suffix) = slots, batch_bucket(len(slots), self.traits.slots)
        if all(request.speculate == 0 for request in requests):
            return
        if (program := f"draft_follow{suffix}") in self.machine.programs:
            run = partial(self.machine.run, program, {"batch": rows}, self.states[0], again=self.zero)
            self.device.replay(("follow", rows), run)
        else:
            self.device.replay(("follow_each", len(slots)), partial(self._follow_each, len(slots)))

    def leave(self) -> None:
        for row, slot in enumerate(self._rows if self._last else ()):
            self._copy(self._last, slot, self.hidden, row)
        self._rows = ()

    def begin(self, step: Decode, round: Round) -> list[int]:
        self.device.zero(self.verified, round.rows * round.width * self.hidden_bytes)
        for row in range(len(step.slots)):
            self._copy(self.verified, row * round.width, self.hidden, row)
        return self.restart(step, round, [1] * len(step.slots))

    def end(self, round: Round, kept: list[int]) -> None:
        self.device.replay(("take_in", round), partial(self.take_in, round))
        for row, last in enumerate(kept):
            self._copy(self.hidden, row, self.verified, row * round.width + last)

    def _pair(self, tokens: list[int], slot: int, start: int, length: int, hidden: int) -> None:
        """The text's last hidden state has no token after it yet. `follow_step` writes its entry again."""
        following = tokens[start + 1 : start + 1 + length] or tokens[-1:]
        program = "draft_prefill" if length > 1 else "draft_follow"
        self.feed(program, slot, start + 1, following, length, len(tokens), hidden=hidden, again=self.zero)

    def _follow_each(self, rows: int) -> None:
        """For a head that takes one row at a time, as those of formats 2 and 3 do."""
        for row in range(rows):
            for name in ("slot", "tokens", "past"):
                self.device.copy(self.fed[name], getattr(self.cursor, name) + 4 * row, 4)
            self._copy(self.verified, 0, self.hidden, row)
            self.machine.run("draft_follow", {}, self.states[0], **self.fed, **self.first_inputs())

    def _copy(self, to: int, to_row: int, source: int, source_row: int) -> None:
        size = self.hidden_bytes
        self.device.copy(to + to_row * size, source + source_row * size, size)
