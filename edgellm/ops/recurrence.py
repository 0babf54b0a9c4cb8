"""What the recurrent ops share.

With `history`, such an op keeps its state after each token, so that speculation can go back to any of them. The state
then has S rows for each sequence, and `count` names the one of them to start from.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from edgellm.ir import Builder, DType, Size, Value
from edgellm.ir.ops import T, require
from edgellm.ir.rewrite import Rewriter
from edgellm.ops.lazy_torch import Tensor, torch


def state_rows(x: T, history: bool) -> Size:
    """Recurrent state has a row for each sequence or, as a history, for each token of each."""
    require(not history or all(isinstance(size, int) for size in x.shape[:2]), "a history takes fixed runs of tokens")
    return x.shape[0] * x.shape[1] if history else x.shape[0]


def with_history(step: Callable[..., tuple[Tensor, Tensor]], rows: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """For a reference. `step` takes a slice of the tokens, the state and the count."""
    tokens = len(rows) // len(start)
    outputs, states = [], [rows[start + tokens * torch.arange(len(start))]]
    for token in range(tokens):
        output, state = step(slice(token, token + 1), states[-1], torch.ones_like(start))
        outputs.append(output)
        states.append(state)
    return torch.cat(outputs, 1), torch.stack(states[1:], 1).flatten(0, 1)


def advance(
    b: Rewriter, step: Callable[..., list[Value]], inputs: Sequence[Value], state: Value, count: Value, history: bool
) -> list[Value]:
    """A plain form, from a `step` of (builder, *inputs, state, count) that gives the output and the new state."""
    if not history:
        output, new = step(b, *inputs, state, count)
        return [output, b.op("store", state, new)]
    outputs, states = [], [one_of_each_run(b, state, count)]
    one = b.expand(b.reshape(b.constant(1, DType.I32), (1,)), count.shape)
    for token in range(inputs[0].dim(1)):
        output, new = step(b, *(b.slice(x, 1, token, 1) for x in inputs), states[-1], one)
        outputs.append(output)
        states.append(new)
    entries = b.cat([b.unsqueeze(each, 1) for each in states[1:]], 1)
    return [b.cat(outputs, 1), b.op("store", state, b.reshape(entries, state.shape))]


def token_grid(b: Builder, tokens: Size) -> list[Value]:
    """Each token's place in the step, as [1, 1, S, 1] and as [1, 1, 1, S]."""
    return [b.cast(b.iota(tokens, axis, 4), DType.I32) for axis in (2, 3)]


def fading(b: Builder, decay: Value, row: Value, column: Value) -> tuple[Value, Value]:
    """From log decays [B, H, S, 1]: what is left at each token of each one up to it, and of the state before them."""
    above = b.op("lt", row, column)
    upto = b.cast(b.op("logical_not", above), DType.F32)
    # Sums of the decays between two tokens. A difference of two running sums would lose their digits.
    between = b.matmul(upto, b.where(b.op("gt", row, column), decay, 0.0))
    return b.where(above, 0.0, b.op("exp", between)), b.op("exp", b.matmul(upto, decay))


def one_of_each_run(b: Builder, rows: Value, chosen: Value) -> Value:
    """`rows` has an equal run for each sequence, and `chosen` a place within each."""
    if (runs := chosen.dim(0)) > 1:
        chosen = b.add(chosen, b.mul(b.cast(b.iota(runs), DType.I32), rows.dim(0) // runs))
    return b.op("index_select", rows, chosen, axis=0)
