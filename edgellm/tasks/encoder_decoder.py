"""Runs an encoder-decoder model: a request's source is encoded once, into its slot's cross-attention KV cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.generation.request import Conditioning, Request
from edgellm.generation.runner import Runner
from edgellm.generation.session import Session
from edgellm.generation.steps import Admit, fit_chunk, padded_length
from edgellm.generation.traits import Traits
from edgellm.runtime.machine import Machine

ALIGNMENT = "alignment"  # the program that gives cross-attention's weights


class _Identity:
    """Stands for one array, which is too large to compare by value at every window."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.array is self.array

    def __hash__(self) -> int:
        return id(self.array)


class Source(Conditioning):
    """A slot that still holds the same source's encoding is not encoded again."""

    def __init__(self, array: NDArray[Any], task: Mapping[str, Any], **row_inputs: int) -> None:
        """`array` is int32 token ids, or one window of float32 features."""
        self.array, self.capacity = array, task["encoded"]
        self.namespace = array.tobytes() if array.ndim == 1 else _Identity(array)
        self.row_inputs = {"source_length": len(array) if array.ndim == 1 else self.capacity, **row_inputs}


class EncoderDecoderRunner(Runner):
    """A program with the role "logits_processor", such as Whisper's rules, runs just before the sampler."""

    def __init__(self, machine: Machine, traits: Traits) -> None:
        super().__init__(machine, traits, {})
        self.processor = next((g.name for g in machine.programs.values() if g.role == "logits_processor"), None)
        self.processed = self.device.allocate(4 * self.vocabulary * traits.slots) if self.processor else 0
        if aligning := machine.programs.get(ALIGNMENT):
            self.weights = self.device.allocate(aligning.outputs[0].type.nbytes(aligning.largest))

    def start(self, step: Admit) -> None:
        super().start(step)
        source = step.request.conditioning
        assert isinstance(source, Source)
        if step.encoded:
            return
        array = source.array
        if array.ndim == 1:
            array = np.pad(array, (0, min(padded_length(len(array)), source.capacity) - len(array)), "edge")
        given = {"slot": step.slot, "source_length": source.row_inputs["source_length"]}
        self.upload({"source": array} | {name: np.array([value], np.int32) for name, value in given.items()})
        self.device.replay(("encoder", len(array)), partial(self.machine.run, "encoder", {"tokens": len(array)}))

    def sample(self, rows: int) -> None:
        if self.processor:
            self.machine.run(self.processor, {"batch": rows}, self.processed, logits=self.logits)
        self.sampler.sample(rows, self.processed or self.logits, self.cursor)

    def align(self, step: Admit) -> NDArray[np.float32]:
        """As `cross_attention`, for a request that has a slot."""
        self.launch(step)
        text, row = step.request.prompt, self.machine.programs[ALIGNMENT].outputs[0]
        parts, start = [], 0
        while start < len(text):
            count, padded = fit_chunk(start, len(text) - start, self.traits.chunk, self.traits.context)
            padded = padded or count
            given = {"slot": step.slot, "past": start, **step.request.conditioning.row_inputs}
            self.upload({name: np.array([value], np.int32) for name, value in given.items()})
            self.upload({"tokens": np.pad(np.array(text[start : start + count], np.int32), (0, padded - count))})
            run = partial(self.machine.run, ALIGNMENT, {"tokens": padded}, self.weights)
            self.device.replay((ALIGNMENT, padded), run)
            parts.append(self.device.download(self.weights, (count, row.dim(2), row.dim(3)), row.dtype.numpy))
            start += count
        return np.concatenate(parts)


def cross_attention(session: Session, source: Source, text: list[int]) -> NDArray[np.float32]:
    """[tokens, heads, source]: where the alignment heads look as each token of the decoder's `text` is fed."""
    assert isinstance(session.runner, EncoderDecoderRunner)
    with session.borrowed([Request(text, conditioning=source)]) as (step,):
        return session.runner.align(step)


def last_logits(
    session: Session, sources: Sequence[Source], texts: Sequence[list[int]], last: int
) -> NDArray[np.float32]:
    """[batch, last, vocabulary]: the raw logits after each of the `last` tokens of the decoder's `texts`."""
    requests = [Request(text, conditioning=source) for source, text in zip(sources, texts, strict=True)]
    return np.stack(session.logits(requests, last, whole=False))
