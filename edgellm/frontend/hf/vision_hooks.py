"""The hooks through which a stock vision tower is traced with no size that depends on data."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from edgellm.errors import UnsupportedError
from edgellm.frontend.custom_ops import ops
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.hooks import check_arguments
from edgellm.frontend.hf.masks import additive, mask_kind
from edgellm.frontend.hf.vision_step import Selecting, unusable

_LENGTHS = ("cu_seq_lens_k", "max_length_q", "max_length_k")


class TileHooks(Selecting):
    """For a tower whose shapes are all fixed. Attention runs in our kernel, unless its mask is more than padding."""

    name = "edgellm_vision"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.files = model, {sys.modules[type(module).__module__] for module in model.modules()}
        self.kept: list[Tensor] = []  # the masks by which the model drops rows
        self._padding: list[tuple[Tensor, Tensor, Tensor]] = []  # a mask, its keys in order, and how many

    @contextmanager
    def installed(self) -> Iterator[None]:
        configs = {id(c): c for m in self.model.modules() if isinstance(c := vars(m).get("config"), PreTrainedConfig)}
        with ExitStack() as stack:
            stack.enter_context(compat.registered(AttentionInterface, self.name, self.attention))
            stack.enter_context(compat.registered(AttentionMaskInterface, self.name, self.mask))
            stack.enter_context(compat.without_checks(self.files))
            for config in configs.values():
                stack.enter_context(compat.attention_selected(config, self.name))
            with self:
                yield

    def mask(self, *, batch_size: int, q_length: int, kv_length: int, mask_function: Any, **rest: Any) -> Tensor | None:
        padding, keys = rest.get("attention_mask"), torch.arange(kv_length)
        visible = None if padding is None else padding.bool()[:, None, None]
        if not mask_kind(mask_function, kv_length).bidirectional:
            sequences, head = torch.arange(batch_size).view(-1, 1, 1, 1), torch.zeros(1, 1, 1, 1, dtype=torch.int64)
            own = mask_function(sequences, head, torch.arange(q_length).view(1, 1, -1, 1), keys.view(1, 1, 1, -1))
            return additive(own if visible is None else own & visible, rest["dtype"])
        if visible is None:
            return None
        # The kernel reads the first keys, so the real ones are gathered there.
        seen = visible[:, 0].float().cumsum(-1)
        order = (seen <= keys[:, None]).float().sum(-1).long().clamp(max=kv_length - 1)
        mask = additive(visible, rest["dtype"]).expand(-1, 1, q_length, -1)
        self._padding.append((mask, order, seen[:, 0, -1].int().clamp(min=1)))
        return mask

    def attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **rest: Any
    ) -> tuple[Tensor, None]:
        """[B, heads, S, size] -> [B, S, heads, size]"""
        scale = rest.pop("scaling", None) or query.shape[-1] ** -0.5
        if self.kept:
            raise UnsupportedError("a tower that drops patches")
        return self.attend(query.transpose(1, 2), key, value, attention_mask, float(scale), rest), None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rest: dict[str, Any]) -> Any:
        check_arguments(rest)
        if mask is None:
            return ops.full_attention(q, k, v, torch.tensor([k.shape[2]] * len(k), dtype=torch.int32), scale=scale)
        for padding, order, lengths in self._padding:
            if mask is padding and len(k) == 1:
                return ops.full_attention(q, *(x.index_select(2, order[0]) for x in (k, v)), lengths, scale=scale)
        return ops.sdpa(q, k, v, mask, None, scale=scale, softcap=0.0)

    def selected(self, x: Tensor, mask: Tensor) -> None:
        """A mask of one element drops a tile that is all padding, and no processor gives one for a single prompt."""
        if x.is_floating_point() and mask.numel() != 1:
            self.kept.append(mask.flatten())

    def replace(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if function in (torch.split, Tensor.split) and isinstance(args[1], list | tuple) and len(args[1]) == 1:
            return (args[0],)  # among images, of which there is one
        if function in (torch.conv2d, torch.conv3d) and len(args) == 7:
            return _patch_convolution(*args)
        if function is torch.arange and len(args) == 3 and isinstance(args[2], float):
            with ThreadPoolExecutor(1) as thread:  # which is not traced. Buckets' edges must round exactly as torch's
                return torch.tensor(thread.submit(lambda: torch.arange(*args).tolist()).result(), **kwargs)
        if function is torch.bucketize:
            return (torch.ge if kwargs.get("right") else torch.gt)(args[0][..., None], args[1]).sum(-1)
        return super().replace(function, args, kwargs)


def _patch_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor | None:
    """A convolution over whole patches is a GEMM."""
    if (padding != "valid" and any(padding)) or set(dilation) != {1} or groups != 1 or x.ndim != weight.ndim:
        return None
    if all(isinstance(n, int) for n in x.shape[1:]) and x.shape[1:] == weight.shape[1:]:
        return functional.linear(x.flatten(1), weight.flatten(1), bias)[(..., *[None] * (x.ndim - 2))]
    if x.ndim != 4 or tuple(stride) != weight.shape[2:]:
        return None
    (height, width), (rows, columns) = stride, (n // step for n, step in zip(x.shape[2:], stride, strict=True))
    x = x[..., : rows * height, : columns * width].reshape(x.shape[0], x.shape[1], rows, height, columns, width)
    return functional.linear(x.permute(0, 2, 4, 1, 3, 5).flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2)


class PatchHooks(TileHooks):
    """For a tower that takes any number of patches. What it would compute from the image's grid is given to it."""

    name = "edgellm_flash"  # under a name with "flash", a tower does not split its patches by `cu_seqlens` itself

    def __init__(
        self,
        model: Any,
        settings: Mapping[str, Any],
        grid: Tensor,
        positions: Tensor,
        count: Tensor,
        taps: Sequence[Tensor],
        windows: Sequence[Any],
    ) -> None:
        """`edgellm.frontend.families.vision.tower.PatchTower` explains the tensors."""
        super().__init__(model)
        self.settings, self.count, self.taps, self.windows = settings, count, taps, windows
        self.grid, self.positions, self.in_order = grid, positions.flatten(0, 1), torch.arange(positions.shape[0])
        self.keys = torch.minimum(torch.arange(settings["max_tokens"] * positions.shape[1]).int(), count - 1)
        self.whole = torch.arange(2, dtype=torch.int32) * self.positions.shape[0]
        self.by_window = unusable(count, (2,), "a tower that computes with the lengths of its windows")
        self.table_side = self.window_side = 0  # as the tower asks for them
        self.mixes_frames = False  # whether it would treat a video's frames other than as images

    @contextmanager
    def installed(self) -> Iterator[None]:
        functions: dict[str, compat.Hook] = {
            "get_vision_position_ids": self._positions,
            "get_vision_cu_seqlens": self._lengths,
            "get_vision_attention_seqlens": lambda *args, **kwargs: (self._lengths(*args, **kwargs), 0),
            "get_vision_window_index": self._window_index,
            "get_vision_interpolation_indices_and_weights": self._interpolation,
        }
        with ExitStack() as stack:
            for name, hook in functions.items():
                stack.enter_context(compat.patch_functions(self.files, {name: hook}))
            for rotary in self.model.modules() if self.settings["layout"] == "pixels" else ():
                if hasattr(rotary, "inv_freq"):
                    stack.enter_context(rotary.register_forward_pre_hook(self._true_positions))
            with super().installed():
                yield

    def mask(self, **_: Any) -> None:
        raise UnsupportedError("an attention mask between patches")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, rest: dict[str, Any]) -> Any:
        """The kernel takes a fixed number of keys, and reads only the first of them. Each window is a sequence."""
        lengths = rest.pop("cu_seq_lens_q", None)
        check_arguments({name: value for name, value in rest.items() if name not in _LENGTHS})
        known = lengths is self.whole or lengths is self.by_window or self.settings["layout"] == "pixels"
        if mask is not None or not known or q.shape[0] != 1:
            raise UnsupportedError("attention between patches that is neither full nor in windows")
        k, v = (x[0].transpose(0, 1) for x in (k, v))
        if lengths is not self.by_window:
            k, v = (_rows(x, self.keys[None]).transpose(1, 2) for x in (k, v))
            return ops.full_attention(q, k, v, self.count, scale=scale)
        members, lengths, slots = self.windows  # only q, k and v are gathered, so no GEMM pays for empty slots
        k, v = (_rows(x, members).transpose(1, 2) for x in (k, v))
        mixed = ops.full_attention(_rows(q[0], members), k, v, lengths, scale=scale)
        return _rows(mixed.flatten(0, 1), slots.flatten())[None]

    def replace(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Tokens that stay in order need no sort and no gather."""
        if function is torch.argsort and args[0] is self.in_order:
            return self.in_order
        if function is Tensor.__getitem__ and isinstance(args[1], tuple) and args[1][0] is self.in_order:
            return args[0][(slice(None), *args[1][1:])]
        if function in (torch.tensor, torch.as_tensor) and isinstance(args[0], list):
            sizes = [list(each) if isinstance(each, torch.Size) else each for each in args[0]]
            if any(isinstance(size, torch.SymInt) for size in compat.tree_leaves(sizes)):
                shape = (len(sizes), len(sizes[0])) if isinstance(sizes[0], list) else (len(sizes),)
                return unusable(self.count, shape, "a tower that computes with an image's size")
        return super().replace(function, args, kwargs)

    def _lengths(self, *_: Any, merge_temporal: bool = False, **__: Any) -> Tensor:
        self.mixes_frames |= merge_temporal
        return self.whole

    def _positions(self, grid: Tensor, spatial_merge_size: Any, include_temporal: bool = False, **_: Any) -> Tensor:
        self._require_blocks(grid, spatial_merge_size)
        self.mixes_frames |= include_temporal
        return functional.pad(self.positions, (1, 0)) if include_temporal else self.positions

    def _true_positions(self, rotary: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        if args[1].shape[1:] != (2,):
            raise compat.ContractError(f"{type(rotary).__name__} does not take the row and column of each patch")
        return args[0], self.positions

    def _window_index(
        self, grid: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any
    ) -> tuple[Tensor, Tensor]:
        self._require_blocks(grid, spatial_merge_size)
        self.window_side = window_size // spatial_merge_size // patch_size
        if not self.windows or self.window_side != self.settings["window_side"]:
            raise UnsupportedError("windows of another size than its config's window_size")
        return self.in_order, self.by_window

    def _interpolation(self, grid: Tensor, num_grid_per_side: int, **how: Any) -> tuple[Tensor, ...]:
        self._require_blocks(grid, how.get("spatial_merge_size", 1))
        if how.get("mode", "bilinear") != "bilinear" or not how.get("align_corners"):
            raise UnsupportedError("a table of positions that is not blended bilinearly between its corners")
        self.table_side = num_grid_per_side
        return tuple(each.flatten(0, 1) for each in self.taps)

    def _require_blocks(self, grid: Tensor, merge: Any) -> None:
        if grid is not self.grid or not isinstance(merge, int) or merge != self.settings["merge_size"]:
            raise UnsupportedError("patches that are not ordered by the token that they become")


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, without its care for negative indices."""
    return x.index_select(0, index.flatten()).view(*index.shape, *x.shape[1:])
