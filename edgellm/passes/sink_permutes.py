"""Moves a change of layout down past the ops that work in any layout, until it meets its inverse and both vanish.

A rewrite that wants a layout of its own permutes its operand, and permutes its result back. After this pass the
tensors between two such places stay in that layout, residual streams included. TensorRT would transpose at each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product as pairs

from edgellm.ir import Graph, Node, Value, product
from edgellm.ir.ops import ELEMENTWISE, REDUCTIONS, Shape
from edgellm.ir.rewrite import Rewriter, rewrite


def sink_permutes(graph: Graph, is_chosen: Callable[[Node], bool]) -> int:
    sinking: set[Value] = set()

    def rule(b: Rewriter, node: Node) -> Value | None:
        moved = _sink(b, node, sinking) if len(node.outputs) == 1 and sinking.intersection(node.inputs) else None
        if moved is not None and moved.op == "permute":
            sinking.add(moved)
        elif node.op == "permute" and is_chosen(node):
            sinking.add(node.output)
        return moved

    return rewrite(graph, rule)


def _sink(b: Rewriter, node: Node, sinking: set[Value]) -> Value | None:
    out, attrs = node.output, node.attrs
    if node.op in (*ELEMENTWISE, "cat"):
        whole = (x for x in node.inputs if x in sinking and (node.op == "cat" or x.shape == out.shape))
        if (x := next(whole, None)) is None:
            return None
        order = x.node.attrs["order"]
        operands = [_undo(b, each, order) for each in node.inputs]
        moved = b.cat(operands, order[attrs["axis"]]) if node.op == "cat" else b.op(node.op, *operands, **attrs)
        return b.permute(moved, order)
    if (x := node[0]) not in sinking:
        return None
    inner, order = x.node[0], x.node.attrs["order"]
    if node.op == "permute":
        return b.permute(x, attrs["order"])
    if node.op == "reshape":
        return _reshape(b, x, out.shape)
    if node.op in REDUCTIONS:
        return b.permute(b.op(node.op, inner, axes=tuple(sorted(order[axis] for axis in attrs["axes"]))), order)
    if node.op == "slice":
        return b.permute(b.op("slice", inner, **attrs | {"axis": order[attrs["axis"]]}), order)
    if node.op == "linear" and order[-1] == x.rank - 1:
        return b.permute(b.op("linear", inner, *node.operands[1:]), order)
    return None


def _undo(b: Rewriter, x: Value, order: Sequence[int]) -> Value:
    """What gives `x` when it is permuted by `order`. It broadcasts as `x` does."""
    inverse, shape = [order.index(axis) for axis in range(len(order))], (1,) * (len(order) - x.rank) + x.shape
    if x.op == "expand":
        return b.expand(_undo(b, x.node[0], order), [shape[axis] for axis in inverse])
    if sum(size != 1 for size in shape) > 1 or x.op == "permute":
        return b.permute(b.reshape(x, shape), inverse)
    return b.reshape(x, [shape[axis] for axis in inverse]) if x.rank else x


def _reshape(b: Rewriter, x: Value, shape: Shape) -> Value | None:
    """None unless the axes that it merges were neighbours before the permute too."""
    order, groups = x.node.attrs["order"], _groups(x.shape, shape)
    if not groups or any(order[axis] + 1 != order[axis + 1] for old, _ in groups for axis in old[:-1]):
        return None
    axes = [axis for _, new in sorted(groups, key=lambda group: order[group[0][0]]) for axis in new]
    inner = b.reshape(x.node[0], [shape[axis] for axis in axes])
    return b.permute(inner, [axes.index(axis) for axis in range(len(shape))])


def _groups(old: Shape, new: Shape) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold the same elements before and after a reshape, or none if some are left."""
    groups, i, j = [], 0, 0
    while i < len(old) and j < len(new) and 0 not in old:
        ends = pairs(range(i + 1, len(old) + 1), range(j + 1, len(new) + 1))
        equal = ((m, n) for m, n in ends if product(old[i:m]) == product(new[j:n]))
        end_i, end_j = next(equal, (len(old), len(new)))  # sizes that vary may be equal and spelled differently
        groups.append((range(i, end_i), range(j, end_j)))
        i, j = end_i, end_j
    return groups if (i, j) == (len(old), len(new)) else []
