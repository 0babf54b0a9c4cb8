"""Attention, with the norms, the rotation and the cache write before it, and the gate after it."""

from __future__ import annotations

from dataclasses import replace

from edgellm.ir import Node, Value
from edgellm.ir.match import matches
from edgellm.kernels.attention import Heads, Preparation, attention_launch, can_prepare, rope_launch
from edgellm.kernels.launch import View
from edgellm.passes.kernels.fusion import Fusion, Scope, locate


def match_attention(end: Node, scope: Scope) -> list[Fusion]:
    node, gate = _gated(end, scope) or (end, None)
    if node.op != "attention":
        return []
    q, (keys, key_factor), (values, value_factor) = node[0], _stored(node[1]), _stored(node[2])
    gate, gate_view = locate(gate, q.dim(2), node.output.dim(3)) if gate else (None, View())
    work, projected = _preparation(node, scope)
    writes = work.parts[1].heads > 0
    inside = writes and can_prepare(node)
    launch = attention_launch(node, scope.graph.largest, scope.target, work if inside else None, gate_view)
    if launch is None:
        return []
    rest = [*node.operands[3:], key_factor, value_factor, gate]
    if inside:
        return [Fusion(node, [*projected, keys.node[0], values.node[0], *rest], [end.output, keys, values], launch)]
    attention = Fusion(node, [q, *[None] * 7, keys, values, *rest], [end.output], launch)
    if not writes and work.rope is None:
        return [attention]

    caches = [keys.node[2], keys.node[0], values.node[0], key_factor, value_factor] if writes else [None] * 5
    operands, outputs = [*projected, *caches], [q, keys, values] if writes else [q]
    if projected[0] is q:  # q is ready as it is, and a null stands in for the pointer to the queries
        work = replace(work, parts=[Heads(), *work.parts[1:]])
        operands, outputs = [None, *operands[1:], None], outputs[1:]
    return [attention, Fusion(node, operands, outputs, rope_launch(q, work, keys))]


def _gated(node: Node, scope: Scope) -> tuple[Node, Value] | None:
    """(the attention, z) if `node` is attention * sigmoid(z)."""
    for found in matches(("mul", "mixed", ("sigmoid", "z")), node.output):
        mixed, z = scope.sole(found["mixed"]), found["z"]
        alike = z.shape == found["mixed"].shape and node.output.dtype is mixed.dtype
        if mixed.op == "attention" and scope.uses[found["mixed"]] == 1 and alike:
            return mixed.node, z
    return None


def _stored(value: Value) -> tuple[Value, Value | None]:
    """What lies before a change to or from FP8, and the factor of that change."""
    return (value.node[0], value.node.inputs[-1]) if value.op in ("dequantize", "quantize_fp8") else (value, None)


def _preparation(attention: Node, scope: Scope) -> tuple[Preparation, list[Value | None]]:
    """With the operands that rope.cuh calls PROJECTED."""
    q, keys, values = attention[0], _stored(attention[1])[0], _stored(attention[2])[0]
    readers = (node for node in scope.graph.nodes if node.op != "dequantize")
    first_reader = next(node for node in readers if any(_stored(v)[0] in (keys, values) for v in node.inputs))
    writes = first_reader is attention and keys.op == values.op == "kv_update" and keys is not values
    sources = [q, _stored(keys.node[1])[0], _stored(values.node[1])[0]] if writes else [q]
    rope = next((v.node for v in sources[:2] if v.op == "rope"), None)
    if not writes and rope is None:
        return Preparation(), []
    described = [_describe(source, rope) for source in sources]
    described += [(Heads(), None, None)] * (3 - len(sources))
    operands = [value for _, base, gain in described for value in (base, gain)]
    operands += rope.operands[1:] if rope else [None, None]
    return Preparation([heads for heads, _, _ in described], rope), operands


def _describe(value: Value, rope: Node | None) -> tuple[Heads, Value | None, Value | None]:
    """What to do to get `value`, from which tensor, and with which gain. All rotations share `rope`'s angles."""
    heads, size, rotary, eps, gain = value.dim(2), value.dim(3), 0, None, None
    if rope and value.op == "rope" and (value.node.inputs[1:], value.node.attrs) == (rope.inputs[1:], rope.attrs):
        rotary, value = rope[1].dim(2), value.node[0]
    if value.op == "rms_norm" and value.node.operands[2] is None:
        eps, gain, value = value.node.attrs["eps"], value.node.operands[1], value.node[0]
    base, view = locate(value, heads, size)
    return Heads(view, heads, size, eps, gain and gain.dtype, rotary), base, gain
