"""Parts a model's `forward` at its call of `get_image_features`: the tower is before, and the decoder's step after.

The step runs the model's own code that merges an image's rows. That code expects them packed, and gets a row for every
token, so each of its selections by a mask becomes a `where`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.modeling_outputs import BaseModelOutputWithPooling

from edgellm.errors import UnsupportedError
from edgellm.frontend.custom_ops import ops
from edgellm.frontend.hf import compat
from edgellm.ir import Graph, Value
from edgellm.ir.match import scalar
from edgellm.ir.ops import ELEMENTWISE

_BY_ROW = (*ELEMENTWISE, "reshape", "expand", "slice", "linear")


class _StopForwardError(Exception):
    """Ends a forward pass that has computed its image's features."""


def feature_owner(model: Any) -> Any:
    """The module whose `get_image_features` the forward pass calls."""
    if not (owners := [each for each in (model.base_model, model) if hasattr(each, "get_image_features")]):
        raise UnsupportedError("no get_image_features")
    return owners[0]


def image_features(model: Any, arrays: Mapping[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """A row for each token of the images in a processor's `arrays`, and how the model holds those rows.

    Features that are added after the decoder's first layers (DeepStack) lie beside them, in the same rows.
    """
    owner, results = feature_owner(model), []
    stock = owner.get_image_features

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        results.append(stock(*args, **kwargs))
        raise _StopForwardError

    with compat.patch(owner, "get_image_features", stop), suppress(_StopForwardError):
        # Not as a call of the module, which a trace would expect to return.
        owner.forward(input_ids=torch.zeros(1, 2, dtype=torch.int64), use_cache=False, **arrays)
    if not results or (pooled := getattr(results[0], "pooler_output", None)) is None:
        raise UnsupportedError("a forward pass that takes no pooler_output from get_image_features")
    parts = [pooled, *(getattr(results[0], "deepstack_features", None) or ())]
    pieces = [[part] if isinstance(part, Tensor) else list(part) for part in parts]
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1 for own in pieces for x in own):
        raise UnsupportedError("image features that are not rows of floats")
    rows = [torch.cat([x.flatten(0, -2) for x in own]) for own in pieces]
    forms = [[not isinstance(p, Tensor), own[0].ndim, own[0].shape[-1]] for p, own in zip(parts, pieces, strict=True)]
    return torch.cat(rows, 1).to(model.get_input_embeddings().weight.dtype), {"parts": forms}


def unusable(like: Tensor, shape: Sequence[int], cause: str) -> Tensor:
    """A tensor that a model may pass around. If any result depends on it, the translation refuses that."""
    stand_in: Tensor = ops.refuse(like.new_zeros(shape), None, fill=0, cause=cause)
    return stand_in


class Selecting(TorchFunctionMode):
    """`x[mask]` gives every row, and `x[mask] = rows` takes every row, so that no size depends on the mask."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = self.replace(function, args, kwargs or {})
        return function(*args, **kwargs or {}) if replaced is None else replaced

    def replace(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """None leaves the call as it is."""
        if function not in (Tensor.__getitem__, Tensor.__setitem__):
            return None
        x, (mask, *rest) = args[0], args[1] if isinstance(args[1], tuple) and args[1] else [args[1]]
        whole = all(isinstance(index, slice) and index == slice(None) for index in rest)
        if not (isinstance(mask, Tensor) and mask.dtype is torch.bool and mask.ndim and whole):
            return None
        mask = mask.expand(x.shape[: mask.ndim])
        if function is Tensor.__getitem__:
            self.selected(x, mask)
            return x.flatten(0, mask.ndim - 1)
        if not isinstance(args[2], Tensor) or args[2].ndim != x.ndim - mask.ndim + 1:
            return None
        return x.copy_(torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], args[2].reshape(x.shape), x))

    def selected(self, x: Tensor, mask: Tensor) -> None:
        """Hears of each `x[mask]`."""


class Merging(Selecting):
    def __init__(self, early: Tensor) -> None:
        super().__init__()
        self.early = early[..., None]

    def merge(self, embeddings: Tensor, mask: Tensor, rows: Tensor) -> Tensor:
        return torch.where(mask & self.early, rows.reshape(embeddings.shape).to(embeddings.dtype), embeddings)

    def replace(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if function in (Tensor.masked_scatter, torch.masked_scatter):
            return self.merge(*args)
        return super().replace(function, args, kwargs)


def image_examples(model: Any, settings: Mapping[str, Any], tokens: Tensor) -> dict[str, Tensor]:
    """The step's `image` argument, for tokens[B, S]. `edgellm.tasks.tower` explains its parts."""
    width, dtype = sum(part[2] for part in settings["features"]["parts"]), model.get_input_embeddings().weight.dtype
    shapes: dict[str, Any] = {"end": tokens.shape[:1], **dict.fromkeys(settings["by_token"], tokens.shape)}
    shapes |= {"shift": (*tokens.shape, 3), "text_shift": tokens.shape[:1]} if settings["multimodal_rope"] else {}
    integers = {name: torch.zeros(shape, dtype=torch.int32) for name, shape in shapes.items()}
    return {"rows": torch.zeros(*tokens.shape, width, dtype=dtype), **integers}


@contextmanager
def merging(
    model: Any, settings: Mapping[str, Any], given: Mapping[str, Tensor], early: Tensor, image: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Yields the model's arguments. `given` are those for text, and early[B, S] are the tokens before `image_end`."""
    arguments, mode, ids = dict(given), Merging(early), given["input_ids"]
    for name, rank in settings["arrays"].items():
        arguments[name] = unusable(image["rows"], (1,) * rank, f"a decoder that reads {name}")
    arguments |= {name: torch.where(early, image[name], 0).long() for name in settings["by_token"]}
    if settings["multimodal_rope"]:
        shift = torch.where(early[..., None], image["shift"], image["text_shift"][:, None, None])
        arguments["position_ids"] = (given["position_ids"][..., None] + shift).permute(2, 0, 1)
    forms = settings["features"]["parts"]
    rows = torch.where(early[..., None], image["rows"], 0) if len(forms) > 1 else image["rows"]
    parts = []
    for part, (listed, rank, _) in zip(rows.split([form[2] for form in forms], -1), forms, strict=True):
        part = part.flatten(0, 1)[(None,) * (rank - 2)]
        parts.append([part] if listed else part)
    features = BaseModelOutputWithPooling(pooler_output=parts[0])
    features.deepstack_features = parts[1:]

    def by_index(input_ids: Tensor, inputs_embeds: Tensor, image_hidden_states: Tensor) -> Tensor:
        return mode.merge(inputs_embeds, (ids == settings["image_token"])[..., None], image_hidden_states)

    with ExitStack() as stack:
        stack.enter_context(
            compat.patch(owner := feature_owner(model), "get_image_features", lambda *_, **__: features)
        )
        stack.enter_context(compat.without_checks({sys.modules[type(each).__module__] for each in model.modules()}))
        if hasattr(owner, "inputs_merger"):
            stack.enter_context(compat.patch(owner, "inputs_merger", by_index))
        with mode:
            yield arguments


def check_merge(decoder: Graph) -> list[Value]:
    """Until they are merged, an image's rows must stay with their tokens. Returns the masks that choose those."""
    rows, masks = {value for value in decoder.inputs if value.name == "image_rows"}, []
    for node in (node for node in decoder.nodes if rows.intersection(node.inputs)):
        if node.op == "where" and scalar(node[2]) is None:
            masks.append(node[0])
        elif node.op in _BY_ROW and (node.op != "slice" or node.attrs["axis"] == node.output.rank - 1):
            rows.update(node.outputs)
        else:
            raise UnsupportedError(f"its own way to merge an image's rows in {node.place}")
    if not masks:
        raise UnsupportedError("a forward pass that does not merge an image's rows at its tokens")
    return masks
