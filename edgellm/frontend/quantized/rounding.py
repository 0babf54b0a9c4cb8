"""Fits a low-bit grid to a float matrix, and rounds to it. Rows are independent, so any block can be done alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.frontend.checkpoint.scheme import FP8, NVFP4
from edgellm.ir import DType
from edgellm.ir.packing import FORMATS, PARTS, Packing, span
from edgellm.ops.dequantize import dense
from edgellm.ops.low_bit import by_column, decode, encode, to_words
from edgellm.runtime.cpu import torch_dtype

INT4_GROUPS = (128, 64, 32)
# The shares of a group's range that its codes may span. Over 1, FP4's wide gap between 4 and 6 goes unused.
CLIPPINGS = {"int4": (1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7), "nvfp4": (1, 0.92, 0.85, 1.1, 1.25, 1.5)}


def packing_for(format: str, inner: int, dtype: DType, group: int | None = None) -> Packing:
    if not FORMATS[format].is_integer:
        return NVFP4 if format == "nvfp4" else FP8
    if format == "int4":
        group = group or next((size for size in INT4_GROUPS if inner % size == 0), INT4_GROUPS[-1])
    return Packing(format, group, dtype, zeros=True) if group else Packing(format)


@dataclass(frozen=True)
class Grid:
    """The values that each weight may take, as `edgellm.ir.packing` defines them."""

    packing: Packing
    scales: Tensor  # [..., rows, groups], in float32 with values that the stored type holds
    zeros: Tensor
    factors: Tensor  # [..., rows, 1]

    @classmethod
    def spanning(cls, rows: Tensor, packing: Packing, share: float | Tensor = 1) -> Grid:
        """A group's codes span this share of its weights' range, and 0."""
        format, groups = FORMATS[packing.format], _in_groups(rows, packing)
        low, high = groups.amin(-1).float().clamp_max(0), groups.amax(-1).float().clamp_min(0)
        if packing.zeros:
            top = 2**format.bits - 1
            scales = ((high - low) * share / top).clamp_min(2**-24).to(torch_dtype(packing.scale_dtype)).float()
            return cls(packing, scales, (-low * share / scales).round().clamp(0, top), torch.ones_like(low[..., :1]))
        largest = torch.maximum(-low, high)
        factors = (largest.amax(-1, keepdim=True) / span(packing.format)).clamp_min(1e-30)
        scales = torch.ones_like(factors)
        if packing.group:
            scales = decode(encode(largest / factors * share / format.largest, "fp8"), "fp8")
        return cls(packing, scales, torch.full_like(scales, format.zero), factors)

    @classmethod
    def searched(cls, rows: Tensor, packing: Packing, importance: Tensor) -> Grid:
        """Each group is clipped to where its squared errors are least, given a weight for each column's."""
        shares, errors = CLIPPINGS.get(packing.format, (1,)), []
        for share in shares:
            grid = cls.spanning(rows, packing, share)
            steps, zeros = grid.by_column(rows.shape[-1])
            missed = value_of(nearest_code(rows / steps, zeros, packing.format), zeros, packing.format) * steps - rows
            errors.append(_in_groups(missed.square_().mul_(importance), packing).sum(-1))
        return cls.spanning(rows, packing, rows.new_tensor(shares)[torch.stack(errors, -1).argmin(-1)])

    def by_column(self, inner: int) -> tuple[Tensor, Tensor]:
        """Each weight's step and zero."""
        group = self.packing.group or inner
        return by_column(self.scales * self.factors, group, inner), by_column(self.zeros, group, inner)

    def codes(self, rows: Tensor) -> Tensor:
        """The nearest."""
        units = _in_groups(rows / self.factors, self.packing).div_(self.scales[..., None])
        return nearest_code(units, self.zeros[..., None], self.packing.format).flatten(-2)[..., : rows.shape[-1]]

    def part(self, name: str) -> Tensor | None:
        """As it is stored. Any but the codes."""
        packing = self.packing
        if name == "factors":
            return self.factors
        if name == "zeros":
            return to_words(self.zeros.to(torch.uint8), 8) if packing.zeros else None
        if not packing.group:
            return None
        in_words = packing.scale_dtype is DType.I32
        return to_words(encode(self.scales, "fp8"), 8) if in_words else self.scales.to(torch_dtype(packing.scale_dtype))


def nearest_code(units: Tensor, zeros: Tensor, format: str) -> Tensor:
    """For weights that were divided by their step. They are overwritten."""
    if FORMATS[format].is_integer:
        return units.round_().add_(zeros).clamp_(0, 2 ** FORMATS[format].bits - 1).to(torch.uint8)
    return encode(units.nan_to_num_(0), format)  # a block that is all zeros has a step of 0


def value_of(codes: Tensor, zeros: Tensor, format: str) -> Tensor:
    """In steps."""
    return codes - zeros if FORMATS[format].is_integer else decode(codes, format)


def round_part(rows: Tensor, packing: Packing, part: str) -> Tensor | None:
    grid = Grid.spanning(rows, packing)
    return to_words(grid.codes(rows), FORMATS[packing.format].bits) if part == "codes" else grid.part(part)


def rounded(rows: Tensor, packing: Packing) -> Tensor:
    """In float32."""
    return dense([round_part(rows, packing, part) for part in PARTS], packing, rows.shape[-1])


def _in_groups(rows: Tensor, packing: Packing) -> Tensor:
    group = packing.group or rows.shape[-1]
    padded = functional.pad(rows, (0, spare)) if (spare := -rows.shape[-1] % group) else rows
    return padded.reshape(*rows.shape[:-1], -1, group)
