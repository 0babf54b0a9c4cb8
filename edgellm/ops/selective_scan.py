"""The recurrence of Mamba 1 and 2. In the first, a head is one channel, with a rate for each value of its state."""

from __future__ import annotations

from functools import partial

from edgellm.ir import DType, Node, Value, evaluate
from edgellm.ir.ops import T, floats, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.launch import View
from edgellm.kernels.recurrent import scan_launch, takes_scan
from edgellm.ops.fusion import Fusion, Scope, locate
from edgellm.ops.lazy_torch import Tensor, like, torch
from edgellm.ops.record import FusedOp, State, TorchOp, define
from edgellm.ops.recurrence import advance, fading, state_rows, token_grid, with_history


def type_rule(
    x: T,
    step: T,
    write: T,
    read: T,
    rate: T,
    bias: T,
    skip: T,
    state: T,
    count: T,
    *,
    low: float,
    high: float,
    history: bool = False,
) -> list[T]:
    (batch, _, heads, size), width = floats(x).shape, floats(write).shape[3]
    require(write == read and write.shape[:2] == x.shape[:2] and floats(step).shape == x.shape[:3], "shapes differ")
    require(rate in (T(DType.F32, (heads, n)) for n in (1, width)), "expected float32 rates for each head")
    require(bias == skip == T(DType.F32, (heads,)), "expected a float32 bias and skip for each head")
    require(state == T(DType.F32, (state_rows(x, history), heads, size, width)), "expected a float32 state")
    require_per_sequence(count, batch)
    return [x, state]


