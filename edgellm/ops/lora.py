"""A LoRA update in two halves, with an adapter for each sequence: y + B (A x).

A table has an entry for each adapter that is on the device. `adapter[B]` counts them from 1, and 0 is the base model.
One GEMM may join P projections, whose outputs have `widths`. Each has R rows of A, and its own rows of B.

lora_shrink   x[B, S, K], A[entries, P R, K]             -> float32 [B, S, P R], zeros for the base model
lora_expand   y[B, S, N], that result, B[entries, N, R]  -> [B, S, N]

The first has a kernel. The second is taken in by the kernel of the `linear` that makes y, before its activation.
"""

from __future__ import annotations

from itertools import accumulate

from edgellm.ir import DType, Node, Value, evaluate, product
from edgellm.ir.ops import T, common_dtype, require, require_per_sequence
from edgellm.ir.rewrite import Rewriter
from edgellm.kernels.lora import shrink_launch, tokens_of
from edgellm.kernels.matmul import GEMV_ROWS
from edgellm.ops.fusion import Fusion, Scope, norm_before
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, define


def shrink_type(x: T, a: T, adapter: T) -> T:
    require(len(x.shape) == len(a.shape) == 3 and x.shape[2] == a.shape[2], "inner sizes differ")
    require_per_sequence(adapter, x.shape[0])
    common_dtype(x, a)
    return T(DType.F32, (*x.shape[:2], a.shape[1]))


def expand_type(y: T, shrunk: T, b: T, adapter: T, *, widths: tuple[int, ...]) -> T:
    require(len(y.shape) == len(b.shape) == 3 and y.shape[2] == b.shape[1] == sum(widths), "the outputs differ")
    require(shrunk == T(DType.F32, (*y.shape[:2], len(widths) * b.shape[2])), "the ranks differ")
    require_per_sequence(adapter, y.shape[0])
    common_dtype(y, b)
    return y


def shrink(x: Tensor, a: Tensor, adapter: Tensor) -> Tensor:
    return torch.where(adapter[:, None, None] > 0, x.float() @ a[(adapter - 1).clamp(min=0)].float().mT, 0)


def expand(y: Tensor, shrunk: Tensor, b: Tensor, adapter: Tensor, *, widths: tuple[int, ...]) -> Tensor:
    pairs = zip(shrunk.split(b.shape[2], 2), b[(adapter - 1).clamp(min=0)].float().split(list(widths), 1), strict=True)
    return (y.float() + torch.cat([own @ rows.mT for own, rows in pairs], 2)).to(y.dtype)


def plain_shrink(b: Rewriter, x: Value, a: Value, adapter: Value) -> Value:
    adapted = b.reshape(b.binary("gt", adapter, 0), (x.shape[0], 1, 1))
    return b.where(adapted, b.widen(b.matmul(x, b.transpose(_chosen(b, a, adapter)))), 0)


def plain_expand(
    b: Rewriter, y: Value, shrunk: Value, table: Value, adapter: Value, *, widths: tuple[int, ...]
) -> Value:
    rank, rows, shrunk = table.dim(2), _chosen(b, table, adapter), b.cast(shrunk, y.dtype)
    parts = [
        b.matmul(b.slice(shrunk, 2, n * rank, rank), b.transpose(b.slice(rows, 1, end - width, width)))
        for n, (width, end) in enumerate(zip(widths, accumulate(widths), strict=True))
    ]
    return b.add(y, b.cat(parts, 2))


def _chosen(b: Rewriter, table: Value, adapter: Value) -> Value:
    return b.op("index_select", table, b.binary("maximum", b.sub(adapter, 1), 0), axis=0)


def match_shrink(node: Node, scope: Scope) -> list[Fusion]:
    """Where TensorRT has the GEMM, it gets this too, in the same engine."""
    if node.op != "lora_shrink" or node.output in scope.read_by_engines:
        return []
    x, table, adapter = node.inputs
    if (tokens := tokens_of(x)) is None or x.dim(2) * x.dtype.itemsize % 16:
        return []
    few = evaluate(product(x.shape[:2]), scope.graph.largest) <= GEMV_ROWS
    norm = norm_before(x) if few else None  # the GEMV takes it in too, so its result is never stored
    operands = norm.operands if norm else [x, None, None]
    return [Fusion(node, [*operands, table, adapter], [node.output], shrink_launch(x, table, norm, few, tokens))]


define(FusedOp("lora_shrink", shrink_type, shrink, plain_shrink, match_shrink))
define(FusedOp("lora_expand", expand_type, expand, plain_expand))
