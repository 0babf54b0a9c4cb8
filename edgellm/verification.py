"""Compares a compiled model with PyTorch layer by layer, and tells a bad compile from a bad checkpoint."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgellm.driver import require_gpu
from edgellm.encoder_decoder import EncoderDecoderModel
from edgellm.errors import EdgeLLMError
from edgellm.frontend.eager import run_eager
from edgellm.frontend.quantized.original import Rounding, scale_fault
from edgellm.ir import DType
from edgellm.model import Model
from edgellm.tasks.patches import sample_image, stock_inputs
from edgellm.tasks.tower import run_tower

FLOAT32_LIMIT = 1e-4
TOKENS, DECODE_STEPS = 96, 24
# Any trained model finds this easy, the more so for hearing it twice.
TEXT = 2 * (
    "The sun rises in the east and sets in the west. There are seven days in a week: Monday, Tuesday, Wednesday, "
    "Thursday, Friday, Saturday and Sunday. One, two, three, four, five. "
)

Results = Mapping[str, NDArray[Any]]  # by layer, and under "logits"


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True)
class Verdict:
    comparisons: list[Comparison]  # any tower, each layer, then the logits of prefill and of decode
    checkpoint_fault: str

    @property
    def first_difference(self) -> str | None:
        """The tower and the logits decide whether there is one. The layers say where it starts."""
        if all(each.passed for each in self.comparisons if each.name == "tower" or each.name.endswith("logits")):
            return None
        return next(each.name for each in self.comparisons if not each.passed)

    @property
    def passed(self) -> bool:
        return not self.checkpoint_fault and not self.first_difference

    @property
    def message(self) -> str:
        if self.checkpoint_fault:
            return f"The checkpoint looks corrupt or untrained: in PyTorch itself, {self.checkpoint_fault}."
        if self.first_difference:
            return f"The bundle differs from PyTorch, first in {self.first_difference}."
        return "The bundle agrees with PyTorch."


def verify_model(model: Model, source: str | None, trust_remote_code: bool, progress: Callable[[str], None]) -> Verdict:
    manifest = model.manifest
    if manifest.task.get("kind") == "speech":
        raise EdgeLLMError("transformers has no Qwen3-TTS to compare with. docs/tts.md says how to check this bundle.")
    if manifest.random_weights:
        raise EdgeLLMError("This bundle has random weights, so there is no original to compare it with.")
    if not (source := source or manifest.source):
        raise EdgeLLMError("This bundle was compiled from a model in memory. Save that, and name it with --model.")
    if isinstance(model, EncoderDecoderModel):
        from edgellm.verify_encoder_decoder import verify_encoder_decoder  # imports this file

        return verify_encoder_decoder(model, source, trust_remote_code, progress)
    ids = model.tokenizer.encode(TEXT) if model.tokenizer else np.random.default_rng(0).choice(model.vocabulary, TOKENS)
    tokens = [int(token) for token in ids[: min(TOKENS, manifest.context)]]
    layers = [node.module for node in model.module.graphs["body"].nodes if node.op == "call"]
    if manifest.packed and not manifest.quantize:
        progress("Checking the scales")
        if fault := scale_fault(source, trust_remote_code):
            return Verdict([], fault)
    image = stock_inputs(sample_image(manifest.task), manifest.task) if "tower" in model.module.graphs else ()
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
    return Verdict(_compare(model, tokens, exact, rounded), original_fault(exact, tokens if model.tokenizer else None))


def _roundings(model: Model) -> tuple[Rounding, Rounding]:
    """What the bundle does to the weights, and that with what it does to inputs and caches on this device."""
    manifest = model.manifest
    weights = Rounding(manifest.packed if manifest.quantize else {}, DType(manifest.dtype))
    narrow = require_gpu("").target.narrow_formats if model.device == "cuda" and manifest.dtype != "float32" else ()
    inputs = {name: manifest.packed[name] for name in manifest.rounded_inputs if manifest.packed[name] in narrow}
    factors = model.bundle.weights(v for v in model.module.graphs["body"].inputs if v.name.endswith((":k", ":v")))
    return weights, replace(weights, inputs=inputs, caches={name: array.item() for name, array in factors.items()})


def relative_error(out: NDArray[Any], expected: NDArray[Any]) -> float:
    out, expected = out.astype(np.float64), expected.astype(np.float64)
    return float(np.linalg.norm(out - expected) / np.linalg.norm(expected))


def _compare(model: Model, tokens: list[int], exact: Results, rounded: Results | None) -> list[Comparison]:
    chunks: dict[str, list[NDArray[Any]]] = defaultdict(list)

    def observe(layer: str, result: NDArray[Any]) -> None:
        if layer in exact and result.ndim == 3 and result.shape[2:] == exact[layer].shape[1:]:
            chunks[layer].append(result[0])

    stepwise = min(DECODE_STEPS, len(tokens) // 2)
    with model.turn() as shared:
        (logits,), cut = shared.take(None).logits([tokens], stepwise, observe), len(tokens) - stepwise
        settings, session = model.manifest.task, shared.session
        towers = [run_tower(session.machine, sample_image(settings), settings)] if "tower" in exact else []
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


def original_fault(exact: Results, text: list[int] | None) -> str:
    """What is wrong with the original's own results; empty if nothing is."""
    if broken := next((name for name, result in exact.items() if not np.isfinite(result).all()), None):
        return f"{broken} is not finite"
    if text is None or len(text) < DECODE_STEPS:
        return ""
    logits = exact["logits"][:-1]
    surprise = np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), text[1:]])
    return "it predicts plain English no better than chance" if surprise > 0.9 * math.log(logits.shape[1]) else ""
