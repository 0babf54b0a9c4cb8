"""Chooses a model's trials, and runs them on the reference."""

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
from edgellm.canary.trials import (
    LAYER_SCALE,
    RESULT,
    Check,
    Rows,
    Run,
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
from edgellm.ir.serialize import from_json, to_json
from edgellm.ops.fusion import unshaped
from edgellm.passes.specialise import specialise
from edgellm.runtime.cpu.interpreter import run as run_graph

TOKENS = 32  # and any other size that varies
STEPS, ROUTED_STEPS = 2, 4  # of decode. The second reads the state that the first wrote
# A limit is this many times the error that rounding gives the reference itself, and no less than the floor.
MARGIN, LOW_BIT_MARGIN = 4, 2
FLOAT32_FLOOR, FLOORS = 1e-4, {DType.F16: 2**-10, DType.BF16: 2**-7}
FP8_CACHE_FLOOR = 2e-2  # for codes that round the other way
_INDICES = ("tokens", "source", "text", "codes", "frames", "patch_positions", "window_patches", "window_slots", "taps")

_Key = tuple[int, int, int]  # of a run, a layer and an output


def record(module: Module, drafts: int, weights_file: Path) -> bytes:
    stored, module = list(module.graphs), from_json(to_json(module))
    specialise(module, drafts)
    weights, trials = load_file(weights_file), []  # it maps the file
    chains = [("prefill", "decode"), ("draft_prefill", "draft"), *((name,) for name in stored if name != "draft")]
    for programs in ([module.graphs[n] for n in names] for names in chains if module.graphs.keys() >= {*names}):
        try:
            with torch.no_grad():
                trials.append(_Recorder(programs, weights).trial())
        except (RuntimeError, IndexError) as cause:
            message = "The canary will not check the program %s, since the reference refused its seeded inputs (%s)."
            logging.getLogger("edgellm").warning(message, programs[-1].name, first_line(cause))
    return serialize(trials)


class _Recorder:
    """For a program, or for a prefill and then its decode, which have the same layers."""

    def __init__(self, programs: Sequence[Graph], weights: Mapping[str, Tensor]) -> None:
        self.programs, self.weights, self.noise = programs, weights, noise_source()
        self.calls = [[node for node in graph.nodes if node.op == "call"] for graph in programs]
        groups = [call.attrs["graph"] for call in self.calls[0]]
        self.checked = set(map(groups.index, groups))
        self.runs = list(map(self._run, programs, self.calls))
        self.needed = {
            node for graph, calls in zip(programs, self.calls, strict=True) for node in self._of(graph, calls)
        }
        layers = {n for calls in self.calls for n, call in enumerate(calls) if call in self.needed}
        self.needed |= {calls[n] for calls in self.calls for n in layers}

    def trial(self) -> Trial:
        nodes = [node for graph in Module({"": self.programs[0]}).walk() for node in graph.nodes]
        exact = self._results(Rounding.NONE)
        short = max((FLOORS.get(value.dtype, 0) for node in nodes for value in node.outputs), default=0)
        rounded = self._results(Rounding.RESULTS) if short else exact
        low_bit = short and any(node.attrs.get("quantize_inputs") for node in nodes)
        coarse = self._results(Rounding.LOW_BIT_INPUTS) if low_bit else rounded
        floor = FP8_CACHE_FLOOR if any(node.op == "quantize_fp8" for node in nodes) else max(short, FLOAT32_FLOOR)
        for key, expected in exact.items():
            number, layer, output = key
            run, graph, call = self.runs[number], self.programs[number], layer != RESULT and self.calls[number][layer]
            shape = (call or graph).outputs[output].type.concrete(run.sizes)
            routed = bool(call and _is_routed(call))
            limit = max(floor, MARGIN * error(rounded[key], expected, routed))
            wider = max(limit, LOW_BIT_MARGIN * error(coarse[key], expected, routed))
            if math.isfinite(wider):  # or else the noise overflows the model's type
                name = call.module if call else "the result"
                run.checks.append(Check(layer, output, name, list(shape), routed, limit, wider, expected))
        return self.runs

    def _run(self, graph: Graph, calls: Sequence[Node]) -> Run:
        decodes = (ROUTED_STEPS if any(map(_is_routed, calls)) else STEPS) * (len(self.programs) - 1)
        first = self.programs[0]
        sizes = {
            name: low if name == "batch" else max(low, min(TOKENS, high))
            for name, (low, _, high) in first.ranges.items()
        }
        if decodes:  # the context may be no longer than a chunk
            decodes = min(decodes, (room := first.largest["tokens"]) // 2)
            sizes["tokens"] = min(sizes["tokens"], room - decodes)
        count = sizes.get("tokens", 1)
        start = 0 if decodes or "tokens" in sizes else 1  # a lone step has one position behind it
        places = [(start, count)] if graph is first else [(count + n, 1) for n in range(decodes)]
        sizes = {name: sizes[name] for name in graph.ranges}
        steps = [_integers(graph, sizes, past, fed, count + decodes) for past, fed in places]
        uses = graph.uses()
        replaced = [
            [list(v.type.concrete(sizes)) if uses[v] and _is_activation(v) else None for v in call.outputs]
            for call in calls
        ]
        return Run(graph.name, sizes, steps, replaced, [])

    def _of(self, graph: Graph, calls: Sequence[Node]) -> list[Node]:
        """The nodes that the checks depend on."""
        noise = [value for call in calls for value in call.outputs if _is_activation(value)]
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


def _is_activation(value: Value) -> bool:
    """Whether this output of a layer has memory of its own, which noise can be written to."""
    inner = unshaped(value.node.attrs["graph"].outputs[value.node.outputs.index(value)])
    return (
        value.dtype.is_float
        and inner.producer is not None
        and not state_of(inner)
        and value.rank > 0
        and 0 not in value.shape
    )


def _is_cross(value: Value) -> bool:
    return (home := state_of(value)) is not None and home.kind == "cross" and home.dtype.is_float


def _is_routed(call: Node) -> bool:
    chosen = any(not value.dtype.is_float and value.op == "call" and not state_of(value) for value in call.inputs)
    return chosen or any(node.op in ("topk", "expert_linear") for node in call.attrs["graph"].nodes)


def _integers(graph: Graph, sizes: Mapping[str, int], past: int, count: int, length: int) -> dict[str, Any]:
    """Values that are in range. They need not make sense together, since both sides get the same."""
    shapes = {value.name: value.type.concrete(sizes) for value in graph.inputs if value.role == "input"}
    source = min((value.dim(2) for value in graph.inputs if value.kind == "cross"), default=0)
    known = {"past": past, "count": count, "length": length, "source_length": min(source, sizes.get("tokens", TOKENS))}
    known |= {
        "adapter": 1,
        "window_lengths": 4,
        "patch_grid": 8,
        "spatial_shapes": 4,
        "patch_count": math.prod(shapes.get("patches", ())[:2]),
    }
    random, values = np.random.RandomState(past), {}
    for name in (value.name for value in graph.inputs if value.role == "input" and not value.dtype.is_float):
        filled = np.full(shapes[name], known.get(name, graph.role == "vision"))  # a tile's masks keep every patch
        values[name] = (random.randint(0, 4, shapes[name]) if name in _INDICES else filled).tolist()
    return values
