"""Gives short prompts a program of their own, since kernels are chosen for the most rows that a program takes."""

from __future__ import annotations

from edgellm.ir import Module, Range
from edgellm.kernels.matmul import FEW_ROWS, is_bound_by_weights
from edgellm.passes.specialise import with_sizes

SHORT_PREFILL = "prefill_short"


def add_short_prefill(module: Module) -> int:
    prefill = module.graphs.get("prefill")
    if prefill is None or prefill.largest["tokens"] <= FEW_ROWS:
        return 0
    gemms = (node for graph in Module({"prefill": prefill}).walk() for node in graph.nodes if node.op == "linear")
    if not any(is_bound_by_weights(FEW_ROWS, node[1].dim(1)) for node in gemms):
        return 0
    short = module.graphs[SHORT_PREFILL] = with_sizes(prefill, SHORT_PREFILL, {})
    for graph in Module({SHORT_PREFILL: short}).walk():
        graph.ranges["tokens"] = Range(graph.ranges["tokens"].min, FEW_ROWS, FEW_ROWS)
    return 1
