"""Attention, and before it one kernel for the norms, the rotation and the cache write."""

from __future__ import annotations

from edgellm.ir import Node, Value
from edgellm.kernels.attention import Heads, attention_launch, rope_launch
from edgellm.passes.kernels.fusion import Fusion, Scope, locate


def match_attention(node: Node, scope: Scope) -> list[Fusion]:
    launch = attention_launch(node, scope.graph.largest, scope.target) if node.op == "attention" else None
    if launch is None:
        return []
    return [Fusion(node, list(node.operands), list(node.outputs), launch), *_preparation(node, scope)]


def _preparation(attention: Node, scope: Scope) -> list[Fusion]:
    q, keys, values = attention.inputs[:3]
    first_reader = next(node for node in scope.graph.nodes if keys in node.inputs or values in node.inputs)
    writes = first_reader is attention and keys.op == values.op == "kv_update" and keys is not values
    rope = next((v.node for v in [q, *([keys.node[1]] if writes else [])] if v.op == "rope"), None)
    if not writes and rope is None:
        return []
    sources = [q, keys.node[1], values.node[1]] if writes else [q]
    described = [_describe(source, rope) for source in sources]
    outputs = [q]
    if described[0][1] is q:  # q is ready as it is
        described[0], outputs = (Heads(), None, None), []
    operands: list[Value | None] = [value for _, base, gain in described for value in (base, gain)]
    operands += [None] * (6 - len(operands)) + (rope.operands[1:] if rope else [None, None])
    operands += [keys.node[2], keys.node[0], values.node[0]] if writes else [None] * 3
    operands += [] if outputs else [None]  # stands in for the pointer to the queries
    launch = rope_launch(q.dtype, q.shape[0], q.shape[1], [heads for heads, _, _ in described], rope, keys.dim(2))
    return [Fusion(attention, operands, [*outputs, keys, values] if writes else outputs, launch)]


def _describe(value: Value, rope: Node | None) -> tuple[Heads, Value | None, Value | None]:
    """What to do to get `value`, from which tensor, and with which gain. All rotations share `rope`'s angles."""
    heads, size, rotary, eps, gain = value.dim(2), value.dim(3), 0, None, None
    if rope and value.op == "rope" and (value.node.inputs[1:], value.node.attrs) == (rope.inputs[1:], rope.attrs):
        rotary, value = rope[1].dim(2), value.node[0]
    if value.op == "rms_norm" and value.node.operands[2] is None:
        eps, gain, value = value.node.attrs["eps"], value.node.operands[1], value.node[0]
    base, view = locate(value, heads, size)
    return Heads(view, heads, size, eps, gain and gain.dtype, rotary), base, gain
