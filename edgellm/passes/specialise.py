"""Makes the programs that generation runs, each a copy of the body or the head with at most one size left open.

Prefill takes one sequence at a time, so no sequence is ever padded to another's length.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from edgellm.ir import Builder, Graph, Module, Node, Range, Value
from edgellm.ir.rewrite import Rewriter, copy_nodes, rewrite

SCORED_TOKENS = 64  # rows of logits that `logits` computes at a time


def specialise(module: Module) -> int:
    body, head = module.graphs["body"], module.graphs["head"]
    rows = min(SCORED_TOKENS, body.ranges["tokens"].max)
    programs = {
        "prefill": (body, {"batch": 1}),
        "decode": (body, {"batch": 1, "tokens": 1}),
        "head": (head, {"batch": 1, "tokens": 1}),
        "head_rows": (head, {"batch": 1, "tokens": rows}),
    }
    if "batch" in body.ranges:
        programs |= {"decode_batch": (body, {"tokens": 1}), "head_batch": (head, {"tokens": 1})}
    module.graphs = {name: _copy(graph, name, sizes) for name, (graph, sizes) in programs.items()}
    return len(programs)


def _copy(graph: Graph, name: str, sizes: Mapping[str, int]) -> Graph:
    inputs = [Value(value.type.substitute(sizes), value.name, value.role) for value in graph.inputs]
    values, builder = dict(zip(graph.inputs, inputs, strict=True)), Builder()
    groups: dict[Graph, Graph] = {}
    for node in graph.nodes:
        if node.op == "call":
            group = node.attrs["graph"]
            if group not in groups:
                groups[group] = _copy(group, f"{name}.{group.name}", sizes)
            node = replace(node, attrs={"graph": groups[group]})
        copy_nodes(builder, [node], values, sizes)
    ranges: dict[str, Range] = {symbol: bounds for symbol, bounds in graph.ranges.items() if symbol not in sizes}
    copy = Graph(name, inputs, builder.nodes, [values[value] for value in graph.outputs], ranges)
    rewrite(copy, _drop_trivial)
    return copy


def _drop_trivial(b: Rewriter, node: Node) -> Value | None:
    """With sizes of 1 known, some rearrangements move nothing."""
    if node.op == "permute":
        moved = [axis for axis in node.attrs["order"] if node[0].shape[axis] != 1]
        trivial = moved == sorted(moved)
    else:
        trivial = node.op in ("reshape", "expand", "slice") and node[0].type.numel == node.output.type.numel
    return b.reshape(node[0], node.output.shape) if trivial else None
