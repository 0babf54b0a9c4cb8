"""Replaces each op that has a kernel, with the work around it that the kernel takes in, by a `kernel` node.

The node keeps the graph that it replaced, which is its meaning. What no kernel takes is left to TensorRT, so there
is no shape for which a program could lack a kernel at run time.

Where our kernels have all of a layer's GEMMs, what lies between them would be small engines, which cannot overlap with
their neighbours. So a second round gives norms and routers kernels too.
"""

from __future__ import annotations

from collections.abc import Iterable

from edgellm.base.targets import Target
from edgellm.ir import Graph, Module, Node
from edgellm.ir.graph import ancestors
from edgellm.ir.rewrite import outline
from edgellm.ops import FUSED
from edgellm.ops.fusion import Fusion, Scope, unshaped
from edgellm.ops.lookup import match_lookup
from edgellm.ops.record import Matcher

GEMMS = ("linear", "expert_linear", "quantized_linear")


def choose_kernels(module: Module, target: Target) -> int:
    count = 0
    for graph in module.walk():
        had_gemms = _has_gemms(graph)
        count += _choose(graph, target, [*(op.match_kernel for op in FUSED.values()), match_lookup])
        if had_gemms and not _has_gemms(graph):
            count += _choose(graph, target, (op.match_between for op in FUSED.values()))
    return count


def _has_gemms(graph: Graph) -> bool:
    return any(node.op in GEMMS for node in graph.nodes)


def _choose(graph: Graph, target: Target, offered: Iterable[Matcher | None]) -> int:
    """Goes backwards, so that the largest fusion that ends at a value is found before its parts are."""
    scope, needed = Scope(graph, target, graph.uses()), set(graph.outputs)
    matchers = dict.fromkeys(filter(None, offered))
    chosen: list[Node] = []
    for node in reversed(graph.nodes):
        if needed.isdisjoint(node.outputs):
            continue
        fusions = next((found for matcher in matchers if (found := matcher(node, scope))), [])
        chosen += [_kernel_node(fusion, graph) for fusion in fusions]
        needed.update([value for fusion in fusions for value in fusion.operands if value] if fusions else node.inputs)
        needed.difference_update(value for fusion in fusions for value in fusion.outputs)
        if not fusions and node.op not in ("kernel", "reshape"):
            scope.read_by_engines.update(map(unshaped, node.inputs))
    for kernel in chosen:
        for value in kernel.outputs:
            value.producer = kernel
    if chosen:
        graph.nodes = ancestors(graph.outputs)
    return len(chosen)


def _kernel_node(fusion: Fusion, graph: Graph) -> Node:
    body = outline(fusion.launch.kernel.name, graph, [value for value in fusion.operands if value], fusion.outputs)
    attrs = {"launch": fusion.launch, "graph": body}
    return Node("kernel", fusion.operands, attrs, fusion.outputs, fusion.origin.module, fusion.origin.source)
