"""Repeats a canary's trials on the programs that a model will run, and refuses those that differ."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgellm.base.progress import tell
from edgellm.canary.trials import (
    LAYER_SCALE,
    RESULT,
    SWITCH,
    Check,
    Rows,
    Run,
    Trial,
    error,
    input_scale,
    noise_source,
    parse,
    sampled,
)
from edgellm.errors import DeviceError
from edgellm.ir import Graph, Node, Value
from edgellm.runtime.gpu.machine import GpuMachine

_Program = tuple[Graph, dict[str, int]]  # and its sizes


class Outcome(NamedTuple):
    program: str
    layer: str
    error: float
    limit: float
    steps: Sequence[Node]  # the engines and kernels that made the result

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


def check_once(machine: GpuMachine, canary: bytes, platform: str) -> None:
    """The cache remembers a pass by these very engines and kernels on `platform`: a GPU, driver and TensorRT."""
    artifacts, target = machine.device.artifacts, machine.device.target
    key = hashlib.sha256(canary + repr((platform, target, sorted(artifacts.given))).encode()).hexdigest()[:16]
    if not artifacts.find(key, "canary"):
        tell("Checking the engines and kernels")
        outcomes = compare(machine, canary)
        if not all(outcome.passed for outcome in outcomes):
            raise DeviceError(f"On {platform}, {_fault(outcomes)} {SWITCH}=0 loads the model all the same.")
        artifacts.remember(key, "canary", b"passed")


def compare(machine: GpuMachine, canary: bytes) -> list[Outcome]:
    """It leaves the machine's state and inputs at zero."""
    with ExitStack() as owner:
        player = _Player(machine, owner)
        outcomes = [outcome for trial in parse(canary) for outcome in player.play(trial)]
        player.clear()
    return outcomes


