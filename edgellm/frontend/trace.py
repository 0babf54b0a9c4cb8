"""Traces one step of a causal language model: any number of new tokens after any number of past ones."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from edgellm.errors import EdgeLLMError, UnsupportedError
from edgellm.frontend.export import decomposed, export, refusing, tracing
from edgellm.frontend.guards import Assumptions
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import OWN_STATE, TracingCache
from edgellm.frontend.hf.draft import DraftStep, layer_inputs, no_head
from edgellm.frontend.hf.hooks import Hooks
from edgellm.frontend.hf.vision_step import image_examples, merging
from edgellm.frontend.source import Source
from edgellm.frontend.translate import Translation
from edgellm.ir import Graph, Module, Range, symbol
from edgellm.ir.graph import GraphRole
from edgellm.ir.rows import spread_over_rows


class Step(nn.Module):
    """(tokens[B, S], past[B], count[B], length[B]) -> (logits[B, S, vocabulary], *tapped, *updated state).

    `past` tokens came before these, the first `count` of the S are real, and the text being fed has `length` in all.
    `tapped` are the inputs of `tapped_layers`.
    """

    def __init__(
        self, model: Any, capacity: int, tapped_layers: Sequence[int] = (), images: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.tapped_layers, self.images = tapped_layers, images or {}
        self.model, self.capacity, self.hooks = model, capacity, Hooks(model)
        arguments = inspect.signature(model.forward).parameters
        if compat.cache_argument(model) is None:
            raise UnsupportedError("a model that keeps no attention cache")
        # Some embeddings number positions from their padding id, which only they know how to do.
        own_numbering = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
        self.takes_positions = "position_ids" in arguments and not own_numbering

    def forward(
        self, tokens: Tensor, past: Tensor, count: Tensor, length: Tensor, image: Mapping[str, Tensor]
    ) -> tuple[Tensor, ...]:
        cache = self.hooks.cache = TracingCache(self.capacity, past, count, length)
        offsets = torch.minimum(torch.arange(tokens.shape[1]), count[:, None] - 1)
        cache.positions = past[:, None] + offsets
        positions = {"position_ids": cache.positions} if self.takes_positions else {}
        given = {"input_ids": tokens.long(), **positions}
        arguments: AbstractContextManager[dict[str, Tensor]] = nullcontext(given)
        if image:
            early = self.hooks.early = (
                torch.arange(tokens.shape[1]) < torch.minimum(count, image["end"] - past)[:, None]
            )
            arguments = merging(self.model, self.images, given, early, image)
        with layer_inputs(self.model, self.tapped_layers) as tapped, arguments as given:
            logits = self.model(**given, **compat.with_cache(self.model, cache), use_cache=True).logits
        if not cache.updated:
            raise UnsupportedError(OWN_STATE)
        return logits.float(), *tapped, *cache.updated.values()


def trace(source: Source) -> Module:
    """A module with the graph "body" and, for an MTP head, "draft"."""
    chunk, batch = min(source.options.prefill_chunk, source.context), source.options.max_batch
    if chunk <= source.options.speculate:
        raise EdgeLLMError("max_context and prefill_chunk must be larger than speculate.")
    ranges = step_ranges(source)
    dims = {name: torch.export.Dim(name, min=1, max=bounds.max) for name, bounds in ranges.items()}
    by_sequence = {0: dims["batch"]} if batch > 1 else {}
    # Example sizes of 1 would be specialised.
    example = torch.zeros(min(batch, 2), min(chunk, 3), dtype=torch.int32)
    lengths = [torch.ones(len(example), dtype=torch.int32) for _ in range(3)]
    by_token = by_sequence | {1: dims["tokens"]}
    image = image_examples(source.model, source.images, example) if source.has_tower else {}
    image_shapes = {name: by_token if each.ndim > 1 else by_sequence for name, each in image.items()}
    with tracing(source.model, refusal):
        step = Step(source.model, source.context, source.tapped_layers, source.images)
        with step.hooks.installed():
            program = export(step, (example, *lengths, image), {}, [by_token, *[by_sequence] * 3, image_shapes])
        program = decomposed(program)
    with refusing(source.model, refusal):
        graph = to_graph(
            "body", "decoder", program, {"tokens": ("batch", "tokens")}, ranges, source.constants, root="model."
        )
    return Module({"body": graph} | ({"draft": _mtp_head(source, step)} if source.options.mtp else {}))


def step_ranges(source: Source) -> dict[str, Range]:
    chunk, batch = min(source.options.prefill_chunk, source.context), source.options.max_batch
    return {"tokens": Range(1, chunk, chunk)} | ({"batch": Range(1, batch, batch)} if batch > 1 else {})


def _mtp_head(source: Source, base: Step) -> Graph:
    if not source.checkpoint and not getattr(source.config, "mtp_num_hidden_layers", 0):
        raise no_head("this config has no mtp_num_hidden_layers, so leave speculate out")
    step = DraftStep(source.model, base.capacity, base.hooks)
    graph = trace_head(source, "draft", step, base.hooks, source.config.hidden_size)
    for state in (value for value in graph.inputs if value.is_state):
        state.name = f"draft{state.name}"
    return graph


def trace_head(source: Source, role: GraphRole, step: nn.Module, hooks: Hooks, width: int) -> Graph:
    """A part of a draft head. `step` takes (tokens[B, S], past[B], hidden[B, S, width], again[1])."""
    ranges = step_ranges(source)
    dims = {name: torch.export.Dim(name, min=1, max=bounds.max) for name, bounds in ranges.items()}
    by_sequence = {0: dims["batch"]} if "batch" in dims else {}
    by_token, tokens = by_sequence | {1: dims["tokens"]}, torch.zeros(1 + len(by_sequence), 2, dtype=torch.int32)
    past, again = (torch.ones(rows, dtype=torch.int32) for rows in (len(tokens), 1))
    hidden = torch.zeros(*tokens.shape, width, dtype=source.model.dtype)
    with tracing(source.model, refusal):
        with hooks.installed():
            program = export(step, (tokens, past, hidden, again), {}, [by_token, by_sequence, by_token, {}])
        program = decomposed(program)
    with refusing(source.model, refusal):
        return to_graph(role, role, program, {"tokens": ("batch", "tokens")}, ranges, source.constants, root="model.")


def to_graph(
    name: str,
    role: GraphRole,
    program: ExportedProgram,
    axes: Mapping[str, Sequence[str]],
    ranges: dict[str, Range],
    constants: dict[str, Tensor],
    root: str = "",
) -> Graph:
    """`axes` names the leading axes of some inputs, which gives each size that varies its symbol.

    The tensors that the model's code makes are added to `constants`.
    """
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise UnsupportedError("a buffer or an input that changes during the forward pass")
    examples = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    sizes = (pair for given, names in axes.items() for pair in zip(examples[given].shape, names, strict=False))
    symbols = {compat.expression(size): symbol(axis) for size, axis in sizes if isinstance(size, torch.SymInt)}
    Assumptions(program.graph, symbols).require(ranges)
    translation = Translation(program, symbols, ranges, root)
    translation.require_whole()
    graph = Graph(name, translation.builder.inputs, translation.builder.nodes, list(translation.results), ranges, role)
    graph.prune()
    spread_over_rows(graph, [value for value in graph.inputs if value.name == "past"])
    uses = graph.uses()
    if unread := [node for node in graph.nodes if node.op == "recent_tokens" and not uses[node.output]]:
        raise UnsupportedError(f"{OWN_STATE} in {unread[0].place}")
    graph.prune_inputs()
    for value in (value for value in graph.inputs if value.name in translation.constants):
        tensor, value.name = translation.tensors[value.name], f"{name}.{value.name}"  # torch numbers them anew
        constants[value.name] = tensor
    return graph


def refusal(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"Unsupported architecture: {type(model).__name__} has {cause}. docs/models.md lists those that compile."
    )
