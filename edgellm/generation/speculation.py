"""Rounds of speculative decoding. A drafter proposes tokens for each row, and one CUDA graph verifies them.

That runs the target model on each row's last token and its drafts, picks its own token after each, and keeps the drafts
that match. Nothing is undone: KV entries past the kept length are masked and then overwritten, and recurrent state is
kept after each token, in a history, so the next round starts from the kept one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from edgellm.base.options import MAX_DRAFTS
from edgellm.generation.drafting.costs import Costs
from edgellm.generation.drafting.drafter import Drafter
from edgellm.generation.drafting.head import DraftHead
from edgellm.generation.drafting.ngrams import NgramDrafter
from edgellm.generation.drafting.policy import DraftPolicy
from edgellm.generation.drafting.second_model import SecondModel
from edgellm.generation.state import SlotState
from edgellm.generation.steps import Decode, Step
from edgellm.generation.traits import Traits
from edgellm.passes.rollback import history_name
from edgellm.passes.rounds import round_suffix
from edgellm.passes.specialise import batch_bucket
from edgellm.runtime.machine import Cursor, Machine, Round, Sampler

ROUND_TOKENS = MAX_DRAFTS + 1  # of all its rows together


class Speculator:
    def __init__(
        self, machine: Machine, sampler: Sampler, state: SlotState, cursor: Cursor, logits: int, traits: Traits
    ) -> None:
        self.machine, self.device, self.traits = machine, machine.device, traits
        self.sampler, self.state, self.cursor, self.logits = sampler, state, cursor, logits
        self.verified = self.device.allocate(ROUND_TOKENS * machine.programs["decode"].outputs[0].type.nbytes())
        self.count, *self._buffers = (self.device.allocate(4 * ROUND_TOKENS) for _ in range(5))
        self.drafter, drafting = self._open_drafter(), traits.drafting
        costs = Costs.of(drafting.target_work, drafting.work, machine.multiprocessors)
        self.policy = DraftPolicy(self.drafter, drafting.shapes, costs)
        # Of the run of rounds in progress. Its rows' recurrent state is in the history, at what the last round kept.
        self._round: Round | None = None
        self._slots: tuple[int, ...] = ()
        self._kept: list[int] = []

    def prepare(self, step: Step) -> None:
        """Before any step. Unless it goes on with a run of rounds, every round must have been read."""
        drafts = step.drafts if isinstance(step, Decode) and step.continues else None
        if self._round and drafts != self._round.width - 1:
            for slot, entry, size in self._histories(self._round):
                self.device.copy(slot, entry, size)
            self.drafter.end(self._round, self._kept)
            self._round = None
        if drafts is None:
            self.drafter.leave()

    def queue_round(self, step: Decode, events: Sequence[Any]) -> None:
        """It follows a step of the same rows, which must have been read unless it was a round of the same shape."""
        round = self._round or self._begin(step)
        self.device.record(events[0])
        self.drafter.propose(step, round)
        self.device.record(events[1])
        if any(request.grammar for request in step.requests):
            self._verify_with_masks(step, round)
        else:
            self.device.replay(("verify", round), partial(self._verify, round))

    def finish_round(self, step: Decode, tokens: Sequence[int], events: Sequence[Any]) -> None:
        """`tokens` is how many it gave each request."""
        self._kept = [count - 1 for count in tokens]
        drafting, verifying = self.device.seconds(*events[:2]), self.device.seconds(*events[1:])
        for request, slot, kept in zip(step.requests, step.slots, self._kept, strict=True):
            self.drafter.hear(request, slot, step.drafts, kept)
            if not request.over:
                request.rounds.add(step.drafts, kept, drafting, verifying)

    def reset(self) -> None:
        self._round = None
        self.drafter.reset()

    def _open_drafter(self) -> Drafter:
        kind, shared = self.traits.drafting.kind, (self.machine, self.sampler, self.cursor, self.logits, self.traits)
        if kind == "head":
            return DraftHead(*shared, self.verified)
        return SecondModel(*shared) if kind == "model" else NgramDrafter(self.device)

    def _begin(self, step: Decode) -> Round:
        round = Round(batch_bucket(len(step.slots), self.traits.slots)[0], step.drafts + 1, *self._buffers)
        self._round, self._slots, self._kept = round, step.slots, self.drafter.begin(step, round)
        for slot, entry, size in self._histories(round):
            self.device.copy(entry, slot, size)
        proposed, kept = np.zeros((round.rows, round.width), np.int32), np.zeros(round.rows, np.int32)
        proposed[: len(step.slots), 0], kept[: len(step.slots)] = [r.tokens[-1] for r in step.requests], self._kept
        self.device.upload(round.proposed, proposed)
        self.device.upload(round.kept, kept)
        self.device.upload(self.count, np.full(round.rows, round.width, np.int32))
        return round

    def _histories(self, round: Round) -> Iterator[tuple[int, int, int]]:
        """For each recurrent state of each row: its address in its slot, that of its kept entry, and its size."""
        for name in self.state.recurrent:
            size, history = self.state.sizes[name], self.machine.inputs[history_name(name)]
            for row, (slot, kept) in enumerate(zip(self._slots, self._kept, strict=True)):
                yield self.state.address(name, slot), history + (row * round.width + kept) * size, size

    def _verify_with_masks(self, step: Decode, round: Round) -> None:
        """The host waits for the drafts, and computes the mask after each while the target model runs."""
        proposed = self.device.download(round.proposed, (round.rows, round.width), np.dtype(np.int32)).tolist()
        self.device.replay(("verify_forward", round), partial(self._forward, round))
        masks = [
            each.grammar.masks(proposed[row][1:]) if each.grammar else [] for row, each in enumerate(step.requests)
        ]
        self.sampler.mask({row * round.width + n: mask for row, own in enumerate(masks) for n, mask in enumerate(own)})
        self.device.replay(("accept", round), partial(self.sampler.verify, self.logits, self.cursor, round))

    def _verify(self, round: Round) -> None:
        self._forward(round)
        self.sampler.verify(self.logits, self.cursor, round)

    def _forward(self, round: Round) -> None:
        suffix = round_suffix(round.rows, round.width - 1, self.traits.drafts)
        self.machine.run(f"verify{suffix}", {}, self.verified, tokens=round.proposed, count=self.count, kept=round.kept)
        self.machine.run(f"head_verify{suffix}", {}, self.logits, hidden=self.verified)
