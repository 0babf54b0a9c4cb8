"""Joins projections of one input within one module (q, k and v; gate and up; GDN's four) into one GEMM."""

from __future__ import annotations

from collections import defaultdict

from edgellm.ir import Graph, Module, Node, Value
from edgellm.ir.rewrite import Rewriter, rewrite


def fuse_siblings(module: Module) -> int:
    return sum(map(_fuse, module.graphs.values()))


def _fuse(graph: Graph) -> int:
    uses = graph.uses()
    families: dict[tuple[Value, str, object], list[Node]] = defaultdict(list)
    gemms = [node for node in graph.nodes if node.op == "linear"]
    inputs = {node[0] for node in gemms}  # our GEMM kernels cannot read a slice, so one would cost an engine
    for node in (node for node in gemms if node.output not in inputs):
        packed = node[1].node if node[1].op == "dequantize" else None
        stored = [*(packed.inputs if packed else [node[1]]), *node.inputs[2:]]
        # A weight with another use would be stored twice.
        if all(value.role == "weight" and uses[value] == 1 for value in stored):
            kind = packed and (repr(packed.attrs), *(part and part.dtype for part in packed.operands))
            families[node[0], node.module.rpartition(".")[0], kind].append(node)
    eldest = {family[0]: (family, parent) for (_, parent, _), family in families.items() if len(family) > 1}
    parts: dict[Node, Value] = {}

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node in eldest:
            family, parent = eldest[node]
            b.module = f"{parent}.{'+'.join(member.module.rpartition('.')[2] for member in family)}"
            joined = b.op("linear", node[0], _join_matrices(b, family), _join_biases(b, family))
            start = 0
            for member in family:
                parts[member] = b.slice(joined, -1, start, member[1].dim(0))
                start += member[1].dim(0)
        return parts.get(node)

    rewrite(graph, rule)
    return len(eldest)


def _join_matrices(b: Rewriter, family: list[Node]) -> Value:
    """Low-bit matrices have a factor for each row, so each projection keeps its own global scale."""
    if (first := family[0][1]).op != "dequantize":
        return b.cat([member[1] for member in family], 0)
    parts = [part and b.cat([member[1].node[n] for member in family], 0) for n, part in enumerate(first.node.operands)]
    return b.op("dequantize", *parts, **first.node.attrs)


def _join_biases(b: Rewriter, family: list[Node]) -> Value | None:
    if not any(node.operands[2] for node in family):
        return None
    return b.cat([node.operands[2] or b.expand(b.constant(0, node[1].dtype), node[1].shape[:1]) for node in family], 0)
