"""Arithmetic, comparisons, activations and reductions, with torch's type promotion made explicit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import TRANSLATIONS, Scalar, Translator, translates
from edgellm.ir import DType, Value, ops, product

Operand = Value | Scalar
_WIDTH = [DType.BOOL, DType.I32, DType.I64, DType.BF16, DType.F16, DType.F32]


def _working_type(dtype: DType, *operands: Operand | None) -> DType:
    """torch keeps a number in float32 beside a 16-bit tensor. So do we, if 16 bits would change it."""
    if dtype not in (DType.F16, DType.BF16):
        return dtype
    with np.errstate(over="ignore"):
        exact = [
            x.dtype is dtype or not x.dtype.is_float if isinstance(x, Value) else float(np.array(x, dtype.numpy)) == x
            for x in operands
            if isinstance(x, Value | int | float)
        ]
    return dtype if all(exact) else DType.F32


def _arithmetic(op: str, t: Translator, a: Operand, b: Operand, alpha: float = 1) -> Value:
    dtype = _working_type(t.result.dtype, a, b, alpha)
    x, y = t.tensor(a, dtype), t.tensor(b, dtype)
    if dtype is DType.BOOL:
        return t.op("logical_and" if op in ("mul", "minimum") else "logical_or", x, y)
    return t.op(op, x, y if alpha == 1 else t.mul(y, alpha))


def _compare(op: str, negate: bool, t: Translator, a: Value, b: Operand) -> Value:
    other = b.dtype if isinstance(b, Value) else DType.F32 if isinstance(b, float) and not a.dtype.is_float else a.dtype
    dtype = (
        DType.F32 if {a.dtype, other} == {DType.F16, DType.BF16} else max(a.dtype, other, DType.I32, key=_WIDTH.index)
    )
    x, y = t.tensor(a, dtype), t.tensor(b, dtype)
    if op in ("le", "ge"):  # not the negation of the opposite, which would be true for NaN
        return t.op("logical_or", t.op(op[0] + "t", x, y), t.op("eq", x, y))
    return t.op("logical_not", t.op(op, x, y)) if negate else t.op(op, x, y)


def _logical(op: str, t: Translator, *operands: Operand) -> Value:
    if t.result.dtype is not DType.BOOL:
        raise UnsupportedError("bitwise arithmetic on integers")
    return t.op(op, *(t.tensor(x, DType.BOOL) for x in operands))


def _unary(op: str, t: Translator, x: Value) -> Value:
    if not t.result.dtype.is_float and op in ("floor", "ceil", "round", "relu"):
        return t.binary("maximum", x, 0) if op == "relu" else x
    return t.op(op, t.cast(x, t.result.dtype))


def _reduce(op: str, t: Translator, x: Value, dim: Sequence[int] | int | None = None, *_: Any, **__: Any) -> Value:
    """`conform` drops the axes that are not kept."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    if not x.rank:
        return x
    axes = tuple(sorted(axis % x.rank for axis in dims))
    return t.op(op, t.cast(x, DType.I32 if t.result.dtype is DType.BOOL else t.result.dtype), axes=axes)


def _truth(op: str, t: Translator, x: Value, *args: Any, **kwargs: Any) -> Value:
    return _reduce(op, t, t.cast(x, DType.BOOL), *args, **kwargs)


def _register(make: Callable[..., Value], table: dict[str, str]) -> None:
    TRANSLATIONS.update({name: partial(make, op) for name, op in table.items()})


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_register(_unary, _same(*(op for op in ops.UNARY if op not in ("gelu", "gelu_tanh", "softplus", "round"))))
_register(_unary, {"round.default": "round"})
_register(_arithmetic, _same("add", "sub", "mul", "maximum", "minimum", "floor_divide"))
_register(_arithmetic, {"max.other": "maximum", "min.other": "minimum", "clamp_min": "maximum", "clamp_max": "minimum"})
_register(_reduce, _same(*ops.REDUCTIONS) | {"max.default": "amax", "min.default": "amin"})
_register(_truth, {"any": "amax", "all": "amin"})
for _name in ("and", "or", "xor", "not"):
    _register(_logical, dict.fromkeys((f"logical_{_name}", f"bitwise_{_name}", f"__{_name}__"), f"logical_{_name}"))
for _name in ("eq", "ne", "lt", "gt", "le", "ge"):
    TRANSLATIONS[_name] = partial(_compare, _name.replace("ne", "eq"), _name == "ne")
TRANSLATIONS["isnan"] = lambda t, x: t.op("isnan", t.widen(x))
TRANSLATIONS["isinf"] = lambda t, x: t.op("isinf", t.widen(x))
TRANSLATIONS["square"] = lambda t, x: _arithmetic("mul", t, x, x)
TRANSLATIONS["rsub"] = lambda t, a, b, alpha=1: _arithmetic("sub", t, b, a, alpha)
TRANSLATIONS["gelu"] = lambda t, x, approximate="none": t.op("gelu_tanh" if approximate == "tanh" else "gelu", x)


