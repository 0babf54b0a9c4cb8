"""Hands prefill's FP8 and NVFP4 GEMMs to TensorRT in that type, where the target has it and the weight allows it.

Each row of the input is scaled to fill the format, and each projection's own factor is applied to the result. So the
quantize layers need only constant scalars, however many projections were joined.
"""

from __future__ import annotations

from edgellm.base.targets import Target
from edgellm.ir import DType, Module, Node, Value, evaluate, product
from edgellm.ir.packing import INPUT_SCALE, WEIGHT_SCALE, span
from edgellm.ir.rewrite import Rewriter, rewrite_module
from edgellm.kernels.matmul import is_bound_by_weights

ALIGNMENT = 64  # of K, which fills whole words of NVFP4's scales


def quantize_activations(module: Module, target: Target) -> int:
    return rewrite_module(module, lambda b, node: _quantize(b, node, target))


def _quantize(b: Rewriter, node: Node, target: Target) -> Value | None:
    if node.op != "linear" or node[1].op != "dequantize":
        return None
    x, weight, (outputs, inner) = node[0], node[1].node, node[1].type.concrete()
    rows, format = product(x.shape[:-1]), weight.attrs["format"]
    allowed = weight.attrs.get("quantize_inputs") and format in target.low_bit_formats and x.dtype is not DType.F32
    blocked = format == "fp8" and weight.attrs["group"]
    few = is_bound_by_weights(evaluate(rows, b.graph.largest), inner)
    if not allowed or blocked or few or inner % ALIGNMENT or outputs % 16:
        return None
    floats = b.widen(b.reshape(x, (rows, inner)))
    unit = b.mul(b.binary("maximum", b.reduce("amax", b.op("abs", floats)), 1e-20), 1 / (span(format) * INPUT_SCALE))
    scaled = b.cast(b.binary("div", floats, unit), x.dtype)
    y = b.widen(b.op("quantized_linear", scaled, *weight.operands[:2], format=format))
    y = b.mul(b.mul(y, b.mul(unit, 1 / WEIGHT_SCALE)), b.reshape(weight[3], (outputs,)))
    y = b.add(y, b.widen(bias)) if (bias := node.operands[2]) else y
    return b.reshape(b.cast(y, x.dtype), node.output.shape)
