"""Drops the repeat of q and k heads before the delta rule, which shares a head between value heads by itself."""

from __future__ import annotations

from edgellm.ir import Module, Node, Value
from edgellm.ir.match import unrepeat
from edgellm.ir.rewrite import Rewriter, rewrite_module


def fuse_head_repeat(module: Module) -> int:
    return rewrite_module(module, _fuse)


def _fuse(b: Rewriter, node: Node) -> list[Value] | None:
    if node.op != "gated_delta_rule":
        return None
    q, k = unrepeat(b, node[0], 2), unrepeat(b, node[1], 2)
    if q is node[0] or q.type != k.type:
        return None
    return b.node(node.op, q, k, *node.operands[2:], **node.attrs).outputs
