"""Stands in for the scans that transformers' Mamba layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgellm.errors import UnsupportedError
from edgellm.frontend.custom_ops import ops
from edgellm.frontend.hf.cache import TracingCache

NO_LIMIT = 0.0, torch.finfo(torch.float32).max


class Scans:
    """The arguments have transformers' names, since layers pass some by keyword."""

    def __init__(self, cache: Callable[[], TracingCache]) -> None:
        self.cache = cache

    @property
    def hooks(self) -> list[dict[str, Any]]:
        return [{"mamba_selective_scan": self.by_channel}, {"mamba2_chunk_scan": self.by_head}]

    def by_channel(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        delta_softplus: bool = False,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Mamba 1, whose tensors have the tokens last."""
        x, write, read = hidden_states.mT[..., None], B.mT[:, :, None], C.mT[:, :, None]
        out, state = self._scan(x, dt.mT, write, read, A, delta_bias, D, delta_softplus, NO_LIMIT)
        return (out[..., 0] if z is None else out[..., 0] * torch.nn.functional.silu(z.mT)).mT, state

    def by_head(
        self,
        hidden_states: Tensor,
        dt: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        chunk_size: int,
        D: Tensor | None = None,
        dt_bias: Tensor | None = None,
        initial_states: Any = None,
        dt_softplus: bool = False,
        dt_limit: tuple[float, float] = NO_LIMIT,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Mamba 2."""
        return self._scan(hidden_states, dt, B, C, A[:, None], dt_bias, D, dt_softplus, dt_limit)

    def _scan(
        self,
        x: Tensor,
        step: Tensor,
        write: Tensor,
        read: Tensor,
        rate: Tensor,
        bias: Tensor | None,
        skip: Tensor | None,
        softplus: bool,
        limits: tuple[float, float],
    ) -> tuple[Tensor, Tensor]:
        if not softplus:
            raise UnsupportedError("a selective scan whose step size has no softplus")
        by_head = [torch.zeros(x.shape[2]) if each is None else each.float() for each in (bias, skip)]
        operands = x, step, write, read, rate.float(), *by_head
        attrs = {"low": float(limits[0]), "high": min(float(limits[1]), NO_LIMIT[1])}
        return self.cache().recur("scan", (*x.shape[2:], write.shape[3]), ops.selective_scan, *operands, **attrs)
