"""Launches of product.cu and grouped_product.cu."""

from __future__ import annotations

from dataclasses import dataclass

from edgellm.ir import DType, Size
from edgellm.ir.sizes import ceil_div, round_up
from edgellm.kernels.launch import Blocks, Kernel, Launch
from edgellm.targets import Target

MAX_ROWS = 8
NORMS = (None, "rms_norm", "layer_norm")  # in the order of the kernel's enums
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "softcap")
WARPS = 8
STATIC_SHARED = 9 * 1024  # an upper bound
BLOCKS_PER_MULTIPROCESSOR = 3


@dataclass(frozen=True)
class Product:
    dtype: DType
    out_dtype: DType
    rows: Size
    max_rows: int
    inner: int
    outputs: int
    weight_rows: int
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


def has_aligned_rows(inner: int, dtype: DType) -> bool:
    return inner * dtype.itemsize % 16 == 0


def _staging(p: Product) -> tuple[int, int]:
    """The stride in elements of x in shared memory, 64 bytes past the banks' period, and the bytes in all."""
    stride = round_up(p.inner * p.dtype.itemsize, 128) + 64
    affine = sum(p.inner * dtype.itemsize for dtype in (p.gain, p.shift) if dtype)
    return stride // p.dtype.itemsize, stride * (1 if p.chosen else p.max_rows) + affine


def fits_norm(p: Product, target: Target) -> bool:
    return _staging(p)[1] + STATIC_SHARED <= target.shared_memory


def product_launch(p: Product, target: Target) -> Launch:
    steps = ceil_div(p.inner * p.dtype.itemsize, 64)  # loads that one lane would make for a whole tile
    in_flight = 6 if p.gated else 12
    tiles = ceil_div(p.outputs, 8)
    # Short matrices need every warp on one tile to fill the GPU. Tall ones save on reductions with fewer.
    split = WARPS if tiles < 512 else next((n for n in (2, 4) if steps <= n * in_flight), WARPS)
    batches = ceil_div(steps, split * in_flight)
    stride, shared = _staging(p)
    staged = p.norm is not None or shared <= 48 * 1024
    gate_row, up_row = p.gated or (0, 0)
    kernel = Kernel.of(
        "product",
        32 * WARPS,
        shared if staged else 0,
        DTYPE=p.dtype,
        OUT_DTYPE=p.out_dtype,
        ROWS=1 if p.chosen else p.max_rows,
        K=p.inner,
        N=p.outputs,
        WEIGHT_ROWS=p.weight_rows,
        SPLIT=split,
        UNROLL=ceil_div(steps, split * batches),
        STAGED_STRIDE=stride if staged else 0,
        NORM=NORMS.index(p.norm),
        EPS=float(p.eps),
        GAIN_DTYPE=p.gain,
        SHIFT_DTYPE=p.shift,
        BIAS=p.bias,
        RESIDUAL=p.residual,
        ACTIVATION=ACTIVATIONS.index(p.activation),
        CAP=float(p.cap),
        GATED=p.gated is not None,
        GATE_ROW=gate_row,
        UP_ROW=up_row,
        CHOSEN=p.chosen,
        CHOICES_PER_INPUT=p.choices_per_input,
    )
    groups = ceil_div(tiles, WARPS // split)
    rounds = ceil_div(groups * max(1, p.chosen), BLOCKS_PER_MULTIPROCESSOR * target.multiprocessors)
    if p.chosen:
        return Launch(kernel, (Blocks(groups, rounds), Blocks(p.rows * p.chosen)), (1,))
    return Launch(kernel, (Blocks(groups, rounds),), (p.rows,))


def grouped_launch(p: Product, experts: int, target: Target) -> Launch | None:
    """None if the list of choices would not fit in shared memory."""
    shared = 4 * p.max_rows * p.chosen
    if shared + 16 > target.shared_memory:
        return None
    kernel = Kernel.of(
        "grouped_product", 128, shared, DTYPE=p.dtype, K=p.inner, N=p.outputs, CHOICES_PER_INPUT=p.choices_per_input
    )
    return Launch(kernel, (Blocks(p.outputs, 64), Blocks(experts)), (p.rows * p.chosen,))
