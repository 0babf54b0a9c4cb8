"""Complex tensors, as far as rotary embeddings use them. Each is a pair of real values."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten.translator import Translator, find_translation
from edgellm.ir import DType, Value

_REARRANGING = ("unsqueeze", "slice", "view", "reshape", "transpose", "permute", "expand", "to", "_to_copy", "clone")


class Complex(NamedTuple):
    real: Value
    imaginary: Value


def involves_complex(args: Any, example: Any) -> bool:
    return any(isinstance(x, Complex) for x in args) or (isinstance(example, torch.Tensor) and example.is_complex())


def translate_complex(t: Translator, op: Any, args: Any, kwargs: Any, example: torch.Tensor) -> Complex | Value:
    if example.dtype not in (torch.complex64, torch.float32):
        raise UnsupportedError(f"tensors of type {example.dtype}")
    match op.__name__.partition(".")[0], *args:
        case "polar", length, angle:
            return Complex(t.mul(length, t.op("cos", angle)), t.mul(length, t.op("sin", angle)))
        case "view_as_complex", x:
            return Complex(*(t.reshape(t.slice(x, -1, n, 1), x.shape[:-1]) for n in (0, 1)))
        case "view_as_real", Complex() as z:
            return t.cat([t.unsqueeze(part, part.rank) for part in z], -1)
        case "mul", Complex(a, b), Complex(c, d):
            return Complex(t.sub(t.mul(a, c), t.mul(b, d)), t.add(t.mul(a, d), t.mul(b, c)))
        case "mul", Complex() as z, factor:
            return Complex(*(t.mul(part, t.tensor(factor, DType.F32)) for part in z))
        case name, Complex() as z, *rest if name in _REARRANGING and example.is_complex():
            translation = find_translation(op)
            assert translation is not None
            t.example = example.real
            return Complex(*(t.conform(translation(t, part, *rest, **kwargs), t.example) for part in z))
    raise UnsupportedError("complex numbers")
