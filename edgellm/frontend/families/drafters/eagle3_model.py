"""An EAGLE-3 head, composed from a stock model's parts, and the two steps of it that are traced.

features = fc(the target model's tapped states at t, joined)
state    = layers(the embedding of token t + 1, features). The first attends over both, joined
logits   = lm_head(norm(state)), for token t + 2. A further draft takes `state` in place of `features`
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from edgellm.frontend.families.drafters.eagle3_config import Eagle3Config
from edgellm.frontend.hf import compat, skeleton
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.hooks import Hooks


def build_head(settings: Eagle3Config, dtype: torch.dtype) -> Any:
    """A skeleton. `places` and `absent` spread its logits over the target model's vocabulary."""
    config, taps = settings.layers, len(settings.tapped_layers)
    model = skeleton.from_config(config, dtype)
    body, width = model.model, config.hidden_size

    def resize(module: Any, *shape: int) -> Any:
        module.weight = nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)
        return module

    def norm(size: int) -> nn.Module:
        made: nn.Module = type(body.norm)(size, eps=config.rms_norm_eps)
        return made.to(dtype).requires_grad_(False)

    resize(body.embed_tokens, settings.vocabulary, width)
    first = body.layers[0] = FirstLayer(body.layers[0], norm(width), settings.norm_before_residual)
    for projection in (first.self_attn.q_proj, first.self_attn.k_proj, first.self_attn.v_proj):
        resize(projection, projection.out_features, 2 * width)
    body.fc = resize(nn.Linear(1, 1, bias=False, device="meta"), width, taps * settings.target_width)
    body.input_norm = norm(taps * settings.target_width) if settings.norm_before_fc else nn.Identity()
    # Numbered modules would be taken for layers.
    body.fc_norm = nn.ModuleDict({f"tap{n}": norm(settings.target_width) for n in range(taps * settings.fc_norm)})
    model.register_buffer("places", torch.zeros(settings.vocabulary, dtype=torch.int32), persistent=False)
    model.register_buffer("absent", torch.zeros(settings.vocabulary), persistent=False)
    set_vocabulary(model, torch.arange(min(config.vocab_size, settings.vocabulary)))
    return model.eval()


def set_vocabulary(model: Any, tokens: Tensor) -> None:
    """`tokens` has the target model's token for each of the head's logits."""
    model.places.zero_()[tokens] = torch.arange(len(tokens), dtype=torch.int32)
    model.absent.fill_(-torch.inf)[tokens] = 0


class FirstLayer(nn.Module):
    def __init__(self, stock: Any, hidden_norm: nn.Module, norm_before_residual: bool) -> None:
        super().__init__()
        self.self_attn, self.mlp, self.norm_before_residual = stock.self_attn, stock.mlp, norm_before_residual
        self.input_layernorm, self.post_attention_layernorm = stock.input_layernorm, stock.post_attention_layernorm
        self.hidden_norm = hidden_norm

    def forward(self, hidden: Tensor, embedded: Tensor, **attention: Any) -> Tensor:
        normed = self.hidden_norm(hidden)
        mixed = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), **attention)[0]
        state = (normed if self.norm_before_residual else hidden) + mixed
        result: Tensor = state + self.mlp(self.post_attention_layernorm(state))
        return result


class FeatureStep(nn.Module):
    """`hidden` is the target model's own hidden state, and then the tapped ones."""

    def __init__(self, model: Any, settings: Eagle3Config) -> None:
        super().__init__()
        self.model, self.width = model, settings.target_width

    def forward(self, tokens: Tensor, past: Tensor, hidden: Tensor, again: Tensor) -> tuple[Tensor]:
        body = self.model.model
        tapped = body.input_norm(hidden[..., self.width :])
        if body.fc_norm:
            parts = zip(body.fc_norm.values(), tapped.split(self.width, -1), strict=True)
            tapped = torch.cat([norm(part) for norm, part in parts], -1)
        return (body.fc(tapped),)


class DraftStep(nn.Module):
    """`hidden` is the features or, if `again`, the state of the draft before."""

    def __init__(self, model: Any, settings: Eagle3Config, capacity: int, hooks: Hooks) -> None:
        super().__init__()
        self.model, self.settings, self.capacity, self.hooks = model, settings, capacity, hooks

    def forward(self, tokens: Tensor, past: Tensor, hidden: Tensor, again: Tensor) -> tuple[Tensor, ...]:
        model, body, positions = self.model, self.model.model, past[:, None] + torch.arange(tokens.shape[1])
        cache = self.hooks.cache = TracingCache(self.capacity, past, past, past)
        if self.settings.norm_output:
            hidden = torch.where(again > 0, body.norm(hidden), hidden)
        angles = body.rotary_emb(hidden, positions)
        attention = {
            "position_embeddings": angles,
            "attention_mask": None,
            **compat.with_cache(body.layers[0].self_attn, cache),
        }
        state = body.layers[0](hidden, body.embed_tokens(tokens.long()), **attention)
        for layer in list(body.layers)[1:]:
            state = layer(state, **attention)
        logits = model.lm_head(body.norm(state)).float()
        if self.settings.layers.vocab_size != self.settings.vocabulary:
            logits = logits.index_select(-1, model.places) + model.absent
        return logits, *cache.updated.values()
