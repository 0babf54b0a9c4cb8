"""What draft heads take from the target model: the inputs of its layers, and its multi-token prediction (MTP) head.

transformers drops that head, so it is composed from stock parts.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from edgellm.errors import UnsupportedError
from edgellm.frontend.hf import compat, skeleton
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.hooks import Hooks

MARK = "mtp.fc.weight"


def no_head(detail: str) -> UnsupportedError:
    return UnsupportedError(
        f"With no draft, speculate needs a checkpoint with an MTP head, as Qwen3.5 has: {detail}. Any model can take "
        'draft="ngram", or a smaller model.'
    )


@contextmanager
def layer_inputs(model: Any, layers: Sequence[int]) -> Iterator[list[Tensor]]:
    """Fills with the hidden states that enter those layers, as the model runs."""
    tapped: list[Tensor] = []

    def tap(_: nn.Module, args: Any, kwargs: Any) -> None:
        tapped.append(args[0] if args else kwargs["hidden_states"])

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(model.get_decoder().layers[layer].register_forward_pre_hook(tap, with_kwargs=True))
        yield tapped
    if len(tapped) != len(layers) or any(each.ndim != 3 for each in tapped):
        raise UnsupportedError("layers that do not each take one hidden state for a token, as an EAGLE-3 head needs")


def attach_head(model: Any) -> None:
    """As `model.mtp`, which gives its tensors the names that they are stored under."""
    config = copy.deepcopy(model.config.get_text_config(decoder=True))
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head = skeleton.from_config(config, model.dtype).base_model
    if not hasattr(head, "embed_tokens") or not hasattr(head, "norm"):
        raise no_head(f"{config.model_type} has none, so leave speculate out")
    del head.embed_tokens
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = copy.deepcopy(head.norm), copy.deepcopy(head.norm)
    head.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False, device="meta", dtype=model.dtype)
    head.fc.weight = nn.Parameter(skeleton.hollow(head.fc.weight), requires_grad=False)
    model.mtp = head


class DraftStep(nn.Module):
    """Predicts token t + 2 from token t + 1 and the state at t, which is `hidden` before its final norm.

    That state is the base model's or, if `again`, the head's own from the draft before.
    """

    def __init__(self, model: Any, capacity: int, hooks: Hooks) -> None:
        super().__init__()
        self.model, self.capacity, self.hooks = model, capacity, hooks

    def forward(self, tokens: Tensor, past: Tensor, hidden: Tensor, again: Tensor) -> tuple[Tensor, ...]:
        model, head, positions = self.model, self.model.mtp, past[:, None] + torch.arange(tokens.shape[1])
        cache = self.hooks.cache = TracingCache(self.capacity, past, past, past)
        state = torch.where(again > 0, head.norm(hidden), model.get_decoder().norm(hidden))
        embedded = head.pre_fc_norm_embedding(model.get_input_embeddings()(tokens.long()))
        joined = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(state)], -1))
        state = head(inputs_embeds=joined, position_ids=positions, **compat.with_cache(head, cache), use_cache=True)[0]
        return model.get_output_embeddings()(state).float(), *cache.updated.values()
