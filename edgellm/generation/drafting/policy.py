"""Chooses how many drafts the next step gets: the number that should give most tokens for its cost, which may be 0."""

from __future__ import annotations

from collections.abc import Sequence

from edgellm.generation.drafting.costs import Costs
from edgellm.generation.drafting.drafter import Drafter
from edgellm.generation.request import Request
from edgellm.passes.rounds import Shape

INERTIA = 1.05  # the gain that a change must promise, since the host then waits for the step before
PROBE_SHARE = 0.03  # of the time, for rounds that only learn whether a drafter has become good


class DraftPolicy:
    def __init__(self, drafter: Drafter, shapes: Sequence[Shape], costs: Costs) -> None:
        self.drafter, self.costs = drafter, costs
        self._shapes: dict[int, tuple[int, list[int]]] = {}  # by requests: the rows with padding, and counts of drafts
        for rows in sorted({rows for rows, _ in shapes}, reverse=True):
            self._shapes |= dict.fromkeys(range(1, rows + 1), (rows, [n for size, n in shapes if size == rows]))
        # A probe is two rounds, as one is queued ahead. Before them the drafter catches up, in about three steps.
        self._patience = (2 * (costs.round(1, 1) - 1 + costs.wait) + 3 * costs.draft) / PROBE_SHARE
        self._idle: int | None = None  # plain steps since the last round, once there has been one

    def choose(self, requests: Sequence[Request], unread: int, room: int, current: int) -> int:
        """At most `room`. The step before had `current` drafts, and may yet give each request `unread` tokens."""
        rows, counts = self._shapes.get(len(requests), (0, []))
        if asked := [request.speculate for request in requests if request.speculate is not None]:
            return max((count for count in counts if count <= min(room, *asked)), default=0)
        wanted = max(request.limit - request.generated for request in requests) - unread
        if not (counts := [count for count in counts if count <= room and count < wanted]):
            return 0
        chances, on_host = list(map(self.drafter.acceptance, requests)), self.drafter.on_host
        if self._idle is None and not on_host:
            return counts[-1]  # nothing is known of the drafter yet, and the longest round tells most

        waits = self.needs_host(requests)

        def speed(count: int) -> float:
            tokens = sum(chance**n for chance in chances for n in range(count + 1))
            cost = self.costs.round(rows, count) + (self.costs.wait if waits and count else 0)
            return tokens / cost * (INERTIA if count == current else 1)

        best = max([0, *counts], key=speed)
        return best or (counts[0] if not on_host and (self._idle or 0) >= self._patience else 0)

    def needs_host(self, requests: Sequence[Request]) -> bool:
        """Whether a round of theirs must wait until the host has read the step before."""
        return self.drafter.on_host or any(request.grammar for request in requests)

    def count_step(self, drafts: int) -> None:
        """Of each decode step, once it has been read."""
        if drafts:
            self._idle = 0
        elif self._idle is not None:
            self._idle += 1
