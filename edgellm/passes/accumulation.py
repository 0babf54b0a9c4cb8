"""Asks for float32 sums in float16 GEMMs and convolutions, as PyTorch has them.

TensorRT is otherwise free to accumulate in float16. A strongly typed network asks with casts to float32 before a layer
and back after it. Around a GEMM the builder removes them. Around a convolution it does not: TensorRT-RTX then runs it
in TF32, which holds float16 exactly, but standard TensorRT would leave the tensor cores.
"""

from __future__ import annotations

import math
from functools import partial

from edgellm.ir import DType, Graph, Node, Value
from edgellm.ir.rewrite import Rewriter, rewrite

SHORT_SUM = 64  # terms, which a tensor core adds in four steps. A convolution with no more stays in float16


def accumulate_in_float32(graph: Graph, convolutions: bool) -> int:
    return rewrite(graph, partial(_widen, convolutions))


def _widen(convolutions: bool, b: Rewriter, node: Node) -> Value | None:
    if node.op not in ("linear", "matmul", "conv") or node.output.dtype is not DType.F16:
        return None
    if node.op == "conv" and not (convolutions and math.prod(node[1].type.concrete()[1:]) > SHORT_SUM):
        return None
    no_bias = [None] if node.op == "linear" else []
    y = b.cast(b.op(node.op, b.widen(node[0]), b.widen(node[1]), *no_bias, **node.attrs), DType.F16)
    return b.add(y, b.reshape(node[2], (*[1] * (y.rank - 1), y.shape[-1]))) if len(node.inputs) > 2 else y
