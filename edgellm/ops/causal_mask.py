"""The causal, sliding-window or chunked mask over a KV cache, as a tensor. `attention` needs none."""

from __future__ import annotations

from edgellm.ir import DType, Size, Value
from edgellm.ir.ops import T, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, TorchOp, define


def type_rule(past: T, *within: T, tokens: Size, capacity: int, window: int, chunk: int) -> T:
    require_per_sequence(past, past.shape[0])
    require(within in ((), (T(DType.BOOL, (past.shape[0], 1, tokens, tokens)),)), "expected a mask among new tokens")
    return T(DType.BOOL, (past.shape[0], 1, tokens, capacity))


def reference(
    past: Tensor, within: Tensor | None = None, *, tokens: int, capacity: int, window: int, chunk: int
) -> Tensor:
    """[B, 1, S, T]: whether each new token sees each slot of a cache that already holds the new tokens.

    A token sees itself and earlier ones: the last `window` of them, or those in its `chunk`, where not 0.
    It also sees the new tokens that within[B, 1, S, S] names, such as the rest of its image.
    """
    query = (past[:, None] + torch.arange(tokens))[:, None, :, None]
    newest = query[:, :, -1:]
    key = newest - (newest - torch.arange(capacity)) % capacity
    visible = (key >= 0) & (key <= query)
    if window:
        visible &= key > query - window
    if chunk:
        visible &= key // chunk == query // chunk
    if within is not None:
        new = (key - query[:, :, :1]).expand_as(visible)
        visible |= (new >= 0) & within.gather(3, new.clamp(min=0).long())
    return visible


def plain_form(
    b: Rewriter, past: Value, within: Value | None = None, *, tokens: Size, capacity: int, window: int, chunk: int
) -> Value:
    query, newest = positions(b, past, b.iota(tokens, 2, 4)), positions(b, past, b.size(tokens - 1))
    slot = b.cast(b.iota(capacity, 3, 4), DType.I32)
    key = b.sub(newest, b.remainder(b.add(b.sub(newest, slot), capacity), capacity))
    first = b.binary("maximum", b.sub(query, window - 1), 0) if window else b.constant(0, DType.I32)
    if chunk:
        first = b.binary("maximum", first, b.sub(query, b.remainder(query, chunk)))
    visible = b.op("logical_not", b.op("logical_or", b.op("lt", key, first), b.op("gt", key, query)))
    if within is None:
        return visible
    new = b.sub(key, b.reshape(past, (past.shape[0], 1, 1, 1)))
    index = b.expand(b.cast(b.binary("maximum", new, 0), DType.I64), visible.shape)
    named = b.where(b.binary("lt", new, 0), 0, b.op("gather", b.cast(within, DType.I32), index, axis=3))
    return b.op("logical_or", visible, b.binary("gt", named, 0))


def positions(b: Rewriter, past: Value, offsets: Value) -> Value:
    return b.add(b.reshape(past, (past.shape[0], 1, 1, 1)), b.cast(offsets, DType.I32))


def _fake(past: Tensor, within: Tensor | None = None, *, tokens: int, capacity: int, **_: int) -> Tensor:
    return past.new_empty((past.shape[0], 1, tokens, capacity), dtype=torch.bool)


define(
    FusedOp(
        "causal_mask",
        type_rule,
        reference,
        plain_form,
        torch_op=TorchOp(
            "(Tensor past, Tensor? within=None, *, SymInt tokens, int capacity, int window, int chunk) -> Tensor", _fake
        ),
    )
)
