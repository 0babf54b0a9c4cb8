"""Traces an encoder-decoder model: an encoder that stores each layer's cross-attention K and V, and a decoder step."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from edgellm.errors import UnsupportedError
from edgellm.frontend.export import decomposed, export, refusing, tracing
from edgellm.frontend.families import whisper
from edgellm.frontend.families.alignment import alignment_graph
from edgellm.frontend.families.whisper_rules import Rules
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.cross_attention import CrossCache, CrossHooks, LockstepCache
from edgellm.frontend.settings import read_settings
from edgellm.frontend.source import Source
from edgellm.frontend.trace import refusal, to_graph
from edgellm.ir import Graph, Module, Range
from edgellm.ir.graph import GraphRole


class TracedPart(nn.Module):
    """Each part calls the whole model. What its results do not need is dead code."""

    def __init__(self, hooks: CrossHooks, context: int) -> None:
        super().__init__()
        self.model, self.hooks, self.context = hooks.model, hooks, context
        self.takes_positions = "decoder_position_ids" in inspect.signature(self.model.forward).parameters

    def call(self, tokens: Tensor, past: Tensor, cross: CrossCache, **source: Any) -> Any:
        own = (TracingCache if self.takes_positions else LockstepCache)(self.context, past, past, past)
        self.hooks.cache, self.hooks.lengths = own, cross.lengths
        if self.takes_positions:
            source["decoder_position_ids"] = past[:, None] + torch.arange(tokens.shape[1])
        cache = compat.with_cache(self.model, EncoderDecoderCache(own, cross))
        result = self.model(decoder_input_ids=tokens.long(), use_cache=True, **cache, **source)
        if not own.updated or not cross.states:
            raise UnsupportedError("state that is kept outside the cache's own methods")
        return result

    def mask(self, lengths: Tensor, size: int) -> dict[str, Tensor]:
        return {"attention_mask": (torch.arange(size) < lengths[:, None]).long()} if self.hooks.padded else {}


class Encoder(TracedPart):
    """(source[1, ...], source_length[1]) -> the cross-attention state of one sequence."""

    def forward(self, source: Tensor, source_length: Tensor) -> tuple[Tensor, ...]:
        cross = CrossCache(self.hooks.capacity, source_length, storing=True)
        given = source.to(self.model.dtype) if source.is_floating_point() else source.long()
        inputs = {self.model.main_input_name: given, **self.mask(source_length, source.shape[1])}
        result = self.call(torch.zeros(1, 1), torch.zeros_like(source_length), cross, **inputs)
        self.hooks.width = result.encoder_last_hidden_state.shape[2]
        return tuple(cross.states.values())


class Decoder(TracedPart):
    """(tokens[B, S], past[B], source_length[B]) -> (logits[B, S, vocabulary], *updated self-attention state)."""

    def forward(self, tokens: Tensor, past: Tensor, source_length: Tensor) -> tuple[Tensor, ...]:
        size = self.hooks.capacity
        unread = BaseModelOutput(torch.zeros(tokens.shape[0], size, self.hooks.width, dtype=self.model.dtype))
        cross = CrossCache(size, source_length, storing=False)
        result = self.call(tokens, past, cross, encoder_outputs=unread, **self.mask(source_length, size))
        return result.logits.float(), *self.hooks.cache.updated.values()


def trace_encoder_decoder(source: Source) -> tuple[Module, dict[str, Any]]:
    """The graphs "encoder" and "body", and for speech "rules" and "alignment"; and the task's settings."""
    takes_audio = source.model.main_input_name != "input_ids"
    task = whisper.settings_of(source) if takes_audio else _text_settings(source)
    most, chunk = source.options.max_batch, min(source.options.prefill_chunk, source.context)
    batch, rows = {"batch": Range(1, most, most)} if most > 1 else {}, min(most, 2)

    def ints(*shape: int) -> Tensor:
        return torch.ones(shape, dtype=torch.int32)

    hooks = CrossHooks(source.model, task["encoded"], padded=not takes_audio)
    if takes_audio:
        example, length = torch.zeros(1, task["mels"], task["window"]), {}
    else:
        example, length = (
            ints(1, min(source.context, 3)),
            {"tokens": Range(1, min(source.context, 128), source.context)},
        )
    with hooks.installed():
        inputs = {"source": example, "source_length": ints(1)}
        graphs = [_graph("encoder", "encoder", Encoder(hooks, source.context), inputs, length, source)]
        inputs = {"tokens": ints(rows, min(chunk, 3)), "past": ints(rows), "source_length": ints(rows)}
        ranges = batch | {"tokens": Range(1, chunk, chunk)}
        graphs.append(_graph("body", "decoder", Decoder(hooks, source.context), inputs, ranges, source))
    if takes_audio:
        if task["alignment_heads"]:
            graphs.append(alignment_graph(graphs[-1], task["alignment_heads"]))
        logits = torch.zeros(rows, task["vocabulary"])
        inputs = {"logits": logits} | {name: ints(rows) for name in ("tokens", "past", "prompt_length", "timestamps")}
        graphs.append(_graph("rules", "logits_processor", Rules(task), inputs, batch, source))
    return Module({graph.name: graph for graph in graphs}), task


def _graph(
    name: str, role: GraphRole, part: nn.Module, inputs: dict[str, Tensor], ranges: dict[str, Range], source: Source
) -> Graph:
    """Every input has the batch as its first axis, and the first input has the tokens as its second."""
    dims = {axis: torch.export.Dim(axis, min=1, max=bounds.max) for axis, bounds in ranges.items()}
    axes = [("batch", "tokens"), *[("batch",)] * (len(inputs) - 1)]
    shapes = [{n: dims[axis] for n, axis in enumerate(names) if axis in dims} for names in axes]
    with tracing(source.model, refusal):
        program = decomposed(export(part, tuple(inputs.values()), {}, shapes))
    with refusing(source.model, refusal):
        return to_graph(name, role, program, {next(iter(inputs)): axes[0]}, ranges, source.constants, root="model.")


def _text_settings(source: Source) -> dict[str, Any]:
    config, generation = read_settings(source)
    given = config | generation
    start = given.get("decoder_start_token_id", given.get("bos_token_id"))
    if not isinstance(start, int):
        raise refusal(source.model, "no decoder_start_token_id in its config")
    opening = [start, *([given["forced_bos_token_id"]] if "forced_bos_token_id" in given else [])]
    return {"kind": "text_to_text", "encoded": source.context, "opening": opening, "ignored": []}
