"""Lays a LoRA adapter out as a compiled model's tables hold it. With safetensors, this needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from edgellm.errors import CheckpointError, UnsupportedError
from edgellm.frontend.checkpoint import files
from edgellm.frontend.checkpoint.lora import LoraFolder
from edgellm.ir import Value
from edgellm.passes.adapters import Projection

Array = NDArray[Any]
_COMPILE_IT = "To merge it into a model of its own, compile the adapter's folder."
_FLOATS = (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)


class LoraFactors(LoraFolder):
    """An adapter that is nothing but an A and a B for each of some modules."""

    def __init__(self, source: str) -> None:
        if not ((folder := files.locate(source)) / files.ADAPTER_CONFIG).exists():
            inside = max(folder.glob(f"*/{files.ADAPTER_CONFIG}"), default=None)
            way_out = f"Did you mean {inside.parent}?" if inside else "Give a folder that PEFT's save_pretrained wrote."
            raise CheckpointError(f"{source} has no {files.ADAPTER_CONFIG}. {way_out}")
        super().__init__(source, folder)
        if self.settings.get("use_dora"):
            raise UnsupportedError(f"{self.path} sets use_dora, and DoRA cannot be loaded at run time. {_COMPILE_IT}")
        whole, self.factors = self.sort({key: x for path in self.weight_files() for key, x in _read(path).items()})
        if whole:
            raise UnsupportedError(
                f"The adapter in {folder} replaces {min(whole)}, as modules_to_save, a trained bias or saved "
                f"embeddings do. Only lora_A and lora_B can be loaded at run time. {_COMPILE_IT}"
            )

    @property
    def largest_rank(self) -> int:
        return max(map(self.rank, self.factors))

    def tables(self, projections: Mapping[str, Projection], max_rank: int) -> dict[str, Array]:
        """Its entry in each table that it has a part in. B takes in the scale."""
        places = {_unwrapped(path): place for path, place in projections.items()}
        # PEFT's target_modules also catch a vision tower's, whose B stays zero if it is trained on text.
        idle = {m for m, own in self.factors.items() if _unwrapped(m) not in places and not np.any(own.get("B", 1))}
        tables: dict[str, Array] = {}

        def entry(table: Value) -> Array:
            if table.name not in tables:
                tables[table.name] = np.zeros(table.type.concrete()[1:], table.dtype.numpy)
            return tables[table.name]

        for module in sorted(self.factors.keys() - idle or idle):
            if (place := places.get(_unwrapped(module))) is None:
                raise UnsupportedError(
                    f"The adapter in {self.folder} changes {module}, which is none of this model's projections. Was it "
                    "trained on this base model? Embeddings, the output head, routers, experts and a vision tower "
                    f"take no adapter at run time. {_COMPILE_IT}"
                )
            own, rank, outputs = self.factors[module], self.rank(module), place.outputs.stop - place.outputs.start
            self.check(module, {part: x.shape for part, x in own.items()}, outputs, [place.a.dim(2)])
            if rank > max_rank:
                raise UnsupportedError(
                    f"The adapter in {self.folder} has rank {rank} in {module}, and the model was compiled with "
                    f"lora_rank={max_rank}. Compile it with lora_rank={self.largest_rank}."
                )
            a, b = entry(place.a)[place.ranks][:rank], entry(place.b)[place.outputs, :rank]
            self._fill(a, f"{module}.lora_A", own["A"], 1)
            self._fill(b, f"{module}.lora_B", own["B"], self.scale(module))
        return tables

    def _fill(self, rows: Array, key: str, factor: Array, scale: float) -> None:
        """Rows with no adapter multiply an entry by zeros, so it must be finite."""
        if factor.dtype not in _FLOATS:
            raise UnsupportedError(f"{key} in {self.folder} holds {factor.dtype}. Save the adapter as floats.")
        with np.errstate(over="ignore", invalid="ignore"):
            rows[...] = factor.astype(np.float32).reshape(rows.shape) * np.float32(scale)
        if not np.isfinite(rows).all():
            raise CheckpointError(
                f"{key} in {self.folder} is not finite in {rows.dtype}. Its training may have diverged. If it only "
                'overflows float16, compile the model with dtype="bfloat16".'
            )


def _unwrapped(path: str) -> str:
    """transformers wraps the same text model differently by class and by release, and PEFT saves the path it saw."""
    return ".".join(step for step in path.split(".") if step not in ("model", "language_model"))


def _read(path: Path) -> dict[str, Array]:
    if path.suffix != ".safetensors":
        if find_spec("torch") is None:
            raise UnsupportedError(f"{path} is a pickle, which only torch reads. Save the adapter as safetensors.")
        from edgellm.frontend.checkpoint.tensor_files import open_tensors
        from edgellm.runtime.cpu import to_numpy

        return {key: to_numpy(stored.read()) for key, stored in open_tensors([path]).items()}
    try:
        with safe_open(path, "np") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not iterable)
    except Exception as error:  # the library's own kind, an OSError, or numpy's for a type that it lacks
        raise files.unreadable(path, error, "It may be missing or cut off; download it again.") from error
