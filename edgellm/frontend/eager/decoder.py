"""Runs the original model in eager PyTorch, for comparison."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from transformers import AutoConfig

from edgellm.errors import CheckpointError, first_line
from edgellm.frontend.checkpoint.adapter import find_base
from edgellm.frontend.checkpoint.files import fetch_weights, tidied
from edgellm.frontend.checkpoint.scheme import read_scheme
from edgellm.frontend.hf import compat, skeleton
from edgellm.frontend.hf.vision_step import image_features
from edgellm.frontend.quantized.original import Rounding, dequantized_model


def load_original(
    name: str, dtype: str, trust_remote_code: bool, auto: Callable[[Any], Any], vision: bool = False
) -> Any:
    """`auto` picks a class for a config. An adapter or a quantized checkpoint is read as the compiler reads it."""
    _, path, adapter = find_base(name)
    if adapter or read_scheme(path).method:
        return dequantized_model(name, dtype, trust_remote_code, vision)
    fetch_weights(name)
    with tidied(path) as folder, skeleton.without_missing_towers():
        return auto(AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)).from_pretrained(
            folder, dtype=getattr(torch, dtype), attn_implementation="eager", trust_remote_code=trust_remote_code
        )


def run_eager(
    source: str,
    dtype: str,
    tokens: list[int],
    layers: Sequence[str],
    trust_remote_code: bool,
    rounding: Rounding | None = None,
    image: Mapping[str, NDArray[Any]] | None = None,
) -> dict[str, NDArray[Any]]:
    """The output of each of `layers`, and the "logits", with one row for each token. An `image` adds "tower"."""
    results: dict[str, NDArray[Any]] = {}
    with _loading(source):
        model = _decoder(source, dtype, layers, trust_remote_code, bool(image))
        modules = {model.get_submodule(layer): layer for layer in layers}
        cache = rounding.apply(model) if rounding else None

    def keep(module: torch.nn.Module, _: object, output: Any) -> None:
        results[modules[module]] = (output if isinstance(output, torch.Tensor) else output[0])[0].float().numpy().copy()

    for module in modules:
        module.register_forward_hook(keep)
    ids = torch.tensor([tokens])
    with torch.no_grad():
        cached = {"use_cache": cache is not None, **compat.with_cache(model, cache)}
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), **cached)
        if image:
            given = {name: torch.tensor(array) for name, array in image.items()}
            given = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in given.items()}
            results["tower"] = image_features(model, given)[0].float().numpy()
    results["logits"] = output.logits[0].float().numpy()
    return results


def eager_logits(
    source: str, texts: Sequence[list[int]], layers: Sequence[str], trust_remote_code: bool
) -> Iterator[NDArray[Any]]:
    """Of each text, in float32."""
    with _loading(source):
        model = _decoder(source, "float32", layers, trust_remote_code, False)
    for ids in (torch.tensor([tokens]) for tokens in texts):
        with torch.no_grad():
            logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
        yield logits[0].numpy()


def _decoder(source: str, dtype: str, layers: Sequence[str], trust_remote_code: bool, vision: bool) -> Any:
    """Of the class that has these `layers`."""

    def auto(config: Any) -> Any:
        in_text_model = dict(skeleton.from_config(config, torch.float32, trust_remote_code).named_modules())
        return skeleton.auto_class(config, whole=vision or any(layer not in in_text_model for layer in layers))

    return load_original(source, dtype, trust_remote_code, auto, vision)


@contextmanager
def _loading(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(
            f"Cannot load the original model from {source!r} ({first_line(error)}). Say where it is with --model."
        ) from error
