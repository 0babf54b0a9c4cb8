"""The IR as text, and a fingerprint of a graph's structure."""

from __future__ import annotations

import hashlib
from typing import Any

from edgellm.ir.graph import Graph, Module, Node, Value


def format_graph(graph: Graph, *, origins: bool = True, mark: Node | None = None) -> str:
    """With `origins` off, the text holds no name, module path or source line. `mark` points at one node."""
    numbers = {value: f"%{n}" for n, value in enumerate([*graph.inputs, *(v for x in graph.nodes for v in x.outputs)])}

    def name(value: Value | None) -> str:
        return "_" if value is None else numbers.get(value, "%?")

    def attribute(attr: Any) -> str:
        if isinstance(attr, Graph):
            return attr.name if origins else fingerprint(attr)
        return repr(attr)

    ranges = ", ".join(f"{symbol} in {r.min}..{r.opt}..{r.max}" for symbol, r in sorted(graph.ranges.items()))
    lines = [f"graph {graph.name if origins else ''}({ranges})"]
    lines += [f"  {name(v)}: {v.type} = {v.role} {v.name if origins else ''}".rstrip() for v in graph.inputs]
    for node in graph.nodes:
        arguments = [*map(name, node.operands), *(f"{key}={attribute(a)}" for key, a in sorted(node.attrs.items()))]
        results = ", ".join(f"{name(value)}: {value.type}" for value in node.outputs)
        origin = f"  # {node.place}" if origins else ""
        lines.append(f"{'> ' if node is mark else '  '}{results} = {node.op}({', '.join(arguments)}){origin}")
    lines.append(f"  return {', '.join(map(name, graph.outputs))}")
    return "\n".join(lines)


def format_module(module: Module) -> str:
    return "\n\n".join(map(format_graph, module.walk()))


def fingerprint(graph: Graph) -> str:
    """Equal for graphs that differ only in names and origins."""
    return hashlib.sha256(format_graph(graph, origins=False).encode()).hexdigest()[:16]
