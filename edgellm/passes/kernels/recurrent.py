"""The causal convolution, and the delta rule with its gates and, in decode, its gated norm."""

from __future__ import annotations

from edgellm.ir import Node, Value
from edgellm.ir.match import match, matches, uncast
from edgellm.kernels.recurrent import DeltaFusion, conv_launch, delta_launch, is_stepwise, takes_delta
from edgellm.passes.kernels.fusion import Fusion, Scope, locate


def match_conv(node: Node, scope: Scope) -> list[Fusion]:
    if node.op != "causal_conv" or node[1].role != "weight":
        return []
    base, view = locate(node[0], 1, node[0].dim(2))
    launch = conv_launch(node, view)
    return [Fusion(node, [base, *node.operands[1:]], list(node.outputs), launch)] if launch else []


def match_delta(node: Node, scope: Scope) -> list[Fusion]:
    rule, norm, gate = _gated_norm(node, scope) or (node, None, None)
    if rule.op != "gated_delta_rule" or not takes_delta(rule):
        return []
    heads, size = rule[2].dim(2), rule[2].dim(3)
    decay, rate, time_bias = _decay(rule[3])
    squashed = match(("sigmoid", "x"), rule[4])
    located = {name: locate(value, value.dim(2), value.dim(3)) for name, value in zip("QKV", rule.inputs, strict=False)}
    located |= {"DECAY": locate(decay, heads, 1), "BETA": locate(squashed["x"] if squashed else rule[4], heads, 1)}
    if gate:
        located["GATE"] = locate(gate, heads, size)
    fusion = DeltaFusion(
        {name: view for name, (_, view) in located.items()},
        rate and rate.dtype,
        time_bias and time_bias.dtype,
        squashed is not None,
        norm[1].dtype if norm else None,
        norm.attrs["eps"] if norm else 0.0,
    )
    q, k, v, decay, beta = (located[name][0] for name in ("Q", "K", "V", "DECAY", "BETA"))
    operands = [q, k, v, decay, rate, time_bias, beta, rule[5], rule[6]]
    if is_stepwise(rule):
        operands += [located["GATE"][0], norm[1]] if norm else [None, None]
    return [Fusion(rule, operands, [node.output, rule.outputs[1]], delta_launch(rule, fusion))]


def _decay(value: Value) -> tuple[Value, Value | None, Value | None]:
    """(x, rate, bias) if `value` is rate * softplus(x + bias), with a rate and a bias for each head."""
    for found in matches(("mul", "rate", ("softplus", ("add", "x", "bias"))), value):
        if found["x"].shape == value.shape and found["rate"].shape == found["bias"].shape == value.shape[-1:]:
            return found["x"], found["rate"], found["bias"]
    return value, None, None


def _gated_norm(node: Node, scope: Scope) -> tuple[Node, Node, Value] | None:
    """(the rule, the norm, z) if `node` is rms_norm(a stepwise delta rule) * silu(z)."""
    for found in matches(("mul", "normed", ("silu", "z")), node.output):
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
            return mixed.node, normed.node, z
    return None
