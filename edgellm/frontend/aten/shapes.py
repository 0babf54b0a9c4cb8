"""Ops that make tensors or rearrange them. Most need only the shape that torch has already worked out."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import TRANSLATIONS, Scalar, Translator, translates
from edgellm.ir import DType, Size, Value
from edgellm.ir.ops import with_axis
from edgellm.ir.sizes import symbols, terms_of


@translates(
    *("alias", "clone", "contiguous", "detach", "lift_fresh_copy", "to", "_to_copy", "type_as"),
    *("view", "view_as", "reshape", "reshape_as", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze"),
)
def _reshape(t: Translator, x: Value, *_: Any, **__: Any) -> Value:
    return t.reshape(x, t.result.shape)


@translates("view.dtype")
def _reinterpret(t: Translator, *_: Any) -> Value:
    raise UnsupportedError("a view of one element type as another")


@translates("dropout")
def _dropout(t: Translator, x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise UnsupportedError("dropout in training mode; call .eval()")
    return x


@translates("expand", "expand_as", "broadcast_to")
def _expand(t: Translator, x: Value, *_: Any, **__: Any) -> Value:
    return t.expand(x, t.result.shape)


def _full(t: Translator, value: Value | Scalar) -> Value:
    return t.expand(t.tensor(value, t.result.dtype), t.result.shape)


TRANSLATIONS.update(
    {
        "permute": lambda t, x, dims: t.permute(x, [axis % x.rank for axis in dims]),
        "transpose": lambda t, x, a, b: t.transpose(x, a, b),
        "mT": lambda t, x: t.transpose(x),
        **dict.fromkeys(("t", "numpy_T"), lambda t, x: t.permute(x, range(x.rank)[::-1])),
        **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda t, *_, **__: _full(t, 0)),
        **dict.fromkeys(
            ("empty", "empty_like", "new_empty", "empty_permuted", "empty_strided"), lambda t, *_, **__: _full(t, 0)
        ),
        **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda t, *_, **__: _full(t, 1)),
        **dict.fromkeys(("full", "full_like", "fill", "copy"), lambda t, _, value, *__, **___: _full(t, value)),
        "new_full": lambda t, like, size, value, **_: _full(t, value),
        "scalar_tensor": lambda t, value, **_: _full(t, value),
    }
)


@translates("arange")
def _arange(t: Translator, *bounds: Any, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype = DType.F32 if t.result.dtype.is_float else DType.I64
    steps = t.cast(t.iota(t.result.shape[0]), dtype)
    steps = steps if step == 1 else t.mul(steps, t.tensor(step, dtype))
    return steps if start == 0 else t.add(steps, t.tensor(start, dtype))


def position(t: Translator, index: Size | None, length: Size) -> Size:
    """An index counted from the start, as Python counts a negative one from the end."""
    if index is None:
        return 0
    if symbols(index) & t.data.keys():
        return index + length if all(coefficient < 0 for _, coefficient in terms_of(index)) else index
    if t.bound("min", index, 0) == 0:
        return t.bound("min", index, length)
    if t.bound("max", index, 0) == 0:
        return t.bound("max", index + length, 0)
    raise UnsupportedError(f"the index {index}, whose sign varies")


def _cut(t: Translator, x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    if not symbols(start) & t.data.keys():
        return t.slice(x, axis, start, size, step)
    return t.op("index_select", x, t.add(t.mul(t.iota(size), step), t.tensor(start, DType.I64)), axis=axis % x.rank)


@translates("slice")
def _slice(t: Translator, x: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1) -> Value:
    return _cut(t, x, dim, position(t, start, x.shape[dim]), t.result.shape[dim], step)


@translates("narrow")
def _narrow(t: Translator, x: Value, dim: int, start: Size, length: Size) -> Value:
    return _cut(t, x, dim, position(t, start, x.shape[dim]), length)


@translates("select")
def _select(t: Translator, x: Value, dim: int, index: Size) -> Value:
    return _narrow(t, x, dim, index, 1)


@translates("split", "split_with_sizes", "chunk")
def _split(t: Translator, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    lengths = [t.type_of(part).shape[dim] for part in t.example]
    return [t.slice(x, dim, sum(lengths[:n]), length) for n, length in enumerate(lengths)]


@translates("tensor_split.indices")
def _split_at(t: Translator, x: Value, indices: Sequence[Size], dim: int = 0) -> list[Value]:
    parts = zip([0, *indices], t.example, strict=True)
    return [_narrow(t, x, dim, start, t.type_of(part).shape[dim]) for start, part in parts]


@translates("unbind")
def _unbind(t: Translator, x: Value, dim: int = 0) -> list[Value]:
    return [t.slice(x, dim, n, 1) for n in range(len(t.example))]


@translates("cat", "concat", "concatenate")
def _cat(t: Translator, parts: Sequence[Value], dim: int = 0) -> Value:
    return t.cat([t.cast(part, t.result.dtype) for part in parts if 0 not in part.shape], dim)


@translates("stack")
def _stack(t: Translator, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = dim % (parts[0].rank + 1)
    return _cat(t, [t.unsqueeze(part, axis) for part in parts], axis)


@translates("repeat")
def _repeat(t: Translator, x: Value, repeats: Sequence[Size]) -> Value:
    shape = (1,) * (len(repeats) - x.rank) + x.shape
    axes = [pair for times, size in zip(repeats, shape, strict=True) for pair in [(1, times), (size, size)]]
    before, after = zip(*(pair for pair in axes if pair[1] != 1), (1, 1), strict=True)
    return t.reshape(t.expand(t.reshape(x, before), after), t.result.shape)


@translates("repeat_interleave.self_int")
def _repeat_interleave(t: Translator, x: Value, repeats: int, dim: int | None = None, **_: Any) -> Value:
    x = t.reshape(x, [x.type.numel]) if dim is None else x
    return t.repeat_interleave(x, (dim or 0) % x.rank, repeats)


@translates("constant_pad_nd")
def pad_constant(t: Translator, x: Value, pad: Sequence[Size], value: float = 0) -> Value:
    """A negative amount cuts."""
    for n in range(len(pad) // 2):
        axis, (before, after) = x.rank - 1 - n, pad[2 * n : 2 * n + 2]
        added = [t.bound("max", amount, 0) for amount in (before, after)]
        length = x.shape[axis] + before + after
        fills = [t.expand(t.tensor(value, x.dtype), with_axis(x.shape, axis, size)) for size in added]
        x = t.slice(t.cat([fills[0], x, fills[1]], axis), axis, added[0] - before, length)
    return x


def _pad_from_inside(reflect: bool, t: Translator, x: Value, pad: Sequence[Size]) -> Value:
    for n in range(len(pad) // 2):
        axis = x.rank - 1 - n
        index, last = t.sub(t.iota(t.result.shape[axis]), t.size(pad[2 * n])), t.size(x.shape[axis] - 1)
        if reflect:
            index = t.sub(last, t.op("abs", t.sub(last, t.op("abs", index))))
        x = t.op("index_select", x, t.op("minimum", t.binary("maximum", index, 0), last), axis=axis)
    return x


for _rank in (1, 2, 3):
    TRANSLATIONS[f"reflection_pad{_rank}d"] = partial(_pad_from_inside, True)
    TRANSLATIONS[f"replication_pad{_rank}d"] = partial(_pad_from_inside, False)


@translates("diagonal")
def _diagonal(t: Translator, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = [dim1 % x.rank, dim2 % x.rank]
    x = t.permute(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    rows, columns = x.shape[-2:]
    index = t.add(
        t.mul(t.iota(t.result.shape[-1]), t.size(columns + 1)), t.size(offset if offset >= 0 else -offset * columns)
    )
    return t.op("index_select", t.reshape(x, (*x.shape[:-2], rows * columns)), index, axis=x.rank - 2)


@translates("unfold")
def _unfold(t: Translator, x: Value, dim: int, size: int, step: int) -> Value:
    axis = dim % x.rank
    index = t.add(t.mul(t.iota(t.result.shape[axis], 0, 2), step), t.iota(size, 1, 2))
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return t.permute(t.op("index_select", x, index, axis=axis), order)


@translates("flip")
def flip(t: Translator, x: Value, dims: Sequence[int]) -> Value:
    for axis in dims:
        x = t.op("index_select", x, t.sub(t.size(x.shape[axis] - 1), t.iota(x.shape[axis])), axis=axis % x.rank)
    return x
