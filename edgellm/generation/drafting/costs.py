"""What a round costs, in plain decode steps. It is an estimate, so a run's rounds never depend on a clock."""

from __future__ import annotations

from typing import NamedTuple

from edgellm.generation.work import LAYER_LATENCY, Work

HOST_LATENCY = 12 * LAYER_LATENCY  # of reading a step before the next is queued
TOKEN_COST = 0.06  # of verifying one more token, where the weights are read only once


class Costs(NamedTuple):
    draft: float = 0.0  # of one draft for every row
    token: float = TOKEN_COST  # of each token that is verified beyond the first
    wait: float = 0.0  # of the host's reading a step before it queues the next

    @classmethod
    def of(cls, target: Work, drafter: Work, multiprocessors: int) -> Costs:
        step = target.time(multiprocessors)
        wait = HOST_LATENCY * multiprocessors / step
        return cls(drafter.time(multiprocessors) / step, TOKEN_COST + target.expert_bytes / step, min(wait, 0.25))

    def round(self, rows: int, drafts: int) -> float:
        """Against a plain step of the same rows."""
        plain = 1 + self.token * (rows - 1)
        return 1 + drafts * (self.draft + self.token * rows) / plain
