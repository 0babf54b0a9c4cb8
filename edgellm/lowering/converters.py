"""One converter for each plain op. Each takes the network, the node, its operands as tensors, and its attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from edgellm.ir import DType, Node, Size, evaluate
from edgellm.ir.ops import with_axis
from edgellm.lowering.accumulation import exact_matmul
from edgellm.lowering.network import Network, Tensor

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}

BINARY = {
    **{"add": "SUM", "sub": "SUB", "mul": "PROD", "div": "DIV", "pow": "POW", "floor_divide": "FLOOR_DIV"},
    **{"maximum": "MAX", "minimum": "MIN", "eq": "EQUAL", "lt": "LESS", "gt": "GREATER"},
    **{"logical_and": "AND", "logical_or": "OR", "logical_xor": "XOR"},
}
UNARY = {
    **{op: op.upper() for op in ("exp", "log", "sqrt", "sin", "cos", "erf", "floor", "ceil", "round")},
    **{op: op.upper() for op in ("neg", "abs", "sign", "isnan", "isinf")},
    **{op: op.upper() for op in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")},
    **{"reciprocal": "RECIP", "logical_not": "NOT"},
}
ACTIVATIONS = {"tanh": "TANH", "sigmoid": "SIGMOID", "relu": "RELU", "gelu": "GELU_ERF", "gelu_tanh": "GELU_TANH"}
REDUCTIONS = {"sum": "SUM", "mean": "AVG", "amax": "MAX", "amin": "MIN", "prod": "PROD"}
SCAN_RADIX = 8
# Computed in float32 and rounded once, as torch computes them. The builder fuses the casts away.
IN_FLOAT32 = {*UNARY, *ACTIVATIONS, *REDUCTIONS, "rsqrt", "silu", "softplus", "pow", "div", "softmax", "cumsum", "topk"}
IN_FLOAT32 -= {"relu"}  # it is exact in any type, and TensorRT then makes it part of a convolution


def converts(*ops: str) -> Callable[[Converter], Converter]:
    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(ops, function))
        return function

    return register


def convert(n: Network, node: Node, operands: list[Tensor | None]) -> list[Tensor]:
    if node.op in IN_FLOAT32 and node[0].dtype.is_float:
        operands = [n.cast(x, DType.F32) for x in operands]
    result = CONVERTERS[node.op](n, node, *operands, **node.attrs)
    results = result if isinstance(result, list) else [result]
    return [n.cast(tensor, value.dtype) for tensor, value in zip(results, node.outputs, strict=True)]


def _aligned(n: Network, node: Node, *operands: Tensor) -> list[Tensor]:
    return [n.with_rank(x, value.shape, node.output.rank) for x, value in zip(operands, node.inputs, strict=True)]


CONVERTERS.update(
    {
        **dict.fromkeys(BINARY, lambda n, node, a, b: n.elementwise(BINARY[node.op], *_aligned(n, node, a, b))),
        **dict.fromkeys(UNARY, lambda n, node, x: n.unary(UNARY[node.op], x)),
        **dict.fromkeys(ACTIVATIONS, lambda n, node, x: _activation(n, ACTIVATIONS[node.op], x)),
        "rsqrt": lambda n, node, x: n.unary("RECIP", n.unary("SQRT", x)),
        "silu": lambda n, node, x: n.elementwise("PROD", x, _activation(n, "SIGMOID", x)),
        "where": lambda n, node, *operands: n.add("select", *_aligned(n, node, *operands)),
        "constant": lambda n, node, value, dtype: n.constant(value, dtype),
        "size": lambda n, node, size: n.reshape(n.sizes([size]), ()),
        "reshape": lambda n, node, x, shape: n.reshape(x, shape),
        "permute": lambda n, node, x, order: n.add("shuffle", x, first_transpose=order),
        "cat": lambda n, node, *parts, axis: n.add("concatenation", list(parts), axis=axis),
        "index_select": lambda n, node, x, index, axis: n.add("gather", x, index, axis),
        "gather": lambda n, node, x, index, axis: n.add("gather_v2", x, index, n.trt.GatherMode.ELEMENT, axis=axis),
        "scatter": lambda n, node, *operands, axis: n.add("scatter", *operands, n.trt.ScatterMode.ELEMENT, axis=axis),
    }
)


def _activation(n: Network, kind: str, x: Tensor) -> Tensor:
    return n.add("activation", x, getattr(n.trt.ActivationType, kind))


@converts("cast")
def _cast(n: Network, node: Node, x: Tensor, dtype: DType) -> Tensor:
    if not dtype.is_byte:
        return n.cast(x, dtype)
    wide = DType.I64 if node[0].dtype is DType.I64 else DType.I32
    span, lowest = (n.constant(np.full((1,) * node[0].rank, each), wide) for each in (256, np.iinfo(dtype.numpy).min))
    x = n.cast(x, wide)
    turns = n.elementwise("FLOOR_DIV", n.elementwise("SUB", x, lowest), span)
    return n.elementwise("SUB", x, n.elementwise("PROD", turns, span))


@converts("softplus")
def _softplus(n: Network, node: Node, x: Tensor) -> Tensor:
    """relu(x) + log(1 + e) with e = exp(-|x|). TensorRT's own overflows, and 1 + e loses a small e."""

    def number(value: float) -> Tensor:
        return n.constant(np.full((1,) * node.output.rank, value), DType.F32)

    e = n.unary("EXP", n.unary("NEG", n.unary("ABS", x)))
    inner = n.elementwise("SUB", n.elementwise("PROD", e, number(1 / 3)), number(0.5))
    series = n.elementwise("PROD", e, n.elementwise("SUM", n.elementwise("PROD", e, inner), number(1)))
    direct = n.unary("LOG", n.elementwise("SUM", e, number(1)))
    tail = n.add("select", n.elementwise("LESS", e, number(0.02)), series, direct)
    return n.elementwise("SUM", _activation(n, "RELU", x), tail)


