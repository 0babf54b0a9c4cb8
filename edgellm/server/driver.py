"""The thread that runs a text model's steps for all of its requests. It wakes the event loop at most once a step."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from edgellm.generation.session import Session
from edgellm.server.channel import Channel
from edgellm.tasks.generate import Answer, Generation, Logprob, Stats
from edgellm.tasks.responses.structure import ToolCall

# A write to a client costs more than its token, and holds the GIL. So where many streams take quick steps, a write
# has several tokens. With one stream, or with slow steps, each goes out at once.
SECONDS_FOR_A_WRITE = 0.0005


class Delta(NamedTuple):
    """What one token added to an answer. Where the client does not stream, it is the whole answer."""

    choice: int
    text: str  # all that the model wrote, of which the next three are the parts
    content: str
    reasoning: str
    calls: Sequence[ToolCall]
    logprobs: Sequence[Logprob]
    cached_tokens: int
    reasoning_tokens: int  # so far
    result: Generation | None  # in the last of an answer


class Job:
    """The answers of one HTTP request."""

    def __init__(self, answers: Sequence[Answer], stream: bool, channel: Channel[Delta]) -> None:
        self.answers, self.stream, self.channel = answers, stream, channel
        self.started, self.unfinished = time.perf_counter(), len(answers)


class _Row:
    def __init__(self, job: Job, choice: int) -> None:
        self.job, self.choice, self.answer = job, choice, job.answers[choice]
        self.request, self.result = self.answer.request, self.answer.result
        self.calls = self.logprobs = self.reasoning_tokens = 0

    def read(self, news: list[tuple[Job, Delta | Exception]]) -> None:
        request, result, job = self.request, self.result, self.job
        while request.read < len(request.output) and not request.cancelled:
            request.read += 1
            piece = self.answer.accept(job.started)
            if piece.reasoning:
                self.reasoning_tokens = request.read
            if job.stream:
                news.append((job, self._delta(piece, piece.content, piece.reasoning)))
        if result.stop_reason and not (job.stream and request.read):
            news.append((job, self._delta(result.text, result.content or "", result.reasoning or "")))
        elif request.failed and not result.stop_reason:
            raise request.failure()

    def _delta(self, text: str, content: str, reasoning: str) -> Delta:
        result, stats = self.result, self.result.stats
        calls, self.calls = result.tool_calls[self.calls :], len(result.tool_calls)
        logprobs: Sequence[Logprob] = ()
        if result.logprobs:  # a closing stop token is not in the text
            end = len(result.logprobs) - (stats.stop_reason == "stop_token")
            logprobs, self.logprobs = result.logprobs[self.logprobs : end], end
        counts = stats.cached_tokens, self.reasoning_tokens
        return Delta(
            self.choice, text, content, reasoning, calls, logprobs, *counts, result if stats.stop_reason else None
        )


class Driver:
    def __init__(
        self, session: Session, on_answer: Callable[[Stats], None], on_fault: Callable[[Exception], Exception]
    ) -> None:
        """Both are called on the driver's thread. `on_fault` gives the error that the clients get."""
        self.session, self._on_answer, self._on_fault = session, on_answer, on_fault
        self._arrivals: SimpleQueue[Job | None] = SimpleQueue()
        self._rows: list[_Row] = []
        self._news: list[tuple[Job, Delta | Exception]] = []
        self._delivered = 0.0
        self._thread = threading.Thread(target=self._run, name="edgellm-driver", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        """Closing the job's channel cancels what is left of it."""
        self._arrivals.put(job)

    def stop(self) -> None:
        self._arrivals.put(None)
        self._thread.join()

    def _run(self) -> None:
        busy = False
        while self._admit(wait=not busy):
            busy = self._step()

    def _admit(self, wait: bool) -> bool:
        """False once it has been told to stop."""
        while wait or not self._arrivals.empty():
            if (job := self._arrivals.get()) is None:
                return False
            wait = False
            for choice, answer in enumerate(job.answers):
                self._rows.append(_Row(job, choice))
                self.session.submit(answer.request)
        return True

    def _step(self) -> bool:
        """Whether there is more to do. It takes a further step to free the slots of those that have ended."""
        news, scheduler, stepped = self._news, self.session.scheduler, True
        starting = [row for row in self._rows if not row.request.read]
        for row in self._rows:
            row.request.cancelled |= row.job.channel.closed
        try:
            self.session.step()
        except Exception as error:
            stepped = False
            self._fail(self._suspects(), error, news)
        for row in self._rows:
            try:
                if not row.request.cancelled:
                    row.read(news)
            except Exception as error:
                self._fail([row], error, news)
        if ended := [row for row in self._rows if row.request.cancelled or row.result.stats.stop_reason]:
            for row in ended:
                self._rows.remove(row)
                self._on_answer(row.result.stats)
        due = time.perf_counter() - self._delivered >= SECONDS_FOR_A_WRITE * (len(self._rows) - 1)
        if news and (due or ended or any(row.request.read for row in starting)):
            self._news, self._delivered = [], time.perf_counter()
            news[0][0].channel.loop.call_soon_threadsafe(_deliver, news)
        return bool(self._rows or (stepped and (scheduler.running or scheduler.waiting)))

    def _suspects(self) -> list[_Row]:
        """Those that a failed step is put down to: new prompts before running answers. The rest are computed again."""
        running = [row for row in self._rows if row.request in self.session.scheduler.running]
        return [row for row in running if not row.request.output] or running or self._rows

    def _fail(self, rows: Sequence[_Row], error: Exception, news: list[tuple[Job, Delta | Exception]]) -> None:
        error = self._on_fault(error)
        for row in rows:
            row.request.cancelled = True
            news.append((row.job, error))


def _deliver(news: list[tuple[Job, Delta | Exception]]) -> None:
    for job, item in news:
        if isinstance(item, Exception):
            job.channel.close(item)
        elif not job.channel.closed:
            job.channel.put(item)
            job.unfinished -= item.result is not None
            if not job.unfinished:
                job.channel.close()
