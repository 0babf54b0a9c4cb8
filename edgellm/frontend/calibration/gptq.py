"""GPTQ's rounding: each column makes up for the errors of those before it, as far as their inputs are correlated.

This is its LDL form, which needs one Cholesky factor and no inverse. Every tensor has a first axis of matrices, so a
layer's experts go through the loop over columns together.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from edgellm.frontend.quantized.rounding import Grid, nearest_code, value_of
from edgellm.ir.packing import FORMATS, PARTS, Packing
from edgellm.ops.low_bit import to_words

BLOCK = 128  # columns whose errors are passed on in one GEMM
# Correlations are shrunk by the first, and by the second for each column per token, since few tokens fit noise.
DAMPING, SCARCITY = 0.01, 0.2


@dataclass(frozen=True)
class Curvature:
    """What a GEMM's inputs say of the errors in its matrix."""

    importance: Tensor  # [matrices, K]: the sum of each input's squares
    order: Tensor  # [matrices, K]: the columns by rising importance. The last is rounded first
    feedback: Tensor  # [matrices, K, K]: in that order, [j, k] is what column j's error adds to column k < j

    @classmethod
    def of(cls, hessian: Tensor, tokens: Tensor) -> Curvature:
        """`hessian` is the sum of x xᵀ over each matrix's `tokens` inputs."""
        squares = hessian.diagonal(dim1=1, dim2=2)
        importance = squares + (1e-6 * squares.mean(1, keepdim=True)).clamp_min(1e-20)  # an input may always be 0
        ranked, order = importance.sort(stable=True)
        hessian = hessian[_numbers(order)[..., None], order[:, :, None], order[:, None]]
        damping = DAMPING + SCARCITY * order.shape[1] / tokens.clamp_min(1)
        hessian.diagonal(dim1=1, dim2=2).copy_(ranked * (1 + damping[:, None]))
        factor = torch.linalg.cholesky(hessian)
        return cls(importance, order, factor.div_(factor.diagonal(dim1=1, dim2=2).clone()[:, None]))


def compensated(rows: Tensor, curvature: Curvature, packing: Packing) -> dict[str, Tensor | None]:
    """The parts of float32 `rows` [matrices, N, K]. The grid is fixed first, so the columns keep their places."""
    inner, feedback = rows.shape[-1], curvature.feedback
    grid = Grid.searched(rows, packing, curvature.importance[:, None])
    places = (_numbers(rows), curvature.order)
    errors, steps, zeros = (each.mT[places] for each in (rows, *grid.by_column(inner)))  # the first starts as weights
    codes = torch.empty_like(errors, dtype=torch.uint8)
    for end in range(inner, 0, -BLOCK):
        start = max(end - BLOCK, 0)
        aims = errors[:, start:end].baddbmm(feedback[:, end:, start:end].mT, errors[:, end:])
        for k in range(end - 1, start - 1, -1):
            aim = aims[:, k - start, None].baddbmm(feedback[:, None, k + 1 : end, k], errors[:, k + 1 : end])[:, 0]
            step, zero = steps[:, k], zeros[:, k]
            codes[:, k] = code = nearest_code(aim.div_(step), zero, packing.format)
            errors[:, k].addcmul_(value_of(code, zero, packing.format), step, value=-1)
    words = to_words(torch.empty_like(codes).index_put_(places, codes).mT, FORMATS[packing.format].bits)
    return {part: words if part == "codes" else grid.part(part) for part in PARTS}


def _numbers(matrices: Tensor) -> Tensor:
    return torch.arange(len(matrices), device=matrices.device)[:, None]
