"""Writes float16 attention in the form for which TensorRT has a fused kernel.

`sdpa`'s plain form multiplies queries by keys in float32, and TensorRT runs that as eight kernels or more, with the
scores in memory. It fuses only if the scores are cast to float16, though its kernel then keeps them in float32.
"""

from __future__ import annotations

from edgellm.ir import DType, Module, Node, Value
from edgellm.ir.match import match
from edgellm.ir.rewrite import Rewriter, rewrite_module
from edgellm.ops.sdpa import HIDDEN

MAX_HEAD_SIZE = 256


def use_half_attention(module: Module) -> int:
    return rewrite_module(module, _rewrite)


def ends_attention(permute: Node) -> bool:
    """Whether it takes an attention's result out of the layout with tokens first."""
    return match(("reshape", ("permute", ("matmul", "weights", "values"))), permute[0]) is not None


def _rewrite(b: Rewriter, node: Node) -> Value | None:
    if node.op != "sdpa" or node.output.dtype is not DType.F16 or node.attrs["softcap"] or node.operands[4]:
        return None
    q, k, v, mask, scale = node[0], node[1], node[2], node.operands[3], node.attrs["scale"]
    size = q.shape[3]
    if not isinstance(size, int) or size % 8 or size > MAX_HEAD_SIZE or q.shape[2] != k.shape[1] or abs(scale) > 1:
        return None
    # With [tokens, batch x heads, size] in memory, the kernel reads and writes in place. Any other layout is copied.
    (batch, tokens, heads, _), length = q.shape, k.shape[2]
    q, k, v = (
        b.transpose(b.reshape(x, (x.shape[0], batch * heads, x.shape[3])), 0, 1)
        for x in (b.transpose(q, 0, 1), b.permute(k, (2, 0, 1, 3)), b.permute(v, (2, 0, 1, 3)))
    )
    scores = b.widen(b.matmul(b.mul(q, scale), b.transpose(k)))  # scaled first, against overflow
    if mask:
        scores = b.reshape(scores, (batch, heads, tokens, length))
        scores = b.where(mask, scores, HIDDEN) if mask.dtype is DType.BOOL else b.add(scores, b.widen(mask))
    weights = b.cast(b.op("softmax", scores, axis=scores.rank - 1), DType.F16)
    mixed = b.transpose(b.matmul(b.reshape(weights, (batch * heads, tokens, length)), v), 0, 1)
    return b.transpose(b.reshape(mixed, (tokens, batch, heads, v.shape[2])), 0, 1)
