"""Evaluates IR nodes in float32, with or without the rounding of the model's own type.

A matrix is read a block at a time, so a layer takes little memory however large its weights are.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from torch import Tensor

from edgellm.ir import DType, Node
from edgellm.ir.ops import updates
from edgellm.ir.packing import span
from edgellm.ops.low_bit import nearest
from edgellm.runtime.cpu.interpreter import run, run_node
from edgellm.runtime.cpu.tensors import torch_dtype

BLOCK = 2**19  # weights, which then stay in the CPU's cache


class Rounding(Enum):
    NONE = auto()
    RESULTS = auto()  # of each op, to its type
    LOW_BIT_INPUTS = auto()  # those too, and the inputs of the GEMMs that TensorRT may run in FP8 or FP4


class _Sliced:
    """A tensor that becomes float32 only where it is indexed. With a `dequantize` node, `parts` are its operands."""

    def __init__(self, parts: Sequence[Any], node: Node | None = None, rounds: bool = False) -> None:
        self.parts, self.node, self.rounds = parts, node, rounds
        self.shape = (*parts[0].shape[:-1], node.attrs["inner"]) if node else parts[0].shape

    def __getitem__(self, index: Any) -> Tensor:
        parts = [part[index] if part is not None and part.ndim > 1 else part for part in self.parts]
        if self.node is None:
            return parts[0].float()  # type: ignore[no-any-return]
        (result,) = run_node(_in_float32(self.node), parts, {})
        return _rounded(result, self.node.output.dtype) if self.rounds else result


def evaluate(rounding: Rounding, node: Node, operands: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
    """As `run_node`."""
    rounds = rounding is not Rounding.NONE
    if node.op == "call":
        return run(node.attrs["graph"], operands, sizes, step=lambda *given: evaluate(rounding, *given))
    if node.op == "dequantize":
        return [_Sliced(operands, node, rounds)]
    results: Sequence[Tensor]
    if node.op == "linear":
        x, weight, bias = _whole(operands[0]), _sliced(operands[1]), _whole(operands[2])
        if rounding is Rounding.LOW_BIT_INPUTS and weight.node and weight.node.attrs.get("quantize_inputs"):
            unit = x.abs().amax(-1, keepdim=True).clamp(1e-20) / span(format := weight.node.attrs["format"])
            x = nearest(x / unit, format) * unit
        rows, y = max(1, BLOCK // x.shape[-1]), x.new_empty(*x.shape[:-1], weight.shape[0])
        for start in range(0, weight.shape[0], rows):
            y[..., start : start + rows] = x @ weight[start : start + rows].T
        results = [y if bias is None else y + bias]
    elif node.op == "index_select" and isinstance(operands[0], Tensor):
        results = run_node(node, operands, sizes)  # a table is widened only in the rows that are read
    else:
        indexed = {"expert_linear": (1,), "attention": (1, 2)}.get(node.op, ())
        given = [_sliced(x) if n in indexed else _whole(x) for n, x in enumerate(operands)]
        results = run_node(_in_float32(node), given, sizes)  # type: ignore[arg-type]
    return [
        _rounded(result, value.dtype) if rounds and n not in updates(node) else _whole(result)
        for n, (result, value) in enumerate(zip(results, node.outputs, strict=True))
    ]


def _sliced(x: Any) -> _Sliced:
    return x if isinstance(x, _Sliced) else _Sliced([x])


def _whole(x: Any) -> Any:
    return x[...] if isinstance(x, _Sliced) else x.float() if x is not None and x.is_floating_point() else x


def _rounded(x: Tensor, dtype: DType) -> Tensor:
    return x.to(torch_dtype(dtype)).float() if dtype.is_float else x


def _in_float32(node: Node) -> Node:
    floats = {name: DType.F32 for name, attr in node.attrs.items() if isinstance(attr, DType) and attr.is_float}
    return replace(node, attrs=node.attrs | floats)
