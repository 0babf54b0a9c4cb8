"""Appends type-checked nodes to a list. Its shorthands skip work that would change nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from edgellm.ir.graph import Node, Value
from edgellm.ir.ops import InvalidOpError, infer, with_axis
from edgellm.ir.sizes import Size
from edgellm.ir.types import DType

Operand = Value | float


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.module = ""  # with `source`, stamped on each new node
        self.source = ""

    def node(self, op: str, *operands: Value | None, **attrs: Any) -> Node:
        try:
            types = infer(op, [value and value.type for value in operands], attrs)
        except InvalidOpError as error:
            given = ", ".join(str(value and value.type) for value in operands)
            raise InvalidOpError(f"{op}({given}): {error}") from None
        node = Node(op, list(operands), attrs, module=self.module, source=self.source)
        node.outputs = [Value(result, producer=node) for result in types]
        self.nodes.append(node)
        return node

    def op(self, op: str, *operands: Value | None, **attrs: Any) -> Value:
        return self.node(op, *operands, **attrs).output

    def constant(self, value: float, dtype: DType) -> Value:
        kind = float if dtype.is_float else bool if dtype is DType.BOOL else int
        return self.op("constant", value=kind(value), dtype=dtype)

    def size(self, size: Size) -> Value:
        return self.constant(size, DType.I64) if isinstance(size, int) else self.op("size", size=size)

    def iota(self, size: Size, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, 2, ... along `axis` of a tensor whose other axes have size 1."""
        return self.reshape(self.op("iota", size=size), with_axis((1,) * rank, axis, size))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.op("cast", x, dtype=dtype)

    def widen(self, x: Value) -> Value:
        """A cast to float32."""
        return self.cast(x, DType.F32)

    def binary(self, op: str, a: Operand, b: Operand) -> Value:
        """A number takes the type of the value beside it."""
        return self.op(op, *self._pair(a, b))

    def add(self, a: Operand, b: Operand) -> Value:
        return self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Value:
        return self.binary("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Value:
        return self.binary("mul", a, b)

    def remainder(self, a: Operand, b: Operand) -> Value:
        return self.sub(a, self.mul(self.binary("floor_divide", a, b), b))

    def where(self, condition: Value, a: Operand, b: Operand) -> Value:
        return self.op("where", condition, *self._pair(a, b))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.op == "reshape":
            x = x.node[0]
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def unsqueeze(self, x: Value, axis: int) -> Value:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        if x.op == "permute":
            x, order = x.node[0], [x.node.attrs["order"][axis] for axis in order]
        return x if list(order) == sorted(order) else self.op("permute", x, order=tuple(order))

    def transpose(self, x: Value, a: int = -2, b: int = -1) -> Value:
        order = list(range(x.rank))
        order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return x if x.shape == tuple(shape) else self.op("expand", x, shape=tuple(shape))

    def slice(self, x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
        if (start, size, step) == (0, x.shape[axis], 1):
            return x
        return self.op("slice", x, axis=axis % x.rank, start=start, size=size, step=step)

    def cat(self, parts: Sequence[Value], axis: int) -> Value:
        kept = [part for part in parts if part.shape[axis] != 0] or parts[:1]
        return kept[0] if len(kept) == 1 else self.op("cat", *kept, axis=axis % kept[0].rank)

    def taps(
        self, x: Value, axis: int, count: Size, size: int, stride: int, padding: int, dilation: int, fill: float
    ) -> list[Value]:
        """For each of the `size` places in a sliding window, what lies there in each of `count` windows."""
        overhang = (count - 1) * stride + (size - 1) * dilation + 1 - padding - x.shape[axis]
        after = max(overhang, 0) if isinstance(overhang, int) else padding + stride - 1
        filler = self.constant(fill, x.dtype)
        first, last = (self.expand(filler, with_axis(x.shape, axis, length)) for length in (padding, after))
        padded = self.cat([first, x, last], axis)
        return [self.slice(padded, axis, place * dilation, count, stride) for place in range(size)]

    def repeat_interleave(self, x: Value, axis: int, times: int) -> Value:
        if times == 1:
            return x
        expanded = self.expand(self.unsqueeze(x, axis + 1), with_axis(x.shape, axis, x.shape[axis], times))
        return self.reshape(expanded, with_axis(x.shape, axis, x.shape[axis] * times))

    def reduce(self, op: str, x: Value, axis: int = -1) -> Value:
        return self.op(op, x, axes=(axis % x.rank,))

    def matmul(self, a: Value, b: Value) -> Value:
        return self.op("matmul", a, b)

    def _pair(self, a: Operand, b: Operand) -> list[Value]:
        dtype = next(x.dtype for x in (a, b) if isinstance(x, Value))
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in (a, b)]
