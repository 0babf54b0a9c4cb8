"""Carries one request's results from a model's thread to the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """It has no bound, so a model never waits for a reader. An answer is no longer than the context.

    Other threads read `closed`, and reach the methods through `loop.call_soon_threadsafe`.
    """

    def __init__(self, on_close: Callable[[], None]) -> None:
        self.loop, self.closed, self._on_close = asyncio.get_running_loop(), False, on_close
        self._items: list[T] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._changed.set()

    def close(self, error: Exception | None = None) -> None:
        """The work is over, or its client has gone. Only the first call counts."""
        if not self.closed:
            self.closed, self._error = True, error
            self._changed.set()
            self._on_close()

    async def started(self) -> None:
        """Waits for the first item, so that work which fails before it can still get an error's status."""
        if not self._items and not self.closed:
            await self._changed.wait()
        if self._error and not self._items:
            raise self._error

    async def batches(self) -> AsyncIterator[list[T]]:
        """Each is all that has come since the last, so a reader that is behind catches up in one write."""
        while self._items or not self.closed:
            if self._items:
                batch, self._items = self._items, []
                yield batch
            else:
                self._changed.clear()
                await self._changed.wait()
        if self._error:
            raise self._error

    async def collect(self) -> list[T]:
        return [item async for batch in self.batches() for item in batch]
