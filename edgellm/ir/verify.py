"""Checks that a graph is well formed."""

from __future__ import annotations

from edgellm.errors import CompilerError
from edgellm.ir.graph import Graph, Module, Node
from edgellm.ir.ops import infer, require, updates
from edgellm.ir.printer import format_graph


def verify(module: Module) -> None:
    for graph in module.walk():
        verify_graph(graph)


def verify_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    node = None
    try:
        for node in graph.nodes:
            require(defined.issuperset(node.inputs), "an operand is used before it is defined, or after its update")
            types = infer(node.op, [value and value.type for value in node.operands], node.attrs)
            require(types == [value.type for value in node.outputs], f"its results should be {types}")
            require(all(value.producer is node for value in node.outputs), "a result names another producer")
            require(all(t.symbols <= graph.ranges.keys() for t in types), "a symbol has no range")
            defined -= {node[index] for index in updates(node).values()}
            defined.update(node.outputs)
        node = None
        require(defined.issuperset(graph.outputs), "an output is not defined")
    except (ValueError, TypeError) as error:
        raise CompilerError(f"Invalid IR in {graph.name}: {error}{_excerpt(graph, node)}") from None


def _excerpt(graph: Graph, node: Node | None) -> str:
    if node is None:
        return ""
    line = 1 + len(graph.inputs) + graph.nodes.index(node)
    return "\n" + "\n".join(format_graph(graph, mark=node).splitlines()[max(0, line - 3) : line + 1])
