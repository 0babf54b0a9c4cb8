"""Makes TensorRT's GEMMs and convolutions as exact as PyTorch's, in every network."""

from __future__ import annotations

import math
from collections.abc import Callable

from edgellm.ir import DType, Node, Value
from edgellm.lowering.network import Network, Tensor

SHORT_SUM = 64  # terms, which a tensor core adds in four steps. A convolution with no more stays in float16


def exact_matmul(n: Network, node: Node, multiply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A matmul of the node's first two operands in which float16 is summed in float32, and float32 means float32.

    TensorRT is free to accumulate float16 in float16. A strongly typed network forbids that with casts to float32
    before the layer and back after it, which the builder removes around a GEMM.

    TensorRT-RTX rounds float32 to TF32's 11 bits whatever its flag says. So each operand is split into its first 8
    bits, which survive that, and the rest. Three matmuls then keep 19.
    """
    if _needs_float32_sums(n, node):
        return n.cast(multiply(n.cast(a, DType.F32), n.cast(b, DType.F32)), DType.F16)
    if not n.tensorrt.is_rtx or all(map(_has_16_bits, node.inputs[:2])):
        return multiply(a, b)
    a_high, b_high = (n.cast(n.cast(x, DType.BF16), DType.F32) for x in (a, b))
    a_low, b_low = n.elementwise("SUB", a, a_high), n.elementwise("SUB", b, b_high)
    coarse = multiply(a_high, b_high)
    fine = n.elementwise("SUM", multiply(a_high, b_low), multiply(a_low, b))
    return n.add("select", n.unary("ISINF", coarse), coarse, n.elementwise("SUM", coarse, fine))


def _needs_float32_sums(n: Network, node: Node) -> bool:
    """Around a convolution the casts stay.

    TensorRT-RTX then runs it in TF32, which holds float16 exactly, but standard TensorRT would leave the tensor cores.
    """
    if node.output.dtype is not DType.F16:
        return False
    return node.op != "conv" or (n.tensorrt.is_rtx and math.prod(node[1].type.concrete()[1:]) > SHORT_SUM)


def _has_16_bits(value: Value) -> bool:
    while value.op in ("cast", "reshape", "permute", "slice", "expand") and value.dtype is DType.F32:
        value = value.node[0]
    return value.dtype in (DType.F16, DType.BF16)
