"""Hooks through which stock modelling code emits our ops. They name no model, and are undone after the trace."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.activations import ACT2FN

from edgellm.errors import UnsupportedError
from edgellm.frontend.custom_ops import ops
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.compression import Groups
from edgellm.frontend.hf.lookback import looking_back
from edgellm.frontend.hf.masks import MaskKind, additive_mask, block_mask, mask_kind
from edgellm.frontend.hf.rope_tables import tabulating_rope
from edgellm.frontend.hf.scans import Scans
from edgellm.frontend.hf.sparse import Selections

NAME = "edgellm"
# Arguments that eager attention ignores too. The window is taken from the mask, where every model has it.
IGNORED_ARGUMENTS = frozenset(
    {
        "dropout",
        "sliding_window",
        "is_causal",
        "position_ids",
        "use_cache",
        "deterministic",
        "return_dict",
        "logits_to_keep",
    }
)


class Hooks:
    cache: TracingCache  # of the step being traced
    early: Tensor | None = None  # [B, S]: its tokens that may be part of an image

    def __init__(self, model: Any) -> None:
        """`model` must be a skeleton: it is changed for good."""
        self.model, self.selections, self.scans = model, Selections(lambda: self.cache), Scans(lambda: self.cache)
        for module in list(model.modules()):
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                compat.select_implementation(config, NAME)
            if hasattr(module, "rope_type") and hasattr(module, "config"):
                self._settle_rope(module)

    @contextmanager
    def installed(self) -> Iterator[None]:
        interfaces: dict[Any, compat.Hook] = {
            AttentionInterface: self.attention,
            AttentionMaskInterface: self.mask,
            compat.internal("integrations.moe", "ExpertsInterface"): experts,
        }
        files = {sys.modules[type(module).__module__] for module in self.model.modules()}
        # Unpadded, a tensor of block numbers stays one that the translation can see through.
        unpadded: dict[str, compat.Hook] = {"maybe_pad_block_sequence_ids": lambda blocks, *_: blocks}
        # If a layer calls another function in place of these, the cache sees a state that no hook made, and refuses.
        convolution = {"causal_conv1d_fn": self.convolution}
        delta_rules = [dict.fromkeys(names, self.delta_rule) for names in compat.DELTA_RULES]
        with ExitStack() as stack:
            for interface, hook in interfaces.items():
                stack.enter_context(compat.registered(interface, NAME, hook))
            for name, hook in unpadded.items():
                stack.enter_context(compat.patch_while_tracing(compat.internal("masking_utils"), name, hook))
            groups: list[dict[str, Any]] = [
                unpadded,
                convolution,
                *delta_rules,
                *self.scans.hooks,
                *self.selections.hooks,
            ]
            for functions in groups:
                stack.enter_context(compat.patch_functions(files, functions))
            for file in files:
                stack.enter_context(compat.patch_functions([file], Groups(self.selections).hooks(file)))
            stack.enter_context(looking_back(self.model))
            stack.enter_context(tabulating_rope(self.model, lambda: self.cache))
            stack.enter_context(compat.patch_while_tracing(Tensor, "unfold", _unfold))
            for rotary in self.model.modules():
                if hasattr(rotary, "rope_type") and hasattr(rotary, "long"):
                    stack.enter_context(rotary.register_forward_hook(self._choose_rope, with_kwargs=True))
            yield

    def mask(self, *, q_length: int, mask_function: Any, dtype: torch.dtype, **rest: Any) -> Tensor:
        kind = mask_kind(mask_function, self.cache.capacity, rest.get("local_size", 0))
        if self.early is not None and kind.has_blocks:
            return block_mask(self.cache, self.early, mask_function, kind, dtype)
        return additive_mask(self.cache, q_length, kind, dtype)

    def attention(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        indices: Tensor | None = None,
        sinks: Tensor | None = None,
        **rest: Any,
    ) -> tuple[Tensor, None]:
        check_arguments(rest)
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        plain = not softcap and all(each is None for each in (attention_mask, s_aux, position_bias, indices, sinks))
        if plain and isinstance(key.shape[1], torch.SymInt) and getattr(module, "is_causal", True) is False:
            # The tokens lie where heads do, so each attends within itself, as over the layers before.
            return ((query @ key.mT * scale).softmax(-1) @ value).transpose(1, 2), None
        if attention_mask is None:
            if not getattr(module, "is_causal", False) or rest.get("is_causal") is False or rest.get("sliding_window"):
                raise UnsupportedError("attention with no causal mask")
            attention_mask = additive_mask(self.cache, query.shape[2], MaskKind(), query.dtype)
        attention_mask = self.selections.apply(indices, attention_mask)
        if position_bias is not None:
            attention_mask = attention_mask.float() + position_bias
        if s_aux is not None and sinks is not None:
            raise UnsupportedError("attention with two kinds of sink")
        sinks = s_aux.float().flatten() if s_aux is not None else None if sinks is None else sinks.float()
        mixed = ops.sdpa(query.transpose(1, 2), key, value, attention_mask, sinks, scale=scale, softcap=softcap or 0.0)
        return mixed, None

    def convolution(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **rest: Any,
    ) -> Tensor:
        if (gap := rest.get("dilation", 1) - 1) > 0:  # zeros between the taps
            weight = torch.nn.functional.pad(weight[..., None], (gap, 0)).flatten(1)[:, gap:]
        name, new = self.cache.take_over(hidden_states)
        x = new.transpose(1, 2).to(weight.dtype)
        state = self.cache.declare(name, "recurrent", (weight.shape[1] - 1, weight.shape[0]), weight.dtype)
        silu = activation in ("silu", "swish")
        y, self.cache.updated[name] = ops.causal_conv(x, weight, bias, state, self.cache.count, silu=silu)
        result: Tensor = y if silu or activation is None else ACT2FN[activation](y)
        return result.to(hidden_states.dtype).transpose(1, 2)

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **rest: Any
    ) -> tuple[Tensor, Tensor]:
        shape, l2norm = (value.shape[2], key.shape[3], value.shape[3]), bool(rest.get("use_qk_l2norm_in_kernel"))
        operands = query, key, value, g.float(), beta.float()
        return self.cache.recur("delta", shape, ops.gated_delta_rule, *operands, l2norm=l2norm)

    def _settle_rope(self, rotary: Any) -> None:
        """Take the branches on sequence length out of a rotary embedding."""
        by_layer = rotary.rope_type if isinstance(rotary.rope_type, dict) else {None: rotary.rope_type}
        # Dynamic scaling starts past the model's last position, which no context reaches.
        settled = {layer: "default" if kind in ("dynamic", "longrope") else kind for layer, kind in by_layer.items()}
        rotary.rope_type = settled.get(None, settled)
        if "longrope" not in by_layer.values():
            return
        if None not in by_layer:
            raise UnsupportedError("longrope with settings for each layer type")
        limit = rotary.config.rope_parameters["original_max_position_embeddings"]
        rotary.long = copy.deepcopy(rotary)
        frequencies = compat.internal("modeling_rope_utils", "ROPE_INIT_FUNCTIONS")["longrope"]
        rotary.long.inv_freq, _ = frequencies(rotary.config, seq_len=limit + 1)

    def _choose_rope(self, rotary: Any, args: Any, kwargs: Any, short: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        long = (self.cache.length > rotary.config.rope_parameters["original_max_position_embeddings"])[:, None, None]
        return tuple(torch.where(long, a, b) for a, b in zip(rotary.long(*args, **kwargs), short, strict=True))


def _unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """As a copy. torch orders the overlapping axes of its view by their sizes, and so would bound the tokens."""
    axis = dimension % x.ndim
    places = torch.arange((x.shape[axis] - size) // step + 1)[:, None] * step + torch.arange(size)
    index: tuple[Any, ...] = (*[slice(None)] * axis, places)
    return x[index].movedim(axis + 1, -1)


def check_arguments(rest: dict[str, Any]) -> None:
    """`rest` are the arguments of attention that no op of ours takes."""
    given = {name for name, argument in rest.items() if argument is not None and argument is not False}
    if unknown := {name for name in given - IGNORED_ARGUMENTS if not name.startswith("output_")}:
        raise UnsupportedError(f"the attention argument {', '.join(sorted(unknown))}")


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Only the two GEMMs are our ops, so the model's own gate and activation are traced between them."""

    def project(x: Tensor, name: str) -> Tensor:
        weight = getattr(self, name)
        y: Tensor = ops.expert_linear(x, weight.mT if self.is_transposed else weight, top_k_index)
        return y + getattr(self, f"{name}_bias")[top_k_index] if self.has_bias else y

    x = hidden_states[:, None]
    inner = compat.apply_gate(self, project(x, "gate_up_proj")) if self.has_gate else self.act_fn(project(x, "up_proj"))
    outputs = compat.apply_post_norm(self, project(inner, "down_proj"), top_k_index)
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
