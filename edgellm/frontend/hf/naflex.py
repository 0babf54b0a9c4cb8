"""Before transformers 5.27, a NaFlex tower reads its grid's shape as Python numbers, which a trace does not have.

For those releases, these two functions give the same rows with no size that depends on data.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgellm.frontend.hf import compat
from edgellm.frontend.hf.vision_step import feature_owner


@contextmanager
def traceable_grids(model: Any) -> Iterator[None]:
    owner = feature_owner(model)
    tables = [module for module in owner.modules() if hasattr(module, "resize_positional_embeddings")]
    projector = getattr(owner, "multi_modal_projector", None)
    with ExitStack() as stack:
        if tables and hasattr(projector, "pixel_unshuffle") and compat.release("transformers") < (5, 27):
            stack.enter_context(compat.patch(tables[0], "resize_positional_embeddings", _resized_table))
            stack.enter_context(compat.patch(owner, "get_image_features", partial(_features, owner)))
        yield


def _resized_table(table: Tensor, spatial_shapes: Tensor, max_length: int) -> Tensor:
    """table[side, side, width] at each patch of one grid, by bilinear interpolation with antialiasing."""
    (rows, columns), side = spatial_shapes[0], len(table)
    patch = torch.minimum(torch.arange(max_length), rows * columns - 1)[:, None]

    def shares(place: Tensor, count: Tensor) -> Tensor:
        step = side / count.float()
        tent = (1 - ((place + 0.5) * step - 0.5 - torch.arange(side)).abs() / step.clamp(min=1)).clamp(min=0)
        return tent / tent.sum(1, keepdim=True)

    both = shares(patch // columns, rows)[:, :, None] * shares(patch % columns, columns)[:, None]
    return (both.flatten(1) @ table.flatten(0, 1).float()).to(table.dtype)[None]


def _features(owner: Any, pixel_values: Tensor, spatial_shapes: Tensor, pixel_attention_mask: Tensor, **_: Any) -> Any:
    """The projector gets the patches of each token as an image of their own."""
    given = {"spatial_shapes": spatial_shapes, "pixel_attention_mask": pixel_attention_mask}
    outputs = owner.vision_tower(pixel_values=pixel_values, **given, return_dict=True)
    (patches,), factor = outputs.last_hidden_state, owner.multi_modal_projector.factor
    (rows, columns), inner = spatial_shapes[0] // factor, torch.arange(factor)
    tokens = torch.arange(len(patches) // factor**2)
    token = torch.minimum(tokens, rows * columns - 1)[:, None, None]
    index = ((token // columns * factor + inner[:, None]) * columns + token % columns) * factor + inner
    outputs.pooler_output = [owner.multi_modal_projector(patches[index]).flatten(1)[tokens < rows * columns]]
    return outputs
