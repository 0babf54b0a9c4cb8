"""Reading and writing by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.shapes import position
from edgellm.frontend.aten.translator import Scalar, Translator, translates
from edgellm.ir import DType, Size, Value, product
from edgellm.ir.ops import with_axis


@translates("embedding")
def _embedding(t: Translator, weight: Value, index: Value, *_: Any, **__: Any) -> Value:
    return t.op("index_select", weight, index, axis=0)


@translates("index_select")
def _index_select(t: Translator, x: Value, dim: int, index: Value) -> Value:
    return t.op("index_select", x, index, axis=dim % x.rank)


@translates("index.Tensor")
def _index(t: Translator, x: Value, indices: Sequence[Value | None]) -> Value:
    """The indexed axes are merged into one, and their indices into one offset along it."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype is DType.BOOL for index in given.values()):
        raise UnsupportedError("a boolean index")
    offset = None
    for axis, index in given.items():
        size, index = t.size(x.shape[axis]), t.cast(index, DType.I64)
        index = t.where(t.binary("lt", index, 0), t.add(index, size), index)
        offset = index if offset is None else t.add(t.mul(offset, size), index)
    rest = [axis for axis in range(x.rank) if axis not in given]
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0  # where numpy puts the result's axes
    x = t.permute(x, [*rest[:first], *given, *rest[first:]])
    end = first + len(given)
    merged = t.reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))
    return t.op("index_select", merged, offset, axis=first)


def _crop(t: Translator, x: Value, like: Value, skip: int = -1) -> Value:
    for axis in range(x.rank):
        x = x if axis == skip else t.slice(x, axis, 0, like.shape[axis])
    return x


@translates("gather")
def _gather(t: Translator, x: Value, dim: int, index: Value, **_: Any) -> Value:
    return t.op("gather", _crop(t, x, index, skip=dim % x.rank), index, axis=dim % x.rank)


@translates("scatter.src", "scatter.value")
def _scatter(t: Translator, x: Value, dim: int, index: Value, source: Value | Scalar) -> Value:
    source = t.tensor(source, x.dtype)
    source = _crop(t, source, index) if source.rank else t.expand(source, index.shape)
    return t.op("scatter", x, index, source, axis=dim % x.rank)


@translates("slice_scatter")
def _slice_scatter(
    t: Translator, x: Value, source: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1
) -> Value:
    axis = dim % x.rank
    first, count, length = position(start, x.shape[axis]), source.shape[axis], x.shape[axis]
    source = t.cast(source, x.dtype)
    if step == 1:
        return t.cat(
            [t.slice(x, axis, 0, first), source, t.slice(x, axis, first + count, length - first - count)], axis
        )
    if count == 0:
        return x
    offset = t.sub(t.iota(length), t.size(first))
    nearest = t.binary("minimum", t.binary("maximum", t.binary("floor_divide", offset, step), 0), t.size(count - 1))
    written = t.reshape(t.binary("eq", t.mul(nearest, step), offset), with_axis((1,) * x.rank, axis, length))
    return t.where(written, t.op("index_select", source, nearest, axis=axis), x)


@translates("select_scatter")
def _select_scatter(t: Translator, x: Value, source: Value, dim: int, index: Size) -> Value:
    return _slice_scatter(t, x, t.unsqueeze(source, dim % x.rank), dim, index)
