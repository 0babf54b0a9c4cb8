"""Queues the scheduler's steps on a `Machine`, GPU and CPU alike, and reads what they picked.

A decode step is two CUDA graphs, the forward pass and then sampling. Sampling leaves each row's token and position
where the next forward pass reads them, so a step can be queued before the host has seen the one before. A
grammar's mask does depend on that one, so only the forward pass is queued ahead, and the mask is computed as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgellm.generation.grammar import Grammar
from edgellm.generation.request import Request
from edgellm.generation.scheduler import MAX_PREFILLS
from edgellm.generation.speculation import ROUND_TOKENS, Speculator
from edgellm.generation.state import SlotState
from edgellm.generation.steps import Admit, Decode, Prefill, Step
from edgellm.generation.traits import Traits
from edgellm.ir import Module
from edgellm.ir.sizes import round_up
from edgellm.passes.adapters import tables_of
from edgellm.passes.short_prefill import SHORT_PREFILL
from edgellm.passes.specialise import SCORED_TOKENS, batch_bucket
from edgellm.runtime.machine import Cursor, Machine, Observer
from edgellm.runtime.sampling import Pick

PADDING = {"slot": -1, "tokens": 0, "past": 0, "count": 1, "length": 1}  # the inputs of a row that is no request's


class Launched(NamedTuple):
    step: Prefill | Decode
    events: Sequence[Any]  # its end comes last. A round of speculation has its start and its middle too


class Runner:
    """It runs text decoders. For another kind of model, a subclass changes `start`, `forward`, `sample` and `read`.

    Every method must be called inside `device.current()`.
    """

    prefill_program, head_program = "prefill", "head"

    def __init__(self, machine: Machine, traits: Traits, snapshot: dict[str, int]) -> None:
        self.machine, self.device, self.inputs, self.traits = machine, machine.device, machine.inputs, traits
        device, prefill, head = self.device, machine.programs[self.prefill_program], machine.programs[self.head_program]
        for name in PADDING.keys() - self.inputs.keys():  # the sampler needs them, even where no program does
            self.inputs[name] = device.allocate(4 * max(traits.slots, traits.chunk))
        self.cursor = Cursor(*(self.inputs[name] for name in Cursor._fields))
        self.vocabulary, self.row_bytes = head.outputs[0].dim(-1), prefill.outputs[0].type.nbytes({"tokens": 1})
        self.chunk_hidden = device.allocate(self.row_bytes * round_up(traits.chunk, min(SCORED_TOKENS, traits.chunk)))
        rows = max(traits.slots, self.scored_rows, ROUND_TOKENS if traits.drafts else 1)
        self.logits = device.allocate(4 * self.vocabulary * rows)
        self.sampler = machine.sampler(self.head_program, traits.slots)
        self.state = SlotState(machine, self.stateful_programs(), traits.slots, snapshot if traits.prefix_cache else {})
        self.speculator = None
        if traits.drafts:
            self.speculator = Speculator(machine, self.sampler, self.state, self.cursor, self.logits, traits)
        readers = (graph for graph in machine.programs.values() if graph.role in ("decoder", "logits_processor"))
        scalars = {v.name for graph in readers for v in graph.inputs if v.role == "input" and v.rank == 1}
        self._row_inputs = sorted(scalars - PADDING.keys() - {"kept"})
        timed = traits.drafts > 0
        self._events = cycle([[device.event(timed) for _ in range(1 + 2 * timed)] for _ in range(MAX_PREFILLS + 2)])
        self._chunk_events = cycle([device.event(), device.event()])
        self._held: Callable[[], None] | None = None  # the sampling of a step whose masks need the last one's tokens

    @property
    def scored_rows(self) -> int:
        """Of the logits that the program "head_rows" gives at a time."""
        return min(SCORED_TOKENS, self.traits.chunk) if "head_rows" in self.machine.programs else 1

    def launch(self, step: Step) -> Launched | None:
        """None for a step that picks no token, and so need not be waited for."""
        if speculator := self.speculator:
            speculator.prepare(step)
        if isinstance(step, Admit):
            self.state.admit(step)
            if step.upload:
                self._upload_adapter(step.request)
            self.start(step)
            if speculator:
                speculator.drafter.admit(step)
            return None
        if isinstance(step, Prefill):
            self._prefill(step)
            if not step.samples:
                return None
        events = next(self._events)
        if isinstance(step, Prefill):
            self.feed([step.request], [step.slot], [step.end - 1])
            self.device.replay(("head", 1), partial(self.head, 1))
            self._pick((step.request,), (step.slot,), events[-1])
        elif speculator and step.drafts:
            speculator.queue_round(step, events)
            self.device.record(events[-1])
        else:
            if not step.continues:
                self.feed(step.requests, step.slots, [len(request.tokens) - 1 for request in step.requests])
            self.decode(batch_bucket(len(step.requests), self.traits.slots)[0])
            if step.unread and any(request.grammar for request in step.requests):
                self._held = partial(self._pick, step.requests, step.slots, events[-1])
            else:
                self._pick(step.requests, step.slots, events[-1])
        return Launched(step, events)

    def resume(self) -> bool:
        """Once a step's tokens are in its requests, queues what the step behind it has held back for them, if any."""
        held, self._held = self._held, None
        if held:
            held()
        return held is not None

    def collect(self, launched: Launched) -> list[list[Pick]]:
        """Waits for a step, and gives each of its requests' tokens. Those of the steps before must be in them."""
        step, events = launched
        self.device.wait(events[-1])
        if isinstance(step, Prefill):
            return [self.read(step.request, step.slot)]
        results = list(map(self.read, step.requests, step.slots))
        if self.speculator and step.drafts:
            self.speculator.finish_round(step, list(map(len, results)), events)
        return results

    def reset(self) -> None:
        """Goes with `Scheduler.reset`."""
        self._held = None
        if self.speculator:
            self.speculator.reset()

    def stateful_programs(self) -> list[str]:
        """A second model moves its state itself."""
        apart = "draft" if self.traits.drafting.kind == "model" else None
        return [name for name, graph in self.machine.programs.items() if graph.role != apart]

    def start(self, step: Admit) -> None:
        """Follows the state's own admission."""
        request, first, masked = step.request, len(step.request.prompt), step.request.grammar is not None
        self.sampler.start(step.slot, request.sampling, request.prompt, request.tokens[first:], first, masked)

    def forward(self, rows: int) -> None:
        """From the cursor's tokens to the input "hidden". `rows` is a bucket's size."""
        self.machine.run(f"decode{batch_bucket(rows, self.traits.slots)[1]}", {"batch": rows}, self.inputs["hidden"])

    def head(self, rows: int) -> None:
        self.machine.run(f"{self.head_program}{batch_bucket(rows, self.traits.slots)[1]}", {"batch": rows}, self.logits)

    def sample(self, rows: int) -> None:
        self.sampler.sample(rows, self.logits, self.cursor)

    def read(self, request: Request, slot: int) -> list[Pick]:
        return self.sampler.read(slot, len(request.tokens))

    def feed(
        self, requests: Sequence[Request], slots: Sequence[int], positions: Sequence[int], length: int | None = None
    ) -> None:
        """Sets the inputs of a decode step, in which each request is fed its token at its position."""
        rows, _ = batch_bucket(len(requests), self.traits.slots)
        given = {
            "slot": slots,
            "tokens": [request.tokens[position] for request, position in zip(requests, positions, strict=True)],
            "past": positions,
            "count": [1] * len(requests),
            "length": [length or position + 1 for position in positions],
        }
        given |= {name: [request.row_input(name) for request in requests] for name in self._row_inputs}
        padded = {name: [*row, *[PADDING.get(name, row[0])] * (rows - len(row))] for name, row in given.items()}
        self.upload({name: np.array(row, np.int32) for name, row in padded.items()})

    def decode(self, rows: int) -> None:
        """From the cursor's tokens to `logits`."""

        def work() -> None:
            self.forward(rows)
            self.head(rows)

        self.device.replay(("decode", rows), work)

    def chunk_program(self, tokens: int) -> str:
        short = self.machine.programs.get(SHORT_PREFILL)
        return SHORT_PREFILL if short and tokens <= short.largest["tokens"] else self.prefill_program

    def run_chunk(self, step: Prefill, length: int, observe: Observer | None = None) -> None:
        """Leaves the chunk's hidden states in `chunk_hidden`. `length` is that of the whole text being fed."""
        request, tokens = step.request, step.request.tokens[step.start : step.end]
        arrays = request.conditioning.chunk_inputs(self.machine, step.start, step.padded)
        given = {"slot": step.slot, "past": step.start, "count": len(tokens), "length": length}
        given |= {name: request.row_input(name) for name in self._row_inputs}
        self.upload({name: np.array([value], np.int32) for name, value in given.items()})
        self.upload({"tokens": np.array(tokens + tokens[-1:] * (step.padded - len(tokens)), np.int32), **arrays})
        run = partial(self.machine.run, self.chunk_program(step.padded), {"tokens": step.padded}, self.chunk_hidden)
        if observe:
            run(observe)
        else:
            self.device.replay(("prefill", step.padded), run)

    def upload(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """To the inputs of those names. A model that has no such input does not need it."""
        for name, array in arrays.items():
            if name in self.inputs:
                self.device.upload(self.inputs[name], array)

    def _upload_adapter(self, request: Request) -> None:
        """Behind any step that still reads what the entry held."""
        assert request.adapter
        for table in tables_of(Module(self.machine.programs)):
            size = table.type.nbytes() // table.dim(0)
            address = self.inputs[table.name] + (request.entry - 1) * size
            if table.name in request.adapter.tables:
                self.device.upload(address, request.adapter.tables[table.name])
            else:
                self.device.zero(address, size)

    def _pick(self, requests: tuple[Request, ...], slots: tuple[int, ...], done: Any) -> None:
        """Queues the rest of a step without drafts, from its logits on."""
        grammars = {row: request.grammar for row, request in enumerate(requests) if request.grammar}
        self.sampler.mask(dict(zip(grammars, Grammar.next_masks(list(grammars.values())), strict=True)))
        rows, _ = batch_bucket(len(requests), self.traits.slots)
        self.device.replay(("sample", rows), partial(self.sample, rows))
        self.device.record(done)
        if self.speculator:
            self.speculator.drafter.follow_step(requests, slots)

    def _prefill(self, step: Prefill) -> None:
        request, event = step.request, next(self._chunk_events)
        self.device.wait(event)  # the host keeps one chunk ahead, so that it soon sees a new or a cancelled request
        if step.padded:
            self.run_chunk(step, len(request.tokens))
            last = self.chunk_hidden + (step.end - step.start - 1) * self.row_bytes
            self.device.copy(self.inputs["hidden"], last, self.row_bytes)
            if self.speculator:
                self.speculator.drafter.follow_prefill(step, step.start, step.padded, self.chunk_hidden)
        for position in () if step.padded else range(step.start, step.end):
            self.upload(request.conditioning.chunk_inputs(self.machine, position, 1))
            self.feed([request], [step.slot], [position], len(request.tokens))
            self.device.replay(("forward", 1), partial(self.forward, 1))
            if self.speculator:
                self.speculator.drafter.follow_prefill(step, position, 1, self.inputs["hidden"])
        for number in step.snapshots:
            self.state.take_snapshot(step.slot, number)
        self.device.record(event)
