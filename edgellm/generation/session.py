"""A model on its device, shared by any number of threads and streams.

There is no background thread. A caller that needs a token runs the next step for every request, while other callers
wait for theirs. So an idle model does nothing, and Ctrl-C reaches the code that is working.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from edgellm.errors import EdgeLLMError
from edgellm.generation.request import Request
from edgellm.generation.runner import Launched, Runner
from edgellm.generation.scheduler import Scheduler
from edgellm.generation.scoring import score
from edgellm.generation.steps import Admit
from edgellm.runtime.machine import Machine, Observer

LOOKAHEAD = 16  # tokens that a stream may be ahead of its reader. It then pauses, and may lose its slot


class Session:
    def __init__(self, runner: Runner) -> None:
        self.runner, self.machine = runner, runner.machine
        self.scheduler = Scheduler(runner.traits, runner.speculator.policy if runner.speculator else None)
        self.closed = False
        self._arrivals: deque[Request] = deque()
        self._launched: deque[Launched] = deque()
        self._changed = threading.Condition()
        self._driver: int | None = None  # the thread that has the device and the scheduler
        self._urgent = 0  # threads that wait for the device itself, which they get before the next step
        self._calls: Counter[int] = Counter()  # in progress, by thread
        self._suspect = False  # a step did not end well
        self._free = weakref.finalize(self, _close, runner.machine, os.getpid())

    def generate(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Yields a request each time that its `read` moves on by one, and once more if it has failed.

        No lock is held in between. Closing the iterator cancels what is unfinished.
        """
        later, live = iter(requests), list[Request]()

        def has_news() -> bool:
            return any(request.finished or request.read < len(request.output) for request in live)

        try:
            while True:
                # Enough to keep every slot busy, and few enough that other callers get their turn.
                new = list(islice(later, len(self.scheduler.slots) + 1 - len(live)))
                live += new
                self._arrivals.extend(new)
                if not live:
                    return
                self._run_until(has_news)
                for request in live:
                    finished = request.finished  # read first, since another thread may be adding to the output
                    while request.read < len(request.output) and not request.cancelled:
                        request.read += 1
                        yield request
                    if finished and request.failed and not request.cancelled:
                        yield request
                    request.cancelled |= finished
                live = [request for request in live if not request.cancelled]
        finally:
            for request in live:
                request.cancelled = True

    def submit(self, request: Request) -> None:
        """For a caller that runs the steps itself, with `step`. It moves `read` on, and sets `cancelled` to give up."""
        self._arrivals.append(request)

    def step(self) -> None:
        """Runs every request on by one step, which may give none of them a token. It frees the slots of those over."""
        with self._driving(lambda: False), self._recovering():
            self._advance()

    def complete(self, requests: Sequence[Request]) -> None:
        """Runs them to their ends."""
        for _ in self.generate(requests):
            pass
        if failed := next((request for request in requests if request.failed), None):
            raise failed.failure()

    def logits(
        self, requests: Sequence[Request], stepwise: int = 0, observe: Observer | None = None, whole: bool = True
    ) -> list[NDArray[np.float32]]:
        """As `score`. Logits that are not finite are computed once more in clean slots, as the scheduler's are."""
        with self.borrowed(requests) as admitted:
            results = score(self.runner, admitted, stepwise, observe, whole)
            if not all(np.isfinite(logits.max(-1)).all() for logits in results):
                for step in admitted:
                    self.scheduler.slots[step.slot].clear()
                    self.scheduler.slots[step.slot].poisoned = True
                clean = [replace(step, scrub=True, encoded=False) for step in admitted]
                results = score(self.runner, clean, stepwise, None, whole)
        return results

    @contextmanager
    def borrowed(self, requests: Sequence[Request]) -> Iterator[list[Admit]]:
        """The idle device, and a slot for each request, for work outside the schedule. The caller launches them."""
        with self.exclusive(), self._recovering():
            while self._launched:
                self._collect()
            yield self.scheduler.borrow(requests)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """The device, between two steps. A step may still be queued on it, so its inputs and state must stay."""
        with self._changed:
            self._urgent += 1
        try:
            with self._driving(lambda: False, urgent=True):
                yield
        finally:
            with self._changed:
                self._urgent -= 1
                self._changed.notify_all()

    def discard_state(self) -> None:
        """For one who holds the device `exclusive`ly, and will write over the slots."""
        self._suspect = True

    @contextmanager
    def call(self) -> Iterator[bool]:
        """`close` waits for the block. It gives False if it came too late for that."""
        thread = threading.get_ident()
        with self._changed:
            self._calls[thread] += 1
        try:
            yield not self.closed
        finally:
            with self._changed:
                self._calls -= Counter([thread])
                self._changed.notify_all()

    def close(self) -> None:
        own = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._calls.keys() <= {own} and self._driver in (None, own))
            self.closed = True
            self._free()
            self._changed.notify_all()

    def _run_until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            with self._driving(ready) as driving:
                if driving:
                    with self._recovering():
                        self._advance()

    @contextmanager
    def _driving(self, ready: Callable[[], bool], urgent: bool = False) -> Iterator[bool]:
        """Waits for the device, or until another thread's steps have made the caller `ready`."""
        own, taken = threading.get_ident(), False
        try:
            with self._changed:
                if self._driver == own:  # from a signal handler, say
                    raise EdgeLLMError("The model was called from inside one of its own steps. Call it afterwards.")
                self._changed.wait_for(lambda: ready() or (self._driver is None and (urgent or not self._urgent)))
                if not ready():
                    if self.closed:
                        raise EdgeLLMError("The model has been closed.")
                    taken, self._driver = True, own
            if taken:
                with self.machine.device.current():
                    yield True
            else:
                yield False
        finally:
            if taken:
                with self._changed:
                    self._driver = None
                    self._changed.notify_all()

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """An error goes to the caller whose step it was. The other requests start again from their tokens."""
        if self._suspect:
            self._launched.clear()
            self.runner.reset()
            self.scheduler.reset()
        self._suspect = True
        yield
        self._suspect = False

    def _advance(self) -> None:
        """Reads one step, with the next already queued where it can be, so that the GPU never waits for the host."""
        while self._arrivals:
            self.scheduler.add(self._arrivals[0])
            self._arrivals.popleft()
        if not self._launched:
            self._launched.extend(filter(None, map(self.runner.launch, self.scheduler.schedule())))
        if len(self._launched) == 1:
            self._follow()
        masked = bool(self._launched) and self._collect()
        # The callers take their time over these tokens, so the GPU is first given more to do: if grammars' masks have
        # used up much of the running step's time, or if a step had to wait for the tokens.
        if masked or (self.scheduler.policy and not self._launched):
            self._follow()

    def _follow(self) -> None:
        if step := self.scheduler.follow(self._launched[-1].step if self._launched else None):
            self._launched.extend(filter(None, [self.runner.launch(step)]))

    def _collect(self) -> bool:
        """Whether the next step was waiting for these tokens, to compute its masks."""
        launched = self._launched.popleft()
        self.scheduler.complete(launched.step, self.runner.collect(launched))
        return self.runner.resume()


def _close(machine: Machine, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use its parent's CUDA context, even to free it
        machine.close()
