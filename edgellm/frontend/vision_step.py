"""One step of a decoder whose prompt may hold images."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def image_examples(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    """The step's further inputs, for tokens[B, S]. `edgellm.merging` explains them."""
    table = model.get_input_embeddings().weight
    return {
        "image_rows": torch.zeros(*tokens.shape, table.shape[1], dtype=table.dtype),
        "image_shift": torch.zeros(*tokens.shape, 3, dtype=torch.int32),
        "image_end": torch.zeros(len(tokens), dtype=torch.int32),
        "text_shift": torch.zeros(len(tokens), dtype=torch.int32),
    }


def merged_arguments(
    model: Any,
    tokens: Tensor,
    places: Tensor,
    image_rows: Tensor,
    image_shift: Tensor,
    image_end: Tensor,
    text_shift: Tensor,
) -> dict[str, Any]:
    """What the stock model takes in place of `input_ids` and `position_ids`, for tokens[B, S] at places[B, S]."""
    early = (places < image_end[:, None])[..., None]
    pictured = early & (tokens == model.config.image_token_id)[..., None]
    shift = torch.where(early, image_shift, text_shift[:, None, None])
    return {
        "input_ids": None,
        "inputs_embeds": torch.where(pictured, image_rows, model.get_input_embeddings()(tokens.long())),
        "position_ids": (places[..., None] + shift).permute(2, 0, 1),
    }
