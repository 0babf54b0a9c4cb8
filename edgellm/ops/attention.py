"""Attention over a KV cache, with its mask given by numbers.

Its kernels take in the norms, the rotation and the cache write before it, and the gate after it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from edgellm.ir import Builder, DType, Node, Size, Value
from edgellm.ir.match import matches
from edgellm.ir.ops import T, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.attention import Heads, Preparation, attention_launch, can_prepare, rope_launch
from edgellm.kernels.launch import View
from edgellm.ops import causal_mask, sdpa
from edgellm.ops.fusion import Fusion, Scope, locate
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, define


def type_rule(
    q: T,
    k: T,
    v: T,
    past: T,
    sinks: T | None,
    *within: T,
    window: int,
    chunk: int,
    causal: bool = True,
    **scores: float,
) -> T:
    require(causal or not (window or chunk), "a window must be causal")
    require_per_sequence(past, q.shape[0])
    return sdpa.type_rule(q, k, v, None, sinks, **scores)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: Tensor,
    sinks: Tensor | None,
    *within: Tensor,
    window: int,
    chunk: int,
    causal: bool = True,
    **scores: float,
) -> Tensor:
    """`sdpa` over updated caches, under `causal_mask`. If not `causal`, every token sees the first `past` keys."""
    if causal:
        mask = causal_mask.reference(past, *within, tokens=q.shape[1], capacity=k.shape[2], window=window, chunk=chunk)
    else:
        mask = torch.arange(k.shape[2]) < past[:, None, None, None]
    written = int(past.max()) + q.shape[1] * causal
    return sdpa.reference(q, k[:, :, :written], v[:, :, :written], mask[..., :written], sinks, **scores)


def plain_form(
    b: Rewriter,
    q: Value,
    k: Value,
    v: Value,
    past: Value,
    sinks: Value | None,
    *within: Value,
    window: int,
    chunk: int,
    causal: bool = True,
    **rest: Any,
) -> Value:
    if causal:
        mask = causal_mask.plain_form(
            b, past, *within, tokens=q.shape[1], capacity=k.dim(2), window=window, chunk=chunk
        )
    else:
        mask = length_mask(b, past, k.shape[2])
    return sdpa.plain_form(b, q, k, v, mask, sinks, **rest)


def length_mask(b: Builder, lengths: Value, keys: Size) -> Value:
    """[B, 1, 1, keys]: whether each key is among the first `lengths[b]`."""
    return b.op("lt", b.cast(b.iota(keys, 3, 4), DType.I32), b.reshape(lengths, (lengths.shape[0], 1, 1, 1)))


def match_kernel(end: Node, scope: Scope) -> list[Fusion]:
    node, gate = _gated(end, scope) or (end, None)
    if node.op != "attention" or has_blocks(node):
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


def has_blocks(node: Node) -> bool:
    """Whether it has `causal_mask`'s mask among the new tokens, which the kernel does not take."""
    return node.op == "attention" and len(node.operands) > 5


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


def summary(node: Node) -> str:
    reach = "".join(f", {name} {node.attrs[name]:,}" for name in ("window", "chunk") if node.attrs[name])
    return f"attention: {node[0].dim(2)} heads over {node[1].dim(1)} KV heads of {node[0].dim(3)}{reach}"


define(FusedOp("attention", type_rule, reference, plain_form, match_kernel, summary=summary))
