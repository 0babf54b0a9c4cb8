"""The grouped GEMM of a mixture of experts. It shares its kernels with `linear`.

Its `tiles`, from `sort_choices`, are for the kernel alone. The router before it and the sum after it have kernels too.
"""

from __future__ import annotations

from edgellm.ir import DType, Node, Value, evaluate
from edgellm.ir.match import matches, uncast
from edgellm.ir.ops import T, common_dtype, require, require_indices
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.experts import MAX_ROUTED_EXPERTS, SQUASHES, combine_launch, route_launch
from edgellm.ops import linear
from edgellm.ops.fusion import Fusion, Scope, unshaped
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, TorchOp, define


def type_rule(x: T, weight: T, index: T, tiles: T | None = None) -> T:
    require_indices(index)
    rows, chosen = index.shape
    require(x.shape in ((rows, 1, weight.shape[2]), (rows, chosen, weight.shape[2])), "shapes do not agree")
    return T(common_dtype(x, weight), (rows, chosen, weight.shape[1]))


def reference(x: Tensor, weight: Tensor, index: Tensor, tiles: Tensor | None = None) -> Tensor:
    """out[r, c] = weight[index[r, c]] x[r, c], for x[rows, chosen or 1, K] and weight[experts, N, K]."""
    x = x.expand(*index.shape, -1)
    out = x.new_empty(*index.shape, weight.shape[1])
    for expert in index.unique().tolist():
        out[index == expert] = torch.nn.functional.linear(x[index == expert], weight[expert])
    return out


def plain_form(b: Rewriter, x: Value, weight: Value, index: Value, tiles: Value | None = None) -> Value:
    """A few rows gather their experts' matrices. Many rows go through every expert, and keep what they chose."""
    (rows, chosen), (experts, outputs, inner) = index.shape, weight.shape
    if evaluate(rows * chosen, b.graph.largest) <= weight.dim(0):
        matrices = b.op("index_select", weight, index, axis=0)
        return b.reshape(b.matmul(b.unsqueeze(x, 2), b.transpose(matrices)), (rows, chosen, outputs))
    every = b.op("linear", x, b.reshape(weight, (experts * outputs, inner)), None)
    starts = b.reshape(b.mul(b.iota(rows * x.shape[1]), weight.dim(0)), x.shape[:2])
    by_choice = b.reshape(every, (rows * x.shape[1] * experts, outputs))
    return b.op("index_select", by_choice, b.add(starts, b.cast(index, DType.I64)), axis=0)


def match_between(node: Node, scope: Scope) -> list[Fusion]:
    return _route(node) if node.op == "topk" else _combine(node, scope)


def _route(node: Node) -> list[Fusion]:
    """The top-k of a kernel's logits, or of their softmax or sigmoid."""
    scores = node[0]
    if scores.rank != 2 or node.attrs["axis"] != 1 or not node.attrs["largest"]:
        return []
    logits = uncast(scores)
    squash = logits.op if logits.op in SQUASHES and logits.node.attrs.get("axis", 1) == 1 else None
    logits = uncast(logits.node[0]) if squash else logits
    if unshaped(logits).op != "kernel" or logits.dim(1) > MAX_ROUTED_EXPERTS:
        return []
    return [Fusion(node, [logits], list(node.outputs), route_launch(logits, squash, node.outputs[0]))]


def _combine(node: Node, scope: Scope) -> list[Fusion]:
    """The weighted sum of the chosen experts' results."""
    out = node.output
    if node.op == "reshape" or out in scope.read_by_engines:
        return []
    for total, residual in scope.summands(out):
        if total.op != "sum" or tuple(total.node.attrs["axes"]) != (1,) or total.rank != 3:
            continue
        for found in matches(("mul", "y", ("reshape", "weights")), total.node[0]):
            y, weights = found["y"], found["weights"]
            by_choice = y.shape == total.node[0].shape and weights.shape == y.shape[:2]
            aligned = any(v.shape == (*weights.shape, 1) for v in uncast(total.node[0]).node.inputs)
            if y.op == "kernel" and by_choice and aligned and all(v.dtype is y.dtype for v in (out, residual) if v):
                raw = _before_normalising(weights)
                launch = combine_launch(y, raw.dtype, raw is not weights, residual is not None)
                return [Fusion(total.node, [y, raw, residual], [out], launch)]
    return []


def _before_normalising(weights: Value) -> Value:
    for found in matches(("div", "raw", ("sum", "raw")), weights):
        if tuple(uncast(weights.node[1]).node.attrs["axes"]) == (1,):
            return found["raw"]
    return weights


def _fake(x: Tensor, weight: Tensor, index: Tensor) -> Tensor:
    return x.new_empty((*index.shape, weight.shape[1]))


define(
    FusedOp(
        "expert_linear",
        type_rule,
        reference,
        plain_form,
        linear.match_kernel,
        torch_op=TorchOp("(Tensor x, Tensor weight, Tensor index) -> Tensor", _fake),
        summary=lambda node: f"experts: {node[2].dim(1)} of {node[1].dim(0)}",
        match_between=match_between,
    )
)
