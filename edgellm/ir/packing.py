"""How a low-bit matrix is held: as the operands of a `dequantize`, which together give

    weight[n, k] = (code[n, k] - zero[n, k / group]) * scale[n, k / group] * factor[n]

Codes, zeros and FP8 scales lie in int32 words, lowest bits first, with each row padded to whole words. Every TensorRT
can pass those on, and they are also the bytes that its own FP8 and FP4 types expect.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from edgellm.ir.sizes import Size, ceil_div
from edgellm.ir.types import DType, TensorType


class Format(NamedTuple):
    bits: int
    largest: float  # magnitude of a code
    mantissa: int = 0  # bits; 0 for integers

    @property
    def is_integer(self) -> bool:
        return not self.mantissa

    @property
    def zero(self) -> int:
        """The code of 0, where a matrix has no zeros of its own."""
        return 1 << self.bits - 1 if self.is_integer else 0


# In the order of the kernels' enum. MXFP4 is held as NVFP4 is, with a power of two for each 32 codes as its scales.
FORMATS = {
    "int4": Format(4, 7),
    "fp8": Format(8, 448, 3),
    "nvfp4": Format(4, 6, 1),
    "int8": Format(8, 127),
    "mxfp4": Format(4, 6, 1),
}
PARTS = ("codes", "scales", "zeros", "factors")
NVFP4_GROUP, MXFP4_GROUP = 16, 32
# `quantized_linear` takes its input and its weight at these scales, which keep its sums within float16.
INPUT_SCALE, WEIGHT_SCALE = 2.0**-7, 2.0**-8


def span(format: str) -> float:
    """The largest magnitude that a format holds at a factor of 1. NVFP4's codes have FP8 scales."""
    return FORMATS[format].largest * (FORMATS["fp8"].largest if format == "nvfp4" else 1)


def words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


@dataclass(frozen=True)
class Packing:
    format: str
    group: int = 0  # columns that share a scale; 0 if there are only factors
    scale_dtype: DType = DType.I32  # I32 stands for FP8, in words
    zeros: bool = False
    quantize_inputs: bool = False  # prefill may round its input to the same format
    # Names of weights that the input is multiplied by and then gathered with. Equal vectors have one name.
    smoothing: str = ""
    order: str = ""

    def parts(self, rows: tuple[Size, ...], inner: int) -> dict[str, TensorType | None]:
        groups = ceil_div(inner, self.group or inner)
        in_bytes = TensorType(DType.I32, (*rows, words(groups, 8)))
        scales = in_bytes if self.scale_dtype is DType.I32 else TensorType(self.scale_dtype, (*rows, groups))
        return {
            "codes": TensorType(DType.I32, (*rows, words(inner, FORMATS[self.format].bits))),
            "scales": scales if self.group else None,
            "zeros": in_bytes if self.zeros else None,
            "factors": TensorType(DType.F32, (*rows, 1)),
        }
