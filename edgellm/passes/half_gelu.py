"""Writes a float16 GELU with one exponential. With `erf` and a division, it takes about as long as the GEMM before it.

The normal distribution's tail beyond t is exp(p(t)) for a polynomial p. The GELU is then within 3e-6 of the exact one.
"""

from __future__ import annotations

from edgellm.ir import DType, Graph, Node, Value
from edgellm.ir.rewrite import Rewriter, rewrite

# A minimax fit on [0, 6], highest power first. That power's sign takes the tail to 0 beyond.
LOG_TAIL = (-0.00029045124, 0.0046795513, -0.035478304, -0.31911986, -0.79765943, -0.69315638)


def use_half_gelu(graph: Graph) -> int:
    return rewrite(graph, _rewrite)


def _rewrite(b: Rewriter, node: Node) -> Value | None:
    if node.op != "gelu" or node.output.dtype is not DType.F16:
        return None
    t = b.op("abs", x := b.widen(node[0]))
    exponent = b.add(b.mul(t, LOG_TAIL[0]), LOG_TAIL[1])
    for coefficient in LOG_TAIL[2:]:
        exponent = b.add(b.mul(exponent, t), coefficient)
    # relu(x) - t * tail, in ops that TensorRT joins to a GEMM, and so that NaN and infinity come out as they go in.
    below_relu = b.mul(b.binary("minimum", t, 8), b.op("exp", exponent))
    return b.cast(b.sub(b.mul(b.add(x, t), 0.5), below_relu), DType.F16)
