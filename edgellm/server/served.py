"""A model behind the server: its name, its queue, its threads and its health."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from edgellm.api.model import Model
from edgellm.errors import DeviceError, EdgeLLMError
from edgellm.generation.session import Session
from edgellm.server.channel import Channel
from edgellm.server.driver import Driver
from edgellm.server.errors import ApiError, api_error, bad_field, is_refusal
from edgellm.server.metrics import Metrics
from edgellm.server.token_bytes import TokenBytes

T = TypeVar("T")
log = logging.getLogger("edgellm")

# By the kind of the manifest's task. Any other generates text.
TASKS = {"embed": "embed", "rerank": "rerank", "transcribe": "transcribe", "speech": "speak"}
PREPARING_THREADS = 4  # of a text model, for templates, tokens, grammars and images


class Served:
    def __init__(self, name: str, model: Model, max_queue: int, metrics: Metrics) -> None:
        self.name, self.model, self.max_queue, self.created = name, model, max_queue, int(time.time())
        self.adapters = model.adapters  # which clients name as they do models
        self.task = TASKS.get(model.manifest.task.get("kind", ""), "generate")
        self.session, self.lost, self.accepted = model.start(), False, 0
        # An encoder's calls take turns, each with the whole batch.
        self.slots = len(self.session.scheduler.slots) if isinstance(self.session, Session) else 1
        self._warm_tokenizer()
        self.token_bytes = TokenBytes(model.tokenizer)
        with self._device():
            self._probed = self.session.machine.device.allocate(4)
        generates = self.task == "generate"
        self._threads = ThreadPoolExecutor(PREPARING_THREADS if generates else self.slots, "edgellm-worker")
        self.driver = Driver(self.session, partial(metrics.count_answer, name), self._fault) if generates else None
        metrics.slots.labels(name).set(self.slots)
        metrics.slots_in_use.labels(name).set_function(self._slots_in_use)
        metrics.waiting.labels(name).set_function(lambda: max(self.accepted - self._slots_in_use(), 0))

    def admit(self, count: int = 1) -> Channel[Any]:
        """Takes `count` places, in slots or in the queue, until the channel closes."""
        if self.lost:
            raise self.lost_error()
        if count > (places := self.slots + self.max_queue):
            raise bad_field("n", f"The request asks for {count} answers, and the slots and the queue hold {places}.")
        if self.accepted + count > places:
            message = f"The queue of {self.name} is full. Try again later, or raise --max-queue."
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.accepted += count

        def release() -> None:
            self.accepted -= count

        return Channel(release)

    async def call(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    async def call_or_fail(self, work: Callable[[], T]) -> T:
        """As `call`, for work on the device, whose failure may mean that the GPU is lost."""

        def run() -> T:
            try:
                return work()
            except Exception as error:
                raise self._fault(error) from None

        return await self.call(run)

    def produce(self, items: Generator[T, None, None], channel: Channel[T]) -> None:
        """Runs the generator on one of the model's threads, to its end or until the channel closes."""

        def run() -> None:
            failure = None
            try:
                with closing(items):
                    while not channel.closed and (item := next(items, None)) is not None:
                        channel.loop.call_soon_threadsafe(channel.put, item)
            except Exception as error:
                failure = self._fault(error)
            channel.loop.call_soon_threadsafe(channel.close, failure)

        self._threads.submit(run)

    def probe(self) -> None:
        """A copy from the device. After a fault that CUDA cannot recover from, every call fails."""
        try:
            with self._device():
                self.session.machine.device.download(self._probed, (1,), np.dtype(np.int32))
        except DeviceError as error:
            if not self.lost:
                log.error("%s has lost its GPU: %s Restart the server.", self.name, error)
            self.lost = True

    def lost_error(self) -> ApiError:
        return ApiError(503, "The GPU has failed. Restart the server.", code="device_lost")

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        if self.driver:
            self.driver.stop()
        with suppress(DeviceError) if self.lost else nullcontext():
            self.model.close()

    def _warm_tokenizer(self) -> None:
        if self.model.tokenizer is None:
            log.warning("%s came with no tokenizer. It takes only token ids, and gives no text.", self.name)
            return
        self.model.tokenizer.encode("a")  # the first use changes its settings, which threads must not do at once
        # The first grammar indexes the vocabulary, and holds the GIL for seconds. A model may take none.
        with suppress(EdgeLLMError):
            self.model.prepare(["a"], 1, raw=True, regex="a")

    def _fault(self, error: Exception) -> ApiError:
        if not self.lost and not isinstance(error, ApiError) and not is_refusal(error):
            self.probe()
        return self.lost_error() if self.lost else api_error(error)

    @contextmanager
    def _device(self) -> Iterator[None]:
        """Between two steps, or two calls of an encoder."""
        session = self.session
        with session.call(), session.exclusive() if isinstance(session, Session) else session.machine.device.current():
            yield

    def _slots_in_use(self) -> int:
        return len(self.session.scheduler.running) if self.driver else min(self.accepted, self.slots)
