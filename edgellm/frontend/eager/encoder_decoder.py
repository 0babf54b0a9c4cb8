"""Runs an original encoder-decoder model in eager PyTorch, for comparison."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray

from edgellm.errors import CheckpointError, first_line
from edgellm.frontend.eager.decoder import load_original
from edgellm.frontend.hf import compat
from edgellm.frontend.hf.skeleton import auto_class


def run_eager_pair(
    name: str, dtype: str, source: NDArray[Any], tokens: list[int], trust_remote_code: bool
) -> dict[str, NDArray[Any]]:
    """Each layer's keys under the name of their state, the encoder's first; and the "logits"."""
    try:
        model = load_original(name, dtype, trust_remote_code, auto_class)
        with torch.no_grad():
            given = torch.from_numpy(source)[None].to(torch.long if source.ndim == 1 else model.dtype)
            result = model(given, decoder_input_ids=torch.tensor([tokens]), use_cache=True)
            cache = compat.returned_cache(result)
            parts = {"cross_keys": cache.cross_attention_cache, "keys": cache.self_attention_cache}
    except Exception as error:
        raise CheckpointError(
            f"Cannot run the original model from {name!r} ({first_line(error)}). Say where it is with --model."
        ) from error
    keys = {f"{n}.{kind}": layer.keys for kind, part in parts.items() for n, layer in enumerate(part.layers)}
    tensors = keys | {"logits": result.logits}
    return {key: tensor[0].float().numpy() for key, tensor in tensors.items() if tensor is not None}
