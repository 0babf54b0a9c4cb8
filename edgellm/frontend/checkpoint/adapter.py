"""A PEFT LoRA adapter, merged into its base model's tensors as each is read.

A matrix W becomes W + scale * B A, in float32. DoRA then gives each output's row a stored length.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from edgellm.errors import CheckpointError
from edgellm.frontend.checkpoint import files
from edgellm.frontend.checkpoint.formats import Header
from edgellm.frontend.checkpoint.lora import MERGE_IT, LoraFolder
from edgellm.frontend.checkpoint.tensor_files import Stored, open_tensors

log = logging.getLogger("edgellm")


def find_base(model: str) -> tuple[str, Path, Adapter | None]:
    """The name and folder of the checkpoint that has the config, and the adapter if `model` is one."""
    folder = files.locate(model)
    if not (folder / files.ADAPTER_CONFIG).exists():
        files.require_config(model, folder)
        return model, folder, None
    adapter = Adapter(model, folder)
    if (folder / files.CONFIG).exists() and any(any(folder.glob(f"{name}*")) for name in files.WEIGHTS):
        message = "%s holds both a model and an adapter, which is merged in. If it was already, delete %s."
        log.warning(message, model, files.ADAPTER_CONFIG)
        return model, folder, adapter
    base = str(adapter.settings.get("base_model_name_or_path") or "")
    try:
        files.require_config(base, folder := files.locate(base))
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot find the base of the adapter {model}. {error} It is base_model_name_or_path in {adapter.path}."
        ) from error
    if (revision := adapter.settings.get("revision")) not in (None, "main") and not files.is_local(base):
        log.warning("%s names the revision %r of %s, and is merged into its main one.", adapter.path, revision, base)
    return base, folder, adapter


class Adapter(LoraFolder):
    def merged(self, base: Mapping[str, Stored], model: Any, own_name: Callable[[str], str]) -> dict[str, Stored]:
        """`own_name` gives what `model` calls a key, since the adapter and its base may each use older names."""
        whole, factors = self.sort(open_tensors(self.weight_files()))
        tensors, keys = dict(base), {own_name(key): key for key in base}
        changed = {own_name(key) for key in [*whole, *(f"{module}.weight" for module in factors)]}
        for names in _tied(model):  # an adapter changes one use of a tied tensor, not the others
            if changed.intersection(names) and (stored_as := next((keys[n] for n in names if n in keys), None)):
                tensors |= {keys.setdefault(name, name): base[stored_as] for name in names if name not in keys}

        def place(key: str) -> str:
            if own_name(key) not in keys:
                raise CheckpointError(
                    f"The adapter in {self.folder} changes {key}, which its base does not store. Check "
                    f"base_model_name_or_path. If that is right: {MERGE_IT}"
                )
            return keys[own_name(key)]

        tensors |= {place(key): stored for key, stored in whole.items()}
        modules = dict(model.named_modules(remove_duplicate=False))
        for module, own in factors.items():
            key, layer = place(f"{module}.weight"), modules.get(own_name(f"{module}.weight").removesuffix(".weight"))
            tensors[key] = self._sum(module, tensors[key], own, isinstance(layer, Conv1D | torch.nn.Embedding))
        return tensors

    def _sum(self, module: str, weight: Stored, factors: Mapping[str, Stored], transposed: bool) -> Stored:
        shape = weight.header.shape
        outputs, *inputs = shape[::-1] if transposed else shape
        parts = self.check(module, {part: stored.header.shape for part, stored in factors.items()}, outputs, inputs)
        merge = partial(_merge, weight, [factors[part] for part in parts], self.scale(module), transposed)
        return Stored(Header("F32", shape), merge)


def _merge(weight: Stored, factors: list[Stored], scale: float, transposed: bool) -> Tensor:
    base, (a, b, *lengths) = weight.read(), (factor.read().float() for factor in factors)
    base = base.T if transposed else base
    rows = torch.addmm(base.flatten(1).float(), b.flatten(1), a.flatten(1), alpha=scale)
    for length in lengths:
        rows *= length.reshape(-1, 1) / rows.norm(dim=1, keepdim=True)
    return rows.T.contiguous() if transposed else rows.reshape(base.shape)


def _tied(model: Any) -> list[list[str]]:
    groups = defaultdict(list)
    for name, source in model.all_tied_weights_keys.items():
        groups[source].append(name)
    return [[source, *names] for source, names in groups.items()]
