"""The kernels that the runtime launches itself: score.cu, pick.cu, accept.cu and random_fill.cu."""

from __future__ import annotations

import numpy as np

from edgellm.base.options import MAX_DRAFTS, MAX_LOGPROBS
from edgellm.ir import DType
from edgellm.ir.sizes import ceil_div
from edgellm.kernels.launch import Kernel

GROUP = 128
RING = 2 * (MAX_DRAFTS + 1)  # tokens of a sequence that the GPU may write before the host has read the first

# The structures and flags of sampling.cuh.
SETTINGS = np.dtype(
    [
        *((name, "f4") for name in ("temperature", "top_p", "min_p")),
        *((f"{name}_penalty", "f4") for name in ("repetition", "presence", "frequency")),
        ("top_k", "i4"),
        ("seed", "u4"),
        *((name, "i4") for name in ("first_position", "stop_position", "logprobs", "marked", "masked")),
    ]
)
MARK = np.dtype([("bias", "f4"), ("state", "i4")])
IN_PROMPT, STOPS, NOT_FIRST, GENERATED = 1, 2, 4, 8
PICK = np.dtype(
    [
        ("token", "i4"),
        ("count", "i4"),
        ("logprob", "f4"),
        ("top_tokens", "i4", MAX_LOGPROBS),
        ("top_logprobs", "f4", MAX_LOGPROBS),
    ]
)


def sampling_kernels(vocabulary: int, drafts: bool = False) -> tuple[Kernel, ...]:
    """Score and pick and, with `drafts`, accept."""
    threads = {"score": 256, "pick": 512} | ({"accept": 32} if drafts else {})
    return tuple(
        Kernel.of(name, n, VOCABULARY=vocabulary, RING=RING, MAX_TOP=MAX_LOGPROBS) for name, n in threads.items()
    )


def scratch_bytes(vocabulary: int) -> int:
    """The size of `Scores` in sampling.cuh."""
    return ceil_div(vocabulary, GROUP) * (GROUP + 3) * 8


def mask_bytes(vocabulary: int) -> int:
    """Of a row's mask, which has a bit for each token."""
    return ceil_div(vocabulary, GROUP) * GROUP // 8


def random_kernel(dtype: DType) -> Kernel:
    return Kernel.of("random_fill", 256, DTYPE=dtype)
