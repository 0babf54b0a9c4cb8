"""Scaled dot-product attention under any mask tensor. It has no kernel: see `attention`."""

from __future__ import annotations

from edgellm.ir import DType, Value
from edgellm.ir.ops import T, broadcast, common_dtype, require
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, TorchOp, define

HIDDEN = -1e30  # the score of a masked key


def type_rule(q: T, k: T, v: T, mask: T | None, sinks: T | None, *, scale: float, softcap: float) -> T:
    batch, tokens, heads, size = q.shape
    _, kv_heads, length, _ = k.shape
    require(k.shape == (batch, kv_heads, length, size) and v.shape[:3] == k.shape[:3], "shapes do not agree")
    require(isinstance(heads, int) and isinstance(kv_heads, int) and heads % kv_heads == 0, "uneven head groups")
    kinds = T(DType.F32, (heads,)), T(DType.F32, (batch, heads, tokens, 1))
    require(sinks is None or sinks in kinds, "expected one float32 sink for each head, or for each head and token")
    scores = (batch, heads, tokens, length)
    require(mask is None or broadcast(mask.shape, scores) == scores, "the mask does not broadcast to the scores")
    return T(common_dtype(q, k, v), (batch, tokens, heads, v.shape[3]))


def reference(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None, *, scale: float, softcap: float
) -> Tensor:
    """softmax(cap(q kᵀ scale) + mask) v, for q[B, S, H, D] and k, v[B, G, T, D]; the result is laid out as q.

    cap(s) is softcap * tanh(s / softcap), or s if that is 0. A boolean mask keeps where it is true.
    sinks[H] or sinks[B, H, S, 1] is one more score in each softmax, whose value is zero.
    """

    def times(by_head: Tensor, shared: Tensor) -> Tensor:
        """The heads that share a KV head are rows of one matmul."""
        batch, heads, tokens, inner = by_head.shape
        rows = by_head.reshape(batch, k.shape[1], heads // k.shape[1] * tokens, inner)
        return (rows @ shared).view(batch, heads, tokens, shared.shape[3])

    scores = times(q.float().transpose(1, 2), k.float().mT) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, HIDDEN) if mask.dtype is torch.bool else scores + mask.float()
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return times(scores.softmax(-1)[..., : k.shape[2]], v.float()).transpose(1, 2).to(q.dtype)


def plain_form(
    b: Rewriter, q: Value, k: Value, v: Value, mask: Value | None, sinks: Value | None, *, scale: float, softcap: float
) -> Value:
    """The heads that share a KV head become rows of one matmul, so K and V are never repeated."""
    (batch, tokens, heads, size), (_, groups, length, _) = q.shape, k.shape
    rows = (batch, groups, q.dim(2) // k.dim(1) * tokens)
    grouped = b.reshape(b.transpose(b.widen(q), 1, 2), (*rows, size))
    scores = b.mul(b.reshape(b.matmul(grouped, b.transpose(b.widen(k))), (batch, heads, tokens, length)), scale)
    if softcap:
        scores = b.mul(b.op("tanh", b.mul(scores, 1 / softcap)), softcap)
    if mask:
        scores = b.where(mask, scores, HIDDEN) if mask.dtype is DType.BOOL else b.add(scores, b.widen(mask))
    if sinks:
        sinks = b.reshape(sinks, (heads, 1, 1)) if sinks.rank == 1 else sinks
        scores = b.cat([scores, b.expand(sinks, (batch, heads, tokens, 1))], 3)
    weights = b.cast(b.slice(b.op("softmax", scores, axis=3), 3, 0, length), v.dtype)
    mixed = b.matmul(b.reshape(weights, (*rows, length)), v)
    return b.transpose(b.reshape(mixed, (batch, heads, tokens, v.shape[3])), 1, 2)


def fake(q: Tensor, k: Tensor, v: Tensor, *_: Tensor | None, **attrs: float) -> Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))


define(
    FusedOp(
        "sdpa",
        type_rule,
        reference,
        plain_form,
        torch_op=TorchOp(
            "(Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, *, float scale, float softcap) -> Tensor", fake
        ),
    )
)
