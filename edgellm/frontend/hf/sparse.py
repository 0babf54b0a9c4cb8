"""Sparse attention, in which an indexer picks the keys that each token sees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache
from edgellm.frontend.hf.masks import MaskKind, additive, additive_mask


class Selections:
    """Stands in for the functions that indexers share. Those allow for left padding, which a slot never has."""

    def __init__(self, cache: Callable[[], TracingCache]) -> None:
        self.cache = cache
        self.picked: list[Tensor] = []  # indices that may name keys after their token
        self.masked: list[Tensor] = []  # indices that are in a mask already

    @property
    def hooks(self) -> list[dict[str, Any]]:
        """A modelling file has all of a group, or none."""
        return [
            {"create_compression_mask": self.counts},
            {"prepare_indexer_keys": self.keys, "select_indexer_tokens": self.pick},
            {"build_attention_mask_from_topk": self.mask},
        ]

    def keys(self, keys: Tensor, *_: Any, **__: Any) -> Tensor:
        return keys

    def counts(self, config: Any, inputs_embeds: Tensor, *_: Any, **__: Any) -> Tensor:
        """How many tokens there are up to each position, ending at the step's last: [B, capacity + 1]."""
        cache = self.cache()
        return torch.arange(-cache.capacity, 1) + cache.past[:, None] + inputs_embeds.shape[1]

    def pick(self, scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
        """scores[B, S, capacity] -> indices[B, S, at most `budget`]"""
        causal = additive_mask(self.cache(), scores.shape[1], MaskKind(), scores.dtype)
        return self.causal((scores + causal[:, 0]).topk(min(budget, scores.shape[2])).indices)

    def causal(self, indices: Tensor) -> Tensor:
        """Has the mask of `indices` leave out the keys after each token."""
        self.picked.append(indices)
        return indices

    def mask(self, config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Tensor:
        self.masked.append(topk_indices)
        if any(topk_indices is each for each in self.picked):
            causal = additive_mask(self.cache(), topk_indices.shape[1], MaskKind(), query_states.dtype)
            return _only(topk_indices, causal)
        visible = compat.internal("masking_utils", "build_selection_mask")(topk_indices, kv_length)
        return additive(visible[:, None] if visible.ndim == 3 else visible, query_states.dtype)

    def apply(self, indices: Tensor | None, mask: Tensor) -> Tensor:
        """The mask of attention that was given `indices`."""
        return mask if indices is None or any(indices is each for each in self.masked) else _only(indices, mask)


def _only(indices: Tensor, mask: Tensor) -> Tensor:
    if indices.shape[-1] >= mask.shape[-1]:
        return mask
    unseen = torch.ones(*indices.shape[:2], mask.shape[-1], dtype=torch.bool).scatter(2, indices.long(), False)
    return mask.masked_fill(unseen[:, None], torch.finfo(mask.dtype).min)
