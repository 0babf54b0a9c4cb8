"""The kernels that the runtime launches itself: score.cu, pick.cu, accept.cu and random_fill.cu."""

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


def sampling_kernels(vocabulary: int, context: int, drafts: int = 0) -> tuple[Kernel, ...]:
    """Score and pick and, with `drafts`, accept."""
    shared = {"VOCABULARY": vocabulary, "DRAFTS": drafts}
    ends = shared | {"CONTEXT": context, "HISTORY": HISTORY}
    kernels = (
        Kernel.of("score", 256, 0, **shared),
        Kernel.of("pick", 512, 0, **ends),
        Kernel.of("accept", 32, 0, **ends),
    )
    return kernels if drafts else kernels[:2]


def scratch_bytes(vocabulary: int) -> int:
    """The size of `Scores` in sampling.cuh."""
    return ceil_div(vocabulary, GROUP) * (GROUP + 1) * 8


def random_kernel(dtype: DType) -> Kernel:
    return Kernel.of("random_fill", 256, DTYPE=dtype)
