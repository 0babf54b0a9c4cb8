"""Runs a canary's trials on the reference, which gives their results and their limits."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from edgellm.canary.reference import Rounding, evaluate
from edgellm.canary.runs import calls_of, chains_of, is_routed, takes_noise, trial_of
from edgellm.canary.trials import (
    LAYER_SCALE,
    RESULT,
    Check,
    Rows,
    Trial,
    error,
    input_scale,
    noise_source,
    sampled,
    serialize,
)
from edgellm.errors import first_line
from edgellm.ir import DType, Graph, Module, Node, Value
from edgellm.ir.graph import ancestors
from edgellm.ir.ops import state_of
from edgellm.ops.fusion import unshaped
from edgellm.runtime.cpu.interpreter import run as run_graph

# A limit is this many times the error that rounding gives the reference itself, and no less than the floor.
MARGIN, LOW_BIT_MARGIN = 4, 2
FLOAT32_FLOOR, FLOORS = 1e-4, {DType.F16: 2**-10, DType.BF16: 2**-7}
FP8_CACHE_FLOOR = 2e-2  # for codes that round the other way

_Key = tuple[int, int, int]  # of a run, a layer and an output


def record(module: Module, drafts: int, weights_file: Path) -> bytes:
    weights, trials = load_file(weights_file), []  # it maps the file
    for programs in chains_of(module, drafts):
        try:
            with torch.no_grad():
                trials.append(_Recorder(programs, weights).trial())
        except (RuntimeError, IndexError) as cause:
            message = "The canary will not check the program %s, since the reference refused its seeded inputs (%s)."
            logging.getLogger("edgellm").warning(message, programs[-1].name, first_line(cause))
    return serialize(trials)


class _Recorder:
    def __init__(self, programs: Sequence[Graph], weights: Mapping[str, Tensor]) -> None:
        self.programs, self.weights, self.noise = programs, weights, noise_source()
        self.calls = list(map(calls_of, programs))
        groups = [call.attrs["graph"] for call in self.calls[0]]
        self.checked = set(map(groups.index, groups))
        self.runs = trial_of(programs)
        self.needed = {
            node for graph, calls in zip(programs, self.calls, strict=True) for node in self._needed_in(graph, calls)
        }
        layers = {n for calls in self.calls for n, call in enumerate(calls) if call in self.needed}
        self.needed |= {calls[n] for calls in self.calls for n in layers}

    def trial(self) -> Trial:
        nodes = [node for graph in Module({"": self.programs[0]}).walk() for node in graph.nodes]
        exact = self._results(Rounding.NONE)
        epsilon = max((FLOORS.get(value.dtype, 0) for node in nodes for value in node.outputs), default=0)
        rounded = self._results(Rounding.RESULTS) if epsilon else exact
        low_bit = epsilon and any(node.attrs.get("quantize_inputs") for node in nodes)
        coarse = self._results(Rounding.LOW_BIT_INPUTS) if low_bit else rounded
        floor = FP8_CACHE_FLOOR if any(node.op == "quantize_fp8" for node in nodes) else max(epsilon, FLOAT32_FLOOR)
        for key, expected in exact.items():
            number, layer, output = key
            run, graph, call = self.runs[number], self.programs[number], layer != RESULT and self.calls[number][layer]
            shape = (call or graph).outputs[output].type.concrete(run.sizes)
            routed = bool(call and is_routed(call))
            limit = max(floor, MARGIN * error(rounded[key], expected, routed))
            wider = max(limit, LOW_BIT_MARGIN * error(coarse[key], expected, routed))
            if math.isfinite(wider):  # or else the noise overflows the model's type
                name = call.module if call else "the result"
                run.checks.append(Check(layer, output, name, list(shape), routed, limit, wider, expected))
        return self.runs

    def _needed_in(self, graph: Graph, calls: Sequence[Node]) -> list[Node]:
        """The nodes that the checks depend on."""
        noise = [value for call in calls for value in call.outputs if takes_noise(value)]
        own = [value for n, value in enumerate(graph.outputs) if value.op != "call" or not (n or state_of(value))]
        return [
            *(calls[n] for n in self.checked),
            *ancestors([*own, *(v for n in self.checked for v in calls[n].inputs)], noise),
        ]

    def _results(self, rounding: Rounding) -> dict[_Key, Rows]:
        state, results = dict[str, Tensor](), defaultdict[_Key, list[Rows]](list)
        for number, run in enumerate(self.runs):
            for step in range(len(run.steps)):
                for (layer, output), result in self._step(rounding, number, step, state).items():
                    results[number, layer, output].append(sampled(result.numpy()))
        return {key: np.concatenate(rows) for key, rows in results.items()}

    def _step(self, rounding: Rounding, number: int, step: int, state: dict[str, Tensor]) -> dict[tuple[int, int], Any]:
        graph, run, results = self.programs[number], self.runs[number], {}
        layers, seed = {call: n for n, call in enumerate(self.calls[number])}, number + step

        def node_results(node: Node, operands: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
            found = list(
                evaluate(rounding, node, operands, sizes) if node in self.needed else [None] * len(node.outputs)
            )
            for output, shape in enumerate(run.replaced[layers[node]] if node in layers else ()):
                if layers[node] in self.checked and (shape or _is_cross(node.outputs[output])):
                    results[layers[node], output] = found[output]
                if shape:
                    found[output] = torch.from_numpy(self.noise(seed, tuple(shape), LAYER_SCALE))
            return found

        def given(value: Value) -> Tensor:
            shape = value.type.concrete(run.sizes)
            if value.role == "weight":
                return self.weights[value.name]
            if value.name in state:
                return state[value.name]
            if scale := input_scale(value):
                return torch.from_numpy(self.noise(0 if value.is_state else seed, shape, scale))
            if value.is_state:  # numpy's zeros take no memory until they are written
                return torch.from_numpy(np.zeros(shape, np.float32 if value.dtype.is_float else value.dtype.numpy))
            return torch.from_numpy(np.array(run.steps[step][value.name], value.dtype.numpy))

        outputs = run_graph(graph, list(map(given, graph.inputs)), run.sizes, step=node_results)
        for value, result in zip(graph.outputs, outputs, strict=True):
            if (home := state_of(value)) and result is not None:
                state[home.name] = result
        if (first := graph.outputs[0]).dtype.is_float and not state_of(first) and unshaped(first).op != "call":
            results[RESULT, 0] = outputs[0]
        return results


def _is_cross(value: Value) -> bool:
    return (home := state_of(value)) is not None and home.kind == "cross" and home.dtype.is_float
