"""The ops that the tracing hooks emit."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import TRANSLATIONS, Translator, translates
from edgellm.ir import DType, Value
from edgellm.ir.graph import Kind, Role
from edgellm.ir.ops import ELEMENTWISE
from edgellm.ops import FUSED
from edgellm.ops.attention import length_mask
from edgellm.ops.sdpa import HIDDEN
from edgellm.runtime.cpu.interpreter import run_node


@translates("edgellm::state")
def _state(t: Translator, past: Value, *, name: str, role: Role, kind: Kind = "", **_: Any) -> Value:
    state = t.input(name, role, t.result)
    state.kind = kind
    return state


@translates("edgellm::shared_past")
def _shared_past(t: Translator, past: Value) -> Value:
    """The first row's, until `to_graph` gives each row its own."""
    return t.cast(t.slice(past, 0, 0, 1), DType.I64)


@translates("edgellm::full_attention")
def _full_attention(
    t: Translator, q: Value, k: Value, v: Value, lengths: Value, bias: Value | None = None, *, scale: float
) -> Value:
    if bias is None or _uniform(bias) == 0:
        return t.op("attention", q, k, v, lengths, None, window=0, chunk=0, causal=False, scale=scale, softcap=0.0)
    visible = length_mask(t, lengths, k.shape[2])
    return t.op("sdpa", q, k, v, t.where(visible, t.widen(bias), HIDDEN), None, scale=scale, softcap=0.0)


@translates("edgellm::refuse")
def _refuse(t: Translator, mask: Value, assumed: Value | None, *, fill: int, cause: str) -> Value:
    if assumed is None or _uniform(assumed) != fill:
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


for _op in ("store", *(op.name for op in FUSED.values() if op.torch_op)):
    TRANSLATIONS[f"edgellm::{_op}"] = partial(_hooked, _op)
