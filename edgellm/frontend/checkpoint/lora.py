"""A LoRA adapter's folder as PEFT writes it: its settings, and its factors by module. This needs no torch."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from edgellm.errors import CheckpointError, UnsupportedError
from edgellm.frontend.checkpoint import files

T = TypeVar("T")
MERGE_IT = "Merge it with PEFT's merge_and_unload, and compile the result."
# These switch on a variant that is not W + scale * B A, or that is not a change to a layer's matrix.
_VARIANTS = r"use_(?!rslora|dora)\w+|layer_replication|target_parameters|alora_\w+|trainable_token_indices|lora_bias"
_VARIANTS += r"|(?!eva_|megatron_)\w+_config"
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others also change the base's weights
_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")


class LoraFolder:
    def __init__(self, name: str, folder: Path) -> None:
        """`name` is the hub id or the path that it was given by."""
        self.name, self.folder, self.path = name, folder, folder / files.ADAPTER_CONFIG
        settings = self.settings = files.read_json(self.path)
        odd = [key for key, value in settings.items() if value and re.fullmatch(_VARIANTS, key)]
        odd += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _PLAIN_STARTS)
        if str(settings.get("peft_type")).upper() != "LORA":
            odd = ["peft_type"]
        if odd:
            raise UnsupportedError(
                f"{self.path} sets {odd[0]} to {settings.get(odd[0])!r}, and only plain LoRA, rsLoRA and DoRA are "
                f"read. {MERGE_IT}"
            )

    def weight_files(self) -> list[Path]:
        files.fetch_weights(self.name, files.ADAPTER_WEIGHTS)
        return files.weight_files(self.folder, files.ADAPTER_WEIGHTS)

    def sort(self, tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, dict[str, T]]]:
        """The tensors that replace the base's, by key; and each module's factors, by "A", "B" or "magnitude_vector"."""
        whole, factors = {}, defaultdict[str, dict[str, T]](dict)
        for key, tensor in tensors.items():
            key = key.removeprefix("base_model.model.")
            if found := _FACTOR.fullmatch(key):
                factors[found[1]][found[2]] = tensor
            elif ".original_module." not in key:  # a module that was trained in full, or a bias
                whole[re.sub(r"\.(base_layer|modules_to_save)\.", ".", key)] = tensor
        if not whole and not factors:
            raise CheckpointError(f"The adapter in {self.folder} holds no tensors. Save it again.")
        return whole, factors

    def check(self, module: str, shapes: Mapping[str, Sequence[int]], outputs: int, inputs: Sequence[int]) -> list[str]:
        """That a module's factors, of these `shapes`, fit its matrix. Returns the names of those that count."""
        rank = self.rank(module)
        wanted = {"A": (rank, *inputs), "B": (outputs, rank)}
        wanted |= {"magnitude_vector": (outputs,)} if self.settings.get("use_dora") else {}
        for part, expected in wanted.items():
            if part not in shapes:
                raise CheckpointError(f"The adapter in {self.folder} lacks {module}.lora_{part}. Save it again.")
            if [n for n in shapes[part] if n != 1] != [n for n in expected if n != 1]:  # a convolution's have more axes
                raise CheckpointError(
                    f"{module}.lora_{part} in {self.folder} has shape {list(shapes[part])}, but r and the base imply "
                    f"{list(expected)}. Was it trained on this base model?"
                )
        return list(wanted)

    def rank(self, module: str) -> int:
        if (rank := self._setting(module, "rank_pattern", "r")) < 1 or rank != int(rank):
            raise CheckpointError(f"{self.path} gives {module} the r {rank!r}, which is no rank. Mend it.")
        return int(rank)

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._setting(module, "alpha_pattern", "lora_alpha")
        return float(alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))

    def _setting(self, module: str, patterns: str, usual: str) -> Any:
        """PEFT's default for both is 8."""
        try:
            own = (
                v for key, v in (self.settings.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            value = next(own, self.settings.get(usual, 8))
        except (re.error, AttributeError) as error:
            raise CheckpointError(f"Cannot use {patterns} in {self.path} ({error}). Mend it.") from error
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise CheckpointError(f"{self.path} gives {module} the {usual} {value!r}, which is not a number. Mend it.")
        return value
