"""Keeps the last few tokens of a stream, for a layer that looks a fixed way back. It has no kernel."""

from __future__ import annotations

from edgellm.ir import DType, Value
from edgellm.ir.ops import T, common_dtype, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.lazy_torch import Tensor, like, torch
from edgellm.ops.record import FusedOp, State, TorchOp, define
from edgellm.ops.recurrence import one_of_each_run, state_rows


def type_rule(x: T, state: T, count: T, *, history: bool = False) -> list[T]:
    (batch, tokens, channels), kept = x.shape, state.shape[1]
    require(state.shape == (state_rows(x, history), kept, channels), "shapes differ")
    require_per_sequence(count, batch)
    return [T(common_dtype(x, state), (batch, kept + tokens, channels)), state]


def reference(x: Tensor, state: Tensor, count: Tensor, *, history: bool = False) -> tuple[Tensor, Tensor]:
    """x[B, S, C] behind state[B, W, C], which holds the tokens before it; and the last W real ones of those."""
    (batch, tokens, _), kept = x.shape, state.shape[1]
    window = torch.cat([state[count + tokens * torch.arange(batch)] if history else state, x], 1)
    starts = [range(1, tokens + 1) if history else [n] for n in count.tolist()]
    return window, torch.stack([row[n : n + kept] for row, each in zip(window, starts, strict=True) for n in each])


def plain_form(b: Rewriter, x: Value, state: Value, count: Value, *, history: bool = False) -> list[Value]:
    window, kept = b.cat([one_of_each_run(b, state, count) if history else state, x], 1), state.dim(1)
    if history:
        new = b.reshape(b.cat([b.slice(window, 1, n + 1, kept) for n in range(x.dim(1))], 1), state.shape)
    else:
        last = b.add(b.reshape(count, (x.shape[0], 1, 1)), b.cast(b.iota(kept, 1, 3), DType.I32))
        new = b.op("gather", window, b.expand(last, state.shape), axis=1)
    return [window, b.op("store", state, new)]


def _fake(x: Tensor, state: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty((x.shape[0], state.shape[1] + x.shape[1], x.shape[2])), like(state)


define(
    FusedOp(
        "recent_tokens",
        type_rule,
        reference,
        plain_form,
        state=State(operand=1, result=1, count_operand=2),
        torch_op=TorchOp("(Tensor x, Tensor state, Tensor count) -> (Tensor, Tensor)", _fake),
    )
)
