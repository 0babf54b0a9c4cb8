"""Caches that keep one entry for each group of tokens, which the model pools when the group is complete.

The tokens of the open group are recurrent state. Each step pools every group that it touches, and writes them from the
open one on. So an entry is final once its group is complete, and no token sees it before.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from edgellm.errors import UnsupportedError
from edgellm.frontend.hf.sparse import Selections


class Groups:
    """Stands in for the functions that such layers share. The arguments have transformers' names."""

    def __init__(self, selections: Selections) -> None:
        self.selections, self.cache = selections, selections.cache

    def hooks(self, file: ModuleType) -> dict[str, Callable[..., Any]]:
        if "prepare_compression_groups" not in vars(file):
            return {}
        hooks: dict[str, Callable[..., Any]] = {"create_compression_mask": self.counts}
        select = vars(file).get("select_compression_indices")
        # Without this argument it picks groups and not their tokens, and is traced as it is.
        if select and "include_tail" in inspect.signature(select).parameters:
            hooks["select_compression_indices"] = self.pick
        return hooks | {"prepare_compression_groups": self.groups}

    def counts(self, config: Any, inputs_embeds: Tensor, *_: Any, **__: Any) -> Tensor:
        """How many tokens there are before the step, and up to each of its own: [B, S + 1]."""
        return torch.arange(inputs_embeds.shape[1] + 1) + self.cache().past[:, None]

    def groups(
        self, states: Tensor, attention_mask: Tensor, group_size: int, *, tail: str, overlap_groups: int = 0, **_: Any
    ) -> tuple[Tensor, str]:
        """states[B, S, C] -> [B, groups, span, C]. A span is a group, behind the `overlap_groups` before it."""
        cache, span = self.cache(), (1 + overlap_groups) * group_size
        window = cache.recent(tail, states, max(span - 1, 1))
        # `SPARE_GROUPS` more than fit whole: the step's tokens may lie across one more, and torch fixes a size of 1.
        starts = torch.arange(states.shape[1] // group_size + cache.SPARE_GROUPS) * group_size
        first = window.shape[1] - states.shape[1] - overlap_groups * group_size - cache.past % group_size
        places = (first[:, None, None] + starts[:, None] + torch.arange(span)).clamp(max=window.shape[1] - 1)
        return window[torch.arange(states.shape[0])[:, None, None], places], tail

    def pick(
        self, scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
    ) -> Tensor:
        """scores[B, S, groups] -> indices[B, S, any]: the tokens of the best complete groups, and of the open one.

        Where too few groups are complete, later ones are named too. The causal mask hides what they add.
        """
        if not include_tail:
            raise UnsupportedError("an indexer that leaves out the newest tokens")
        capacity, offsets = self.cache().capacity, torch.arange(group_size)
        if budget // group_size >= (groups := capacity // group_size):
            return self.selections.causal(torch.arange(capacity).expand(*scores.shape[:2], -1))
        counts = attention_mask[:, 1:, None]
        complete = counts // group_size
        scores = scores[..., :groups].masked_fill(torch.arange(groups) >= complete, -torch.inf)
        best = (scores.topk(budget // group_size).indices[..., None] * group_size + offsets).flatten(2)
        tail = complete * group_size + offsets[:-1]
        return self.selections.causal(torch.cat([best, torch.where(tail < counts, tail, best[..., :1])], 2))
