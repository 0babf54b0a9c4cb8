"""Decides what runs next. It is plain Python, and knows no device.

A request has tokens, and its slot has computed some of them. One that lacks only the last is a row of the next decode
step. The others share a budget of one prefill chunk, so a long prompt never stalls a stream for more than that.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import count

from edgellm.errors import EdgeLLMError
from edgellm.generation.adapters import Entries
from edgellm.generation.drafting.policy import DraftPolicy
from edgellm.generation.prefixes import place
from edgellm.generation.request import Request
from edgellm.generation.slots import Slot
from edgellm.generation.steps import Admit, Decode, Prefill, Step, fit_blocks
from edgellm.generation.traits import Traits
from edgellm.ir.sizes import ceil_div
from edgellm.runtime.sampling import NOT_FINITE, Pick

MAX_PREFILLS = 4  # in one budget, since a short prefill takes nearly as long as one of a quarter chunk


class Scheduler:
    def __init__(self, traits: Traits, policy: DraftPolicy | None = None) -> None:
        self.policy, self._last_drafts = policy, 0
        self.traits, self.slots = traits, [Slot(index) for index in range(traits.slots)]
        self.entries = Entries(traits.adapters)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Slot] = {}  # oldest first
        self._prefilling: dict[Request, dict[int, int]] = {}  # with the snapshots that each has yet to take
        self._last_rows: tuple[Request, ...] = ()  # those whose next tokens are on the device
        self._clock, self._turns = count(1), count()

    def add(self, request: Request) -> None:
        request.reuse &= self.traits.prefix_cache
        if request not in self.waiting:
            self.waiting.append(request)

    def schedule(self) -> list[Step]:
        """The next steps, in order. Every earlier step that picks tokens must have been `complete`d."""
        for request, slot in list(self.running.items()):
            if request.over:
                self._release(request)
            elif slot.poisoned or slot.namespace != self._namespace(request):
                self._preempt(request, first=True)
        self.waiting = deque(request for request in self.waiting if not request.over)
        to_prefill = next(iter(self._prefilling), None) or self._admissible()
        rows = self._decode_rows(to_prefill and to_prefill.group)
        # A round starts from what a step of the same rows left, and must be read before any other kind of step.
        drafts = self._drafts(self.policy, rows, 0) if self.policy and not to_prefill else 0
        steps: list[Step] = [self._decode(rows, 0, drafts)] if rows else []
        budget = self.traits.chunk if to_prefill else 0
        while budget > 0 and (next_up := self._next_prefill(steps)):
            step = self._prefill(next_up, budget)
            if step is None:
                break
            steps.append(step)
            budget -= max(step.end - step.start, ceil_div(self.traits.chunk, MAX_PREFILLS))
        return steps

    def follow(self, step: Prefill | Decode | None) -> Decode | None:
        """The decode step to queue behind `step` before its tokens are known, if nothing else needs doing.

        With None, it is the one to queue now that the last step has been read.
        """
        rows, most = self._last_rows, 1 + step.drafts if isinstance(step, Decode) else int(step is not None)
        if not rows or self._prefilling or self._admissible():
            return None
        for request, slot in self.running.items():
            if request.over or slot.poisoned or request.paused == (request in rows):
                return None
        for request in rows:
            if request.generated + most >= request.limit:
                return None
            if self.running[request].namespace != self._namespace(request, most):
                return None
        if not self.policy:
            return self._decode(rows, most, 0)
        drafts = self._drafts(self.policy, rows, most)
        if most and (drafts != most - 1 or (drafts and self.policy.needs_host(rows))):
            return None  # the host needs the tokens first
        return self._decode(rows, most, drafts)

    def complete(self, step: Prefill | Decode, results: Sequence[Sequence[Pick]]) -> None:
        """`results` has the tokens that the step gave each of its requests."""
        if self.policy and isinstance(step, Decode):
            self.policy.count_step(step.drafts)
        for request, picks in zip(step.requests if isinstance(step, Decode) else [step.request], results, strict=True):
            slot = self.running[request]
            for pick in picks:
                if pick.token == NOT_FINITE and not slot.poisoned:
                    self._poison(request, slot)
                if isinstance(step, Decode):
                    slot.keys.append(request.keys[-1])
                request.append(pick, valid=not slot.poisoned)

    def borrow(self, requests: Sequence[Request]) -> list[Admit]:
        """Empty slots for work outside the schedule, which must end before the next step. The newest give way."""
        if not self._has_room(requests):
            raise EdgeLLMError("These texts need more slots than max_batch, or more adapters than max_adapters.")
        for request in [request for request in self.running if request.over]:
            self._release(request)
        while not self._has_room([*self.running, *requests]):
            self._preempt(next(reversed(self.running)), first=True)
        steps = [self._admit(request, resume=False) for request in requests]
        for request in requests:
            self._release(request)
        return steps

    def reset(self) -> None:
        """After a fault or an interrupt, which may have left any step half done. Requests are computed again."""
        requests = dict.fromkeys([*self.running, *self.waiting])
        self.slots = [Slot(slot.index, poisoned=slot.poisoned) for slot in self.slots]
        self.running, self._prefilling, self._last_rows = {}, {}, ()
        self.entries = Entries(self.traits.adapters)
        for request in requests:
            request.rewind(self.traits.resumable)
        self.waiting = deque(requests)

    def _namespace(self, request: Request, more: int = 0) -> Hashable:
        """As it will be after `more` tokens."""
        switch, adapter = self.traits.rope_switch, request.adapter and request.adapter.key
        return request.conditioning.namespace, adapter, switch is not None and len(request.tokens) + more > switch

    def _decode_rows(self, held: object) -> tuple[Request, ...]:
        """The group `held` waits, if there is one."""
        rows = [
            r for r in self.running if r not in self._prefilling and not r.paused and not (held and r.group is held)
        ]
        if self.traits.lockstep and rows:  # those furthest behind catch up, and every fourth step is the longest idle's
            behind = next(self._turns) % 4
            leader = min(rows, key=lambda r: len(r.tokens) if behind else self.running[r].last_used)
            rows = [request for request in rows if len(request.tokens) == len(leader.tokens)]
        return tuple(rows)

    def _drafts(self, policy: DraftPolicy, rows: tuple[Request, ...], unread: int) -> int:
        """No draft passes the context's end, or longrope's switch. Rows in lockstep would keep different numbers."""
        traits, switch = self.traits, self.traits.rope_switch or 0
        if not (traits.drafts and rows and rows == self._last_rows) or (traits.lockstep and len(rows) > 1):
            return 0
        last = traits.context - 1
        room = min((min(switch, last) if len(r.tokens) <= switch else last) - len(r.tokens) for r in rows)
        return policy.choose(rows, unread, room - unread, self._last_drafts)

    def _decode(self, rows: tuple[Request, ...], unread: int, drafts: int) -> Decode:
        """`unread` is the most tokens that the step before it may yet give."""
        continues, self._last_rows, self._last_drafts, now = rows == self._last_rows, rows, drafts, next(self._clock)
        for request in rows:
            slot = self.running[request]
            slot.last_used, slot.written = now, max(slot.written, len(request.tokens) + unread + drafts)
        return Decode(rows, tuple(self.running[request].index for request in rows), continues, unread > 0, drafts)

    def _admissible(self) -> Request | None:
        """The first that waits, if there is room for it once the streams that nobody is reading give way."""
        first = next((request for request in self.waiting if not request.over and not request.paused), None)
        return first if first and self._has_room([first, *(r for r in self.running if not r.paused)]) else None

    def _has_room(self, requests: Sequence[Request]) -> bool:
        """Whether all can run at once: each needs a slot, and each of their adapters an entry."""
        return len(requests) <= len(self.slots) and self.entries.has_room(request.adapter for request in requests)

    def _next_prefill(self, steps: list[Step]) -> Request | None:
        """One at a time, so that each can reuse all that those before it have computed."""
        if not self._prefilling and (request := self._admissible()):
            while not self._has_room([request, *self.running]):
                full = len(self.running) == len(self.slots)
                if (idle := next((r for r in self.running if r.paused and (full or r.adapter)), None)) is None:
                    return None  # its reader has just come back
                self._preempt(idle, first=False)
            steps.append(self._admit(request))
            self.waiting.remove(request)
        return next(iter(self._prefilling), None)

    def _admit(self, request: Request, resume: bool = True) -> Admit:
        taken, namespace = set(self.running.values()), self._namespace(request)
        free = [slot for slot in self.slots if slot not in taken]
        slot, (source, _, start, snapshot), branch = place(request, namespace, self.slots, free, self.traits)
        start = start if resume else 0
        scrub, stable = slot.poisoned or request.retried, request.stable or len(request.prompt)
        encoded = request.reuse and slot.namespace == namespace and not scrub
        inherited = {number: length for number, length in source.snapshots.items() if length <= start}
        written = source.written if start else 0
        slot.keys, slot.namespace, slot.snapshots, slot.written = request.keys[:start], namespace, inherited, written
        slot.stable, slot.last_used, slot.poisoned = stable, next(self._clock), False
        self.running[request], self._last_rows = slot, ()
        slot.branch = branch or source.branch
        points = [point for point in (stable, branch) if point and start < point <= stable]
        self._prefilling[request] = slot.plan_snapshots(points) if request.reuse and self.traits.recurrent else {}
        if request.cached_tokens is None:
            request.cached_tokens, request.cached_source = start, encoded
        request.entry, upload = self.entries.take(request.adapter, (other.adapter for other in self.running))
        return Admit(request, slot.index, source.index, start, snapshot, tuple(inherited), encoded, scrub, upload)

    def _prefill(self, request: Request, budget: int) -> Prefill | None:
        """None if it would have to be cut to fit what others have left of the budget."""
        traits, slot, points = self.traits, self.running[request], self._prefilling[request]
        start, goal = len(slot.keys), min([len(request.tokens), *points.values()])
        blocks = request.conditioning.blocks
        length, padded = fit_blocks(blocks, start, goal - start, traits.chunk, traits.context, traits.stepwise)
        if length > budget:
            return None
        end = start + length
        slot.keys.extend(request.keys[start:end])
        slot.written = max(slot.written, start + (padded or length))
        taken = tuple(number for number, point in points.items() if point == end)
        slot.snapshots |= {number: points.pop(number) for number in taken}
        if samples := end == len(request.tokens):
            del self._prefilling[request]
        self._last_rows = (request,) if samples else ()
        return Prefill(request, slot.index, start, end, padded, taken, samples)

    def _poison(self, request: Request, slot: Slot) -> None:
        """The NaN may be a rejected draft's, or one that an earlier request left unread. So each gets a clean retry."""
        if not request.over:
            request.failed = request.finished = request.retried
            request.retried, request.reuse, request.speculate = True, False, 0
        slot.poisoned = True

    def _preempt(self, request: Request, first: bool) -> None:
        """Its state stays in the slot as a prefix, for as long as no other request needs the room."""
        (self.waiting.appendleft if first else self.waiting.append)(request)
        self._release(request)
        request.rewind(self.traits.resumable)

    def _release(self, request: Request) -> None:
        slot = self.running.pop(request)
        self._prefilling.pop(request, None)
        if request in self._last_rows:
            self._last_rows = ()
        if slot.poisoned or not request.reuse:
            slot.clear()
