"""Sampling on the host, with `pick`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgellm.runtime.cpu.queue import HostQueue
from edgellm.runtime.machine import Cursor, Round
from edgellm.runtime.sampling import Pick, Sampling, pick


@dataclass
class _Sequence:
    sampling: Sampling
    prompt: Sequence[int]
    new: list[int]
    masked: bool
    steps: dict[int, list[Pick]] = field(default_factory=dict)  # unread, by their first position


class HostSampler:
    """`edgellm.runtime.machine.Sampler` explains each method."""

    def __init__(self, device: HostQueue, vocabulary: int) -> None:
        self.device, self.vocabulary, self.slots = device, vocabulary, dict[int, _Sequence]()
        self.masks: dict[int, NDArray[np.bool_]] = {}

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], new: Sequence[int], first: int, masked: bool = False
    ) -> None:
        self.slots[slot] = _Sequence(sampling, prompt, list(new), masked)

    def mask(self, allowed: Mapping[int, NDArray[np.uint8]]) -> None:
        for row, bits in allowed.items():
            self.masks[row] = np.unpackbits(bits, count=self.vocabulary, bitorder="little").astype(bool)

    def sample(self, rows: int, logits: int, cursor: Cursor) -> None:
        for row, own in self._rows(rows, cursor):
            self._advance(own, [self._pick(logits, row, own, [])])

    def draft(self, n: int, logits: int, cursor: Cursor, round: Round, tokens: int) -> None:
        for row, own in self._rows(round.rows, cursor):
            proposed = self._ints(round.proposed + 4 * row * round.width, round.width)
            drafted = max(self._pick(logits, row, own, proposed[1 : n + 1].tolist(), free=True).token, 0)
            self._ints(tokens + 4 * row)[0] = proposed[n + 1] = drafted
            self._ints(round.past + 4 * row)[0] = self._ints(own.past).item() + n + 1

    def verify(self, logits: int, cursor: Cursor, round: Round) -> None:
        for row, own in self._rows(round.rows, cursor):
            first, width = row * round.width, round.width
            proposed, picked = (self._ints(address + 4 * first, width) for address in (round.proposed, round.picked))
            picks = [self._pick(logits, first + n, own, proposed[1 : n + 1].tolist()) for n in range(width)]
            picked[:] = [max(each.token, 0) for each in picks]
            last = next((n for n in range(width - 1) if picked[n] != proposed[n + 1]), width - 1)
            self._ints(round.kept + 4 * row)[0], proposed[0] = last, picked[last]
            self._ints(round.past + 4 * row)[0] = self._ints(own.past).item() + 1
            self._advance(own, picks[: last + 1])

    def read(self, slot: int, position: int) -> list[Pick]:
        return self.slots[slot].steps.pop(position)

    def _ints(self, address: int, count: int = 1) -> NDArray[np.int32]:
        return self.device.view(address, (count,), np.dtype(np.int32))

    def _rows(self, rows: int, cursor: Cursor) -> Iterator[tuple[int, Cursor]]:
        """Each that is not padding, with its own part of the cursor."""
        for row in np.flatnonzero(self._ints(cursor.slot, rows) >= 0).tolist():
            yield row, Cursor(*(address + 4 * row for address in cursor))

    def _pick(self, logits: int, row: int, cursor: Cursor, drafts: list[int], free: bool = False) -> Pick:
        own, position = self.slots[self._ints(cursor.slot).item()], self._ints(cursor.past).item() + len(drafts) + 1
        scores = self.device.view(logits, (row + 1, self.vocabulary), np.dtype(np.float32))[row]
        allowed = self.masks.get(row) if own.masked and not free else None
        return pick(scores, own.prompt, own.new + drafts, own.sampling, position, allowed)

    def _advance(self, cursor: Cursor, picks: list[Pick]) -> None:
        slot, token, past, length = map(self._ints, cursor)
        own = self.slots[slot.item()]
        own.steps[past.item() + 1] = picks
        own.new += [max(each.token, 0) for each in picks]
        past += len(picks)
        token[0], length[0] = own.new[-1], past.item() + 1
