"""Sampling on the GPU. A picked token feeds the next step directly; the host only reads a copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from edgellm.ir.sizes import ceil_div
from edgellm.kernels.loader import pack
from edgellm.kernels.sampling import GROUP, HISTORY, REQUEST, sampling_kernels, scratch_bytes
from edgellm.runtime.device import Device
from edgellm.sampling import Sampling


class Sampler:
    def __init__(self, device: Device, vocabulary: int, context: int, max_batch: int) -> None:
        self.device, self.vocabulary = device, vocabulary
        self.score, self.pick = sampling_kernels(vocabulary, context)
        self.seen = device.allocate(max_batch * vocabulary)
        self.requests = device.allocate(max_batch * REQUEST.itemsize)
        self.scratch = device.allocate(max_batch * scratch_bytes(vocabulary))
        history, self.history_address = device.allocate_shared(max_batch * HISTORY)
        self.history = history.reshape(max_batch, HISTORY)

    def start(self, prompts: Sequence[list[int]], sampling: Sampling) -> None:
        seen = np.zeros((len(prompts), self.vocabulary), np.uint8)
        for row, prompt in zip(seen, prompts, strict=True):
            row[list(prompt)] = 1
        settings = (sampling.temperature, sampling.top_p, sampling.repetition_penalty, sampling.top_k)
        self.device.upload(self.seen, seen)
        self.device.upload(
            self.requests, np.array([(*settings, sampling.key(n), 0) for n in range(len(seen))], REQUEST)
        )

    def run(self, batch: int, logits: int, inputs: Mapping[str, int]) -> None:
        """Picks from `logits`, and updates the decode program's `inputs`."""
        blocks = ceil_div(self.vocabulary, GROUP * self.score.threads // 32)
        own = [self.seen, self.requests, self.scratch]
        self.device.launch(self.score, (blocks, batch), pack([logits, *own]))
        progress = [inputs[name] for name in ("tokens", "past", "length")]
        self.device.launch(self.pick, (batch,), pack([*own, *progress, self.history_address]))

    def picked(self, step: int, batch: int) -> list[int]:
        """Valid once that step has finished."""
        tokens: list[int] = self.history[:batch, step % HISTORY].tolist()
        return tokens
