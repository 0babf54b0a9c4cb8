"""A matmul with the norm before it and its epilogue, as gemv.cu and gemm.cu both take it."""

from __future__ import annotations

from dataclasses import dataclass

from edgellm.ir import DType, Node, Size
from edgellm.ir.packing import FORMATS
from edgellm.kernels.launch import Define
from edgellm.kernels.lora import Expansion

GEMV_ROWS = 8  # the most that gemv.cu takes
FEW_ROWS = 64  # the most in one of gemm.cu's tiles
SHORT_INNER = 256  # a row this short is over before gemm.cu's pipeline has filled
NORMS = (None, "rms_norm", "layer_norm")  # in the order of the kernels' enums
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "softcap", "squared_relu")


def is_bound_by_weights(max_rows: int, inner: int) -> bool:
    """Whether the time goes in reading the matrix, which our kernels do faster than TensorRT in every type."""
    return max_rows <= (FEW_ROWS if inner > SHORT_INNER else GEMV_ROWS)


@dataclass(frozen=True)
class Storage:
    """How the matrix is held. The default is as floats of the input's type."""

    format: str | None = None
    group: int = 0
    scale_dtype: DType | None = None
    zeros: bool = False

    @classmethod
    def of(cls, dequantize: Node) -> Storage:
        _, scales, zeros, _ = dequantize.operands
        scale_dtype = scales.dtype if scales and scales.dtype.is_float else None
        return cls(dequantize.attrs["format"], dequantize.attrs["group"], scale_dtype, zeros is not None)


@dataclass(frozen=True)
class Matmul:
    dtype: DType
    out_dtype: DType
    rows: Size
    max_rows: int
    inner: int
    outputs: int
    weight_rows: int
    storage: Storage = Storage()
    bias: bool = False
    residual: bool = False
    norm: str | None = None
    eps: float = 0.0
    gain: DType | None = None
    shift: DType | None = None
    activation: str | None = None
    cap: float = 1.0
    gated: tuple[int, int] | None = None  # the first rows of the activated half and of the other
    chosen: int = 0  # experts for each row; 0 for one shared matrix
    choices_per_input: int = 1
    lora: Expansion | None = None

    @property
    def bits(self) -> int:
        return FORMATS[self.storage.format].bits if self.storage.format else 8 * self.dtype.itemsize

    @property
    def run(self) -> int:
        """The weights in 16 bytes of a row."""
        return 128 // self.bits

    @property
    def has_whole_runs(self) -> bool:
        """Whether the kernels can read the matrix. A run of NVFP4 has two scales, and any other has one."""
        return self.inner % self.run == 0 and (self.storage.format == "nvfp4" or self.storage.group % self.run == 0)

    def defines(self) -> dict[str, Define]:
        gate_row, up_row = self.gated or (0, 0)
        return {
            "DTYPE": self.dtype,
            "OUT_DTYPE": self.out_dtype,
            "K": self.inner,
            "N": self.outputs,
            "WEIGHT_ROWS": self.weight_rows,
            "FORMAT": [None, *FORMATS].index(self.storage.format),
            "GROUP": self.storage.group,
            "SCALE_DTYPE": self.storage.scale_dtype,
            "ZEROS": self.storage.zeros,
            "BIAS": self.bias,
            "RESIDUAL": self.residual,
            "ACTIVATION": ACTIVATIONS.index(self.activation),
            "CAP": float(self.cap),
            "GATED": self.gated is not None,
            "GATE_ROW": gate_row,
            "UP_ROW": up_row,
            "CHOSEN": self.chosen,
            "CHOICES_PER_INPUT": self.choices_per_input,
            **(self.lora.defines() if self.lora else {}),
        }
