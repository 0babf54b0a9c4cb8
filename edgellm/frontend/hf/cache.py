"""The cache that a model is given during a trace. It declares each state where the model first touches it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from edgellm.errors import UnsupportedError
from edgellm.frontend.custom_ops import ops

UNKNOWN_RECURRENCE = "a recurrent layer other than a delta rule or Mamba"
OWN_STATE = "state that is kept outside the cache's own methods"


class HiddenState:
    """What a model gets for a recurrent state. It may only pass it to a hook."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UnsupportedError(UNKNOWN_RECURRENCE)

    def __getitem__(self, index: object) -> NoReturn:
        self.__getattr__("")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls().__getattr__("")


class TracingCache(Cache):  # type: ignore[misc]
    SPARE_GROUPS = 2  # that a step writes to a compressed cache, beyond those that fit in its tokens

    def __init__(self, capacity: int, past: Tensor, count: Tensor, length: Tensor) -> None:
        super().__init__(layers=[])
        # With `record_past`, a layer takes one path for any number of tokens. A zero state is a fresh sequence.
        hidden: Any = defaultdict(HiddenState)
        layer = SimpleNamespace(record_past=True, recurrent_states=hidden, conv_states=hidden)
        self.layers: Any = defaultdict(lambda: layer)
        self.capacity, self.past, self.count, self.length = capacity, past, count, length
        self.positions: Tensor | None = None  # as the model was given them, all under `capacity`
        self.updated: dict[str, Tensor] = {}
        self._windows: list[tuple[str, Tensor, Tensor]] = []  # from `update_conv_state`: name, argument and result
        self._made: list[Tensor] = []  # recurrent states from hooks, which the model has yet to hand back

    def declare(self, name: str, role: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if name in self.updated:
            raise UnsupportedError(f"a second update of the state {name} in one step")
        state: Tensor = ops.state(self.past, name=name, role=role, shape=list(shape), dtype=dtype)
        return state

    def recur(
        self, kind: str, shape: Sequence[int], op: Callable[..., Any], *operands: Tensor, **attrs: Any
    ) -> tuple[Tensor, Tensor]:
        """Runs a recurrent op, whose last operands are the count and, before it, a float32 state of its own."""
        name = f"{sum(name.endswith(f'.{kind}') for name in self.updated)}.{kind}"
        state = self.declare(name, "recurrent", shape, torch.float32)
        out, self.updated[name] = op(*operands, state, self.count, **attrs)
        self._made.append(self.updated[name])
        return out, self.updated[name]

    def recent(self, name: str, x: Tensor, kept: int) -> Tensor:
        """x[B, S, C] behind the `kept` tokens before it, which are zeros at the start of a text."""
        state = self.declare(name, "recurrent", (kept, x.shape[2]), x.dtype)
        results: tuple[Tensor, Tensor] = ops.recent_tokens(x, state, self.count)
        window, self.updated[name] = results
        return window

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        return self._append(f"{layer_idx}.keys", key_states), self._append(f"{layer_idx}.values", value_states)

    def _append(self, name: str, new: Tensor, group_size: int = 1) -> Tensor:
        if new.shape[3] == 0:  # as the rotary part of the keys is, in a layer with no RoPE
            return new.new_zeros(*new.shape[:2], self.capacity, 0)
        capacity, past = self.capacity, self.past
        if group_size > 1:
            capacity, past = capacity // group_size + self.SPARE_GROUPS, past // group_size
        cache = self.declare(name, "cache", (new.shape[1], capacity, new.shape[3]), new.dtype)
        self.updated[name] = ops.kv_update(cache, new.transpose(1, 2), past)
        return self.updated[name]

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int = 0, **_: Any
    ) -> Tensor:
        if not conv_kernel_size:
            raise UnsupportedError(OWN_STATE)
        name = f"{layer_idx}.conv{state_idx or ''}"
        self._windows.append((name, conv_states, self.recent(name, conv_states.mT, conv_kernel_size).mT))
        return self._windows[-1][2]

    def take_over(self, window: Tensor) -> tuple[str, Tensor]:
        """Undoes the `update_conv_state` that gave `window`, for an op that keeps the state itself.

        Returns the state's name and the new tokens.
        """
        for name, new, given in self._windows:
            if window is given or window is new:
                del self.updated[name]
                return name, new
        raise UnsupportedError("a causal convolution that keeps no state in the cache")

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return HiddenState()

    get_recurrent_state = get_conv_state

    def is_recording_past(self, layer_idx: int) -> bool:
        return True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def update_recurrent_state(self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        """It must be the state that a hook gave or, from a layer with several scans, a stack of theirs."""
        made, self._made = self._made, []
        stacked = len(made) > 1 and recurrent_states.shape[1:] == (len(made), *made[0].shape[1:])
        if not (stacked or any(recurrent_states is state for state in self.updated.values())):
            raise UnsupportedError(UNKNOWN_RECURRENCE)
        return recurrent_states

    def update_indexer(self, indexer_key_states: Tensor, layer_idx: int) -> Tensor:
        return self._append(f"{layer_idx}.indexer", indexer_key_states[:, None])[:, 0]

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: object = None,
        **_: Any,
    ) -> Tensor:
        if group_size > 1 and not (isinstance(tail, str) and tail in self.updated):
            raise UnsupportedError("a cache that compresses groups of tokens in a way of its own")
        if group_size == 1 and tail is not None:
            states = states[:, :query_length]
        return self._append(f"{layer_idx}.{name}", states[:, None], group_size)[:, 0]

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> str:
        """The name of the state, which the model passes on to a hook."""
        return f"{layer_idx}.{name}_tail"

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return ops.shared_past(self.past)

    get_query_offset = get_seq_length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.capacity

    def __bool__(self) -> bool:
        return True

    @property
    def is_sliding(self) -> list[bool]:
        return [False]

    is_linear = is_dummy = is_sliding

    @property
    def is_initialized(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
