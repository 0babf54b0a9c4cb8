"""Reads a transformers mask function as a description, so that attention needs no mask tensor.

The function is evaluated on real positions, and the result is compared with each mask that our attention has.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from edgellm.frontend.custom_ops import ops
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (sequence, head, query, key) -> visible
MAX_PAIRS = 2**24  # of a query and a key. Past this, only some queries are tried, each against every key
# What a tensor of the trace that a mask function looks into may hold throughout: no left padding, or the block number
# of text, which is in no image.
FILLS = (0, -1)


class MaskKind(NamedTuple):
    """A causal mask, unless it has a `fault`."""

    window: int = 0
    chunk: int = 0
    bidirectional: bool = False  # every token sees every other
    fault: str = ""
    # The rest holds only if each of these tensors is `fill` throughout, which is known once the trace is translated.
    assumed: tuple[Tensor, ...] = ()
    fill: int = 0

    @property
    def has_blocks(self) -> bool:
        """Whether it is causal or windowed for text, and looks up each token's block."""
        return bool(self.assumed) and self.fill == -1 and not self.chunk


def additive_mask(cache: TracingCache, tokens: int, kind: MaskKind, dtype: torch.dtype) -> Tensor:
    """A mask that is not modelled is refused only if it is used. Decoders also build one for an absent encoder."""
    visible = ops.causal_mask(cache.past, tokens=tokens, capacity=cache.capacity, window=kind.window, chunk=kind.chunk)
    cause = f"an attention mask that is not causal, windowed or chunked ({kind.fault or 'it depends on the input'})"
    for tensor in [None] if kind.fault else kind.assumed:
        visible = ops.refuse(visible, tensor, fill=kind.fill, cause=cause)
    return additive(visible, dtype)


def block_mask(
    cache: TracingCache, early: Tensor, function: MaskFunction, kind: MaskKind, dtype: torch.dtype
) -> Tensor:
    """The model's own function says which of a step's tokens see each other. No block is ever cut between steps."""
    sequence, place = (torch.arange(size) for size in early.shape)
    head = torch.zeros(1, 1, 1, 1, dtype=torch.int64)
    within = function(sequence.view(-1, 1, 1, 1), head, place.view(1, 1, -1, 1), place.view(1, 1, 1, -1))
    within = within & early[:, None, :, None] & early[:, None, None]
    sizes = {"tokens": early.shape[1], "capacity": cache.capacity, "window": kind.window, "chunk": 0}
    return additive(ops.causal_mask(cache.past, within, **sizes), dtype)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, torch.zeros((), dtype=dtype), torch.finfo(dtype).min)


def mask_kind(function: MaskFunction, capacity: int, local_size: int = 0) -> MaskKind:
    """`local_size` is the window or the chunk that transformers states, which may be longer than `capacity`."""
    # A trace records its own thread alone, so in another the function computes real values.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_classify, function, max(capacity, 2 * local_size + 2), local_size).result()


def _classify(function: MaskFunction, length: int, local_size: int) -> MaskKind:
    query, key = _queries(length, local_size)[:, None], torch.arange(length)
    sequence, head = torch.arange(2).view(2, 1, 1, 1), torch.zeros(1, 1, 1, 1, dtype=torch.int64)
    causal = key <= query
    for fill in FILLS:
        try:
            with _StandIns(fill) as stand_ins:
                visible = function(sequence, head, query[None, None], key[None, None, None])
            visible, _ = torch.broadcast_tensors(visible, causal)
        except (_NeedsValuesError, RuntimeError, IndexError, TypeError):
            return MaskKind(fault="it cannot be evaluated from positions alone")
        assumed = tuple(stand_ins.replaced.values())
        if (visible == causal).all():
            return MaskKind(assumed=assumed, fill=fill)
        size = local_size or max(1, int(visible.sum(-1).max()))
        if (visible == causal & (key > query - size)).all():
            return MaskKind(window=size, assumed=assumed, fill=fill)
        if (visible == causal & (key // size == query // size)).all():
            return MaskKind(chunk=size, assumed=assumed, fill=fill)
        if not assumed and visible.all():
            return MaskKind(bidirectional=True, fault="it is bidirectional")
        if not assumed:
            break
    return MaskKind(fault="it has another pattern")


def _queries(length: int, local_size: int) -> Tensor:
    """Every position if there are few. Otherwise even steps, and runs at both ends and where a window or chunk ends."""
    if length**2 <= MAX_PAIRS:
        return torch.arange(length)
    steps = torch.linspace(0, length - 1, max(2, MAX_PAIRS // length), dtype=torch.float64).long()
    edges = torch.tensor([0, local_size, 2 * local_size, length])[:, None] + torch.arange(-4, 4)
    queries: Tensor = torch.cat([steps, edges.flatten().clamp(0, length - 1)]).unique()
    return queries


class _NeedsValuesError(Exception):
    """A mask function computes with a tensor or a size of the trace."""


class _StandIns(TorchFunctionMode):
    """Answers each look-up in a tensor of the trace with `fill`."""

    def __init__(self, fill: int) -> None:
        super().__init__()
        self.fill, self.replaced = fill, dict[int, Tensor]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traced: list[Any] = [
            x
            for x in compat.tree_leaves((args, kwargs))
            if isinstance(x, torch.SymInt) or (isinstance(x, Tensor) and compat.is_traced(x))
        ]
        if not traced:
            return function(*args, **kwargs or {})
        if function is not Tensor.__getitem__ or len(traced) > 1 or traced[0] is not args[0]:
            raise _NeedsValuesError
        table, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
        if len(indices) != table.ndim or not all(isinstance(index, Tensor) for index in indices):
            raise _NeedsValuesError
        self.replaced[id(table)] = table
        return torch.full(torch.broadcast_tensors(*indices)[0].shape, self.fill).to(table.dtype)
