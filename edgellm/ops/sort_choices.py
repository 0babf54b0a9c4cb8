"""The rows' choices of experts, sorted into tiles, which all the grouped GEMMs of a layer then read."""

from __future__ import annotations

from edgellm.ir import DType, Node, Size, evaluate
from edgellm.ir.ops import T, require_indices
from edgellm.ir.sizes import apply
from edgellm.kernels.experts import sort_launch
from edgellm.ops.fusion import Fusion, Scope
from edgellm.ops.lazy_torch import Tensor, torch
from edgellm.ops.record import FusedOp, define


def _most_tiles(choices: Size, experts: int, rows: int) -> Size:
    """Each expert that is chosen may leave one tile with a single choice."""
    used = apply("min", choices, experts)
    return used + apply("floordiv", choices - used, rows)


def type_rule(index: T, *, experts: int, rows: int) -> T:
    require_indices(index)
    return T(DType.I32, (_most_tiles(index.numel, experts, rows), 2 + rows))


def reference(index: Tensor, *, experts: int, rows: int) -> Tensor:
    """A tile is its count, its expert, and that many places in the flattened `index`, in any order."""
    tiles = torch.zeros(evaluate(_most_tiles(index.numel(), experts, rows)), 2 + rows, dtype=torch.int32)
    parts = ((e, part) for e in index.unique().tolist() for part in (index.flatten() == e).nonzero()[:, 0].split(rows))
    for tile, (expert, part) in zip(tiles, parts, strict=False):
        tile[0], tile[1], tile[2 : 2 + len(part)] = len(part), expert, part
    return tiles


def match_kernel(node: Node, scope: Scope) -> list[Fusion]:
    return [Fusion(node, [node[0]], [node.output], sort_launch(node))] if node.op == "sort_choices" else []


define(FusedOp("sort_choices", type_rule, reference, plain_form=None, match_kernel=match_kernel))
