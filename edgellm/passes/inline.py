"""Puts each layer's graph back in place of its call, for programs that become one network."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from edgellm.ir import Builder, Module, Node, Value
from edgellm.ir.rewrite import copy_nodes, rewrite
from edgellm.passes.scopes import layer_of


def inline_layers(module: Module) -> int:
    return sum(
        rewrite(graph, lambda b, node: inline(b, node, node.inputs) if node.op == "call" else None)
        for graph in module.graphs.values()
    )


def inline(b: Builder, call: Node, arguments: Sequence[Value]) -> list[Value]:
    """The copies are named for the calling layer, not for the first of its group."""
    group = call.attrs["graph"]
    values = dict(zip(group.inputs, arguments, strict=True))
    copy_nodes(b, [replace(x, module=call.module + x.module.removeprefix(layer_of(x))) for x in group.nodes], values)
    return [values[value] for value in group.outputs]
