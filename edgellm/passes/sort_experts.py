"""Where experts take more rows than the GEMV kernel does, sorts the choices once for all of a layer's grouped GEMMs."""

from __future__ import annotations

from edgellm.ir import DType, Graph, Module, Node, Value, evaluate
from edgellm.ir.rewrite import Rewriter, rewrite
from edgellm.kernels.experts import MAX_SORTED_EXPERTS
from edgellm.kernels.gemm import tile_rows
from edgellm.kernels.matmul import GEMV_ROWS


def sort_experts(module: Module) -> int:
    return sum(map(_sort, module.walk()))


def _sort(graph: Graph) -> int:
    tiles: dict[tuple[Value, int, int], Value] = {}

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node.op != "expert_linear":
            return None
        x, experts, index = node[0], node[1].dim(0), node[2]
        rows = evaluate(x.shape[0], graph.largest)
        if rows <= GEMV_ROWS or experts > MAX_SORTED_EXPERTS or index.dtype is not DType.I64:
            return None
        if (key := (index, experts, tile_rows(x.dtype, rows))) not in tiles:
            tiles[key] = b.op("sort_choices", index, experts=experts, rows=key[2])
        return b.op("expert_linear", *node.operands, tiles[key])

    return rewrite(graph, rule)
