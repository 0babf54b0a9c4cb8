"""A low-bit matrix or an FP8 KV cache as floats. The GEMV, GEMM and attention kernels take it in.

The plain form is arithmetic alone, so it needs no type that a GPU or a TensorRT might lack.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from edgellm.ir import DType, Value
from edgellm.ir.ops import T, require
from edgellm.ir.packing import FORMATS, Packing
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.lazy_torch import Tensor, torch_dtype
from edgellm.ops.low_bit import by_column, decode, from_words
from edgellm.ops.record import FusedOp, define


def type_rule(
    codes: T,
    scales: T | None,
    zeros: T | None,
    factors: T,
    *,
    format: str,
    inner: int,
    group: int,
    dtype: DType,
    **_: bool,
) -> T:
    require(format in FORMATS, "unknown format")
    packing = Packing(format, group, scales.dtype if scales else DType.I32, zeros is not None)
    *expected, by_row = packing.parts(codes.shape[:-1], inner).values()
    require([codes, scales, zeros] == expected and factors in (by_row, T(DType.F32, (1,))), "the parts do not agree")
    return T(dtype, (*codes.shape[:-1], inner))


def reference(
    codes: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    factors: Tensor,
    *,
    format: str,
    inner: int,
    group: int,
    dtype: DType,
    quantize_inputs: bool = False,
) -> Tensor:
    """(code - zero) * scale * factor, rounded once."""
    values = decode(from_words(codes, FORMATS[format].bits, inner), format)
    if FORMATS[format].is_integer:
        values -= FORMATS[format].zero if zeros is None else by_column(from_words(zeros, 8), group, inner)
    if scales is not None:
        by_group = scales.float() if scales.is_floating_point() else decode(from_words(scales, 8), "fp8")
        values *= by_column(by_group, group, inner)
    return values.mul_(factors).to(torch_dtype(dtype))


def dense(parts: Sequence[Tensor | None], packing: Packing, inner: int) -> Tensor:
    """The float32 matrix that a packing's parts mean."""
    codes, scales, zeros, factors = parts
    assert codes is not None
    assert factors is not None
    format, group = packing.format, packing.group
    return reference(codes, scales, zeros, factors, format=format, inner=inner, group=group, dtype=DType.F32)


def plain_form(
    b: Rewriter,
    codes: Value,
    scales: Value | None,
    zeros: Value | None,
    factors: Value,
    *,
    format: str,
    inner: int,
    group: int,
    dtype: DType,
    quantize_inputs: bool = False,
) -> Value:
    def spread(by_group: Value) -> Value:
        return b.slice(b.repeat_interleave(by_group, by_group.rank - 1, group), -1, 0, inner)

    values = b.slice(_fields(b, codes, FORMATS[format].bits), -1, 0, inner)
    if FORMATS[format].is_integer:
        values = b.sub(values, spread(_fields(b, zeros, 8)) if zeros else FORMATS[format].zero)
    else:
        values = _decode(b, values, format)
    if scales:
        by_group = b.widen(scales) if scales.dtype.is_float else _decode(b, _fields(b, scales, 8), "fp8")
        values = b.mul(values, spread(by_group))
    return b.cast(b.mul(values, factors), dtype)


def int32_vector(b: Rewriter, numbers: list[int]) -> Value:
    return b.cat([b.reshape(b.constant(number, DType.I32), (1,)) for number in numbers], 0)


def _fields(b: Rewriter, words: Value, bits: int) -> Value:
    """As float32."""
    shifted = b.binary(
        "floor_divide", b.unsqueeze(words, words.rank), int32_vector(b, [2**n for n in range(0, 32, bits)])
    )
    return b.reshape(b.widen(b.remainder(shifted, 2**bits)), (*words.shape[:-1], words.shape[-1] * (32 // bits)))


def power_of_two(b: Rewriter, exponent: Value) -> Value:
    """Exact for whole exponents from 0 to 14."""
    return b.op("round", b.op("exp", b.mul(exponent, math.log(2))))


def _decode(b: Rewriter, codes: Value, format: str) -> Value:
    bits, _, mantissa = FORMATS[format]
    negative = b.op("floor", b.mul(codes, 2.0 ** (1 - bits)))
    size = b.sub(codes, b.mul(negative, 2 ** (bits - 1)))
    shift = b.binary("maximum", b.sub(b.op("floor", b.mul(size, 2.0**-mantissa)), 1), 0)
    units = b.mul(b.sub(size, b.mul(shift, 2**mantissa)), power_of_two(b, shift))
    smallest = 2.0 ** (2 - 2 ** (bits - mantissa - 2) - mantissa)
    return b.mul(units, b.mul(b.sub(0.5, negative), 2 * smallest))


define(FusedOp("dequantize", type_rule, reference, plain_form))
