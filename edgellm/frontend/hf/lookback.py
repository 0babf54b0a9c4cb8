"""Modules whose result for a token follows from a few tokens before it, and which cache those in a way of their own.

Such a module is traced with no cache, on its earlier inputs and the new ones. So its own code says how a text begins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache


@contextmanager
def looking_back(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if reach := compat.lookback(module):
                stack.enter_context(compat.patch(module, "forward", partial(_forward, module.forward, name, reach)))
        yield


def _forward(
    forward: Callable[..., Any], name: str, reach: int, x: Tensor, cache: TracingCache, *args: Any, **kwargs: Any
) -> Any:
    """`x` is token ids [B, S] or states [B, S, C]."""
    tokens, ids = x.shape[1], x.ndim == 2
    window = cache.recent(f"{name}.inputs", x.int()[..., None] if ids else x, reach)
    earlier = cache.past.clamp(max=reach)[:, None]
    # Near the start of a text there are fewer, and the window then begins with its first token.
    window = _take(window, (torch.arange(reach + tokens) + reach - earlier).clamp(max=reach + tokens - 1))
    results = forward(window[..., 0].to(x.dtype) if ids else window, None, *args, **kwargs)
    return compat.tree_map_only(Tensor, lambda result: _take(result, torch.arange(tokens) + earlier), results)


def _take(x: Tensor, places: Tensor) -> Tensor:
    """x[b, places[b, n]]"""
    return x.gather(1, places[(..., *[None] * (x.ndim - 2))].expand(-1, -1, *x.shape[2:]))
