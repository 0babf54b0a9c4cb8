"""Matrix products, norms, and the ops that the tracing hooks emit."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import TRANSLATIONS, Translator, translates
from edgellm.ir import DType, Value, product
from edgellm.ir.graph import Role
from edgellm.ir.ops import ELEMENTWISE
from edgellm.reference.interpreter import run_node


@translates("linear")
def _linear(t: Translator, x: Value, weight: Value, bias: Value | None = None) -> Value:
    return t.op("linear", x, weight, bias)


@translates("matmul", "mm", "bmm")
def _matmul(t: Translator, a: Value, b: Value) -> Value:
    return t.matmul(a if a.rank > 1 else t.unsqueeze(a, 0), b if b.rank > 1 else t.unsqueeze(b, 1))


@translates("addmm", "baddbmm")
def _addmm(t: Translator, bias: Value, a: Value, b: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    result = t.matmul(a, b)
    if (alpha, beta) == (1, 1):
        return t.add(result, bias)
    result = t.mul(t.widen(result), alpha)
    return t.add(result, t.mul(t.widen(bias), beta)) if beta else result


def _norm(op: str, t: Translator, x: Value, axes: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    rows = t.reshape(x, (*x.shape[:-axes], product(x.shape[-axes:])))
    affine = [value and t.reshape(value, rows.shape[-1:]) for value in (weight, bias)]
    return t.reshape(t.op(op, rows, *affine, eps=eps, dtype=x.dtype), x.shape)


@translates("layer_norm")
def _layer_norm(
    t: Translator,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _norm("layer_norm", t, x, len(shape), weight, bias, eps)


@translates("rms_norm")
def _rms_norm(
    t: Translator, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    return _norm("rms_norm", t, x, len(shape), weight, None, float(np.finfo(np.float32).eps) if eps is None else eps)


@translates("state")
def _state(t: Translator, past: Value, *, name: str, role: Role, **_: Any) -> Value:
    return t.input(name, role, t.result)


@translates("shared_past")
def _shared_past(t: Translator, past: Value) -> Value:
    if past.shape != (1,):
        raise UnsupportedError("one past length for the whole batch (compile it with max_batch=1)")
    return t.cast(past, DType.I64)


@translates("refuse")
def _refuse(t: Translator, mask: Value, blocks: Value | None, *, cause: str) -> Value:
    if blocks is None or _uniform(blocks) != -1:
        raise UnsupportedError(cause)
    return mask


def _uniform(x: Value) -> float | None:
    """The number that every element is, where constants alone decide that."""
    if x.op in ("expand", "reshape", "slice"):
        return _uniform(x.node[0])
    known = [_uniform(each) for each in x.node.inputs] if x.op in (*ELEMENTWISE, "constant") else [None]
    return None if None in known else run_node(x.node, list(map(torch.tensor, known)), {})[0].item()


def _hooked(op: str, t: Translator, *operands: Value | None, **attrs: Any) -> Value | list[Value]:
    outputs = t.node(op, *operands, **attrs).outputs
    return outputs if len(outputs) > 1 else outputs[0]


for _op in ("kv_update", "causal_mask", "sdpa", "causal_conv", "gated_delta_rule", "expert_linear"):
    TRANSLATIONS[_op] = partial(_hooked, _op)
