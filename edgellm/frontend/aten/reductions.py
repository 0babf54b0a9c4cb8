"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import TRANSLATIONS, Translator, translates
from edgellm.ir import DType, Value, evaluate, ops, product

MAX_TOPK = 3840  # TensorRT's limit
MAX_SORT = 8192


def _reduce(op: str, t: Translator, x: Value, dim: Sequence[int] | int | None = None, *_: Any, **__: Any) -> Value:
    """`conform` drops the axes that are not kept."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    if not x.rank:
        return x
    axes = tuple(sorted(axis % x.rank for axis in dims))
    return t.op(op, t.cast(x, DType.I32 if t.result.dtype is DType.BOOL else t.result.dtype), axes=axes)


def _truth(op: str, t: Translator, x: Value, *args: Any, **kwargs: Any) -> Value:
    if 0 in x.shape:
        return t.expand(t.constant(op == "amin", DType.BOOL), t.result.shape)
    if [] in (*args, *kwargs.values()):  # unlike the other reductions, these take no axes to mean none
        return t.cast(x, DType.BOOL)
    return _reduce(op, t, t.cast(x, DType.BOOL), *args, **kwargs)


@translates("var.correction")
def _variance(
    t: Translator, x: Value, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Value:
    x = t.widen(x if x.rank else t.unsqueeze(x, 0))
    axes = tuple(sorted(axis % x.rank for axis in dim or range(x.rank)))
    centred, count = t.sub(x, t.op("mean", x, axes=axes)), t.widen(t.size(product(x.shape[axis] for axis in axes)))
    freedom = t.binary("maximum", t.sub(count, 1 if correction is None else correction), 0)
    return t.binary("div", t.op("sum", t.mul(centred, centred), axes=axes), freedom)


@translates("softmax", "_softmax")
def _softmax(t: Translator, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    return t.op("softmax", t.cast(x, t.result.dtype), axis=dim % x.rank)


@translates("cumsum")
def _cumsum(t: Translator, x: Value, dim: int, **_: Any) -> Value:
    return t.op("cumsum", t.cast(x, t.result.dtype), axis=dim % x.rank)


@translates("log_softmax", "_log_softmax")
def _log_softmax(t: Translator, x: Value, dim: int, *_: Any, **__: Any) -> Value:
    x = t.widen(x)
    if 0 in x.shape:
        return x
    x = t.sub(x, t.reduce("amax", x, dim))
    return t.sub(x, t.op("log", t.reduce("sum", t.op("exp", x), dim)))


@translates("linalg_vector_norm")
def _vector_norm(
    t: Translator, x: Value, ord: float = 2, dim: Sequence[int] | None = None, *_: Any, **__: Any
) -> Value:
    x, axes = t.op("abs", t.widen(x)), tuple(sorted(axis % x.rank for axis in dim or range(x.rank)))
    if math.isinf(ord):
        return t.op("amax" if ord > 0 else "amin", x, axes=axes)
    if ord in (0, 1):
        return t.op("sum", x if ord else t.op("sign", x), axes=axes)
    if ord == 2:
        return t.op("sqrt", t.op("sum", t.mul(x, x), axes=axes))
    return t.binary("pow", t.op("sum", t.binary("pow", x, ord), axes=axes), 1 / ord)


@translates("_cdist_forward")
def _distances(t: Translator, a: Value, b: Value, p: float, *_: Any) -> Value:
    return _vector_norm(t, t.sub(t.unsqueeze(a, a.rank - 1), t.unsqueeze(b, b.rank - 2)), p, [-1])


def _ordered(t: Translator, x: Value, nan: float = math.inf) -> Value:
    """Numbers that compare as torch orders `x`."""
    if x.dtype.is_float:
        return t.where(t.op("isnan", x), nan, x)
    return t.cast(x, DType.I32) if x.dtype is DType.BOOL else x


def first_extreme(t: Translator, x: Value, axis: int, op: str) -> Value:
    """The index of the first largest ("amax") or smallest ("amin") entry. TensorRT's top-k leaves ties open."""
    keys = _ordered(t, x, math.inf if op == "amax" else -math.inf)
    positions = t.cast(t.iota(x.shape[axis], axis, x.rank), DType.I32)
    return t.reduce("amin", t.where(t.op("eq", keys, t.reduce(op, keys, axis)), positions, 2**31 - 1), axis)


