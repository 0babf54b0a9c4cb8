"""The launch of norm.cu."""

from __future__ import annotations

from edgellm.ir import DType, Node, Value, product
from edgellm.ir.sizes import ceil_div
from edgellm.kernels.launch import Blocks, Kernel, Launch, View, block_size

EACH = 8  # elements for a thread, unless a row is too long for that
MAX_WIDTH = 16 * 1024


def norm_launch(
    norm: Node, gain: Value | None, out: DType, gate: View, heads: int, residual: bool, factor: bool
) -> Launch:
    """`gain` may span several rows."""
    x, shift = norm[0], norm.operands[2]
    lanes, rows = block_size(ceil_div(x.dim(-1), EACH)), product(x.shape[:-1])
    kernel = Kernel.of(
        "norm",
        256 if lanes == 32 else lanes,
        0,
        DTYPE=x.dtype,
        OUT_DTYPE=out,
        K=x.dim(-1),
        ROW_THREADS=lanes,
        CENTRED=norm.op == "layer_norm",
        EPS=float(norm.attrs["eps"]),
        GAIN_DTYPE=gain and gain.dtype,
        GAIN_ROWS=gain.dim(0) // x.dim(-1) if gain else 1,
        SHIFT_DTYPE=shift and shift.dtype,
        HEADS=heads,
        RESIDUAL=residual,
        FACTOR=factor,
        **gate.defines("GATE"),
    )
    return Launch(kernel, (Blocks(rows, kernel.threads // lanes),), (rows,))
