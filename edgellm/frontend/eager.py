"""Runs the original model in eager PyTorch, for comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from edgellm.errors import CheckpointError, first_line
from edgellm.frontend.checkpoint import SMALL_FILES, WEIGHT_FILES, locate, tidied


def run_eager(
    source: str, dtype: str, tokens: list[int], layers: Sequence[str], trust_remote_code: bool
) -> dict[str, NDArray[Any]]:
    """The output of each of `layers`, and the "logits", with one row for each token."""
    results: dict[str, NDArray[Any]] = {}
    try:
        with tidied(locate(source, SMALL_FILES + WEIGHT_FILES)) as folder:
            model = AutoModelForCausalLM.from_pretrained(
                folder, dtype=getattr(torch, dtype), attn_implementation="eager", trust_remote_code=trust_remote_code
            )
        modules = {model.get_submodule(layer): layer for layer in layers}
    except Exception as error:
        raise CheckpointError(
            f"Cannot load the original model from {source!r} ({first_line(error)}). Say where it is with --model."
        ) from error

    def keep(module: torch.nn.Module, _: object, output: Any) -> None:
        results[modules[module]] = (output if isinstance(output, torch.Tensor) else output[0])[0].float().numpy().copy()

    for module in modules:
        module.register_forward_hook(keep)
    ids = torch.tensor([tokens])
    with torch.no_grad():
        results["logits"] = model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0].float().numpy()
    return results
