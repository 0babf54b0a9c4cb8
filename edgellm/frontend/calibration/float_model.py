"""The float model's IR, run in torch for calibration: on the GPU if there is one, and never with all weights held."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.errors import UnsupportedError
from edgellm.frontend.source import Source
from edgellm.frontend.trace import trace
from edgellm.frontend.weights import Weights
from edgellm.ir import Node, Value
from edgellm.passes import fusing_passes, run_passes
from edgellm.passes.head import split_head
from edgellm.runtime.cpu import torch_dtype
from edgellm.runtime.cpu.interpreter import run_node

LENGTH = 256  # of a calibration text
MOST_ROWS = 128
STATE_BYTES = 2**31  # of the sequences that are sampled together, or an eighth of a large GPU
HOST_BYTES = 2**30  # of weights that are kept at hand on the CPU. The others are mapped again for each use


class FloatModel:
    """Traced for text alone, for many short sequences, with its matrices named as `pack_weights` sees them."""

    def __init__(self, source: Source) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.length, self.vocabulary = min(LENGTH, source.context), len(source.model.get_input_embeddings().weight)
        own = copy.copy(source)
        own.context, own.constants, own.has_tower, own.tapped_layers = self.length, {}, False, ()
        own.options = replace(source.options, max_batch=MOST_ROWS, prefill_chunk=self.length, draft=None, speculate=0)
        try:
            module = trace(own)
        except UnsupportedError:  # some models' code takes one sequence at a time, which is only slower
            own.options = replace(own.options, max_batch=1)
            module = trace(own)
        run_passes(module, [*fusing_passes(), split_head])
        self.body, self.head, self.most_rows = module["decoder"], module["head"], own.options.max_batch
        self.weights, self._kept = Weights(module, own), dict[str, Tensor]()
        free, total = torch.cuda.mem_get_info() if self.device.type == "cuda" else (2 * HOST_BYTES, 0)
        self._room, self.state_room = free // 2, max(STATE_BYTES, total // 8)

    def weight(self, value: Value, keep: bool = False) -> Tensor:
        """With `keep`, it stays on the device until `release`, if there is room."""
        if (tensor := self._kept.get(value.name)) is None:
            tensor = self.weights.whole(value).to(self.device)
            if keep and tensor.nbytes <= self._room:
                self._kept[value.name], self._room = tensor, self._room - tensor.nbytes
        return tensor

    def release(self) -> None:
        self._kept.clear()

    def given(self, value: Value, tokens: Tensor, past: int = 0) -> Tensor:
        """An input of the body for `tokens` [rows, count], which follow `past` others. State is that of a new text."""
        rows, count = tokens.shape
        if value.is_state:
            return tokens.new_zeros(value.type.concrete({"batch": rows}), dtype=torch_dtype(value.dtype))
        numbers = {"past": past, "count": count, "length": past + count}
        return tokens if value.name == "tokens" else tokens.new_full((rows,), numbers[value.name])

    def run(self, node: Node, operands: Sequence[Tensor | None], sizes: Mapping[str, int]) -> Sequence[Tensor]:
        if node.op == "linear" and self.device.type == "cpu" and node.output.dtype.value == "float16":
            # Few CPUs multiply float16.
            return [functional.linear(*(each if each is None else each.float() for each in operands)).half()]  # type: ignore[arg-type]
        with self.device:
            return run_node(node, operands, sizes)
