"""RMSNorm and LayerNorm, over the last axis. The GEMV, attention and delta-rule kernels take them in.

Between our GEMMs, a norm has a kernel of its own, with a gate or a residual after it.
"""

from __future__ import annotations

from typing import Any

from edgellm.ir import DType, Node, Value, product
from edgellm.ir.match import matches
from edgellm.ir.ops import T, floats, require
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.launch import View
from edgellm.kernels.norm import MAX_WIDTH, norm_launch
from edgellm.ops.fusion import Fusion, Scope, locate
from edgellm.ops.lazy_torch import Tensor, torch, torch_dtype
from edgellm.ops.record import FusedOp, define


def type_rule(x: T, weight: T | None, bias: T | None, *, eps: float, dtype: DType) -> T:
    require(all(t is None or t.shape == x.shape[-1:] for t in (weight, bias)), "weights must span the last axis")
    return T(dtype, floats(x).shape)


def rms_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float, dtype: DType) -> Tensor:
    """x / sqrt(mean(x²) + eps) * weight + bias, over the last axis."""
    y = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight.float()
    return (y if bias is None else y + bias.float()).to(torch_dtype(dtype))


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float, dtype: DType) -> Tensor:
    """`rms_norm` of x less its mean."""
    return rms_norm(x.float() - x.float().mean(-1, keepdim=True), weight, bias, eps=eps, dtype=dtype)


def plain_rms_norm(
    b: Rewriter, x: Value, weight: Value | None, bias: Value | None, *, eps: float, dtype: DType
) -> Value:
    x = b.widen(x)
    y = b.mul(x, b.op("rsqrt", b.add(b.reduce("mean", b.mul(x, x)), eps)))
    y = b.mul(y, b.widen(weight)) if weight else y
    return b.cast(b.add(y, b.widen(bias)) if bias else y, dtype)


def plain_layer_norm(b: Rewriter, x: Value, weight: Value | None, bias: Value | None, **attrs: Any) -> Value:
    x = b.widen(x)
    return plain_rms_norm(b, b.sub(x, b.reduce("mean", x)), weight, bias, **attrs)


def match_between(node: Node, scope: Scope) -> list[Fusion]:
    """(norm(x) * silu(gate) + residual) * factor, of which all but the norm may be absent."""
    out = node.output
    if node.op == "reshape" or not out.dtype.is_float or out in scope.read_by_engines:
        return []
    scaled, factor = _scaled(out, scope)
    for result, residual in scope.summands(scaled):
        normed, gate = scope.gated(result)
        normed, gain = (normed, None) if gate else _grouped(normed, scope)
        if normed.op not in ("rms_norm", "layer_norm") or any(
            v.dtype is not out.dtype for v in (residual, factor) if v
        ):
            continue
        norm, width = normed.node, normed.shape[-1]
        if not isinstance(width, int) or width > MAX_WIDTH or any(v.role != "weight" for v in norm.inputs[1:]):
            continue
        heads = scope.sole(norm[0]).shape[-2:][0]  # the gate is usually a slice that has all of a token's heads
        heads = heads if gate and isinstance(heads, int) and scope.sole(norm[0]).shape[-1] == width else 1
        gate, view = locate(gate, heads, width) if gate else (None, View())
        gain = gain or norm.operands[1]
        launch = norm_launch(norm, gain, out.dtype, view, heads, residual is not None, factor is not None)
        return [Fusion(norm, [norm[0], gain, norm.operands[2], gate, residual, factor], [out], launch)]
    return []


def _scaled(value: Value, scope: Scope) -> tuple[Value, Value | None]:
    for found in matches(("mul", "x", "factor"), value):
        if found["factor"].role == "weight" and found["factor"].type.numel == 1 and scope.uses[found["x"]] == 1:
            return found["x"], found["factor"]
    return value, None


def _grouped(value: Value, scope: Scope) -> tuple[Value, Value | None]:
    """(the norm, the gain) if equal parts of a row are normalised apart, and one gain then spans them all."""
    for found in matches(("mul", "x", "gain"), value):
        x, gain, normed = found["x"], found["gain"], scope.sole(found["x"])
        bare = normed.op == "rms_norm" and len(normed.node.inputs) == 1 and scope.uses[x] == 1
        spans = gain.role == "weight" and gain.shape == x.shape[-1:] == (product(normed.shape[-2:]),)
        if bare and spans:
            return normed, gain
    return value, None


define(FusedOp("rms_norm", type_rule, rms_norm, plain_rms_norm, match_between=match_between))
define(FusedOp("layer_norm", type_rule, layer_norm, plain_layer_norm, match_between=match_between))