def _argument(op: str, t: Translator, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    x = t.reshape(x, [x.type.numel]) if dim is None else x
    return first_extreme(t, x, (dim or 0) % x.rank, op)


def _extreme(op: str, t: Translator, x: Value, dim: int, keepdim: bool = False) -> list[Value]:
    index = first_extreme(t, x, dim % x.rank, op)
    return [t.op("gather", x, index, axis=dim % x.rank), index]


def _running_extreme(op: str, t: Translator, x: Value, dim: int) -> list[Value]:
    """Each entry is compared with all up to it. Of equal ones the last counts, as in torch."""
    axis = dim % x.rank
    if evaluate(length := x.shape[axis], t.largest) > MAX_SORT:
        raise UnsupportedError(f"a running extreme of more than {MAX_SORT} entries")
    keys = t.unsqueeze(_ordered(t, x, math.inf if op == "amax" else -math.inf), axis)
    own, other = (t.cast(t.iota(length, n, x.rank + 1), DType.I32) for n in (axis, axis + 1))
    later = t.op("gt", other, own)
    best = t.reduce(op, t.where(later, t.slice(keys, axis + 1, 0, 1), keys), axis + 1)
    index = t.reduce("amax", t.where(t.op("eq", keys, best), t.where(later, 0, other), 0), axis + 1)
    return [t.op("gather", x, index := t.reshape(index, x.shape), axis=axis), index]


@translates("sort")
def _sort(t: Translator, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    """Each entry's place is the number of entries that go before it. That is stable, and takes any type."""
    axis = dim % x.rank
    if evaluate(length := x.shape[axis], t.largest) > MAX_SORT:
        raise UnsupportedError(f"a sort of more than {MAX_SORT} entries")
    keys = _ordered(t, x)
    own, other = t.unsqueeze(keys, axis + 1), t.unsqueeze(keys, axis)
    earlier = t.op("lt", t.iota(length, axis + 1, x.rank + 1), t.iota(length, axis, x.rank + 1))
    tied = t.op("logical_and", t.op("eq", other, own), earlier)
    before = t.op("logical_or", t.op("gt" if descending else "lt", other, own), tied)
    places = t.reshape(t.reduce("sum", t.cast(before, DType.I32), axis + 1), x.shape)
    positions = t.expand(t.cast(t.iota(length, axis, x.rank), DType.I32), x.shape)
    order = t.op("scatter", positions, places, positions, axis=axis)
    return [t.op("gather", x, order, axis=axis), order]


@translates("topk")
def _topk(t: Translator, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    if x.dtype.is_float and isinstance(k, int) and k <= MAX_TOPK:
        return t.node("topk", x, k=k, axis=dim % x.rank, largest=largest).outputs
    return [t.slice(part, dim, 0, k) for part in _sort(t, x, dim, largest)]


TRANSLATIONS.update({op: partial(_reduce, op) for op in ops.REDUCTIONS})
for _name, _op in (("max", "amax"), ("min", "amin")):
    TRANSLATIONS[f"{_name}.default"] = partial(_reduce, _op)
    TRANSLATIONS[f"{_name}.dim"] = partial(_extreme, _op)
    TRANSLATIONS[f"cum{_name}"] = partial(_running_extreme, _op)
    TRANSLATIONS[f"arg{_name}"] = partial(_argument, _op)
TRANSLATIONS.update({"any": partial(_truth, "amax"), "all": partial(_truth, "amin")})
