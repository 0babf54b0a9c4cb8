"""Reads a checkpoint's tensors one at a time under the model's own names."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from edgellm.errors import CheckpointError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.adapter import Adapter
from edgellm.frontend.checkpoint.files import weight_files
from edgellm.frontend.checkpoint.formats import FLOATS, Layer, find_layers
from edgellm.frontend.checkpoint.scheme import Scheme, refuse
from edgellm.frontend.checkpoint.tensor_files import Stored, open_tensors
from edgellm.frontend.hf import compat

CALIBRATION = r"\.(input|input_global|output|[qkv]|kv|prob)_(scale|zero_point)$|\.(qzeros|g_idx)$"
Entries = Sequence[tuple[str, str]]  # stored keys, each with its converter's pattern
_loading = partial(compat.internal, "core_model_loading")


class Checkpoint:
    """Weights files, seen through transformers' conversion mapping. Opening one reads only headers."""

    def __init__(
        self,
        folder: Path,
        model: Any,
        scheme: Scheme | None = None,
        others: Sequence[Path] = (),
        adapter: Adapter | None = None,
        files: dict[str, Stored] | None = None,
    ) -> None:
        """`others` are more folders of weights. `files` stand in for weights that are in no folder yet."""
        self.folder, self.model = folder, model
        mapping = compat.internal("conversion_mapping", "get_model_conversion_mapping")(model)
        self._renamings = [entry for entry in mapping if isinstance(entry, _loading("WeightRenaming"))]
        self._converters = [entry for entry in mapping if isinstance(entry, _loading("WeightConverter"))]
        self._wanted = model.state_dict()
        if files is None:
            files = open_tensors(path for each in (folder, *others) for path in weight_files(each))
        self.files = files
        if adapter:
            if scheme and scheme.method:
                raise UnsupportedError(
                    f"The adapter's base, {folder}, is quantized, and a merge would change its codes. Name the float "
                    f"checkpoint as base_model_name_or_path in {adapter.path}, and round the result with quantize."
                )
            self.files = adapter.merged(self.files, model, lambda key: self._rename(key, [])[0])
        self.headers = {key: stored.header for key, stored in self.files.items()}
        # A low-bit matrix is seen as the one float tensor that it means.
        self.layers = find_layers(self.headers, self.read, scheme or Scheme())
        self.stored = {key: each.shape for key, each in (self.headers | self.layers).items()}
        self.keys: dict[str, list[tuple[str, str]]] = {}  # first name made -> (stored key, converter's pattern)
        self.converters = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}
        for key in sorted(self.stored, key=_loading("dot_natural_key")):
            name, pattern = self._rename(key, self._converters)
            if name in self._wanted:
                self.keys.setdefault(name, []).append((key, pattern))
        self.origins: dict[str, str] = {}  # name -> first name made with it
        self.shapes: dict[str, tuple[int, ...]] = {}
        for first in self.keys:
            for name, tensor in self._convert(first, self.keys[first], self._hollow).items():
                self.origins[name], self.shapes[name] = first, tuple(tensor.shape)

    def tensor(self, name: str) -> torch.Tensor:
        """Mapped from its file, not copied, unless the model's layout differs from the stored one."""
        first = self.origins[name]
        return self._convert(first, self.keys[first], self._dense)[name]

    def pieces(self, name: str, part: str = "") -> Iterator[torch.Tensor]:
        """The tensor along its first axis, or one part of it if it has `low_bit_layers`."""
        read = (lambda key: self.layers[key].part(part)) if part else self._dense
        for entries in self._piecewise(name):
            yield self._convert(self.origins[name], entries, read)[name]

    def is_low_bit(self, name: str) -> bool:
        return any(key in self.layers for key, _ in self._entries(name))

    def low_bit_layers(self, name: str) -> list[list[Layer]]:
        """Those of each of the tensor's pieces, if it is made only of their whole rows. `name` is as in the IR."""
        name, _, recipe = name.partition("#")
        entries = self._entries(name)
        if not entries or any(key not in self.layers for key, _ in entries):
            return []
        if (first := self.layers[entries[0][0]]).transposed or recipe:
            return [[first]] if first.transposed and recipe == "permute" and not entries[0][1] else []
        try:
            column = self._convert(self.origins[name], entries, lambda key: self._hollow(key)[:, :1])[name]
        except CheckpointError:
            return []
        whole = column.shape == (*self.shapes[name][:-1], 1)
        return [[self.layers[key] for key, _ in each] for each in self._piecewise(name)] if whole else []

    def require_floats(self, name: str) -> None:
        """Codes must never be taken for the weights themselves."""
        for key, _ in self._entries(name):
            if key not in self.layers and (header := self.headers[key]).dtype not in FLOATS:
                refuse(f"{header.dtype} {list(header.shape)} in {key}")

    def stored_path(self, module: str) -> str:
        """What the checkpoint calls a module whose children have weights."""
        for name in (name for name in self.origins if name.startswith(f"{module}.")):
            if (key := self._entries(name)[0][0]).endswith(end := name.removeprefix(module)):
                return key.removesuffix(end)
        return ""

    def unused(self, names: Iterable[str]) -> list[str]:
        """The stored tensors that none of `names` is made from."""
        used = {key for name in names for key, _ in self._entries(name)}
        return sorted(
            self.files.keys() - used - {key for name in used & self.layers.keys() for key in self.layers[name].keys}
        )

    def strays(self, ignored: list[str]) -> list[str]:
        """The stored tensors that the model has no place for, but for those that match an `ignored` pattern."""
        expected = "|".join([*ignored, r"rotary_emb\.inv_freq", CALIBRATION])
        return [key for key in self.unused(self.origins) if not re.search(expected, key)]

    def _rename(self, key: str, converters: list[Any]) -> tuple[str, str]:
        rename = _loading("rename_source_key")
        name, pattern = rename(key, self._renamings, converters, self.model.base_model_prefix, self._wanted)
        return (key, "") if name not in self._wanted and key in self._wanted else (name, pattern or "")

    def _convert(self, first: str, entries: Entries, read: Callable[[str], Any]) -> dict[str, torch.Tensor]:
        key, pattern = entries[0]
        if not pattern:
            return {first: read(key)}
        converter = copy.deepcopy(self.converters[pattern])
        for key, pattern in entries:
            converter.add_tensor(first, key, pattern, partial(read, key))
        try:
            made = converter.convert(first, model=self.model, config=self.model.config)
        except Exception as error:
            raise CheckpointError(
                f"The tensors in {self.folder} do not make up {first} ({first_line(error)}). Download it again."
            ) from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    def _hollow(self, key: str) -> torch.Tensor:
        return torch.empty(self.stored[key], device="meta")

    def _dense(self, key: str) -> torch.Tensor:
        return self.layers[key].dense() if key in self.layers else self.read(key)

    def _entries(self, name: str) -> Entries:
        return self.keys[self.origins[name]] if name in self.origins else []

    def _piecewise(self, name: str) -> list[Entries]:
        """Experts that are stored one by one are converted one by one."""
        entries, shape = self._entries(name), self.shapes[name]
        lists = [[entry for entry in entries if entry[1] == p] for p in dict.fromkeys(p for _, p in entries)]
        stacked = len(shape) == 3 and all(len(each) == shape[0] for each in lists)
        return list(zip(*lists, strict=True)) if stacked else [entries]

    def read(self, key: str) -> torch.Tensor:
        return self.files[key].read()
