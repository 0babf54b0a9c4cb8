"""The kernels that the runtime launches itself: score.cu, pick.cu and random_fill.cu."""

from __future__ import annotations

import numpy as np

from edgellm.ir import DType
from edgellm.ir.sizes import ceil_div
from edgellm.kernels.launch import Kernel

GROUP = 128
HISTORY = 4  # tokens of each sequence that the GPU may write before the host has read the first
REQUEST = np.dtype(
    [("temperature", "f4"), ("top_p", "f4"), ("penalty", "f4"), ("top_k", "i4"), ("seed", "u4"), ("steps", "i4")]
)


def sampling_kernels(vocabulary: int, context: int) -> tuple[Kernel, Kernel]:
    return (
        Kernel.of("score", 256, VOCABULARY=vocabulary),
        Kernel.of("pick", 512, VOCABULARY=vocabulary, CONTEXT=context, HISTORY=HISTORY),
    )


def scratch_bytes(vocabulary: int) -> int:
    """The size of `Scores` in sampling.cuh."""
    return ceil_div(vocabulary, GROUP) * (GROUP + 1) * 8


def random_kernel(dtype: DType) -> Kernel:
    return Kernel.of("random_fill", 256, DTYPE=dtype)