class _Player:
    def __init__(self, machine: GpuMachine, owner: ExitStack) -> None:
        self.machine, self.device, self.noise = machine, machine.device, noise_source()
        results = (graph.outputs[0].type.nbytes(graph.largest) for graph in machine.programs.values())
        self.result = self.device.allocate(max(results), owner)

    def play(self, trial: Trial) -> Iterator[Outcome]:
        """Each form of each run, behind the usual form of the runs before it."""
        forms = [self._forms(run) for run in trial]
        for number, programs in enumerate(forms):
            for program in programs[number + 1 < len(forms) :]:
                chain = [*(usual for usual, *_ in forms[:number]), program]
                low_bit = any(_is_low_bit(node) for graph, _ in chain for node in graph.nodes)
                self.clear()
                for n, (graph, sizes) in enumerate(chain):
                    yield from self._run(trial[n], n, graph, sizes, low_bit)

    def clear(self) -> None:
        for name, size in self.machine.plan.buffers.items():
            if name not in self.machine.plan.weights:
                self.device.zero(self.machine.inputs[name], size)

    def _forms(self, run: Run) -> list[_Program]:
        """The program itself, and those for a short prompt, a full chunk and each size of batch."""
        named = re.compile(rf"{run.program}_(\d+|batch|rows|short)")
        own, others = self.machine.programs[run.program], self.machine.programs.values()
        forms = [(own, run.sizes), *((g, g.largest | run.sizes) for g in others if named.fullmatch(g.name))]
        return forms + [(own, own.largest)] * any("full" in node.attrs for node in own.nodes)

    def _run(self, run: Run, number: int, graph: Graph, sizes: dict[str, int], low_bit: bool) -> Iterator[Outcome]:
        place = {node: n for n, node in enumerate(graph.nodes)}
        ends = [max((place[value.node] + 1 for value in layer if value.producer), default=0) for layer in graph.layers]
        ends = np.maximum.accumulate([0, *ends]).tolist()
        parts = {n: graph.nodes[ends[n] : ends[n + 1]] for n in range(len(graph.layers))}
        parts[RESULT] = graph.nodes[ends[-1] :]
        found, homes = defaultdict[int, list[Rows]](list), self.machine.plan.layouts[graph.name].homes
        address = self.machine.executor.locator(graph.name, self.machine.inputs, self.result)

        def read(check: Check) -> Rows:
            """A longer chunk has the trial's tokens first. A larger batch has its sequence last."""
            value = (graph.outputs if check.layer == RESULT else graph.layers[check.layer])[check.output]
            shape = check.shape if homes[value].is_state else value.type.concrete(sizes)  # slot 0 comes first
            whole, longer = self.device.download(address(value), shape, value.dtype.numpy), "tokens" in sizes
            return sampled(whole[tuple(slice(n) if longer else slice(-n, None) for n in check.shape)])

        def steps(seed: int) -> Iterator[Node]:
            for layer, nodes in parts.items():
                yield from nodes
                for n in (n for n, check in enumerate(run.checks) if check.layer == layer):
                    found[n].append(read(run.checks[n]))
                for output, shape in enumerate(run.replaced[layer] if layer != RESULT else ()):
                    if shape:
                        value = graph.layers[layer][output]
                        self._upload(address(value), self.noise(seed, tuple(shape), LAYER_SCALE), value, sizes)

        for step, integers in enumerate(run.steps):
            self._feed(graph, sizes, run, integers, number + step)
            self.machine.executor.run(graph.name, sizes, self.machine.inputs, self.result, only=steps(number + step))
        for n, check in enumerate(run.checks):
            difference = error(np.concatenate(found[n]), check.expected, check.routed)
            made_by = [node for node in parts[check.layer] if node.op in ("engine", "kernel")]
            yield Outcome(graph.name, check.name, difference, check.low_bit_limit if low_bit else check.limit, made_by)

    def _feed(self, graph: Graph, sizes: dict[str, int], run: Run, integers: dict[str, Any], seed: int) -> None:
        """The last row of a batch takes slot 0, which has the trial's state."""
        recorded = {value.name: value.type.concrete(run.sizes) for value in self.machine.programs[run.program].inputs}
        for value in graph.inputs:
            address, scale = self.machine.inputs[value.name], input_scale(value)
            if value.name == "slot":
                self.device.upload(address, np.arange(value.type.concrete(sizes)[0], dtype=np.int32)[::-1])
            elif value.name in integers:
                self._upload(address, np.array(integers[value.name]), value, sizes)
            elif scale and value.is_state:
                one_slot = self.noise(0, (1, *recorded[value.name][1:]), scale)
                self.device.upload(address, one_slot.astype(value.dtype.numpy))
            elif scale:
                self._upload(address, self.noise(seed, recorded[value.name], scale), value, sizes)

    def _upload(self, address: int, array: NDArray[Any], value: Value, sizes: dict[str, int]) -> None:
        """Repeated, to fill a longer chunk or a larger batch."""
        more = [(0, size - given) for size, given in zip(value.type.concrete(sizes), array.shape, strict=True)]
        self.device.upload(address, np.pad(array, more, "wrap").astype(value.dtype.numpy))


def _is_low_bit(step: Node) -> bool:
    return step.op == "engine" and any(node.op == "quantized_linear" for node in step.attrs["graph"].nodes)


def _code(step: Node) -> object:
    return step.attrs["launch"].kernel if step.op == "kernel" else step.attrs["graph"]


def _fault(outcomes: Sequence[Outcome]) -> str:
    """The engines and kernels that gave a right result elsewhere are not suspected."""
    cleared = {_code(step) for outcome in outcomes if outcome.passed for step in outcome.steps}
    first = next(outcome for outcome in outcomes if not outcome.passed)
    suspects = [step for step in first.steps if _code(step) not in cleared] or first.steps
    kernels = dict.fromkeys(str(step.attrs["launch"]) for step in suspects if step.op == "kernel")
    causes, ways = [], []
    if engines := [step for step in suspects if step.op == "engine"]:
        causes.append(f"TensorRT's engine for {engines[0].module or 'the model'}")
        ways.append(
            'activations="float" (--activations float), which leaves low-bit GEMMs to our kernels'
            if any(map(_is_low_bit, engines))
            else 'another dtype, or with kernels="auto" and a prefill_chunk of 64, which leave TensorRT the least to do'
        )
    if kernels:
        causes.append(f"our kernel {' or '.join(kernels)}")
        ways.append('kernels="none" (--kernels none), which uses TensorRT\'s layers alone')
    return (
        f"{first.layer} in the program {first.program} differs from the reference that the export stored: its error "
        f"is {first.error:.1e}, and the limit is {first.limit:.1e}. The likely cause is {', or '.join(causes)}. "
        f"Export with {'; or with '.join(ways)}."
    )
