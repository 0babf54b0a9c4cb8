"""The launch of gemm.cu."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from edgellm.base.targets import KIB, Target
from edgellm.ir import DType, Size
from edgellm.ir.sizes import apply, ceil_div
from edgellm.kernels.launch import Blocks, Kernel, Launch
from edgellm.kernels.matmul import FEW_ROWS, Matmul

STATIC_SHARED = 4 * KIB  # an upper bound, with what the driver adds
AMPLE_SHARED = 160 * KIB  # which the largest tile needs
TILES, MAX_STAGES = 2, 4
MAX_PARTS, PART_STEPS = 8, 2  # a tile is cut along K into no more parts, of no fewer steps


class Layout(NamedTuple):
    """gemm_stages.cuh explains these."""

    rows: int
    fewest_rows: int  # a tile with few of its rows is multiplied as a narrower one, down to this
    warps: int
    split: int
    resident: int
    runs: int  # of each row of the matrix, in a step

    @property
    def height(self) -> int:
        return self.warps // self.split * TILES * 16


def tile_rows(dtype: DType, max_rows: int) -> int:
    """For experts, and for up to FEW_ROWS."""
    return 32 if dtype is DType.F32 or max_rows <= 32 else FEW_ROWS


def choose_layout(m: Matmul, target: Target) -> Layout:
    rows, runs = tile_rows(m.dtype, m.max_rows), 4 if m.storage.format else 8
    ample = target.shared_memory >= AMPLE_SHARED
    if m.chosen:  # many short tiles, of which each hides the start and the end of the others
        return Layout(rows, 16, 4, 1, 3, runs)
    if not m.storage.format and m.inner >= 4096 and ample:  # longer reads suit DRAM better
        return Layout(rows, 32, 8, 2, 1, 2 * runs)
    if m.max_rows <= FEW_ROWS or not m.storage.format or m.dtype is DType.F32:
        return Layout(rows, 32, 8, 2, 2 if rows == 32 else 1, runs)
    # Each unpacked weight serves 128 rows. The taller tile is the faster, unless there are too few of them.
    tall = Layout(128, 128, 8, 1, 1, runs)
    waves = _across(m, tall) * ceil_div(m.max_rows, tall.rows) / target.multiprocessors
    enough = waves >= 1 or (waves > 0.5 and m.inner > 4096)
    return tall if enough and ample else tall._replace(split=2)


def gemm_launch(m: Matmul, target: Target, sorted_tiles: Size = 0) -> Launch:
    """Experts come with the number of tiles that sort_choices.cu lists."""
    layout = choose_layout(m, target)
    kernel = _kernel(m, layout, target)
    if m.chosen:
        return Launch(kernel, (Blocks(sorted_tiles * _across(m, layout)),), (0, 0), scratch=1, counters=1)

    wave = kernel.resident * target.multiprocessors
    tiles = apply("floordiv", m.rows + layout.rows - 1, layout.rows) * _across(m, layout)
    whole = apply("floordiv", tiles - 1, wave) * wave
    parts = max(1, min(MAX_PARTS, ceil_div(m.inner, layout.runs * m.run) // PART_STEPS))
    # The last wave's tiles are cut into equal parts, or across their borders if an eighth of the GPU would be idle.
    left = tiles - whole
    idle = wave - left * apply("floordiv", wave, left)
    across_borders = apply("min", 1, apply("floordiv", 8 * idle, wave))
    sharers = apply("min", left * parts, wave - idle * (1 - across_borders))
    most = min(wave, ceil_div(m.max_rows, layout.rows) * _across(m, layout) * parts)
    scratch = 2 * most * layout.rows * layout.height * 4 if parts > 1 else 1
    return Launch(kernel, (Blocks(whole + sharers),), (m.rows, whole), scratch=scratch, counters=most)


def _across(m: Matmul, layout: Layout) -> int:
    return ceil_div(m.outputs, layout.height // 2 if m.gated else layout.height)


def _kernel(m: Matmul, layout: Layout, target: Target) -> Kernel:
    depth, group, size = layout.runs * m.run, m.storage.group, m.dtype.itemsize
    unit = gcd(max(group, m.run), depth) if group else depth
    span_units = 16 if depth > 2 * unit and target.shared_memory >= AMPLE_SHARED else 8
    stage = layout.height * depth * m.bits // 8 + layout.rows * depth * size
    scales = 2 * span_units * (layout.height + 8) * 2 * size if group else 0
    resident = max(1, min(layout.resident, target.shared_memory // (2 * stage + scales + STATIC_SHARED)))
    stages = min(MAX_STAGES, (target.shared_memory // resident - scales - STATIC_SHARED) // stage)
    return Kernel.of(
        "gemm",
        32 * layout.warps,
        max(stages * stage + scales, 4 * layout.rows * (layout.height + 4)),  # the sums take the stages' place
        **m.defines(),
        ROWS=layout.rows,
        FEWEST_ROWS=layout.fewest_rows,
        FINE=m.max_rows <= FEW_ROWS and not m.chosen,
        TILES=TILES,
        SPLIT=layout.split,
        DEPTH=depth,
        UNIT=unit,
        SPAN_UNITS=span_units,
        STAGES=stages,
        RESIDENT=layout.resident,
    ).blocks_per_sm(resident)