def reference(*operands: Tensor, low: float, high: float, history: bool = False) -> tuple[Tensor, Tensor]:
    """With d = clamp(softplus(step + bias), low, high):  M ← exp(d rate) ∘ M + d x writeᵀ;  out = M read + skip x.

    x is [B, S, H, P], step [B, S, H], and the state M [B, H, P, N]. write and read, the papers' B and C, are
    [B, S, G, N]. rate is [H, 1] or [H, N]. Padding leaves the state as it is.
    """
    x, step, write, read, rate, bias, skip, state, count = operands
    if history:
        one = partial(reference, low=low, high=high)
        return with_history(
            lambda t, *rest: one(*(v[:, t] for v in operands[:4]), rate, bias, skip, *rest), state, count
        )
    write, read = (v.float().repeat_interleave(x.shape[2] // v.shape[2], 2)[:, :, :, None] for v in (write, read))
    real = (torch.arange(x.shape[1]) < count[:, None])[..., None]
    sizes = (torch.nn.functional.softplus(step.float() + bias).clamp(low, high) * real)[..., None, None]
    outputs = []
    for t in range(x.shape[1]):
        state = (sizes[:, t] * rate[:, None]).exp() * state + sizes[:, t] * x[:, t, :, :, None].float() * write[:, t]
        outputs.append((state * read[:, t]).sum(-1))
    return (torch.stack(outputs, 1) + skip[:, None] * x.float()).to(x.dtype), state


def plain_form(b: Rewriter, *operands: Value, low: float, high: float, history: bool = False) -> list[Value]:
    rate, bias, skip, state, count = operands[4:]

    def run(b: Rewriter, x: Value, step: Value, write: Value, read: Value, state: Value, count: Value) -> list[Value]:
        """Tensors here are [B, H, S, size]."""
        (batch, tokens), heads = x.shape[:2], x.dim(2)
        sizes = b.binary("minimum", b.binary("maximum", b.op("softplus", b.add(b.widen(step), bias)), low), high)
        real = b.op("lt", token_grid(b, tokens)[0], b.reshape(count, (batch, 1, 1, 1)))
        sizes, inputs = b.where(real, b.unsqueeze(b.transpose(sizes, 1, 2), 3), 0.0), b.transpose(b.widen(x), 1, 2)
        write, read = (b.repeat_interleave(b.transpose(b.widen(v), 1, 2), 1, heads // v.dim(2)) for v in (write, read))
        solve = _as_attention if rate.dim(1) == 1 else _by_doubling
        out, new = solve(b, b.mul(sizes, b.unsqueeze(rate, 1)), b.mul(sizes, inputs), write, read, state)
        out = b.add(out, b.mul(inputs, b.reshape(skip, (heads, 1, 1))))
        return [b.cast(b.transpose(out, 1, 2), x.dtype), new]

    return advance(b, run, operands[:4], state, count, history)


def _as_attention(b: Rewriter, decay: Value, drive: Value, write: Value, read: Value, state: Value) -> list[Value]:
    """Where a head has one rate, the step is attention with no softmax, and with scores that fade."""
    last = decay.shape[2] - 1
    fade, kept = fading(b, decay, *token_grid(b, decay.shape[2]))
    scores = b.mul(b.matmul(read, b.transpose(write)), fade)
    out = b.add(b.mul(kept, b.matmul(read, b.transpose(state))), b.matmul(scores, drive))
    faded = b.mul(b.transpose(drive), b.slice(fade, 2, last, 1))
    return [out, b.add(b.mul(state, b.slice(kept, 2, last, 1)), b.matmul(faded, write))]


def _by_doubling(b: Rewriter, decay: Value, drive: Value, write: Value, read: Value, state: Value) -> list[Value]:
    """A parallel scan over [B, H, S, P, N]. Each round doubles the number of tokens that each has taken in."""
    tokens, reach = decay.shape[2], 1
    fade, added = b.unsqueeze(b.op("exp", decay), 3), b.mul(b.unsqueeze(drive, 4), b.unsqueeze(write, 3))
    while reach < evaluate(tokens, b.graph.largest):
        earlier = b.sub(b.cast(b.iota(tokens), DType.I32), reach)
        outside = b.reshape(b.binary("lt", earlier, 0), (1, 1, tokens, 1, 1))
        fade_before, added_before = (
            b.op("index_select", v, b.binary("maximum", earlier, 0), axis=2) for v in (fade, added)
        )
        added = b.add(added, b.mul(fade, b.where(outside, 0.0, added_before)))
        fade, reach = b.mul(fade, b.where(outside, 1.0, fade_before)), 2 * reach
    states = b.add(added, b.mul(fade, b.unsqueeze(state, 2)))
    out = b.reduce("sum", b.mul(states, b.unsqueeze(read, 3)))
    return [b.reshape(out, drive.shape), b.reshape(b.slice(states, 2, tokens - 1, 1), state.shape)]


def match_kernel(node: Node, scope: Scope) -> list[Fusion]:
    scan, gate = _gated(node, scope) or (node, None)
    if scan.op != "selective_scan" or not takes_scan(scan):
        return []
    heads, size = scan[0].dim(2), scan[0].dim(3)
    located = {
        "X": locate(scan[0], heads, size),
        "STEP": locate(scan[1], heads, 1),
        **{name: locate(value, value.dim(2), value.dim(3)) for name, value in zip("BC", scan.inputs[2:], strict=False)},
        "GATE": locate(gate, heads, size) if gate else (None, View()),
    }
    launch = scan_launch(scan, {name: view for name, (_, view) in located.items()}, node.output.dtype)
    operands = [*(base for base, _ in located.values()), *scan.operands[4:]]
    return [Fusion(scan, operands, [node.output, scan.outputs[1]], launch)]


def _gated(node: Node, scope: Scope) -> tuple[Node, Value] | None:
    """(the scan, z) if `node` is scan * silu(z)."""
    x, z = scope.gated(node.output)
    scanned = scope.sole(x)
    is_scan = scanned.op == "selective_scan" and scanned is scanned.node.output
    return (scanned.node, z) if node.op == "mul" and z and is_scan and x.shape[:2] == scanned.shape[:2] else None


define(
    FusedOp(
        "selective_scan",
        type_rule,
        reference,
        plain_form,
        match_kernel,
        State(operand=7, result=1, count_operand=8),
        TorchOp(
            "(Tensor x, Tensor step, Tensor write, Tensor read, Tensor rate, Tensor bias, Tensor skip, Tensor state, "
            "Tensor count, *, float low, float high) -> (Tensor, Tensor)",
            lambda x, *rest, **attrs: (like(x), like(rest[6])),
        ),
        summary=lambda node: f"Selective scan: {node[0].dim(2)} heads of {node[0].dim(3)} by {node[2].dim(3)}",
    )
)
