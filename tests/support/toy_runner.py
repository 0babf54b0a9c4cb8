"""A runner with no model: its state is the tokens themselves, so the scheduler's every mistake changes an answer."""

import contextlib
import copy
import zlib
from collections import defaultdict
from types import SimpleNamespace

from edgellm.generation.drafting.costs import Costs
from edgellm.generation.drafting.drafter import Drafter
from edgellm.generation.drafting.policy import DraftPolicy
from edgellm.generation.runner import Launched
from edgellm.generation.steps import SHORTEST_PREFILL, Admit, Decode, Prefill
from edgellm.runtime.sampling import NOT_FINITE, Pick

POISON, PADDING = 999, -7  # a token whose state is NaN, and what padding and rejected drafts write


def next_token(text, traits):
    long = traits.rope_switch is not None and len(text) > traits.rope_switch
    return NOT_FINITE if POISON in text else zlib.crc32(repr((text, long)).encode()) % 50


def answer(prompt, count, traits, stop_tokens=()):
    """What a request gets alone."""
    text = list(prompt)
    while len(text) < len(prompt) + count and not (text[len(prompt) :] and text[-1] in stop_tokens):
        text.append(next_token(text, traits))
    return text[len(prompt) :]


class State:
    def __init__(self):
        self.cache, self.rings, self.recurrent, self.snapshots = {}, defaultdict(dict), [], {}


class ToyDrafter(Drafter):
    """Its acceptance changes with the text, so that the number of drafts does."""

    def __init__(self, on_host):
        self.on_host = on_host

    def acceptance(self, request):
        return (0.95, 0.95, 0.0, 0.5)[len(request.tokens) // 16 % 4]

    def propose(self, step, round):
        raise AssertionError("the toy makes up what a round keeps")


class ToyRunner:
    def __init__(self, traits):
        counts = sorted({1, min(3, traits.drafts), traits.drafts})
        shapes = [(rows, count) for rows in (1, 2, 4) for count in counts if rows * (count + 1) <= 8]
        drafter = ToyDrafter(on_host=traits.drafting.kind == "ngram")
        self.speculator = traits.drafts and SimpleNamespace(policy=DraftPolicy(drafter, shapes, Costs(draft=0.1)))
        self.traits, self.steps, self.slots = traits, [], [State() for _ in range(traits.slots)]
        self.machine = SimpleNamespace(close=lambda: None, device=SimpleNamespace(current=contextlib.nullcontext))
        self.drafted = 0  # in the last decode step
        self.rows, self.unread = [], 0  # each row's slot, next token and position, as the device keeps them

    def reset(self):
        self.unread = 0

    def resume(self):
        """It holds no step back."""

    def launch(self, step):
        self.steps.append(step)
        if isinstance(step, Admit):
            return self._admit(step)
        results = self._prefill(step) if isinstance(step, Prefill) else self._decode(step)
        self.unread += results is not None
        return results and Launched(step, results)

    def collect(self, launched):
        self.unread -= 1
        return launched.events

    def _admit(self, step):
        source, own = copy.deepcopy(self.slots[step.source]), self.slots[step.slot]
        if step.scrub:
            own.cache, own.rings = {}, defaultdict(dict)
        if step.resume:
            own.cache |= {position: entry for position, entry in source.cache.items() if position < step.resume}
            own.rings, own.snapshots = source.rings, {number: source.snapshots[number] for number in step.inherited}
        live = source.recurrent if step.snapshot is None else source.snapshots[step.snapshot]
        own.recurrent, self.rows = list(live) if step.resume else [], []

    def _prefill(self, step):
        assert not (self.unread and self.drafted)
        state, tokens, self.rows = self.slots[step.slot], step.request.tokens, []
        assert step.start + step.padded <= self.traits.context
        assert step.end - step.start <= (step.padded or SHORTEST_PREFILL - 1) <= self.traits.chunk
        if step.padded:
            self._feed(state, step.start, tokens[step.start : step.end], step.padded, len(tokens))
        for position in () if step.padded else range(step.start, step.end):
            self._feed(state, position, [tokens[position]], 1, len(tokens))
        self.drafted = 0
        state.snapshots |= {number: list(state.recurrent) for number in step.snapshots}
        if not step.samples:
            return None
        assert step.end > step.start or self.traits.recurrent  # only a snapshot has the hidden state
        self.rows = [(step.slot, self._pick(state, step.end), step.end)]
        return [[Pick(self.rows[0][1])]]

    def _decode(self, step: Decode):
        assert step.unread or not self.unread
        if not step.continues:
            self.rows = [
                (slot, r.tokens[-1], len(r.tokens) - 1) for slot, r in zip(step.slots, step.requests, strict=True)
            ]
        assert tuple(slot for slot, _, _ in self.rows) == step.slots
        assert not step.drafts or (step.continues and len(self.rows) * (step.drafts + 1) <= 8)
        if self.unread and (drafts := {step.drafts, self.drafted}) != {0}:
            assert len(drafts) == 1
            assert not self.speculator.policy.drafter.on_host
        assert not self.traits.lockstep or len({position for _, _, position in self.rows}) == 1
        results, self.drafted = [], step.drafts
        for row, (slot, token, first) in enumerate(self.rows):
            assert first + step.drafts < self.traits.context - 1
            state, picks, count = self.slots[slot], [], 1 + (first + token) % (step.drafts + 1)
            for n in range(count):
                self._feed(state, first + n, [token], step.drafts + 1 - n, first + 1)
                picks.append(Pick(token := self._pick(state, first + n + 1)))
            self.rows[row] = slot, token, first + count
            results.append(picks)
        return results

    def _feed(self, state, start, tokens, padded, length):
        long = self.traits.rope_switch is not None and length > self.traits.rope_switch
        for position, token in enumerate([*tokens, *[PADDING] * (padded - len(tokens))], start):
            state.cache[position] = token, long
            for capacity, _ in self.traits.rings:
                state.rings[capacity][position % capacity] = position, token
        for capacity, window in self.traits.rings if tokens else ():
            for position in range(max(0, start - window + 1), start):
                assert state.rings[capacity][position % capacity] == (position, state.cache[position][0])
        state.recurrent += tokens

    def _pick(self, state, length):
        """NaN anywhere in a cache spoils the result, as it does in plain layers."""
        text, longs = map(list, zip(*(state.cache[position] for position in range(length)), strict=True))
        assert not self.traits.recurrent or state.recurrent == text
        switch = self.traits.rope_switch
        assert set(longs) == {switch is not None and length > switch}
        poisoned = any(token == POISON for token, _ in state.cache.values())
        return NOT_FINITE if poisoned else next_token(text, self.traits)
