"""Outlines each layer, and lets layers of the same structure and shapes share one graph.

Everything after this works once for each group, so compile time and engines follow the kinds of layer, not the depth.
"""

from __future__ import annotations

from itertools import groupby

from edgellm.ir import Graph, Module, Node, Value
from edgellm.ir.printer import fingerprint
from edgellm.ir.rewrite import boundary, outline, size_carriers
from edgellm.passes.scopes import layer_of


def group_layers(module: Module) -> int:
    groups: dict[str, Graph] = {}
    for graph in module.graphs.values():
        _group(graph, groups)
    return len(groups)


def _group(body: Graph, groups: dict[str, Graph]) -> None:
    nodes: list[Node] = []
    calls: list[Node] = []
    for layer, members in groupby(_preamble_first(body.nodes), key=layer_of):
        run = list(members)
        if not layer:
            nodes += run
            continue
        inputs, outputs = boundary(body, run)
        inputs += size_carriers(run, inputs, [value for value in body.inputs if value.role == "input"])
        graph = outline(f"group{len(groups)}", body, inputs, outputs)
        attrs = {"graph": groups.setdefault(fingerprint(graph), graph)}
        calls.append(Node("call", list(inputs), attrs, outputs, module=layer))
        nodes.append(calls[-1])
    for call in calls:
        for value in call.outputs:
            value.producer = call
    body.nodes = nodes


def _preamble_first(nodes: list[Node]) -> list[Node]:
    """Work between layers that depends on none of them goes before the first, where it joins one engine."""
    late: set[Value] = set()
    for node in nodes:
        if layer_of(node) or late.intersection(node.inputs):
            late.update(node.outputs)
    return sorted(nodes, key=lambda node: node.output in late)
