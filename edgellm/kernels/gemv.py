"""The launch of gemv.cu."""

from __future__ import annotations

from typing import NamedTuple

from edgellm.base.targets import KIB, Target
from edgellm.ir.sizes import ceil_div, round_up
from edgellm.kernels.launch import Blocks, Kernel, Launch
from edgellm.kernels.matmul import NORMS, Matmul

WARPS = 8
STAGING_BUDGET = 52 * KIB  # past this, x is read where it lies unless it needs a norm
LATENCY_BOUND_BYTES = 100 * KIB  # of a matrix for each SM, up to which latency counts for more than bandwidth
WHOLE_IN_FLIGHT = 20  # steps of one row that a lane has registers for, with two blocks on an SM
PACKED_IN_FLIGHT = 5  # steps of two rows, with their scales, that a lane has registers for


class Layout(NamedTuple):
    """gemv.cu explains these."""

    tile: int
    split: int
    in_flight: int
    resident: int
    warps: int = WARPS


def _staging(m: Matmul) -> tuple[int, int]:
    """x's stride in shared memory, in elements, and the bytes in all. The skew keeps rows off each other's banks."""
    skew = {16: 64, 64: 32}.get(m.run * m.dtype.itemsize, 16)
    stride = round_up(m.inner * m.dtype.itemsize, 128) + skew
    affine = sum(m.inner * dtype.itemsize for dtype in (m.gain, m.shift) if dtype)
    return stride // m.dtype.itemsize, stride * (1 if m.chosen else m.max_rows) + affine


def fits_norm(m: Matmul, target: Target) -> bool:
    aligned = all(m.inner * dtype.itemsize % 16 == 0 for dtype in (m.gain, m.shift) if dtype)
    static = (1 + m.max_rows * (2 if m.storage.format else 1)) * KIB  # an upper bound
    return aligned and _staging(m)[1] + static + KIB <= target.shared_memory


def _float_layout(m: Matmul, target: Target) -> Layout:
    steps, tiles, sms = ceil_div(m.inner, 4 * m.run), ceil_div(m.outputs, 8), target.multiprocessors
    small = m.weight_rows * m.inner * m.dtype.itemsize <= LATENCY_BOUND_BYTES * sms
    in_flight = (12 if small else 8) // (2 if m.gated else 1)
    # Short matrices need every warp on one tile to fill the GPU. Tall ones save on reductions with fewer.
    split = WARPS if tiles < 448 else next((n for n in (2, 4) if steps <= n * in_flight), WARPS)
    shared = _staging(m)[1] if m.norm or _staging(m)[1] <= STAGING_BUDGET else 0
    # A short, wide matrix in one wave can all be on its way before its input is ready.
    if (
        small
        and not (m.gated or m.chosen)
        and tiles <= 2 * sms
        and in_flight * split < steps <= WHOLE_IN_FLIGHT * split
    ):
        return Layout(8, split, WHOLE_IN_FLIGHT, 2)
    # Of the numbers of blocks that leave L1 its room, the one whose last wave is fullest.
    choices = [n for n in (3, 4) if n * shared <= 144 * KIB] or [2]
    resident = min(choices, key=lambda n: round_up(ceil_div(tiles, WARPS // split) * max(1, m.chosen), n * sms))
    return Layout(8, split, in_flight, resident)


def _packed_layout(m: Matmul, target: Target) -> Layout:
    tile, steps = 8 if m.gated else 16, ceil_div(m.inner, 4 * m.run)
    tiles, sms = ceil_div(m.outputs, tile), target.multiprocessors
    # Fewer warps share a tile where that still has all its steps in flight, and one for each would take a second wave.
    if m.chosen:
        split = 2 if steps <= 2 * PACKED_IN_FLIGHT else WARPS
    else:
        split = 4 if steps <= 4 * PACKED_IN_FLIGHT and tiles > 2 * sms else WARPS
    if m.norm and m.max_rows > 4 and not m.chosen:  # one large block stages x once for its SM
        return Layout(tile, split, PACKED_IN_FLIGHT, 1, 2 * WARPS)
    # A third block, with fewer registers, may save a wave.
    if 2 < ceil_div(tiles, WARPS // split) / sms <= 3 and m.norm is None:
        return Layout(tile, split, 3 if m.max_rows == 1 else 2, 3)
    return Layout(tile, split, PACKED_IN_FLIGHT, 2)


def choose_layout(m: Matmul, target: Target) -> Layout:
    return _packed_layout(m, target) if m.storage.format else _float_layout(m, target)


def gemv_launch(m: Matmul, target: Target) -> Launch:
    layout, (stride, shared) = choose_layout(m, target), _staging(m)
    if m.norm is None and shared > STAGING_BUDGET:
        stride = shared = 0
    own_steps = ceil_div(m.inner, 4 * m.run * layout.split)
    kernel = Kernel.of(
        "gemv",
        32 * layout.warps,
        shared,
        **m.defines(),
        ROWS=1 if m.chosen else m.max_rows,
        NORM=NORMS.index(m.norm),
        EPS=float(m.eps),
        GAIN_DTYPE=m.gain,
        SHIFT_DTYPE=m.shift,
        STAGED_STRIDE=stride,
        TILE=layout.tile,
        SPLIT=layout.split,
        UNROLL=ceil_div(own_steps, ceil_div(own_steps, layout.in_flight)),
        RESIDENT=layout.resident,
    ).blocks_per_sm(layout.resident)
    # Groups of tiles are dealt evenly over no more blocks than are resident.
    groups = ceil_div(m.outputs, layout.tile * layout.warps // layout.split)
    across = Blocks(groups, ceil_div(groups * max(1, m.chosen), layout.resident * target.multiprocessors))
    if m.chosen:
        return Launch(kernel, (across, Blocks(m.rows * m.chosen)), (1,))
    return Launch(kernel, (across,), (m.rows,))
