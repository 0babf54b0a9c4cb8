"""Convolution and pooling.

A pool goes one axis at a time: it gathers each window and reduces it. That one form has every option of torch's,
and TensorRT fuses the gather into the reduction. A small max pool is the maximum of strided slices, which is faster.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any

from edgellm.frontend.aten.reductions import first_extreme
from edgellm.frontend.aten.shapes import flip, pad_constant
from edgellm.frontend.aten.translator import TRANSLATIONS, Translator, translates
from edgellm.ir import Size, Value, evaluate
from edgellm.ir.ops import with_axis
from edgellm.ir.sizes import ceil_div

Ints = Sequence[int] | int
MAX_SLICED_WINDOW = 3


def _each(values: Ints, rank: int) -> tuple[int, ...]:
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank // len(values))


@translates("convolution")
def _convolution(
    t: Translator,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    rank, shape = x.rank - 2, t.result.shape
    stride, padding, dilation, output_padding = (_each(v, rank) for v in (stride, padding, dilation, output_padding))
    if transposed:
        x, weight = _transposed_as_plain(
            t, x, weight, groups, zip(stride, padding, dilation, output_padding, strict=True)
        )
        stride, padding = (1,) * rank, (0,) * rank
    how: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    if rank == 1:  # TensorRT takes two axes or three
        x, weight, how = (
            t.unsqueeze(x, 2),
            t.unsqueeze(weight, 2),
            {k: (int(k != "padding"), *v) for k, v in how.items()},
        )
    conv_shape = (*shape[:2], *[1] * (rank == 1), *shape[2:])
    y = t.reshape(t.op("conv", x, weight, shape=conv_shape, groups=groups, **how), shape)
    return t.add(y, t.reshape(bias, (*bias.shape, *[1] * rank))) if bias else y


def _transposed_as_plain(
    t: Translator, x: Value, weight: Value, groups: int, axes: Iterable[tuple[int, int, int, int]]
) -> tuple[Value, Value]:
    """The input spread out with zeros, and the filters mirrored.

    TensorRT-RTX builds its own deconvolution for shapes that it then finds no kernel for.
    """
    inputs, outputs, *window = weight.type.concrete()
    by_group = t.transpose(t.reshape(weight, (groups, inputs // groups, outputs, *window)), 1, 2)
    weight = flip(t, t.reshape(by_group, (groups * outputs, inputs // groups, *window)), range(2, x.rank))
    margins: list[int] = []
    for axis, (stride, padding, dilation, extra) in enumerate(axes, 2):
        x, margin = _spread(t, x, axis, stride), dilation * (window[axis - 2] - 1) - padding
        margins[:0] = margin, margin + extra
    return pad_constant(t, x, margins), weight


def _spread(t: Translator, x: Value, axis: int, step: int) -> Value:
    length, x = x.shape[axis], t.unsqueeze(x, axis + 1)
    x = t.cat([x, t.expand(t.constant(0, x.dtype), with_axis(x.shape, axis + 1, step - 1))], axis + 1)
    x = t.reshape(x, (*x.shape[:axis], length * step, *x.shape[axis + 2 :]))
    return t.slice(x, axis, 0, (length - 1) * step + 1)


def _windows(t: Translator, x: Value, axis: int, index: Value, inside: Value, fill: float) -> Value:
    """x with `axis` replaced by the two of `index`: the windows, and the places in each."""
    gathered = t.op("index_select", x, t.where(inside, index, 0), axis=axis)
    return t.where(t.reshape(inside, with_axis((1,) * x.rank, axis, *index.shape)), gathered, fill)


def _sliding(
    t: Translator, count: Size, length: Size, size: int, stride: int, padding: int, dilation: int
) -> tuple[Value, Value]:
    """Each window's indices, and which of them lie inside the input."""
    index = t.add(t.sub(t.mul(t.iota(count, 0, 2), stride), padding), t.mul(t.iota(size, 1, 2), dilation))
    return index, t.op("logical_and", t.binary("gt", index, -1), t.op("lt", index, t.size(length)))


