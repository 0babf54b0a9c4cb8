"""x Wᵀ + bias. TensorRT runs it, unless it has few rows or a low-bit matrix.

Our GEMV and GEMM kernels take in the norm before it, and a LoRA update, the activation and the residual after it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from edgellm.ir import Node, Value, evaluate, product
from edgellm.ir.match import last_axis_slice, matches, scalar, uncast
from edgellm.ir.ops import T, common_dtype, floats, require
from edgellm.kernels.gemm import gemm_launch
from edgellm.kernels.gemv import fits_norm, gemv_launch
from edgellm.kernels.lora import MAX_PARTS, Expansion, tokens_of
from edgellm.kernels.matmul import ACTIVATIONS, GEMV_ROWS, Matmul, Storage, is_bound_by_weights
from edgellm.ops.fusion import Fusion, Scope, norm_before, routers
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, define

Epilogue = tuple[Value, dict[str, Any]]  # the GEMM's own output, and the fields of `Matmul` for what follows it


def type_rule(x: T, weight: T, bias: T | None) -> T:
    require(weight.shape[1:] == x.shape[-1:], "inner sizes differ")
    require(bias is None or bias.shape == weight.shape[:1], "expected one bias for each output")
    return floats(T(common_dtype(x, weight, bias), (*x.shape[:-1], weight.shape[0])))


def reference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def match_kernel(node: Node, scope: Scope) -> list[Fusion]:
    """For `expert_linear` too."""
    out = node.output
    if not out.dtype.is_float or node.op == "reshape":
        return []
    for result, residual in scope.summands(out):
        core, fields = _gated(result, scope) or _activated(result, scope) or (result, {})
        core, lora, update = _updated(core, scope)
        if core.op in ("linear", "expert_linear"):
            return _fuse(core.node, out, residual, fields | {"lora": lora}, update, scope)
    return []


def _updated(value: Value, scope: Scope) -> tuple[Value, Expansion | None, list[Value]]:
    """`value` before its LoRA update, if it has one that the kernels take, and that update's operands."""
    if value.op == "lora_expand" and scope.uses[value.node[0]] == 1:
        node, tokens = value.node, tokens_of(value)
        if tokens is not None and len(node.attrs["widths"]) <= MAX_PARTS:
            return scope.sole(node[0]), Expansion(node[2].dim(2), node.attrs["widths"], tokens), node.inputs[1:]
    return value, None, []


def _activated(value: Value, scope: Scope) -> Epilogue | None:
    if value.op in ACTIVATIONS and scope.uses[value.node[0]] == 1:
        return scope.sole(value.node[0]), {"activation": value.op}
    for found in matches(("mul", ("tanh", ("div", "x", "cap")), "same"), value):
        if (cap := scalar(found["cap"])) and cap == scalar(found["same"]) and scope.uses[found["x"]] == 1:
            return scope.sole(found["x"]), {"activation": "softcap", "cap": cap}
    if value.op == "mul" and (relu := value.node[0]) is value.node[1] and relu.op == "relu":
        exclusive = scope.uses[relu] == 2 and scope.uses[relu.node[0]] == 1
        return (scope.sole(relu.node[0]), {"activation": "squared_relu"}) if exclusive else None
    return None


def _gated(value: Value, scope: Scope) -> Epilogue | None:
    """activation(one half of a GEMM's output) * the other half."""
    for found in matches(("mul", "activated", "up"), value):
        activated, up = found["activated"], found["up"]
        if activated.op not in ACTIVATIONS:
            continue
        gate = uncast(activated.node[0])
        (first, first_cut), (second, second_cut) = _half(gate), _half(up)
        if first is None or first is not second or gate.shape != up.shape:
            continue
        exclusive = scope.uses[first] == 2 and all(scope.uses[v] == 1 for v in (activated, gate, up))
        core = scope.sole(first)
        if exclusive and core.shape[-1] == first.shape[-1]:
            return core, {"activation": activated.op, "gated": (first_cut[0], second_cut[0]), "outputs": first_cut[1]}
    return None


def _half(value: Value) -> tuple[Value | None, tuple[int, int]]:
    cut = last_axis_slice(value.node[0] if value.op == "reshape" else value)
    return (cut[0], cut[1:3]) if cut and cut[3] == 1 else (None, (0, 0))


def _fuse(
    node: Node, out: Value, residual: Value | None, fields: dict[str, Any], update: list[Value], scope: Scope
) -> list[Fusion]:
    x, weight, packed = node[0], node[1], node[1].op == "dequantize"
    bias, experts = (None, node[2]) if node.op == "expert_linear" else (node.operands[2], None)
    parts = weight.node.operands if packed else [weight, None, None, None]
    rows = x.shape[0] if experts else product(x.shape[:-1])
    sizes = (rows, evaluate(rows, scope.graph.largest), weight.dim(-1), weight.dim(-2), weight.dim(-2))
    storage = Storage.of(weight.node) if packed else Storage()
    matmul = replace(Matmul(x.dtype, out.dtype, *sizes, storage, bool(bias), bool(residual)), **fields)
    if experts:
        matmul = replace(matmul, chosen=experts.dim(1), choices_per_input=experts.dim(1) // x.dim(1))
    if not matmul.has_whole_runs or any(part.role != "weight" for part in parts if part):
        return []
    if residual and (experts or residual.dtype is not x.dtype):
        return []

    if matmul.max_rows <= GEMV_ROWS:
        matmul, x, affine = _with_norm(matmul, x, scope)
        launch = gemv_launch(matmul, scope.target)
        return [Fusion(node, [x, *parts, bias, *affine, residual, experts, *update], [out], launch)]
    tiles = node.inputs[3] if experts and len(node.inputs) > 3 else None
    few = is_bound_by_weights(matmul.max_rows, matmul.inner)
    if not (tiles if experts else packed or few or node in routers(scope.graph)):
        return []
    launch = gemm_launch(matmul, scope.target, tiles.shape[0] if tiles else 0)
    return [Fusion(node, [x, *parts, bias, residual, experts, tiles, *update], [out], launch)]


def _with_norm(matmul: Matmul, x: Value, scope: Scope) -> tuple[Matmul, Value, list[Value | None]]:
    """The matmul, its input, and the norm's gain and shift, with the norm taken in if it can be."""
    if norm := norm_before(x):
        gain, shift = (value and value.dtype for value in norm.operands[1:])
        fused = replace(matmul, norm=norm.op, eps=norm.attrs["eps"], gain=gain, shift=shift)
        if fits_norm(fused, scope.target):
            return fused, norm[0], norm.operands[1:]
    return matmul, x, [None, None]


define(FusedOp("linear", type_rule, reference, plain_form=None, match_kernel=match_kernel))
