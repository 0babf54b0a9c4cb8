"""Turns a rotary embedding that computes in float64 into a table of its results at each position.

TensorRT has no float64, and float32 would lose the digits of a large angle, which such code is written to keep.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from edgellm.frontend.hf import compat
from edgellm.frontend.hf.cache import TracingCache


@contextmanager
def tabulating_rope(model: nn.Module, cache: Callable[[], TracingCache]) -> Iterator[None]:
    with ExitStack() as stack:
        for rotary in (module for module in model.modules() if hasattr(module, "rope_type")):
            if {"double", "float64"} & set(inspect.unwrap(type(rotary).forward).__code__.co_names):
                stack.enter_context(compat.patch(rotary, "forward", _looked_up(rotary, cache)))
        yield


def _looked_up(rotary: nn.Module, cache: Callable[[], TracingCache]) -> Callable[..., Any]:
    traced, real = rotary.forward, copy.deepcopy(rotary)  # a trace swaps the module's own buffers for fake ones

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if position_ids is not cache().positions:  # others may lie outside the table
            return traced(x, position_ids, *args, **kwargs)
        dtype, capacity = x.dtype, cache().capacity

        def tabulate() -> Any:
            tables = real(torch.zeros((), dtype=dtype), torch.arange(capacity)[None], *args, **kwargs)
            return compat.tree_map_only(Tensor, lambda table: table[0].detach().clone(), tables)

        # A trace records its own thread alone, so in another the module computes real values.
        with ThreadPoolExecutor(1) as thread:
            return compat.tree_map_only(Tensor, lambda table: table[position_ids], thread.submit(tabulate).result())

    return forward
