"""Rewrites each fused op that no kernel took into plain ops. These forms work for any shape.

Whatever could overflow or lose digits in 16 bits is computed in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from edgellm.ir import DType, Module, Node, Size, Value, evaluate
from edgellm.ir.rewrite import Rewriter, rewrite_module
from edgellm.passes.decompose_packed import dequantize, quantize_fp8
from edgellm.passes.decompose_recurrent import causal_conv, gated_delta_rule

HIDDEN = -1e30  # the score of a masked key


def decompose(module: Module) -> int:
    return rewrite_module(module, lambda b, node: _expand(b, node) if node.op in FORMS else None)


def _expand(b: Rewriter, node: Node) -> Any:
    return FORMS[node.op](b, *node.operands, **node.attrs)


def rms_norm(b: Rewriter, x: Value, weight: Value | None, bias: Value | None, *, eps: float, dtype: DType) -> Value:
    x = b.widen(x)
    y = b.mul(x, b.op("rsqrt", b.add(b.reduce("mean", b.mul(x, x)), eps)))
    y = b.mul(y, b.widen(weight)) if weight else y
    return b.cast(b.add(y, b.widen(bias)) if bias else y, dtype)


def layer_norm(b: Rewriter, x: Value, weight: Value | None, bias: Value | None, **attrs: Any) -> Value:
    x = b.widen(x)
    return rms_norm(b, b.sub(x, b.reduce("mean", x)), weight, bias, **attrs)


def rope(b: Rewriter, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    size = cos.dim(2)
    head = b.widen(b.slice(x, 3, 0, size))
    pairs, axis = ((size // 2, 2), 4) if interleaved else ((2, size // 2), 3)
    paired = b.reshape(head, (*x.shape[:3], *pairs))
    turned = b.reshape(b.cat([b.op("neg", b.slice(paired, axis, 1, 1)), b.slice(paired, axis, 0, 1)], axis), head.shape)
    cos, sin = (b.unsqueeze(b.widen(angles), 2) for angles in (cos, sin))
    rotated = b.cast(b.add(b.mul(head, cos), b.mul(turned, sin)), x.dtype)
    return b.cat([rotated, b.slice(x, 3, size, x.dim(3) - size)], 3) if size < x.dim(3) else rotated


def _positions(b: Rewriter, past: Value, offsets: Value) -> Value:
    return b.add(b.reshape(past, (past.shape[0], 1, 1, 1)), b.cast(offsets, DType.I32))


def kv_update(b: Rewriter, cache: Value, new: Value, past: Value) -> Value:
    entries = b.transpose(new, 1, 2)
    slots = b.remainder(_positions(b, past, b.iota(new.shape[1], 2, 4)), cache.dim(2))
    return b.op("store", cache, b.op("scatter", cache, b.expand(slots, entries.shape), entries, axis=2))


def causal_mask(b: Rewriter, past: Value, *, tokens: Size, capacity: int, window: int, chunk: int) -> Value:
    query, newest = _positions(b, past, b.iota(tokens, 2, 4)), _positions(b, past, b.size(tokens - 1))
    slot = b.cast(b.iota(capacity, 3, 4), DType.I32)
    key = b.sub(newest, b.remainder(b.add(b.sub(newest, slot), capacity), capacity))
    first = b.binary("maximum", b.sub(query, window - 1), 0) if window else b.constant(0, DType.I32)
    if chunk:
        first = b.binary("maximum", first, b.sub(query, b.remainder(query, chunk)))
    return b.op("logical_not", b.op("logical_or", b.op("lt", key, first), b.op("gt", key, query)))


def sdpa(
    b: Rewriter, q: Value, k: Value, v: Value, mask: Value | None, sinks: Value | None, *, scale: float, softcap: float
) -> Value:
    """The heads that share a KV head become rows of one product, so K and V are never repeated."""
    (batch, tokens, heads, size), (_, groups, length, _) = q.shape, k.shape
    rows = (batch, groups, q.dim(2) // k.dim(1) * tokens)
    grouped = b.reshape(b.transpose(b.widen(q), 1, 2), (*rows, size))
    scores = b.mul(b.reshape(b.matmul(grouped, b.transpose(b.widen(k))), (batch, heads, tokens, length)), scale)
    if softcap:
        scores = b.mul(b.op("tanh", b.mul(scores, 1 / softcap)), softcap)
    if mask:
        scores = b.where(mask, scores, HIDDEN) if mask.dtype is DType.BOOL else b.add(scores, b.widen(mask))
    if sinks:
        scores = b.cat([scores, b.expand(b.reshape(sinks, (heads, 1, 1)), (batch, heads, tokens, 1))], 3)
    weights = b.cast(b.slice(b.op("softmax", scores, axis=3), 3, 0, length), v.dtype)
    mixed = b.matmul(b.reshape(weights, (*rows, length)), v)
    return b.transpose(b.reshape(mixed, (batch, heads, tokens, v.shape[3])), 1, 2)


def attention(
    b: Rewriter,
    q: Value,
    k: Value,
    v: Value,
    past: Value,
    sinks: Value | None,
    *,
    window: int,
    chunk: int,
    causal: bool = True,
    **rest: Any,
) -> Value:
    if causal:
        mask = causal_mask(b, past, tokens=q.shape[1], capacity=k.dim(2), window=window, chunk=chunk)
    else:
        mask = b.op("lt", b.cast(b.iota(k.shape[2], 3, 4), DType.I32), b.reshape(past, (past.shape[0], 1, 1, 1)))
    return sdpa(b, q, k, v, mask, sinks, **rest)


def expert_linear(b: Rewriter, x: Value, weight: Value, index: Value) -> Value:
    """A few rows gather their experts' matrices. Many rows go through every expert, and keep what they chose."""
    (rows, chosen), (experts, outputs, inner) = index.shape, weight.shape
    if evaluate(rows * chosen, b.graph.largest) <= weight.dim(0):
        matrices = b.op("index_select", weight, index, axis=0)
        return b.reshape(b.matmul(b.unsqueeze(x, 2), b.transpose(matrices)), (rows, chosen, outputs))
    every = b.op("linear", x, b.reshape(weight, (experts * outputs, inner)), None)
    starts = b.reshape(b.mul(b.iota(rows * x.shape[1]), weight.dim(0)), x.shape[:2])
    by_choice = b.reshape(every, (rows * x.shape[1] * experts, outputs))
    return b.op("index_select", by_choice, b.add(starts, b.cast(index, DType.I64)), axis=0)


_ALL: tuple[Callable[..., Any], ...] = (
    *(rms_norm, layer_norm, rope, kv_update, causal_mask, sdpa, attention),
    *(expert_linear, causal_conv, gated_delta_rule, dequantize, quantize_fp8),
)
FORMS = {form.__name__: form for form in _ALL}
