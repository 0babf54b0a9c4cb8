"""Gives each GEMM whose matrix is low-bit a `dequantize` for its weight. Kernels later read the operands of that.

A low-bit embedding's parts are looked up, and only those rows are dequantized.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from edgellm.ir import DType, Graph, Module, Node, TensorType, Value
from edgellm.ir.packing import Packing
from edgellm.ir.rewrite import Rewriter, rewrite
from edgellm.ops.fusion import routers
from edgellm.passes.scopes import layer_of

Place = Literal["layer", "router", "outside", "lookup", "shared"]  # the last is the model's own matrix, in its drafter
Chooser = Callable[[Value, Place], Packing | None]
GEMMS = ("linear", "expert_linear")


def part_name(weight: str, part: str) -> str:
    return f"{weight}:{part}"


def pack_weights(module: Module, choose: Chooser) -> int:
    decoder = module.find("decoder")
    own = {value.name for value in decoder.inputs} if decoder else set()
    return sum(_pack(graph, choose, own if graph.role == "draft" else set()) for graph in module.graphs.values())


def _pack(graph: Graph, choose: Chooser, shared: set[str]) -> int:
    routing, added = routers(graph), dict[str, Value]()

    def weight(name: str, type: TensorType, part: str = "") -> Value:
        return added.setdefault(name, Value(type, name, "weight", kind="zero_points" if part == "zeros" else ""))

    def dequantized(b: Rewriter, matrix: Value, packing: Packing, rows: Value | None = None) -> Value:
        parts = packing.parts(matrix.shape[:-1], matrix.dim(-1))
        operands = [weight(part_name(matrix.name, part), type, part) if type else None for part, type in parts.items()]
        operands = [b.op("index_select", part, rows, axis=0) if part and rows else part for part in operands]
        how = {name: getattr(packing, name) for name in ("format", "group", "quantize_inputs")}
        return b.op("dequantize", *operands, inner=matrix.dim(-1), dtype=matrix.dtype, **how)

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node.op == "index_select" and (table := node[0]).role == "weight" and table.rank == 2:
            packing = choose(table, "lookup") if node.attrs["axis"] == 0 else None
            return dequantized(b, table, packing, node[1]) if packing else None
        if node.op not in GEMMS or (matrix := node[1]).role != "weight":
            return None
        place: Place = "router" if node in routing else "layer" if layer_of(node) else "outside"
        packing = choose(matrix, "shared" if matrix.name in shared else place)
        if packing is None:
            return None
        x, inner, by_expert = node[0], matrix.dim(-1), node.op == "expert_linear"

        def vector(name: str, dtype: DType) -> Value:
            stored = weight(name, TensorType(dtype, (*matrix.shape[:-2], inner)))
            return b.op("index_select", stored, node[2], axis=0) if by_expert else stored

        if packing.smoothing:
            x = b.cast(b.mul(b.widen(x), vector(packing.smoothing, DType.F32)), x.dtype)
        if packing.order:
            order = vector(packing.order, DType.I32)
            op, x = ("gather", b.expand(x, order.shape)) if by_expert else ("index_select", x)
            x = b.op(op, x, order, axis=x.rank - 1)
        return b.op(node.op, x, dequantized(b, matrix, packing), node.operands[2])

    count = rewrite(graph, rule)
    graph.inputs += added.values()
    graph.prune_inputs()
    return count
