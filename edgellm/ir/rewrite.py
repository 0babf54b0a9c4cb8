"""Rewriting and copying graphs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from edgellm.ir.builder import Builder
from edgellm.ir.graph import Graph, Module, Node, Value, ancestors
from edgellm.ir.sizes import Polynomial, as_line, substitute, symbols


class Rewriter(Builder):
    """What a rule builds with. New nodes take the place and the origin of the node being rewritten."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.uses = graph.uses()  # as before the rewrite; a replacement inherits its original's count


Rule = Callable[[Rewriter, Node], Value | Sequence[Value] | None]


def rewrite(graph: Graph, rule: Rule) -> int:
    """Offer each node in turn to `rule`, which may return its replacement. Returns how many were replaced."""
    builder, count = Rewriter(graph), 0
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        node.operands = [value and replaced.get(value, value) for value in node.operands]
        builder.module, builder.source = node.module, node.source
        result = rule(builder, node)
        if result is None:
            builder.nodes.append(node)
            continue
        count += 1
        for old, new in zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True):
            assert old.type == new.type, f"a rewrite of {node.op} in {node.place} turned {old.type} into {new.type}"
            replaced[old] = new
            builder.uses[new] += builder.uses[old]
    graph.nodes = builder.nodes
    graph.outputs = [replaced.get(value, value) for value in graph.outputs]
    graph.prune()
    return count


def rewrite_module(module: Module, rule: Rule) -> int:
    return sum(rewrite(graph, rule) for graph in module.walk())


def derive_input(graph: Graph, name: str, derive: Callable[[Builder, Value], Value]) -> None:
    """Whatever read the input `name`, if there is one, reads what `derive` builds from it or from other inputs."""
    for given in [value for value in graph.inputs if value.name == name and value.role == "input"]:
        derived = derive(builder := Builder(), given)
        for node in graph.nodes:
            node.operands = [derived if value is given else value for value in node.operands]
        graph.nodes = builder.nodes + graph.nodes
        leaves = (value for node in builder.nodes for value in node.inputs if value.producer is None)
        graph.inputs = list(dict.fromkeys([*(value for value in graph.inputs if value is not given), *leaves]))


def copy_nodes(
    builder: Builder, nodes: Sequence[Node], values: dict[Value, Value], sizes: Mapping[str, int] | None = None
) -> None:
    """Append copies of `nodes`, reading operands from `values` and adding the results to it."""
    for node in nodes:
        builder.module, builder.source = node.module, node.source
        attrs = {name: fix_sizes(attr, sizes) for name, attr in node.attrs.items()} if sizes else node.attrs
        copy = builder.node(node.op, *(value and values[value] for value in node.operands), **attrs)
        values.update(zip(node.outputs, copy.outputs, strict=True))


def fix_sizes(attr: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(attr, tuple):
        return tuple(fix_sizes(item, sizes) for item in attr)
    return substitute(attr, sizes) if isinstance(attr, Polynomial) else attr


def outline(name: str, parent: Graph, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """A copy of the part of `parent` that lies between `inputs` and `outputs`, in canonical order."""
    fresh = [Value(v.type, v.name, "input" if v.role == "result" else v.role, kind=v.kind) for v in inputs]
    values, builder = dict(zip(inputs, fresh, strict=True)), Builder()
    copy_nodes(builder, ancestors(outputs, stop=inputs), values)
    return Graph(name, fresh, builder.nodes, [values[value] for value in outputs], dict(parent.ranges))


def size_carriers(nodes: Sequence[Node], inputs: Sequence[Value], candidates: Collection[Value]) -> list[Value]:
    """The `candidates` that `nodes` need beside `inputs`. A network learns a size only from an input's axis."""

    def carries(value: Value, name: str) -> bool:
        return any(line and line[0] == name for line in map(as_line, value.shape))

    used = {name for node in nodes for value in (*node.inputs, *node.outputs) for name in value.type.symbols}
    sizes = (attr for node in nodes for attr in node.attrs.values() if isinstance(attr, Polynomial))
    used |= {name for size in sizes for name in symbols(size)}
    added: list[Value] = []
    for name in sorted(used):
        if not any(carries(value, name) for value in (*inputs, *added)):
            added += [value for value in candidates if carries(value, name)][:1]
    return added


def boundary(graph: Graph, nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values that enter and leave a set of nodes, in an order that follows structure alone."""
    inside = set(nodes)
    wanted = {value for node in graph.nodes if node not in inside for value in node.inputs} | set(graph.outputs)
    outputs = [value for node in nodes for value in node.outputs if value in wanted]
    outer = {value for node in nodes for value in node.inputs if value.producer not in inside}
    entering = (value for node in ancestors(outputs, stop=outer) for value in node.inputs if value in outer)
    return list(dict.fromkeys(entering)), outputs
