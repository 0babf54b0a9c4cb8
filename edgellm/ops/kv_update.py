"""Appends to a KV cache, which may be a ring buffer. The attention kernels take it in."""

from __future__ import annotations

from edgellm.ir import Value
from edgellm.ir.ops import T, common_dtype, require, require_per_sequence, with_axis
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.causal_mask import positions
from edgellm.ops.lazy_torch import Tensor, like, torch
from edgellm.ops.record import FusedOp, State, TorchOp, define


def type_rule(cache: T, new: T, past: T) -> T:
    batch, _, heads, size = new.shape
    require(with_axis(cache.shape, 2) == (batch, heads, size), "the entries do not fit the cache")
    require_per_sequence(past, batch)
    common_dtype(cache, new)
    return cache


def reference(cache: Tensor, new: Tensor, past: Tensor) -> Tensor:
    """Writes new[B, S, G, D] into cache[B, G, T, D], in place. Position p goes to slot p mod T."""
    slots = (past[:, None] + torch.arange(new.shape[1])) % cache.shape[2]
    cache[torch.arange(len(past))[:, None], :, slots] = new
    return cache


def plain_form(b: Rewriter, cache: Value, new: Value, past: Value) -> Value:
    entries = b.transpose(new, 1, 2)
    slots = b.remainder(positions(b, past, b.iota(new.shape[1], 2, 4)), cache.dim(2))
    return b.op("store", cache, b.op("scatter", cache, b.expand(slots, entries.shape), entries, axis=2))


define(
    FusedOp(
        "kv_update",
        type_rule,
        reference,
        plain_form,
        state=State(operand=0, result=0),
        torch_op=TorchOp("(Tensor cache, Tensor new, Tensor past) -> Tensor", lambda cache, *_: like(cache)),
    )
)
