"""Settles code that finds the new tokens by counting back from the end of the keys.

In eager PyTorch the keys end with the new tokens. Here they are a cache of fixed length, and a step may be padded.
"""

from __future__ import annotations

from edgellm.errors import UnsupportedError
from edgellm.ir import DType, Module, Node, Value
from edgellm.ir.rewrite import Rewriter, rewrite_module
from edgellm.ir.rows import spread_over_rows


def anchor_positions(module: Module) -> int:
    count = rewrite_module(module, _anchor)
    for graph in module.walk() if count else ():
        spread_over_rows(graph, {node[2] for node in graph.nodes if node.op == "kv_update"})
    return count


def _anchor(b: Rewriter, node: Node) -> Value | None:
    if node.op != "slice" or isinstance(node.attrs["start"], int):
        return None
    table, axis, tokens = node[0], node.attrs["axis"], node.attrs["size"]
    update = next((x for x in b.graph.nodes if x.op == "kv_update"), None)
    if update is None:
        return None
    capacity, past = update[0].dim(2), update[2]
    square = table.role == "weight" and axis == table.rank - 2 and table.shape[-1] == table.shape[-2]
    if not square or (node.attrs["start"], tokens) != (capacity - update[1].shape[1], update[1].shape[1]):
        raise UnsupportedError(f"a slice that counts back from the last token in {node.place}")
    # The rows of a table of queries by keys, such as a mask.
    return b.op("index_select", table, b.add(b.iota(tokens), b.cast(b.slice(past, 0, 0, 1), DType.I64)), axis=axis)