@translates("div", "true_divide")
def _div(t: Translator, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    quotient = _arithmetic("floor_divide" if rounding_mode == "floor" else "div", t, a, b)
    if rounding_mode == "trunc" and quotient.dtype.is_float:
        return t.mul(t.op("sign", quotient), t.op("floor", t.op("abs", quotient)))
    return quotient


@translates("remainder")
def _remainder(t: Translator, a: Operand, b: Operand) -> Value:
    dtype = DType.F32 if t.result.dtype.is_float else t.result.dtype
    return t.remainder(t.tensor(a, dtype), t.tensor(b, dtype))


@translates("pow")
def _pow(t: Translator, a: Operand, b: Operand) -> Value:
    """Small whole powers become products, which are exact and defined for a negative base."""
    if isinstance(a, Value) and b in (1, 2, 3):
        x = t.cast(a, DType.F32 if t.result.dtype.is_float and b == 3 else t.result.dtype)
        return x if b == 1 else t.mul(x, x) if b == 2 else t.mul(t.mul(x, x), x)
    if isinstance(a, Value) and b in (0.5, -0.5):
        return _unary("sqrt" if b == 0.5 else "rsqrt", t, a)
    if not t.result.dtype.is_float:
        raise UnsupportedError("a power of integers")
    return _arithmetic("pow", t, a, b)


@translates("clamp", "clip")
def _clamp(t: Translator, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = t.cast(x, t.result.dtype)
    x = x if min is None else t.op("maximum", x, t.tensor(min, x.dtype))
    return x if max is None else t.op("minimum", x, t.tensor(max, x.dtype))


@translates("where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar")
def _where(t: Translator, condition: Value, a: Operand, b: Operand) -> Value:
    return t.where(condition, t.tensor(a, t.result.dtype), t.tensor(b, t.result.dtype))


@translates("masked_fill")
def _masked_fill(t: Translator, x: Value, mask: Value, value: Operand) -> Value:
    return _where(t, mask, value, x)


@translates("softplus")
def _softplus(t: Translator, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    if (beta, threshold) == (1, 20):
        return t.op("softplus", x)
    scaled = t.mul(t.widen(x), beta)
    return t.mul(t.where(t.binary("gt", scaled, threshold), scaled, t.op("softplus", scaled)), 1 / beta)


@translates("expm1")
def _expm1(t: Translator, x: Value) -> Value:
    """exp(x) - 1 cancels near 0, where two terms of the series are exact to float32."""
    x = t.widen(x)
    series = t.mul(x, t.add(t.mul(x, t.add(t.mul(x, 1 / 6), 0.5)), 1))
    return t.where(t.binary("lt", t.op("abs", x), 0.01), series, t.sub(t.op("exp", x), 1))


@translates("log1p")
def _log1p(t: Translator, x: Value) -> Value:
    x = t.widen(x)
    series = t.mul(x, t.add(t.mul(x, t.sub(t.mul(x, 1 / 3), 0.5)), 1))
    return t.where(t.binary("lt", t.op("abs", x), 0.01), series, t.op("log", t.add(x, 1)))


@translates("erfinv")
def _erfinv(t: Translator, x: Value) -> Value:
    """Winitzki's estimate, good to 2e-3, and then Newton's method."""
    x, a = t.widen(x), 0.147
    log = t.op("log", t.mul(t.sub(1, x), t.add(1, x)))
    half = t.add(t.mul(log, 0.5), 2 / (math.pi * a))
    square = t.sub(t.op("sqrt", t.sub(t.mul(half, half), t.mul(log, 1 / a))), half)
    y = guess = t.mul(t.op("sign", x), t.op("sqrt", t.op("abs", square)))
    for _ in range(2):
        y = t.sub(y, t.mul(t.sub(t.op("erf", y), x), t.mul(t.op("exp", t.mul(y, y)), math.sqrt(math.pi) / 2)))
    return t.where(t.binary("eq", t.op("abs", x), 1), t.mul(x, math.inf), t.where(t.op("isnan", y), guess, y))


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


@translates("linalg_vector_norm")
def _vector_norm(
    t: Translator, x: Value, ord: float = 2, dim: Sequence[int] | None = None, *_: Any, **__: Any
) -> Value:
    if ord <= 0 or math.isinf(ord):
        raise UnsupportedError(f"a norm of order {ord}")
    x, axes = t.op("abs", t.widen(x)), tuple(sorted(axis % x.rank for axis in dim or range(x.rank)))
    if ord == 1:
        return t.op("sum", x, axes=axes)
    if ord == 2:
        return t.op("sqrt", t.op("sum", t.mul(x, x), axes=axes))
    return t.binary("pow", t.op("sum", t.binary("pow", x, ord), axes=axes), 1 / ord)


@translates("topk")
def _topk(t: Translator, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return t.node("topk", x if x.dtype.is_float else t.widen(x), k=k, axis=dim % x.rank, largest=largest).outputs


TRANSLATIONS["max.dim"] = lambda t, x, dim, keepdim=False: _topk(t, x, 1, dim)
TRANSLATIONS["min.dim"] = lambda t, x, dim, keepdim=False: _topk(t, x, 1, dim, largest=False)
TRANSLATIONS["argmax"] = lambda t, x, dim=None, keepdim=False: _topk(
    t, t.reshape(x, [x.type.numel]) if dim is None else x, 1, dim or 0
)[1]
