"""Traces the programs of speech. Each stack of layers ends before its last norm, which its head's kernel takes in."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from edgellm.frontend.export import decomposed, export, refusing, tracing
from edgellm.frontend.families.qwen3_tts.codec import Tails
from edgellm.frontend.families.qwen3_tts.config import Config
from edgellm.frontend.families.qwen3_tts.layers import Qwen3TTS
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.hooks import Hooks
from edgellm.frontend.trace import refusal, to_graph
from edgellm.ir import Graph, Module, Range
from edgellm.ir.graph import GraphRole
from edgellm.passes.specialise import with_sizes

# The makers decode a span of frames at a time, each from silence and a lead of the frames before it. So do we, in
# chunks that divide both.
CHUNK, SPAN, LEAD = 5, 300, 25


class NamedCache(TracingCache):
    """Programs share state by name, and each stack counts its layers from 0."""

    stack: str

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: Any, *args: Any, **kwargs: Any) -> Any:
        name: Any = f"{self.stack}{layer_idx}"
        return super().update(key_states, value_states, name)


class Program(nn.Module):
    """A subclass's `forward` names the program's inputs."""

    role: GraphRole = ""

    def __init__(self, model: Qwen3TTS, hooks: Hooks, config: Config, context: int) -> None:
        super().__init__()
        self.model, self.hooks, self.settings, self.context = model, hooks, config, context

    def attend(self, name: str, stack: Any, capacity: int, x: Tensor, past: Tensor) -> Tensor:
        cache = self.hooks.cache = NamedCache(capacity, past, past, past)  # only recurrent layers read the other two
        cache.stack, unnormed = name, []
        with stack.norm.register_forward_pre_hook(lambda _, given: unnormed.extend(given)):
            positions = past[:, None] + torch.arange(x.shape[1])
            stack(inputs_embeds=x, position_ids=positions, **compat.with_cache(stack, cache), use_cache=True)
        return unnormed[0]  # type: ignore[no-any-return]

    def talk(self, x: Tensor, past: Tensor) -> Tensor:
        return self.attend("talker", self.model.talker.model, self.context, x, past)

    def predict(self, x: Tensor, past: Tensor) -> Tensor:
        own = self.model.talker.code_predictor
        return self.attend("predictor", own.model, self.settings.groups, own.small_to_mtp_projection(x), past)

    def with_state(self, result: Tensor) -> tuple[Tensor, ...]:
        return result, *self.hooks.cache.updated.values()


class Prompt(Program):
    def forward(self, text: Tensor, tags: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        """Each position sums a token of text and a tag. A tag of -1 is none."""
        tagged = self.model.embed_codes(tags.clamp(min=0)).masked_fill(tags[..., None] < 0, 0)
        return self.with_state(self.talk(self.model.embed_text(text) + tagged, past))


class Talker(Program):
    def forward(self, codes: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        """A frame's codes, with the text's padding, whose embedding folds to a constant."""
        padding = self.model.embed_text(torch.full((1, 1), self.settings.whole["tts_pad_token_id"]))
        frame = self.model.embed_codes(codes, torch.arange(self.settings.groups)).sum(1, keepdim=True)
        return self.with_state(self.talk(frame + padding, past))


class TalkerHead(Program):
    role = "head"

    def forward(self, hidden: Tensor, banned: Tensor) -> Tensor:
        """`banned` is minus infinity for each code that may not come next, and otherwise 0."""
        talker = self.model.talker
        return nn.functional.linear(talker.model.norm(hidden), talker.codec_head.weight, banned).float()


class PredictorFirst(Program):
    def forward(self, hidden: Tensor, codes: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        """Two positions: the talker's state, and the frame's first code."""
        x = torch.cat([self.model.talker.model.norm(hidden), self.model.embed_codes(codes[:, :1])], 1)
        return self.with_state(self.predict(x, past))


class Predictor(Program):
    def forward(self, codes: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        """Position n holds the code of group n - 1."""
        group = past - 1
        return self.with_state(self.predict(self.model.embed_codes(codes.index_select(1, group), group), past))


class PredictorHead(Program):
    role = "head"

    def forward(self, predicted: Tensor) -> Tensor:
        own = self.model.talker.code_predictor
        return nn.functional.linear(own.model.norm(predicted), own.lm_head[0].weight).float()


class Decoder(Program):
    def forward(self, frames: Tensor, tails: Tensor, past: Tensor) -> tuple[Tensor, ...]:
        """The result is the next `tails` and then the samples, so that all the convolutions are one engine."""
        codec, carried = self.model.decoder, Tails(tails)
        stack = codec.pre_transformer
        samples = codec.run(frames, carried, lambda x: stack.norm(self.attend("codec", stack, SPAN + LEAD, x, past)))
        return self.with_state(torch.cat([*carried.new, samples]))


def trace_speech(model: Qwen3TTS, config: Config, context: int, chunk: int, constants: dict[str, Tensor]) -> Module:
    hooks, dtype = Hooks(model), model.talker.codec_head.weight.dtype

    def traced(name: str, kind: type[Program], *examples: Tensor) -> Graph:
        ranges, sizes = {}, None
        if kind is Prompt:
            tokens = {1: torch.export.Dim("tokens", min=1, max=chunk)}
            ranges, sizes = {"tokens": Range(1, chunk, chunk)}, [tokens, tokens, None]
        with tracing(model, refusal):
            with hooks.installed():
                program = export(kind(model, hooks, config, context), examples, {}, sizes)
            program = decomposed(program)
        with refusing(model, refusal):
            axes = {"text": ("batch", "tokens")} if ranges else {}
            return to_graph(name, kind.role, program, axes, ranges, constants, root="model.")

    def ids(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    hidden, predicted = (torch.zeros(1, 1, p["hidden_size"], dtype=dtype) for p in (config.talker, config.predictor))
    codes, past, head = ids(1, config.groups), ids(1), traced("head", PredictorHead, predicted)
    graphs = [
        traced("prompt", Prompt, ids(1, min(chunk, 3)), ids(1, min(chunk, 3)), past),
        traced("talker", Talker, codes, past),
        traced("predictor_first", PredictorFirst, hidden, codes, past),
        traced("predictor", Predictor, codes, past),
        traced("code0_head", TalkerHead, hidden, torch.zeros(config.talker["vocab_size"], dtype=dtype)),
        *(_head_of(group, head) for group in range(1, config.groups)),
        traced("codec", Decoder, ids(1, CHUNK, config.groups), torch.zeros(model.decoder.tail_size), past),
    ]
    return Module({graph.name: graph for graph in graphs})


def _head_of(group: int, first: Graph) -> Graph:
    """A program for each matrix, whose kernel can then fetch it before the layers end."""
    head = with_sizes(first, f"code{group}_head", {})
    for value in head.inputs:
        value.name = value.name.replace("lm_head.0.", f"lm_head.{group - 1}.")
    return head
