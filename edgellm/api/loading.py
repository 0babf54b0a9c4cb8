"""Makes the right kind of `Model` from a bundle or a checkpoint."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from edgellm.api.encoder_decoder import MODELS
from edgellm.api.model import Model
from edgellm.api.speech import SpeechModel
from edgellm.api.text_encoder import ENCODERS
from edgellm.base.artifacts import private_folder
from edgellm.base.driver import require_gpu
from edgellm.base.options import DEVICES, USE_CPU, Options, check_choice
from edgellm.base.paths import user_path
from edgellm.bundle import Bundle
from edgellm.errors import EdgeLLMError
from edgellm.lowering.destination import Destination

log = logging.getLogger("edgellm")


def model_of(bundle: Bundle, device: str) -> Model:
    kinds: dict[str, type[Model]] = {**MODELS, **ENCODERS, "speech": SpeechModel}
    return kinds.get(bundle.manifest.task.get("kind", ""), Model)(bundle, device)


def check_device(device: str) -> None:
    """For callers that would otherwise learn of a missing GPU only after a compile."""
    check_choice("device", device, DEVICES)
    if device == "cuda":
        require_gpu(USE_CPU)


def load_language_model(path: Path, device: str, warm_up: bool = False) -> Model:
    bundle = Bundle(user_path(path).resolve())
    if bundle.manifest.signature:
        raise EdgeLLMError(f"{path} holds a plain module, not a language model. Call it from Python with edgellm.load.")
    model = model_of(bundle, device)
    model.start(warm_up)
    return model


def compile_model(
    source: object, where: Destination, options: Options, progress: Callable[[str], None] = lambda _: None
) -> Model:
    """Export to a private folder that lives as long as the model."""
    from edgellm.api.pipeline import export  # imports torch

    with ExitStack() as cleanup:
        path = cleanup.enter_context(private_folder())
        export(source, where, options, path, progress)
        model = model_of(Bundle(path), where.device)
        weakref.finalize(model, cleanup.pop_all().close)
    log.info(model.manifest.engine_note)
    return model