def _adaptive(t: Translator, count: int, length: Size) -> tuple[Value, Value]:
    steps, longest = t.iota(count, 0, 2), evaluate(length, t.largest)
    start = t.binary("floor_divide", t.mul(steps, t.size(length)), count)
    end = t.binary("floor_divide", t.add(t.mul(steps, t.size(length)), t.size(length + count - 1)), count)
    exact = isinstance(length, int) and length % count == 0
    index = t.add(start, t.iota(ceil_div(longest, count) + (not exact), 1, 2))
    return index, t.op("lt", index, end)


def _maximum(t: Translator, x: Value, windows: Sequence[tuple[Value, Value]]) -> list[Value]:
    """The maxima, and the offset of each in its plane. Rows go first, so that a tie goes to the lowest offset."""
    first, step = x.rank - len(windows), t.size(1)
    offsets = t.expand(t.size(0), x.shape)
    for axis, (index, inside) in reversed(list(enumerate(windows, first))):
        own = t.add(offsets, t.mul(t.iota(x.shape[axis], axis, x.rank), step))
        step, shape = t.mul(step, t.size(x.shape[axis])), with_axis(x.shape, axis, index.shape[0])
        values = _windows(t, x, axis, index, inside, -math.inf if x.dtype.is_float else -(2**31))
        best = first_extreme(t, values, axis + 1, "amax")
        offsets = t.reshape(t.op("gather", _windows(t, own, axis, index, inside, 0), best, axis=axis + 1), shape)
        x = t.reshape(t.reduce("amax", values, axis + 1), shape)
    return [x, offsets]


def _average(t: Translator, x: Value, axis: int, index: Value, inside: Value, counted: Value | None) -> Value:
    shape = with_axis(x.shape, axis, index.shape[0])
    total = t.reshape(t.reduce("sum", _windows(t, t.widen(x), axis, index, inside, 0), axis + 1), shape)
    if counted is None:
        return total
    return t.op("div", total, t.reshape(t.reduce("sum", t.widen(counted)), with_axis((1,) * x.rank, axis, shape[axis])))


def _max_pool(
    rank: int, t: Translator, x: Value, size: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1, *_: Any
) -> list[Value]:
    counts = t.type_of(t.example[0]).shape[-rank:]
    settings = [_each(values, rank) for values in (size, stride or size, padding, dilation)]
    y, offsets = _maximum(t, x, [_sliding(t, *each) for each in zip(counts, x.shape[-rank:], *settings, strict=True)])
    if x.dtype.is_float and max(settings[0]) <= MAX_SLICED_WINDOW:
        y = x
        for axis, (count, width, step, pad, spacing) in enumerate(zip(counts, *settings, strict=True), x.rank - rank):
            y = reduce(partial(t.op, "maximum"), t.taps(y, axis, count, width, step, pad, spacing, -math.inf))
    return [y, offsets]


def _adaptive_max_pool(t: Translator, x: Value, counts: Sequence[int]) -> list[Value]:
    return _maximum(t, x, [_adaptive(t, *each) for each in zip(counts, x.shape[-len(counts) :], strict=True)])


def _avg_pool(
    rank: int,
    t: Translator,
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    settings = zip(*(_each(values, rank) for values in (size, stride or size, padding)), strict=True)
    for axis, (width, step, pad) in enumerate(settings, x.rank - rank):
        index, inside = _sliding(t, t.result.shape[axis], x.shape[axis], width, step, pad, 1)
        counted = t.op("lt", index, t.size(x.shape[axis] + pad)) if count_include_pad else inside
        x = _average(t, x, axis, index, inside, None if divisor_override else counted)
    return t.binary("div", x, divisor_override) if divisor_override else x


def _adaptive_avg_pool(t: Translator, x: Value, counts: Sequence[int]) -> Value:
    for axis, count in enumerate(counts, x.rank - len(counts)):
        if count != x.shape[axis]:
            index, inside = _adaptive(t, count, x.shape[axis])
            x = _average(t, x, axis, index, inside, inside)
    return x


for _rank in (2, 3):
    TRANSLATIONS[f"max_pool{_rank}d_with_indices"] = partial(_max_pool, _rank)
    TRANSLATIONS[f"avg_pool{_rank}d"] = partial(_avg_pool, _rank)
    TRANSLATIONS[f"adaptive_max_pool{_rank}d"] = _adaptive_max_pool
    TRANSLATIONS[f"_adaptive_avg_pool{_rank}d"] = _adaptive_avg_pool
