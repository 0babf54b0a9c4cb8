"""Chooses what a canary runs: the programs, their sizes, and the inputs that are not noise."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgellm.canary.trials import Run, Trial
from edgellm.ir import Graph, Module, Node, Value
from edgellm.ir.ops import state_of
from edgellm.ir.serialize import from_json, to_json
from edgellm.ops.fusion import unshaped
from edgellm.passes.specialise import specialise

TOKENS = 32  # and any other size that varies
STEPS, ROUTED_STEPS = 2, 4  # of decode. The second reads the state that the first wrote
_INDICES = ("tokens", "source", "text", "codes", "frames", "patch_positions", "window_patches", "window_slots", "taps")
_CONSTANTS = {"adapter": 1, "window_lengths": 4, "patch_grid": 8, "tile_spatial_shapes": 4}


def chains_of(stored: Module, drafts: int) -> list[list[Graph]]:
    """The programs of each trial: one alone, or a prefill and then its decode, which have the same layers."""
    specialise(module := from_json(to_json(stored)), drafts)
    chains = [
        ("prefill", "decode"),
        ("draft_prefill", "draft"),
        *((name,) for name in stored.graphs if name != "draft"),
    ]
    return [[module.graphs[name] for name in names] for names in chains if module.graphs.keys() >= {*names}]


def trial_of(programs: Sequence[Graph]) -> Trial:
    """With no checks yet."""
    first, *decoders = programs
    sizes = {name: r.min if name == "batch" else max(r.min, min(TOKENS, r.max)) for name, r in first.ranges.items()}
    if not decoders:  # a lone step has one position behind it
        count = sizes.get("tokens", 1)
        return [_run(first, sizes, [(int("tokens" not in sizes), count)], count)]
    room = first.largest["tokens"]  # the context may be no longer than a chunk
    steps = min(ROUTED_STEPS if any(map(is_routed, calls_of(first))) else STEPS, room // 2)
    count = min(sizes["tokens"], room - steps)
    decode = _run(decoders[0], {}, [(count + n, 1) for n in range(steps)], count + steps)
    return [_run(first, {"tokens": count}, [(0, count)], count + steps), decode]


def calls_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call"]


def is_routed(call: Node) -> bool:
    chosen = any(not value.dtype.is_float and value.op == "call" and not state_of(value) for value in call.inputs)
    return chosen or any(node.op in ("topk", "expert_linear") for node in call.attrs["graph"].nodes)


def takes_noise(value: Value) -> bool:
    """Whether this output of a layer is an activation with memory of its own."""
    inner = unshaped(value.node.attrs["graph"].outputs[value.node.outputs.index(value)])
    own = inner.producer is not None and not state_of(inner)
    return own and value.dtype.is_float and value.rank > 0 and 0 not in value.shape


def _run(graph: Graph, sizes: dict[str, int], steps: Sequence[tuple[int, int]], length: int) -> Run:
    """Each step has its first position, and its number of tokens."""
    uses = graph.uses()
    replaced = [
        [list(value.type.concrete(sizes)) if uses[value] and takes_noise(value) else None for value in call.outputs]
        for call in calls_of(graph)
    ]
    return Run(graph.name, sizes, [_integers(graph, sizes, *step, length) for step in steps], replaced, [])


def _integers(graph: Graph, sizes: Mapping[str, int], past: int, count: int, length: int) -> dict[str, Any]:
    """Values that are in range. They need not make sense together, since both sides get the same."""
    shapes = {value.name: value.type.concrete(sizes) for value in graph.inputs if value.role == "input"}
    source = min((value.dim(2) for value in graph.inputs if value.kind == "cross"), default=0)
    known = {"past": past, "count": count, "length": length, "source_length": min(source, sizes.get("tokens", TOKENS))}
    known |= _CONSTANTS | {"patch_count": math.prod(shapes.get("patches", ())[:2])}
    random, values = np.random.RandomState(past), {}
    for name in (value.name for value in graph.inputs if value.role == "input" and not value.dtype.is_float):
        filled = np.full(shapes[name], known.get(name, graph.role == "vision"))  # a tile's masks keep every patch
        values[name] = (random.randint(0, 4, shapes[name]) if name in _INDICES else filled).tolist()
    return values
