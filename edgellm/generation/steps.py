"""What the scheduler tells the runner to do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from edgellm.generation.request import Request
from edgellm.ir.sizes import round_up

SHORTEST_PREFILL = 16


@dataclass(frozen=True)
class Admit:
    """Makes a slot ready for a request, with the state of its first `resume` tokens."""

    request: Request
    slot: int
    source: int  # the slot that has that state, which may be the same one
    resume: int = 0
    snapshot: int | None = None  # the source's that holds the recurrent state, if its live state does not
    inherited: tuple[int, ...] = ()  # the source's snapshots that stay valid
    encoded: bool = False  # the slot holds the encoder's result for this request's source
    scrub: bool = False  # zero its caches first
    upload: bool = False  # the request's adapter is not in its entry yet


@dataclass(frozen=True)
class Prefill:
    """Computes one request's tokens from `start` to `end`, which may be none."""

    request: Request
    slot: int
    start: int
    end: int
    padded: int  # the length that it runs at; 0 to run each token as a decode step
    snapshots: tuple[int, ...] = ()  # to take afterwards
    samples: bool = False  # it ends the text, so a token is picked


@dataclass(frozen=True)
class Decode:
    """Feeds each request its last token, and picks the next."""

    requests: tuple[Request, ...]
    slots: tuple[int, ...]
    continues: bool = False  # the step before it had the same rows, and has left their tokens on the device
    unread: bool = False  # the host has not seen those tokens yet
    drafts: int = 0  # with any, it is a round of speculation


Step = Admit | Prefill | Decode


def padded_length(tokens: int) -> int:
    """Prefill runs at few lengths, since each needs its own CUDA graph and, on TensorRT-RTX, its own kernels.

    Up to 32 tokens the time goes in reading the weights. It then grows with the length, so the next few lie close.
    """
    return round_up(tokens, SHORTEST_PREFILL if tokens <= 32 else 8 if tokens <= 48 else 64 if tokens <= 256 else 128)


def fit_blocks(
    blocks: Sequence[range], start: int, wanted: int, chunk: int, context: int, stepwise: int = 0
) -> tuple[int, int]:
    """As `fit_chunk`, but the prefill does not end inside one of `blocks`, none of which is longer than a chunk."""
    count, padded = fit_chunk(start, wanted, chunk, context, stepwise)
    if (cut := next((block for block in blocks if start + count in block[1:]), None)) is None:
        return count, padded
    if cut.start > start:
        return fit_blocks(blocks, start, cut.start - start, chunk, context, stepwise)
    return cut.stop - start, min(padded_length(cut.stop - start), chunk, context - start)


def fit_chunk(start: int, wanted: int, chunk: int, context: int, stepwise: int = 0) -> tuple[int, int]:
    """How many of the `wanted` tokens the next prefill takes, and `Prefill.padded`.

    Padding may not pass the end of the context. A reused prefix can end anywhere, so near that end a shorter standard
    length is taken in place of a new one.
    """
    count, space = min(wanted, chunk), context - start
    padded = min(padded_length(count), chunk)
    if count <= stepwise:
        return count, 0
    if padded <= space or start % chunk == 0:
        return count, min(padded, space)
    shorter = max((n for n in range(SHORTEST_PREFILL, space + 1, SHORTEST_PREFILL) if padded_length(n) == n), default=0)
    return min(count, shorter or count), shorter
