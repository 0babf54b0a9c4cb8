"""The PyTorch model that a low-bit bundle is held to, and the faults that a checkpoint's scales can have."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from edgellm.base.options import Options
from edgellm.frontend.hf import skeleton
from edgellm.frontend.quantized.rounding import packing_for, rounded
from edgellm.frontend.source import Source
from edgellm.ir import DType
from edgellm.ir.packing import span
from edgellm.ops.dequantize import dense
from edgellm.ops.low_bit import nearest

PLAUSIBLE = (1e-6, 1e4)  # of a trained matrix's largest weight
Parts = Callable[[int], Sequence[Tensor | None]]  # of a matrix, given the length of its first axis


@dataclass(frozen=True)
class Rounding:
    """What a bundle rounds, to be done to an eager model."""

    weights: Mapping[str, str]  # the format of each matrix, by its name in the IR
    dtype: DType
    inputs: Mapping[str, str] = field(default_factory=dict)  # the same, for the matrices whose input is rounded
    caches: Mapping[str, float] = field(default_factory=dict)  # the factor of each, by its name in the IR
    groups: Mapping[str, int] = field(default_factory=dict)  # the group size of each of `weights`, if not the default
    tables: Collection[str] = ()  # those that are looked up in low bits
    calibrated: Mapping[str, Parts] = field(default_factory=dict)  # for those that were not rounded to the nearest

    def apply(self, model: Any) -> Any:
        """Returns the cache to run the model with, if it needs one."""
        tensors, head = skeleton.tensors_of(model), model.get_output_embeddings()
        for name in dict.fromkeys([*self.weights, *self.inputs]):
            path, _, transposed = name.partition("#")
            if (weight := tensors.get(path)) is None:  # the MTP head's
                continue
            owner, _, leaf = path.rpartition(".")
            module = head if weight is head.weight else model.get_submodule(owner)
            if name in self.weights:
                rows = self._rounded(name, weight.detach().mT if transposed else weight.detach()).to(weight.dtype)
                if name in self.tables:
                    weight.data = rows
                else:  # a tied embedding stays as it is
                    setattr(module, leaf, nn.Parameter(rows.mT.contiguous() if transposed else rows))
            if name in self.inputs and weight.ndim == 2:
                module.register_forward_pre_hook(partial(_round_input, self.inputs[name]))
        return self._cache(model) if self.caches else None

    def _rounded(self, name: str, rows: Tensor) -> Tensor:
        packing = packing_for(self.weights[name], rows.shape[-1], self.dtype, self.groups.get(name))
        stored = self.calibrated.get(name)
        return dense(stored(len(rows)), packing, rows.shape[-1]) if stored else rounded(rows, packing)

    def _cache(self, model: Any) -> Any:
        layers = {name: next(int(step) for step in name.split(".") if step.isdigit()) for name in self.caches}
        factors = {(layers[name], name[-1]): factor for name, factor in self.caches.items()}
        cache = DynamicCache(config=model.config)
        original = cache.update

        def update(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
            pairs = ((keys, factors[layer, "k"]), (values, factors[layer, "v"]))
            return original(
                *((nearest(x / unit, "fp8") * unit).to(x.dtype) for x, unit in pairs), layer, *args, **kwargs
            )

        cache.update = update
        return cache


def _round_input(format: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
    x = arguments[0].float()
    unit = x.abs().amax(-1, keepdim=True).clamp_min(1e-20) / span(format)
    return (nearest(x / unit, format) * unit).to(arguments[0].dtype)


def dequantized_model(name: str, dtype: str, trust_remote_code: bool, vision: bool = False) -> Any:
    """With float weights as the compiler reads them, which also merges an adapter."""
    source = _opened(name, dtype, trust_remote_code, vision)
    tensors = skeleton.tensors_of(source.model)
    saved = {name: tensors[name] for name in source.model.state_dict()}
    source.bind(saved)
    for name, tensor in saved.items():
        values = source.tensor(name).to(tensor.dtype)
        skeleton.assign(source.model, name, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values)
    return source.model


def scale_fault(name: str, trust_remote_code: bool) -> str:
    """What is wrong with the first low-bit matrix that no training could have given; empty if there is none."""
    checkpoint = _opened(name, "float32", trust_remote_code).checkpoint
    for layer in checkpoint.layers.values() if checkpoint else ():
        largest = layer.dense().abs().max().item()
        if not torch.tensor(largest).isfinite():
            return f"{layer.name} has scales or codes that are not finite"
        if largest > PLAUSIBLE[1] or (largest < PLAUSIBLE[0] and not layer.is_blank):
            return f"{layer.name} has absurd scales, which make its largest weight {largest:.3g}"
    return ""


def _opened(name: str, dtype: str, trust_remote_code: bool, vision: bool = False) -> Source:
    source = Source(name, Options(dtype, trust_remote_code=trust_remote_code, vision=vision))
    source.open_weights(fetch=True)
    return source
