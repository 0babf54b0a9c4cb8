"""The recurrence of Gated DeltaNet and, with a decay for each key channel, of Kimi Delta Attention (KDA).

Its kernels take in its gates and, in decode, the gated norm after it.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from edgellm.ir import DType, Node, Value, evaluate
from edgellm.ir.match import match, matches, uncast
from edgellm.ir.ops import Shape, T, common_dtype, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.recurrent import DeltaFusion, decays_by_channel, delta_launch, is_stepwise, takes_delta
from edgellm.ops.fusion import Fusion, Scope, locate
from edgellm.ops.lazy_torch import Tensor, like, torch
from edgellm.ops.record import FusedOp, State, TorchOp, define
from edgellm.ops.recurrence import advance, fading, state_rows, token_grid, with_history


def type_rule(
    q: T, k: T, v: T, decay: T, beta: T, state: T, count: T, *, l2norm: bool, history: bool = False
) -> list[T]:
    (batch, _, heads, size), slots = v.shape, state_rows(v, history)
    require(q == k and q.shape[:2] == v.shape[:2], "shapes do not agree")
    require(beta == T(DType.F32, v.shape[:3]), "expected float32 gates for each value head")
    require(decay in (beta, T(DType.F32, (*beta.shape, q.shape[3]))), "expected a decay for each head or key channel")
    require(state == T(DType.F32, (slots, heads, q.shape[3], size)), "expected a float32 state for each value head")
    require_per_sequence(count, batch)
    common_dtype(q, v)
    return [v, state]


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor,
    count: Tensor,
    *,
    l2norm: bool,
    history: bool = False,
) -> tuple[Tensor, Tensor]:
    """For each token: M ← exp(decay) M;  M ← M + k beta (v - Mᵀk)ᵀ;  out = Mᵀq / sqrt(Dk).

    q, k are [B, S, G, Dk], v [B, S, H, Dv], the gates [B, S, H], and the state M [B, H, Dk, Dv].
    A decay of [B, S, H, Dk] fades each row of M by itself. Padding leaves the state as it is.
    """
    if history:
        inputs = (q, k, v, decay, beta)
        return with_history(lambda t, *rest: reference(*(x[:, t] for x in inputs), *rest, l2norm=l2norm), state, count)
    q, k = (t.float().repeat_interleave(v.shape[2] // q.shape[2], 2) for t in (q, k))
    if l2norm:
        q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
    real = (torch.arange(v.shape[1]) < count[:, None])[..., None]
    decay, beta = (decay if decay.ndim == 4 else decay[..., None]) * real[..., None], beta * real
    outputs = []
    for t in range(v.shape[1]):
        state = state * decay[:, t, :, :, None].exp()
        delta = beta[:, t, :, None] * (v[:, t].float() - torch.einsum("bhkv,bhk->bhv", state, k[:, t]))
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1).to(v.dtype), state


def plain_form(b: Rewriter, *operands: Value, l2norm: bool, history: bool = False) -> list[Value]:
    return advance(b, partial(_delta_chunk, l2norm=l2norm), operands[:5], operands[5], operands[6], history)


def _delta_chunk(
    b: Rewriter, q: Value, k: Value, v: Value, decay: Value, beta: Value, state: Value, count: Value, *, l2norm: bool
) -> list[Value]:
    """The whole step as one chunk, by the equations of delta_chunk.cu. Tensors here are [B, H, S, size]."""
    batch, tokens = v.shape[:2]

    def prepare(x: Value) -> Value:
        x = b.widen(x)
        x = b.mul(x, b.op("rsqrt", b.add(b.reduce("sum", b.mul(x, x)), 1e-6))) if l2norm else x
        return b.repeat_interleave(b.transpose(x, 1, 2), 1, v.dim(2) // x.dim(2))

    queries, keys = b.mul(prepare(q), q.dim(3) ** -0.5), prepare(k)
    row, column = token_grid(b, tokens)
    real = b.op("lt", row, b.reshape(count, (batch, 1, 1, 1)))
    if decay.rank == 4:
        decay, beta = (b.where(real, b.transpose(gate, 1, 2), 0.0) for gate in (decay, b.unsqueeze(beta, 3)))
        out, new = _by_channel(b, queries, keys, b.transpose(b.widen(v), 1, 2), decay, beta, state, row, column)
        return [b.cast(b.transpose(out, 1, 2), v.dtype), new]
    decay, beta = (b.where(real, b.unsqueeze(b.transpose(gate, 1, 2), 3), 0.0) for gate in (decay, beta))
    below, (fade, kept) = b.op("gt", row, column), fading(b, decay, row, column)

    mixing = b.where(below, b.mul(b.mul(b.matmul(keys, b.transpose(keys)), fade), beta), 0.0)
    surprise = b.mul(beta, b.sub(b.transpose(b.widen(v), 1, 2), b.mul(kept, b.matmul(keys, state))))
    deltas = _solve(b, mixing, surprise, row, column)
    reading = b.mul(b.matmul(queries, b.transpose(keys)), fade)
    out = b.add(b.mul(kept, b.matmul(queries, state)), b.matmul(reading, deltas))
    faded = b.mul(b.transpose(keys), b.slice(fade, 2, tokens - 1, 1))
    new = b.add(b.mul(state, b.slice(kept, 2, tokens - 1, 1)), b.matmul(faded, deltas))
    return [b.cast(b.transpose(out, 1, 2), v.dtype), new]


def _by_channel(
    b: Rewriter, q: Value, k: Value, v: Value, decay: Value, beta: Value, state: Value, row: Value, column: Value
) -> list[Value]:
    """The same, where the decay between two tokens must go inside the product of their keys.

    It is split at a point between them, so that no exponent is positive. Pairs that lie in the two halves of one block
    share that point, and so a matmul.
    """
    later, upto = b.op("lt", row, column), b.op("logical_not", b.op("lt", row, column))

    def faded(x: Value, *over: Value) -> Value:
        """`x`, after the decays of the tokens (columns) that every mask has for its token (row)."""
        span = b.op("logical_and", *over) if len(over) > 1 else over[0]
        return b.mul(x, b.op("exp", b.matmul(b.cast(span, DType.F32), decay)))

    reading = b.where(b.op("eq", row, column), b.reduce("sum", b.mul(q, k)), 0.0)
    mixing = b.expand(b.constant(0, DType.F32), reading.shape)
    for half, linked in _halves(b, row, column):
        pairs, earlier = b.op("logical_and", linked, upto), b.transpose(faded(k, half, later))
        mixing = b.where(pairs, b.matmul(faded(k, half, upto), earlier), mixing)
        reading = b.where(pairs, b.matmul(faded(q, half, upto), earlier), reading)
    deltas = _solve(b, b.mul(mixing, beta), b.mul(beta, b.sub(v, b.matmul(faded(k, upto), state))), row, column)
    kept = b.mul(state, b.transpose(b.op("exp", b.reduce("sum", decay, 2))))
    out = b.add(b.matmul(faded(q, upto), state), b.matmul(reading, deltas))
    return [out, b.add(kept, b.matmul(b.transpose(faded(k, later)), deltas))]


def _halves(b: Rewriter, row: Value, column: Value) -> Iterator[tuple[Value, Value]]:
    """For blocks of 2, 4, 8, ... tokens: the pairs within one half of a block, and those across its two halves."""
    size = 1
    while size < evaluate(row.shape[2], b.graph.largest):
        half, block = (b.op("eq", *(b.binary("floor_divide", i, n) for i in (row, column))) for n in (size, 2 * size))
        yield half, b.op("logical_xor", half, block)
        size *= 2


def _solve(b: Rewriter, lower: Value, right: Value, row: Value, column: Value) -> Value:
    """(I + lower)⁻¹ right. Each round joins the inverses of neighbouring diagonal blocks, which is stable."""
    inverse = None
    for half, linked in _halves(b, row, column):
        link = b.where(linked, lower, 0.0)
        if inverse is None:
            inverse = b.sub(b.cast(half, DType.F32), link)
        else:
            inverse = b.sub(inverse, b.matmul(b.matmul(inverse, link), inverse))
    return b.matmul(inverse, right) if inverse else right


def match_kernel(node: Node, scope: Scope) -> list[Fusion]:
    rule, norm, gate, activation = _gated_norm(node, scope) or (node, None, None, "")
    if rule.op != "gated_delta_rule" or not takes_delta(rule):
        return []
    heads, size = rule[2].dim(2), rule[2].dim(3)
    decay, rate, time_bias = _decay(rule[3])
    squashed = match(("sigmoid", "x"), rule[4])
    located = {name: locate(value, value.dim(2), value.dim(3)) for name, value in zip("QKV", rule.inputs, strict=False)}
    located["DECAY"] = locate(decay, heads, rule[0].dim(3) if decays_by_channel(rule) else 1)
    located["BETA"] = locate(squashed["x"] if squashed else rule[4], heads, 1)
    if gate:
        located["GATE"] = locate(gate, heads, size)
    fusion = DeltaFusion(
        {name: view for name, (_, view) in located.items()},
        rate and rate.dtype,
        time_bias and time_bias.dtype,
        squashed is not None,
        norm[1].dtype if norm else None,
        norm.attrs["eps"] if norm else 0.0,
        activation == "sigmoid",
    )
    q, k, v, decay, beta = (located[name][0] for name in ("Q", "K", "V", "DECAY", "BETA"))
    operands = [q, k, v, decay, rate, time_bias, beta, rule[5], rule[6]]
    if is_stepwise(rule):
        operands += [located["GATE"][0], norm[1]] if norm else [None, None]
    return [Fusion(rule, operands, [node.output, rule.outputs[1]], delta_launch(rule, fusion))]


def _decay(value: Value) -> tuple[Value, Value | None, Value | None]:
    """(x, rate, bias) if `value` is rate * softplus(x + bias), with a rate for each head and a bias for each decay."""
    biased, by_head = ("add", "x", "bias"), (1, 1, value.shape[2], 1)[: value.rank]
    for inner in (biased, ("reshape", biased)):
        for found in matches(("mul", "rate", ("softplus", inner)), value):
            x, rate, bias = found["x"], found["rate"], found["bias"]
            whole = x.shape[:2] == value.shape[:2] and x.type.numel == value.type.numel
            if whole and _at_rank(rate, value.rank) == by_head and _at_rank(bias, x.rank) == (1, 1, *x.shape[2:]):
                return x, rate, bias
    return value, None, None


def _at_rank(value: Value, rank: int) -> Shape:
    return (1,) * (rank - value.rank) + value.shape


def _gated_norm(node: Node, scope: Scope) -> tuple[Node, Node, Value, str] | None:
    """(the rule, the norm, z, f) if `node` is rms_norm(a stepwise delta rule) * f(z)."""
    gates = ((f, found) for f in ("silu", "sigmoid") for found in matches(("mul", "normed", (f, "z")), node.output))
    for activation, found in gates:
        normed, z = found["normed"], found["z"]
        if normed.op != "rms_norm" or len(normed.node.inputs) != 2 or normed.node.operands[1] is None:
            continue
        mixed = scope.sole(normed.node[0])
        if mixed.op != "gated_delta_rule" or mixed is not mixed.node.output or not is_stepwise(mixed.node):
            continue
        exclusive = all(scope.uses[value] == 1 for value in (normed, normed.node[0], uncast(node.output)))
        if (
            exclusive
            and z.shape == normed.shape
            and z.shape[-1] == mixed.shape[-1]
            and node.output.dtype is mixed.dtype
        ):
            return mixed.node, normed.node, z, activation
    return None


def _summary(node: Node) -> str:
    name = "Kimi Delta Attention" if decays_by_channel(node) else "Gated DeltaNet"
    return f"{name}: {node[2].dim(2)} heads of {node[0].dim(3)} by {node[2].dim(3)}"


define(
    FusedOp(
        "gated_delta_rule",
        type_rule,
        reference,
        plain_form,
        match_kernel,
        State(operand=5, result=1, count_operand=6),
        TorchOp(
            "(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor state, Tensor count, *, bool l2norm)"
            " -> (Tensor, Tensor)",
            lambda q, k, v, decay, beta, state, *_, **attrs: (like(v), like(state)),
        ),
        summary=_summary,
    )
)
