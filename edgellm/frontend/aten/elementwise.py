"""Arithmetic, comparisons and activations, with torch's type promotion made explicit."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.bits import bitwise
from edgellm.frontend.aten.translator import TRANSLATIONS, Scalar, Translator, translates
from edgellm.ir import DType, Value, ops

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


def arithmetic(op: str, t: Translator, a: Operand, b: Operand, alpha: float = 1) -> Value:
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
    if t.result.dtype is DType.BOOL:
        return t.op(op, *(t.tensor(x, DType.BOOL) for x in operands))
    if op == "logical_and" and isinstance(mask := operands[1], int) and 0 <= mask < 2**30 and not mask & (mask + 1):
        return t.remainder(t.tensor(operands[0], t.result.dtype), mask + 1)  # the low bits
    return bitwise(t, op, *(t.tensor(x, t.result.dtype) for x in operands))


def _shift(op: str, t: Translator, x: Operand, bits: Operand) -> Value:
    if not isinstance(bits, int) or not 0 <= bits < 8 * t.result.dtype.itemsize - 1:
        raise UnsupportedError("bitwise arithmetic on integers")
    return t.binary(op, t.tensor(x, t.result.dtype), 1 << bits)


def _unary(op: str, t: Translator, x: Value) -> Value:
    if not t.result.dtype.is_float and op in ("floor", "ceil", "round", "relu"):
        return t.binary("maximum", x, 0) if op == "relu" else x
    return t.op(op, t.cast(x, t.result.dtype))


def _register(make: Callable[..., Value], table: dict[str, str]) -> None:
    TRANSLATIONS.update({name: partial(make, op) for name, op in table.items()})


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_register(_unary, _same(*(op for op in ops.UNARY if op not in ("gelu", "gelu_tanh", "softplus", "round"))))
_register(_unary, {"round.default": "round"})
_register(arithmetic, _same("add", "sub", "mul", "maximum", "minimum"))
_register(arithmetic, {"max.other": "maximum", "min.other": "minimum", "clamp_min": "maximum", "clamp_max": "minimum"})
_register(_shift, dict.fromkeys(("__lshift__", "bitwise_left_shift"), "mul"))
_register(_shift, dict.fromkeys(("__rshift__", "bitwise_right_shift"), "floor_divide"))
for _name in ("and", "or", "xor", "not"):
    _register(_logical, dict.fromkeys((f"logical_{_name}", f"bitwise_{_name}", f"__{_name}__"), f"logical_{_name}"))
for _name in ("eq", "ne", "lt", "gt", "le", "ge"):
    TRANSLATIONS[_name] = partial(_compare, _name.replace("ne", "eq"), _name == "ne")
TRANSLATIONS["isnan"] = lambda t, x: t.op("isnan", t.widen(x))
TRANSLATIONS["isinf"] = lambda t, x: t.op("isinf", t.widen(x))
TRANSLATIONS["square"] = lambda t, x: arithmetic("mul", t, x, x)
TRANSLATIONS["rsub"] = lambda t, a, b, alpha=1: arithmetic("sub", t, b, a, alpha)
TRANSLATIONS["gelu"] = lambda t, x, approximate="none": t.op("gelu_tanh" if approximate == "tanh" else "gelu", x)


@translates("trunc")
def trunc(t: Translator, x: Value) -> Value:
    return t.where(t.binary("lt", x, 0), t.op("ceil", x), t.op("floor", x)) if x.dtype.is_float else x


@translates("round.decimals")
def _round(t: Translator, x: Value, *, decimals: int) -> Value:
    first, second = ("mul", "div") if decimals >= 0 else ("div", "mul")
    return t.binary(second, t.op("round", t.binary(first, t.widen(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@translates("pow")
def _pow(t: Translator, a: Operand, b: Operand) -> Value:
    """Small whole powers become multiplications, which are exact and defined for a negative base."""
    if isinstance(a, Value) and b in (1, 2, 3):
        x = t.cast(a, DType.F32 if t.result.dtype.is_float and b == 3 else t.result.dtype)
        return x if b == 1 else t.mul(x, x) if b == 2 else t.mul(t.mul(x, x), x)
    if isinstance(a, Value) and b in (0.5, -0.5):
        return _unary("sqrt" if b == 0.5 else "rsqrt", t, a)
    if not t.result.dtype.is_float:
        raise UnsupportedError("a power of integers")
    return arithmetic("pow", t, a, b)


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
