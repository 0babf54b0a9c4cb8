"""`as_strided`, which reads a tensor's memory. The IR has no strides, so the memory is rebuilt from the traced ones."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import Translator
from edgellm.ir import Value, evaluate

AS_STRIDED = torch.ops.aten.as_strided.default


def depends_on_layout(node: fx.Node) -> bool:
    """False for an `as_strided` that changes only the strides of axes of size 1, as a pool to one pixel does."""
    if node.target is not AS_STRIDED:
        return False

    def layout(x: Tensor) -> list[str]:
        strides = (stride for size, stride in zip(x.shape, x.stride(), strict=True) if str(size) != "1")
        return list(map(str, (x.shape, x.storage_offset(), *strides)))

    return layout(node.meta["val"]) != layout(node.all_input_nodes[0].meta["val"])


def translate_as_strided(t: Translator, node: fx.Node, values: Mapping[fx.Node, Any]) -> Value:
    base, example = node.all_input_nodes[0], node.meta["val"]
    if not depends_on_layout(node):
        same: Value = values[base]
        return same
    offset_given = False
    for view in (chain := views(node))[:-1]:
        offset_given |= view.target is AS_STRIDED and (*view.args, view.kwargs.get("storage_offset"))[3] is not None
    base = chain[-1]
    if offset_given and base.op == "placeholder":
        raise UnsupportedError("an offset into memory that the caller laid out; slice the tensor, and omit the offset")
    memory, shape = _memory(t, values[base], base.meta["val"]), t.type_of(example).shape
    if 0 in shape:
        return t.expand(t.constant(0, memory.dtype), shape)
    last = first = t.size_of(example.storage_offset()) - t.size_of(base.meta["val"].storage_offset())
    index = t.size(first)
    for axis, (size, stride) in enumerate(zip(shape, map(t.size_of, example.stride()), strict=True)):
        index, last = t.add(index, t.mul(t.iota(size, axis, len(shape)), t.size(stride))), last + (size - 1) * stride
    if evaluate(first, t.largest) < 0 or evaluate(memory.shape[0] - last, t.largest) <= 0:
        raise UnsupportedError("a view of memory outside its tensor")
    return t.op("index_select", memory, index, axis=0)


def views(node: fx.Node) -> list[fx.Node]:
    """From a view back to the tensor that owns the memory."""
    viewing = node.all_input_nodes[0] if node.target is operator.getitem else node
    return [node, *views(viewing.all_input_nodes[0])] if getattr(viewing.target, "is_view", False) else [node]


def _memory(t: Translator, x: Any, example: Tensor) -> Value:
    """The elements in the order of their addresses."""
    if not isinstance(x, Value):
        raise UnsupportedError(f"a view of the memory of a tensor of type {example.dtype}")
    sizes, strides = x.type.concrete(t.largest), [evaluate(t.size_of(n), t.largest) for n in example.stride()]
    order, dense = sorted(range(x.rank), key=lambda axis: -strides[axis]), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != dense:
            raise UnsupportedError("a view of a tensor that has gaps or overlaps in memory")
        dense *= sizes[axis]
    return t.reshape(t.permute(x, order), [x.type.numel])
