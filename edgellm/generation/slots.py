"""What each slot of the state holds, and how far back it can go."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from edgellm.generation.traits import Rings, Traits
from edgellm.passes.memory import SNAPSHOTS


@dataclass(eq=False)
class Slot:
    index: int
    keys: array[int] = field(default_factory=lambda: array("q"))  # of the tokens whose state it holds
    namespace: Hashable = None
    written: int = 0  # the end of all that was ever written since position 0, padding and rejected drafts too
    stable: int = 0  # a prompt that shares this many tokens goes on with the same conversation
    snapshots: dict[int, int] = field(default_factory=dict)  # by number, how many tokens each follows
    branch: int = 0  # where its prompt was seen to part from another
    last_used: int = 0  # 0 if it holds nothing worth keeping
    poisoned: bool = False  # its caches may hold NaN, which a mask does not hide from a matmul

    def clear(self) -> None:
        self.keys, self.namespace, self.snapshots = array("q"), None, {}
        self.written = self.stable = self.branch = self.last_used = 0

    def shared(self, keys: array[int]) -> int:
        """How many tokens it has in common with the start of `keys`."""
        if not (count := min(len(self.keys), len(keys))) or self.keys[0] != keys[0]:
            return 0
        differ = np.frombuffer(self.keys, np.int64, count) != np.frombuffer(keys, np.int64, count)
        return int(differ.argmax()) or count

    def resume_point(self, shared: int, length: int, free: bool, traits: Traits) -> tuple[int, int | None]:
        """The most of `shared` tokens that a text of `length` can start from, and the snapshot that this needs.

        Logits need the last token's hidden state. Only a snapshot keeps that, so otherwise the token runs again.
        The live recurrent state of a slot that is not `free` may be a step ahead of its keys.
        """
        if not (traits.resumable and shared):
            return 0, None
        paired = traits.drafting.kind == "head"  # its last entry depends on the token after, which must be shared too
        live = len(self.keys) if traits.recurrent else max(0, min(shared - paired, length - 1))
        points: list[tuple[int, int | None]] = (
            [(live, None)] if live < length and (free or not traits.recurrent) else []
        )
        points += [(count, number) for number, count in self.snapshots.items()]
        usable = (p for p in points if p[0] <= shared and keeps_windows(traits.rings, p[0], self.written))
        return max(usable, key=lambda point: point[0], default=(0, None))

    def plan_snapshots(self, points: list[int]) -> dict[int, int]:
        """A number for each: an unused one, or else that of the oldest snapshot, sparing the one at the branch."""
        kept = self.snapshots
        numbers = sorted(range(SNAPSHOTS), key=lambda n: (kept.get(n) == self.branch, kept.get(n, 0)))
        return dict(zip(numbers, dict.fromkeys(points), strict=False))


def packed(keys: Sequence[int]) -> array[int]:
    """`array` itself converts a list several times more slowly, which would show in a long chat's next turn."""
    return array("q", struct.pack(f"{len(keys)}q", *keys))


def keeps_windows(rings: Rings, position: int, written: int) -> bool:
    """Whether no ring has overwritten a key that the token at `position` sees."""
    return all(max(0, position - window + 1) >= written - capacity for capacity, window in rings)
