"""Compares a compiled model with PyTorch layer by layer, and tells a bad compile from a bad checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from edgellm.api.encoder_decoder import EncoderDecoderModel
from edgellm.api.model import Model
from edgellm.api.text_encoder import TextEncoderModel
from edgellm.errors import EdgeLLMError
from edgellm.frontend.checkpoint.files import at_revision, is_local
from edgellm.tools.verify.cost import measure_cost
from edgellm.tools.verify.decoder import verify_decoder
from edgellm.tools.verify.encoder_decoder import verify_encoder_decoder
from edgellm.tools.verify.verdict import Verdict


def verify_model(
    model: Model,
    source: str | None,
    trust_remote_code: bool,
    progress: Callable[[str], None],
    text: str | None = None,
    float_model: str | None = None,
) -> Verdict:
    """The last two are for the cost of quantizing. `float_model` is what a quantized checkpoint was made from."""
    manifest = model.manifest
    if manifest.task.get("kind") == "speech":
        raise EdgeLLMError("transformers has no Qwen3-TTS to compare with. docs/tts.md says how to check this bundle.")
    if isinstance(model, TextEncoderModel):
        raise EdgeLLMError("verify does not take text encoders. docs/embeddings.md says how to check this bundle.")
    if manifest.random_weights:
        raise EdgeLLMError("This bundle has random weights, so there is no original to compare it with.")
    if not source and manifest.revision and not is_local(manifest.source):
        source = at_revision(manifest.source, manifest.revision)
    if not (source := source or manifest.source):
        raise EdgeLLMError("This bundle was compiled from a model in memory. Save that, and name it with --model.")
    if isinstance(model, EncoderDecoderModel):
        refuse_cost("an encoder-decoder model", text, float_model)
        return verify_encoder_decoder(model, source, trust_remote_code, progress)
    rounded = manifest.quantize or manifest.rounded or any(v.kind == "kv_scale" for v in model.module["decoder"].inputs)
    if text and not model.tokenizer:
        raise EdgeLLMError("This bundle has no tokenizer. Leave --text out.")
    if text and not (rounded or float_model):
        raise EdgeLLMError(
            "--text measures what quantizing cost, and edgellm rounded nothing in this bundle. Leave it out, or for a "
            "quantized checkpoint, name its original with --float-model."
        )
    verdict = verify_decoder(model, source, trust_remote_code, progress)
    if not verdict.comparisons or not (rounded or float_model):
        return verdict
    return replace(verdict, cost=measure_cost(model, float_model or source, text, trust_remote_code, progress))


def refuse_cost(kind: str, text: str | None, float_model: str | None) -> None:
    if text or float_model:
        raise EdgeLLMError(f"--text and --float-model are for decoder-only models, and this is {kind}. Leave them out.")
