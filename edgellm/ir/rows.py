"""Gives each row of a batch its own value of a number that the code took to be the same for all.

What follows from that number is computed for every row, along a new first axis. Where it meets a tensor that has the
batch's axis, the new axis becomes that one.
"""

from __future__ import annotations

from collections.abc import Collection

from edgellm.errors import UnsupportedError
from edgellm.ir.graph import Graph, Node, Value
from edgellm.ir.ops import ELEMENTWISE, REDUCTIONS, with_axis
from edgellm.ir.rewrite import Rewriter, rewrite
from edgellm.ir.sizes import Size, symbols


def spread_over_rows(graph: Graph, numbers: Collection[Value]) -> int:
    """`numbers` have one for each row. Whatever reads a slice with the first alone comes to read its own row's."""
    lifted: dict[Value, Value] = {}  # [B, *the original's shape]

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node.op == "slice" and node[0] in numbers and node.output.shape == (1,):
            lifted[node.output] = b.unsqueeze(node[0], 1)
        elif spread := [lifted[value] for value in node.inputs if value in lifted]:
            rows = spread[0].shape[0]
            if rows in node.output.shape:
                return _joined(b, node, lifted, rows)
            if any(symbols(rows) & value.type.symbols for value in (*node.inputs, node.output)):
                raise _refusal(node)
            lifted[node.output] = _lifted(b, node, lifted, rows)
        return None

    count = rewrite(graph, rule) if any(node.op == "slice" and node[0] in numbers for node in graph.nodes) else 0
    if left := lifted.keys() & graph.outputs:
        raise _refusal(left.pop().node)
    return count


def _refusal(node: Node) -> UnsupportedError:
    return UnsupportedError(f"one past length for the whole batch (compile it with max_batch=1) in {node.place}")


def _padded(b: Rewriter, x: Value, rank: int) -> Value:
    """A lifted value, as broadcasting would read the original at that rank."""
    return b.reshape(x, (x.shape[0], *[1] * (rank + 1 - x.rank), *x.shape[1:]))


def _lifted(b: Rewriter, node: Node, lifted: dict[Value, Value], rows: Size) -> Value:
    attrs, shape = node.attrs, (rows, *node.output.shape)
    if node.op in (*ELEMENTWISE, "matmul"):
        operands = [_padded(b, lifted[x], len(shape) - 1) if x in lifted else x for x in node.inputs]
        return b.op(node.op, *operands, **attrs)
    if node.op == "cat":
        parts = [lifted.get(x) or b.expand(x, (rows, *x.shape)) for x in node.inputs]
        return b.cat(parts, attrs["axis"] + 1)
    if node.op == "index_select" and node[0] not in lifted:
        taken, axis = b.op(node.op, node[0], lifted[node[1]], **attrs), attrs["axis"]
        return b.permute(taken, [axis, *(n for n in range(taken.rank) if n != axis)])
    if lifted.keys() & node.inputs[1:]:
        raise _refusal(node)
    x = lifted[node[0]]
    if node.op == "reshape":
        return b.reshape(x, shape)
    if node.op == "expand":
        return b.expand(_padded(b, x, len(shape) - 1), shape)
    if node.op == "permute":
        return b.permute(x, [0, *(axis + 1 for axis in attrs["order"])])
    if node.op in REDUCTIONS:
        return b.op(node.op, x, axes=tuple(axis + 1 for axis in attrs["axes"]))
    if node.op in ("slice", "cumsum", "index_select"):
        return b.op(node.op, x, *node.inputs[1:], **attrs | {"axis": attrs["axis"] + 1})
    raise _refusal(node)


def _joined(b: Rewriter, node: Node, lifted: dict[Value, Value], rows: Size) -> Value:
    """The node broadcasts its lifted operands along the batch's axis."""
    shape = node.output.shape
    axis = shape.index(rows)
    broadcasts = node.op in (*ELEMENTWISE, "expand") or (node.op == "matmul" and axis < len(shape) - 2)
    if not broadcasts or shape.count(rows) > 1:
        raise _refusal(node)

    def aligned(x: Value) -> Value:
        x = _padded(b, x, len(shape))
        x = b.reshape(x, with_axis(x.shape, axis + 1))
        return b.permute(x, [*range(1, axis + 1), 0, *range(axis + 1, x.rank)])

    return b.op(node.op, *(aligned(lifted[x]) if x in lifted else x for x in node.inputs), **node.attrs)
