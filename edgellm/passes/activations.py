"""Finds activations that a model spells out in arithmetic."""

from __future__ import annotations

import math

from edgellm.ir import Module, Node, Value
from edgellm.ir.match import Pattern, match
from edgellm.ir.rewrite import Rewriter, rewrite_module

_CUBIC = ("add", "x", ("mul", ("mul", ("mul", "x", "x"), "x"), 0.044715))
_HALF = ("mul", "x", 0.5)
SPELLINGS: list[tuple[str, Pattern]] = [
    ("gelu_tanh", ("mul", _HALF, ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0))),
    ("gelu", ("mul", _HALF, ("add", ("erf", ("div", "x", math.sqrt(2))), 1.0))),
    ("silu", ("mul", "x", ("sigmoid", "x"))),
    ("softplus", ("where", ("gt", "x", 20.0), "x", ("log", ("add", ("exp", "x"), 1.0)))),
]


def fuse_activations(module: Module) -> int:
    return rewrite_module(module, _fuse)


def _fuse(b: Rewriter, node: Node) -> Value | None:
    for op, pattern in SPELLINGS if node.op in ("mul", "where") else ():
        if found := match(pattern, node.output):
            return b.op(op, b.cast(found["x"], node.output.dtype))
    return None
