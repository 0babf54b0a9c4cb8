"""LoRA adapters at run time. Any number wait on the host, and take turns in the entries of the device's tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Adapter:
    name: str
    tables: Mapping[str, NDArray[Any]]  # its entry in each table that it does not leave zero
    # Stands for these weights in slots and entries, which must neither keep them alive nor go by the name.
    key: object = field(default_factory=object)


class Entries:
    """Which adapter each entry holds. They count from 1, since 0 is the base model."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._held: dict[object, int] = {}  # by key, least recently used first

    def has_room(self, adapters: Iterable[Adapter | None]) -> bool:
        """Whether all of these can be on the device at once."""
        return len({adapter for adapter in adapters if adapter}) <= self.count

    def take(self, adapter: Adapter | None, in_use: Iterable[Adapter | None]) -> tuple[int, bool]:
        """Its entry, and whether it has yet to be uploaded there. There must be room beside those `in_use`."""
        if adapter is None:
            return 0, False
        entry, busy = self._held.pop(adapter.key, 0), {other.key for other in in_use if other}
        if missing := not entry:
            full = len(self._held) == self.count
            entry = self._held.pop(next(key for key in self._held if key not in busy)) if full else len(self._held) + 1
        self._held[adapter.key] = entry
        return entry, missing
