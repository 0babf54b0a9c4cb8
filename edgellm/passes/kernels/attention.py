"""Attention, and before it one kernel for the norms, the rotation and the cache write."""

from __future__ import annotations

from edgellm.ir import Node, Value
from edgellm.kernels.attention import Heads, attention_launch, rope_launch
from edgellm.passes.kernels.fusion import Fusion, Scope, locate


def match_attention(node: Node, scope: Scope) -> list[Fusion]:
    launch = attention_launch(node, scope.graph.largest, scope.target) if node.op == "attention" else None
    if launch is None:
        return []
    (keys, key_factor), (values, value_factor) = _stored(node[1]), _stored(node[2])
    operands = [node[0], keys, values, *node.operands[3:], key_factor, value_factor]
    return [Fusion(node, operands, list(node.outputs), launch), *_preparation(node, scope)]


def _stored(value: Value) -> tuple[Value, Value | None]:
    """What lies before a change to or from FP8, and the factor of that change."""
    return (value.node[0], value.node.inputs[-1]) if value.op in ("dequantize", "quantize_fp8") else (value, None)


def _preparation(attention: Node, scope: Scope) -> list[Fusion]:
    q, (keys, key_factor), (values, value_factor) = attention[0], _stored(attention[1]), _stored(attention[2])
    readers = (node for node in scope.graph.nodes if node.op != "dequantize")
    first_reader = next(node for node in readers if any(_stored(v)[0] in (keys, values) for v in node.inputs))
    writes = first_reader is attention and keys.op == values.op == "kv_update" and keys is not values
    sources = [q, _stored(keys.node[1])[0], _stored(values.node[1])[0]] if writes else [q]
    rope = next((v.node for v in sources[:2] if v.op == "rope"), None)
    if not writes and rope is None:
        return []
    described = [_describe(source, rope) for source in sources]
    outputs = [q]
    if described[0][1] is q:  # q is ready as it is
        described[0], outputs = (Heads(), None, None), []
    operands: list[Value | None] = [value for _, base, gain in described for value in (base, gain)]
    operands += [None] * (6 - len(operands)) + (rope.operands[1:] if rope else [None, None])
    operands += [keys.node[2], keys.node[0], values.node[0], key_factor, value_factor] if writes else [None] * 5
    operands += [] if outputs else [None]  # stands in for the pointer to the queries
    launch = rope_launch(q.dtype, q.shape[0], q.shape[1], [heads for heads, _, _ in described], rope, keys)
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
