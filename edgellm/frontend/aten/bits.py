"""Bitwise logic on integers. TensorRT has none, so the bits are laid along an axis, as booleans."""

from __future__ import annotations

from edgellm.frontend.aten.translator import Translator
from edgellm.ir import Value


def bitwise(t: Translator, op: str, *operands: Value) -> Value:
    """`op` is the logical op that is applied to each bit, in two's complement."""
    if op == "logical_not":
        return t.sub(-1, operands[0])
    dtype = operands[0].dtype
    bits = 8 * dtype.itemsize - 1  # without the sign
    powers = t.reshape(t.constant(1, dtype), (1,))
    while (known := powers.dim(0)) < bits:
        powers = t.cat([powers, t.mul(t.slice(powers, 0, 0, min(known, bits - known)), 1 << known)], 0)
    shifted = (t.op("floor_divide", t.unsqueeze(x, x.rank), powers) for x in operands)
    planes = t.op(op, *(t.binary("eq", t.remainder(x, 2), 1) for x in shifted))
    total = t.reshape(t.reduce("sum", t.where(planes, powers, 0)), planes.shape[:-1])
    return t.add(
        total, t.where(t.op(op, *(t.binary("lt", x, 0) for x in operands)), t.constant(-(1 << bits), dtype), 0)
    )
