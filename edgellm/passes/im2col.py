"""Writes a float16 convolution as a GEMM over its patches (im2col), with channels last.

TensorRT-RTX sums a float16 GEMM in float32 when asked, but a convolution only by running it in TF32, on float32
tensors. A 1 x 1 convolution needs no copy. Any other writes its patches out first, so a large one is left as it is.
"""

from __future__ import annotations

import math

from edgellm.ir import DType, Graph, Node, Size, Value, evaluate
from edgellm.ir.ops import with_axis
from edgellm.ir.rewrite import Rewriter, rewrite

FROM_CHANNELS_LAST = (0, 3, 1, 2)
MAX_PATCH_BYTES = 2**28
TERMS = 8  # tensor cores need a multiple of this in each sum


def convolutions_as_gemms(graph: Graph) -> int:
    return rewrite(graph, _as_gemm)


def ends_convolution(permute: Node) -> bool:
    return permute[0].op == "linear" and permute.attrs["order"] == FROM_CHANNELS_LAST


def _as_gemm(b: Rewriter, node: Node) -> Value | None:
    if node.op != "conv" or node.output.dtype is not DType.F16 or node.output.rank != 4 or node.attrs["groups"] > 1:
        return None
    (batch, _, *counts), (filters, channels, *window) = node.output.shape, node[1].type.concrete()
    places = evaluate(batch * counts[0] * counts[1], b.graph.largest)
    if math.prod(window) > 1 and 2 * places * channels * math.prod(window) > MAX_PATCH_BYTES:
        return None
    x = b.permute(node[0], (0, 2, 3, 1))
    weight = b.reshape(node[1], (filters, 1, 1, channels)) if window == [1, 1] else b.permute(node[1], (0, 2, 3, 1))
    for axis in (2, 1):  # the columns of a patch, and then its rows, join the channels
        count, size = counts[axis - 1], window[axis - 1]
        stride, padding, dilation = (node.attrs[name][axis - 1] for name in ("stride", "padding", "dilation"))
        if (stride, padding, dilation) == (size, 0, 1):
            x = _tiles(b, x, axis, count, size)
        else:
            x = b.cat(b.taps(x, axis, count, size, stride, padding, dilation, 0), 3)
        weight = b.reshape(weight, (*with_axis(weight.shape[:3], axis, 1), x.shape[3]))
        ragged = x.dim(3) % TERMS
        x, weight = _aligned(b, x), _aligned(b, weight)
        if ragged and axis == 2 and window[0] > 1:
            x = _written_out(b, x)
    return b.permute(b.op("linear", x, b.reshape(weight, (filters, x.shape[3])), None), FROM_CHANNELS_LAST)


def _tiles(b: Rewriter, x: Value, axis: int, count: Size, size: int) -> Value:
    """Windows that lie end to end need no slices."""
    if size == 1:
        return x
    apart = b.reshape(b.slice(x, axis, 0, count * size), with_axis(x.shape, axis, count, size))
    ordered = apart if axis == 2 else b.transpose(apart, 2, 3)
    return b.reshape(ordered, (*ordered.shape[:3], size * x.shape[3]))


def _aligned(b: Rewriter, x: Value) -> Value:
    return b.cat([x, b.expand(b.constant(0, x.dtype), with_axis(x.shape, 3, -x.dim(3) % TERMS))], 3)


def _written_out(b: Rewriter, x: Value) -> Value:
    """`x` times the identity. TensorRT would fuse its padding into the rows' copy, and not vectorize that."""
    rows, columns = (b.iota(x.shape[3], axis, 2) for axis in (0, 1))
    return b.op("linear", x, b.cast(b.binary("eq", rows, columns), x.dtype), None)
