"""Finds RMS norms, and draws each norm's gain and casts into it."""

from __future__ import annotations

from edgellm.ir import Module, Node, Value
from edgellm.ir.match import match, matches, scalar
from edgellm.ir.rewrite import Rewriter, rewrite_module

NORMS = ("rms_norm", "layer_norm")
_VARIANCE = ("add", "mean", "eps")


def fuse_norms(module: Module) -> int:
    found = rewrite_module(module, _find)
    rewrite_module(module, _absorb)
    rewrite_module(module, _before_transpose)
    return found


def _find(b: Rewriter, node: Node) -> Value | None:
    if node.op not in ("mul", "div"):
        return None
    scaled = ("mul", "x", ("rsqrt", _VARIANCE)) if node.op == "mul" else ("div", "x", ("sqrt", _VARIANCE))
    for found in matches(scaled, node.output):
        x, mean, eps = found["x"], found["mean"], scalar(found["eps"])
        squared = match(("mean", ("mul", "x", "x")), mean)
        if eps is not None and squared and squared["x"] is x and mean.node.attrs["axes"] == (x.rank - 1,):
            return b.op("rms_norm", x, None, None, eps=eps, dtype=node.output.dtype)
    return None


def _absorb(b: Rewriter, node: Node) -> Value | None:
    dtype = node.output.dtype
    if node.op == "cast" and node[0].op in NORMS and dtype.is_float:
        norm = node[0].node
        return b.op(norm.op, *norm.operands, eps=norm.attrs["eps"], dtype=dtype)
    for found in matches(("mul", "normed", "gain"), node.output) if node.op == "mul" else ():
        normed, gain = found["normed"], found["gain"]
        bare = normed.op in NORMS and len(normed.node.inputs) == 1
        if bare and gain.role == "weight" and gain.shape == normed.shape[-1:]:
            return b.op(normed.op, normed.node[0], gain, None, eps=normed.node.attrs["eps"], dtype=dtype)
    return None


def _before_transpose(b: Rewriter, node: Node) -> Value | None:
    """So that the transposes around attention meet and cancel."""
    if node.op not in NORMS or node[0].op != "permute":
        return None
    order = node[0].node.attrs["order"]
    if order[-1] != len(order) - 1:
        return None
    return b.permute(b.op(node.op, node[0].node[0], *node.operands[1:], **node.attrs), order)
