"""Encodes and decodes low-bit numbers in torch. `edgellm.ir.packing` gives the layout."""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from edgellm.ir.packing import FORMATS, NVFP4_GROUP
from edgellm.ops.lazy_torch import Tensor, torch

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
VALUES = {  # of each code
    "int4": np.arange(16, dtype=np.float32),
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "int8": np.arange(256, dtype=np.float32),
    **dict.fromkeys(("nvfp4", "mxfp4"), np.concatenate([_E2M1, -_E2M1])),
}


def to_words(fields: Tensor, bits: int) -> Tensor:
    """From one field in each uint8, along the last axis."""
    fields = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % (32 // bits)))
    return _viewed(fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4, torch.int32)


def from_words(words: Tensor, bits: int, count: int | None = None) -> Tensor:
    """The first `count` fields of each row of any integer type, one in each uint8."""
    octets = _viewed(words, torch.uint8)
    return (octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(-2))[..., :count]


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Through one axis, since a contiguous tensor's axis of size 1 may have a stride that `view` refuses."""
    return x.contiguous().flatten().view(dtype).view(*x.shape[:-1], x.shape[-1] * x.itemsize // dtype.itemsize)


def decode(codes: Tensor, format: str) -> Tensor:
    return _values(format, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def _values(format: str, device: torch.device) -> Tensor:
    return torch.from_numpy(VALUES[format]).to(device)


def encode(x: Tensor, format: str) -> Tensor:
    """The nearest code of a float format, and the even one at a tie. It saturates."""
    x = x.float().clamp(-FORMATS[format].largest, FORMATS[format].largest)
    if format == "fp8":
        return x.to(torch.float8_e4m3fn).view(torch.uint8)
    size = x.abs()
    code = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    return code.to(torch.uint8) | x.signbit().to(torch.uint8) << 3


def encode_blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """NVFP4's codes and FP8 scales, for numbers up to 6 * 448."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % NVFP4_GROUP)).unflatten(-1, (-1, NVFP4_GROUP))
    scales = encode(blocks.abs().amax(-1) / FORMATS["nvfp4"].largest, "fp8")
    codes = encode((blocks / decode(scales, "fp8")[..., None]).nan_to_num(0), "nvfp4")
    return codes.flatten(-2)[..., : x.shape[-1]], scales


def nearest(x: Tensor, format: str) -> Tensor:
    """`x` rounded to FP8, or to NVFP4 along its last axis."""
    if format == "fp8":
        return decode(encode(x, format), format)
    codes, scales = encode_blocks(x)
    return decode(codes, format) * by_column(decode(scales, "fp8"), NVFP4_GROUP, x.shape[-1])


def by_column(by_group: Tensor, group: int, inner: int) -> Tensor:
    return by_group.repeat_interleave(group, -1)[..., :inner]
