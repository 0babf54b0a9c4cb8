"""`grid_sample`, as one gather of every point's taps and a weighted sum over them.

torch's decomposition has a gather for each tap, which makes a far larger network for TensorRT to build.
"""

from __future__ import annotations

from edgellm.frontend.aten.translator import Translator, translates
from edgellm.ir import DType, Value, product

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)
TAPS = {BILINEAR: 2, NEAREST: 1, BICUBIC: 4}  # along each axis
CUBIC = -0.75  # the slope of the cubic kernel at a distance of 1


@translates("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(t: Translator, x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    batch, channels, *sizes = x.shape
    rank, points, taps = len(sizes), product(grid.shape[1:-1]), TAPS[mode]
    # Until they are reduced, values are [batch, points, taps ** rank, rank]. A grid names the last axis first.
    lengths = t.cat([t.reshape(t.tensor(size, DType.F32), (1,)) for size in reversed(sizes)], 0)
    strides = t.cat([t.reshape(t.size(product(sizes[rank - n :])), (1,)) for n in range(rank)], 0)
    last = t.sub(lengths, 1)
    span = last if align_corners else lengths
    place = t.mul(t.add(t.mul(t.widen(t.reshape(grid, (batch, points, 1, rank))), span), last), 0.5)

    def padded(coordinate: Value) -> Value:
        if padding == REFLECTION:
            coordinate = _reflect(t, coordinate, 0.0 if align_corners else -0.5, t.binary("maximum", span, 1))
        return coordinate if padding == ZEROS else t.op("minimum", t.binary("maximum", coordinate, 0), last)

    place = place if mode == BICUBIC else padded(place)
    tap = t.op("round", place) if mode == NEAREST else t.add(t.op("floor", place), _steps(t, taps, rank))
    weight = None if mode == NEAREST else t.reduce("prod", _kernel(t, t.op("abs", t.sub(place, tap)), mode))
    tap = padded(tap) if mode == BICUBIC else tap
    inside = t.op("logical_and", t.binary("gt", tap, -1), t.op("lt", tap, lengths))
    offset = t.reduce("sum", t.mul(t.cast(t.where(inside, tap, 0.0), strides.dtype), strides))

    by_point, flat = (batch, 1, points, taps**rank), (batch, channels, points * taps**rank)
    index = t.expand(t.reshape(offset, (batch, 1, flat[2])), flat)
    found = t.op("gather", t.reshape(x, (batch, channels, product(sizes))), index, axis=2)
    found = t.widen(t.reshape(found, (batch, channels, *by_point[2:])))
    found = t.mul(found, t.reshape(weight, by_point)) if weight else found
    counted = t.binary("gt", t.reshape(t.reduce("amin", t.cast(inside, DType.I32)), by_point), 0)
    return t.reshape(t.reduce("sum", t.where(counted, found, 0.0)), t.result.shape)


def _steps(t: Translator, taps: int, rank: int) -> Value:
    """[taps ** rank, rank]: how far each tap lies from the pixel at or before the point."""
    number = t.iota(taps**rank, 0, 2)
    digits = t.cat([t.remainder(t.binary("floor_divide", number, taps**n), taps) for n in range(rank)], 1)
    return t.cast(t.sub(digits, taps // 2 - 1), DType.F32)


def _kernel(t: Translator, distance: Value, mode: int) -> Value:
    if mode == BILINEAR:
        return t.binary("sub", 1, distance)
    near = t.add(t.mul(t.sub(t.mul(distance, CUBIC + 2), CUBIC + 3), t.mul(distance, distance)), 1)
    far = t.mul(t.sub(t.mul(t.add(t.mul(t.sub(distance, 5), distance), 8), distance), 4), CUBIC)
    return t.where(t.binary("gt", distance, 1), far, near)


def _reflect(t: Translator, coordinate: Value, low: float, span: Value) -> Value:
    """Into the range from `low` to `low + span`."""
    distance, period = t.sub(coordinate, low), t.mul(span, 2)
    nearest = t.mul(t.op("round", t.op("div", distance, period)), period)
    return t.add(t.op("abs", t.sub(distance, nearest)), low)
