"""Folds away tensors that are always empty, so that no engine or plugin is given one.

Some releases of TensorRT crash on an input that is empty throughout a profile.
"""

from __future__ import annotations

import math

from edgellm.ir import Module, Node, Value
from edgellm.ir.rewrite import Rewriter, rewrite_module

# What an op makes of no terms.
_OF_NOTHING = {"sum": 0, "prod": 1, "mean": math.nan, "matmul": 0, "linear": 0, "conv": 0, "sdpa": 0}


def is_empty(value: Value) -> bool:
    return 0 in value.shape


def fold_empty(module: Module) -> int:
    return rewrite_module(module, _fold)


def _fold(b: Rewriter, node: Node) -> Value | list[Value] | None:
    def full(value: Value, number: float) -> Value:
        return b.expand(b.constant(number, value.dtype), value.shape)

    if not any(map(is_empty, node.inputs)):
        done = node.op == "expand" and node[0].op == "constant"
        return full(node.output, 0) if len(node.outputs) == 1 and is_empty(node.output) and not done else None
    if all(map(is_empty, node.outputs)):
        return [full(value, 0) for value in node.outputs]
    if node.op == "cat":
        return b.cat(node.inputs, node.attrs["axis"])
    if node.op in ("scatter", "kv_update"):
        return node[0]
    if node.op == "linear" and (bias := node.operands[2]):
        return b.expand(bias, node.output.shape)
    return full(node.output, _OF_NOTHING[node.op]) if node.op in _OF_NOTHING else None
