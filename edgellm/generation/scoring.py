"""The logits of given texts, for `logits`, for `verify` and for a transcriber's questions about a window."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.generation.runner import Runner
from edgellm.generation.steps import Admit, Prefill, fit_blocks
from edgellm.passes.specialise import batch_bucket
from edgellm.runtime.machine import Observer

_FLOAT = np.dtype(np.float32)


def score(
    runner: Runner, admitted: Sequence[Admit], stepwise: int, observe: Observer | None, whole: bool = True
) -> list[NDArray[np.float32]]:
    """The logits after every token of each request's prompt. The last `stepwise` are fed as batched decode steps.

    Unless `whole`, only theirs are computed.
    """
    requests, slots = [step.request for step in admitted], [step.slot for step in admitted]
    parts = []
    for step in admitted:
        runner.launch(step)
        parts.append(_prefill(runner, step, len(step.request.prompt) - stepwise, observe, whole))
    rows, _ = batch_bucket(len(requests), runner.traits.slots)
    for left in range(stepwise, 0, -1):
        runner.feed(requests, slots, [len(request.prompt) - left for request in requests])
        runner.decode(rows)
        logits = runner.device.download(runner.logits, (len(requests), 1, runner.vocabulary), _FLOAT)
        for own, row in zip(parts, logits, strict=True):
            own.append(row)
    return list(map(np.concatenate, parts))


def _prefill(
    runner: Runner, admitted: Admit, length: int, observe: Observer | None, scored: bool
) -> list[NDArray[Any]]:
    parts, traits, start, count = [], runner.traits, 0, 0
    while (start := start + count) < length:
        count, padded = fit_blocks(
            admitted.request.conditioning.blocks, start, length - start, traits.chunk, traits.context
        )
        chunk = Prefill(admitted.request, admitted.slot, start, start + count, padded)
        runner.run_chunk(chunk, length, observe and partial(_observe_real_rows, observe, count))
        for first in range(0, count, runner.scored_rows) if scored else ():
            runner.machine.run("head_rows", {}, runner.logits, hidden=runner.chunk_hidden + first * runner.row_bytes)
            shape = min(runner.scored_rows, count - first), runner.vocabulary
            parts.append(runner.device.download(runner.logits, shape, _FLOAT))
    return parts


def _observe_real_rows(observe: Observer, tokens: int, layer: str, result: NDArray[Any]) -> None:
    observe(layer, result[:, :tokens] if result.ndim > 1 else result)