@converts("iota")
def _iota(n: Network, node: Node, size: Size) -> Tensor:
    inputs = {0: n.sizes([size]), 1: n.constant(0, DType.I32), 2: n.constant([1], DType.I32)}
    return n.add("fill", (1,), n.trt.FillOperation.LINSPACE, n.type(DType.I32), inputs=inputs)


@converts("expand")
def _expand(n: Network, node: Node, x: Tensor, shape: tuple[Size, ...]) -> Tensor:
    padded = (1,) * (len(shape) - node[0].rank) + node[0].shape
    return n.slice(_aligned(n, node, x)[0], [0] * len(shape), shape, [int(size != 1) for size in padded])


@converts("slice")
def _slice(n: Network, node: Node, x: Tensor, axis: int, start: Size, size: Size, step: int) -> Tensor:
    strides = [step if each == axis else 1 for each in range(node.output.rank)]
    return n.slice(x, with_axis((0,) * node.output.rank, axis, start), node.output.shape, strides)


@converts(*REDUCTIONS)
def _reduce(n: Network, node: Node, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return n.add("reduce", x, getattr(n.trt.ReduceOperation, REDUCTIONS[node.op]), sum(1 << a for a in axes), True)


@converts("cumsum")
def _cumsum(n: Network, node: Node, x: Tensor, axis: int) -> Tensor:
    if n.tensorrt.has("add_cumulative"):
        return n.add("cumulative", x, n.constant(axis, DType.I32), n.trt.CumulativeOperation.SUM, False, False)
    # Each round sums a window whose entries lie SCAN_RADIX times as far apart as in the round before. Rounds of pairs
    # would be fused, and each would double the time of the build.
    length, ones, distance = node[0].shape[axis], (1,) * node[0].rank, 1
    positions, zero = n.reshape(_iota(n, node, length), (length, 1)), n.constant([[0]], DType.I32)
    nothing = n.constant(np.zeros((*ones, 1)), DType.F32 if node[0].dtype.is_float else node[0].dtype)
    while distance < evaluate(length, n.largest):
        window = n.elementwise("SUB", positions, n.constant([np.arange(SCAN_RADIX) * distance], DType.I32))
        outside = n.reshape(n.elementwise("LESS", window, zero), with_axis(ones, axis, length, SCAN_RADIX))
        terms = n.add("select", outside, nothing, n.add("gather", x, n.elementwise("MAX", window, zero), axis))
        x, distance = n.add("reduce", terms, n.trt.ReduceOperation.SUM, 2 << axis, False), distance * SCAN_RADIX
    return x


@converts("softmax")
def _softmax(n: Network, node: Node, x: Tensor, axis: int) -> Tensor:
    if node[0].rank > 1:
        return n.add("softmax", x, axes=1 << axis)
    return n.reshape(n.add("softmax", n.with_rank(x, node[0].shape, 2), axes=2), node[0].shape)  # it wants two axes


@converts("topk")
def _topk(n: Network, node: Node, x: Tensor, k: int, axis: int, largest: bool) -> list[Tensor]:
    shape = node[0].shape if node[0].rank > 1 else (*node[0].shape, 1)  # TensorRT wants two axes or more
    operation = n.trt.TopKOperation.MAX if largest else n.trt.TopKOperation.MIN
    layer = n.layer("topk", x if node[0].rank > 1 else n.reshape(x, shape), operation, k, 1 << axis)
    return [layer.get_output(i) if node[0].rank > 1 else n.reshape(layer.get_output(i), (k,)) for i in (0, 1)]


@converts("matmul")
def _matmul(n: Network, node: Node, a: Tensor, b: Tensor) -> Tensor:
    plain = n.trt.MatrixOperation.NONE
    return exact_matmul(n, node, lambda x, y: n.add("matrix_multiply", x, plain, y, plain), *_aligned(n, node, a, b))


@converts("linear")
def _linear(n: Network, node: Node, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rank, how = node[0].rank, n.trt.MatrixOperation

    def multiply(rows: Tensor, matrix: Tensor) -> Tensor:
        return n.add("matrix_multiply", rows, how.NONE if rank > 1 else how.VECTOR, matrix, how.TRANSPOSE)

    y = exact_matmul(n, node, multiply, x, n.with_rank(weight, node[1].shape, max(rank, 2)))
    return y if bias is None else n.elementwise("SUM", y, n.with_rank(bias, node[2].shape, rank))


@converts("conv")
def _conv(n: Network, node: Node, x: Tensor, weight: Tensor, shape: Any, groups: int, **how: Any) -> Tensor:
    window, empty = node[1].type.concrete()[2:], n.trt.Weights(n.type(node[0].dtype))
    settings = {f"{name}_nd": value for name, value in how.items()} | {"num_groups": groups}

    def convolve(image: Tensor, filters: Tensor) -> Tensor:
        return n.add("convolution_nd", image, shape[1], window, empty, inputs={1: filters}, **settings)

    return exact_matmul(n, node, convolve, x, weight)
