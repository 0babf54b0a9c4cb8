"""Brings equal computations into one form, so that later passes need one pattern for each."""

from __future__ import annotations

from itertools import accumulate

from edgellm.ir import DType, Module, Node, Value
from edgellm.ir.match import last_axis_slice, scalar
from edgellm.ir.rewrite import Rewriter, rewrite, rewrite_module
from edgellm.passes.scopes import layer_of


def simplify(module: Module) -> int:
    count = 0
    while changed := rewrite_module(module, _simplify) + _merge_duplicates(module):
        count += changed
    return count


def _simplify(b: Rewriter, node: Node) -> Value | None:
    if not node.inputs:
        return None
    x, out = node.inputs[0], node.output
    match node.op:
        case "reshape" if x.op == "reshape" or x.shape == out.shape:
            return b.reshape(x, out.shape)
        case "permute" if x.op == "permute":
            return b.permute(x, node.attrs["order"])
        case "cast" if x.op == "cast" and x.dtype is DType.F32 and x.node[0].dtype.is_float:
            return b.cast(x.node[0], out.dtype)
        case "mul" | "div" if scalar(node[1]) == 1:
            return x
        case "matmul":
            return _matmul(b, x, node[1])
        case "linear" if x.op == "reshape" and x.node[0].shape[-1:] == x.shape[-1:]:
            return b.reshape(b.op("linear", x.node[0], *node.operands[1:]), out.shape)
        case "cat":
            return _rejoined(b, node)
        case "add":
            return _bias(b, x, node[1])
    return None


def _rejoined(b: Rewriter, node: Node) -> Value | None:
    """Neighbouring slices of one tensor, as joined GEMMs leave them, are one slice."""
    parts = [part for value in node.inputs if (part := last_axis_slice(value))]
    if len(parts) < len(node.inputs) or node.attrs["axis"] != node.output.rank - 1:
        return None
    whole, first, _, _ = parts[0]
    starts = accumulate((size for _, _, size, _ in parts), initial=first)
    if any((x, start, step) != (whole, at, 1) for (x, start, _, step), at in zip(parts, starts, strict=False)):
        return None
    return b.slice(whole, -1, first, node.output.shape[-1])


def _matmul(b: Rewriter, x: Value, other: Value) -> Value | None:
    if x.shape[-1] == 1:
        return b.mul(x, other)
    stored = other.node[0] if other.op == "permute" else other
    return b.op("linear", x, b.transpose(other), None) if stored.role == "weight" and stored.rank == 2 else None


def _bias(b: Rewriter, x: Value, bias: Value) -> Value | None:
    gemm = x.node[0] if x.op == "reshape" else x
    if gemm.op != "linear" or gemm.node.operands[2] or b.uses[x] > 1 or b.uses[gemm] > 1:
        return None
    if bias.role != "weight" or not bias.shape == x.shape[-1:] == gemm.shape[-1:]:
        return None
    b.module = gemm.node.module
    return b.reshape(b.op("linear", gemm.node[0], gemm.node[1], bias), x.shape)


def _merge_duplicates(module: Module) -> int:
    """Only within a layer: work shared between layers would make the first unlike the rest."""
    seen: dict[object, Node] = {}

    def merge(b: Rewriter, node: Node) -> list[Value] | None:
        first = seen.setdefault((b.graph, layer_of(node), node.op, *node.operands, repr(node.attrs)), node)
        return None if first is node else first.outputs

    return sum(rewrite(graph, merge) for graph in module.walk())
