"""Compares a decoder with PyTorch, layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from edgellm.api.model import Model
from edgellm.base.driver import require_gpu
from edgellm.errors import EdgeLLMError
from edgellm.frontend.eager.decoder import run_eager
from edgellm.frontend.quantized.original import Rounding, scale_fault
from edgellm.generation.request import Request
from edgellm.ir import DType
from edgellm.ir.packing import PARTS
from edgellm.passes.pack import part_name
from edgellm.runtime.cpu import from_numpy
from edgellm.tasks.images import sample_parts
from edgellm.tasks.tower import Part
from edgellm.tools.verify.verdict import (
    DECODE_STEPS,
    FLOAT32_LIMIT,
    TOKENS,
    Comparison,
    Results,
    Verdict,
    original_fault,
    relative_error,
)

# Any trained model finds this easy, the more so for hearing it twice.
TEXT = 2 * (
    "The sun rises in the east and sets in the west. There are seven days in a week: Monday, Tuesday, Wednesday, "
    "Thursday, Friday, Saturday and Sunday. One, two, three, four, five. "
)


def verify_decoder(model: Model, source: str, trust_remote_code: bool, progress: Callable[[str], None]) -> Verdict:
    manifest = model.manifest
    ids = model.tokenizer.encode(TEXT) if model.tokenizer else np.random.default_rng(0).choice(model.vocabulary, TOKENS)
    tokens = [int(token) for token in ids[: min(TOKENS, manifest.context)]]
    layers = [node.module for node in model.module["decoder"].nodes if node.op == "call"]
    if manifest.packed and not manifest.quantize:
        progress("Checking the scales")
        if fault := scale_fault(source, trust_remote_code):
            return Verdict([], fault)
    image, parts = sample_parts(manifest.task, model.tokenizer) if model.module.find("vision") else (None, [])
    progress("Running PyTorch")
    weights, everything = _roundings(model)
    exact = run_eager(source, "float32", tokens, layers, trust_remote_code, weights, image)
    if exact["logits"].shape[1] != model.vocabulary:
        raise EdgeLLMError(f"{source} has another vocabulary, so it is not the model that this bundle was made from.")
    lossless = manifest.dtype == "float32" and everything == weights
    rounded = (
        None if lossless else run_eager(source, manifest.dtype, tokens, layers, trust_remote_code, everything, image)
    )
    progress("Running the bundle")
    return Verdict(
        _compare(model, tokens, parts, exact, rounded), original_fault(exact, tokens if model.tokenizer else None)
    )


def _roundings(model: Model) -> tuple[Rounding, Rounding]:
    """What the bundle does to the weights, and that with what it does to inputs and caches on this device."""
    manifest = model.manifest
    names = manifest.rounded or (manifest.packed if manifest.quantize else {})  # the first is not in older bundles
    weights = Rounding(
        {name: manifest.packed[name] for name in names},
        DType(manifest.dtype),
        groups=manifest.rounded,
        tables=manifest.tables,
        calibrated={name: partial(_stored_parts, model, *place) for name, place in manifest.calibrated.items()},
    )
    low_bit = require_gpu("").target.low_bit_formats if model.device == "cuda" and manifest.dtype != "float32" else ()
    inputs = {name: manifest.packed[name] for name in manifest.rounded_inputs if manifest.packed[name] in low_bit}
    factors = model.bundle.weights(v for v in model.module["decoder"].inputs if v.kind == "kv_scale")
    return weights, replace(weights, inputs=inputs, caches={name: array.item() for name, array in factors.items()})


def _stored_parts(model: Model, codes: str, start: int, rows: int) -> list[Tensor | None]:
    stored = model.module.inputs("weight")
    values = [stored.get(codes.replace(part_name("", "codes"), part_name("", part))) for part in PARTS]
    arrays = model.bundle.weights(filter(None, values))
    return [value and from_numpy(arrays[value.name][start : start + rows].copy()) for value in values]


def _compare(
    model: Model, tokens: list[int], image: list[Part], exact: Results, rounded: Results | None
) -> list[Comparison]:
    chunks: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def observe(layer: str, result: NDArray[Any]) -> None:
        if layer in exact and result.ndim == 3 and result.shape[2:] == exact[layer].shape[1:]:
            chunks[layer].append(result[0])

    stepwise = min(DECODE_STEPS, len(tokens) // 2)
    cut = len(tokens) - stepwise
    with model.turn() as session:
        (logits,) = session.logits([Request(tokens, reuse=False)], stepwise, observe)
        with session.exclusive():
            towers = [np.concatenate([part.encode(session.machine) for part in image])] if image else []
    layers = {layer: np.concatenate(parts) for layer, parts in chunks.items()}
    cases = [("tower", "tower", result, slice(None)) for result in towers]
    cases += [(layer, layer, result, slice(cut)) for layer, result in layers.items() if len(result) == cut]
    cases += [("prefill logits", "logits", logits, slice(cut)), ("decode logits", "logits", logits, slice(cut, None))]
    return [
        Comparison(
            name,
            relative_error(result[rows], exact[key][rows]),
            2 * relative_error(rounded[key][rows], exact[key][rows]) if rounded else FLOAT32_LIMIT,
        )
        for name, key, result, rows in cases
    ]
