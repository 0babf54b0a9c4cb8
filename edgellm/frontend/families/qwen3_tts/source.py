"""A Qwen3-TTS checkpoint as a source: two folders of weights, and a skeleton of our own making."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from edgellm.base.options import Options
from edgellm.errors import CheckpointError, EdgeLLMError, first_line
from edgellm.frontend.checkpoint.files import SMALL_FILES, is_local, locate
from edgellm.frontend.families.qwen3_tts.config import CODEC_FOLDER, Config
from edgellm.frontend.families.qwen3_tts.layers import Qwen3TTS
from edgellm.frontend.families.qwen3_tts.programs import LEAD, SPAN, trace_speech
from edgellm.frontend.source import Source
from edgellm.ir import Module


class SpeechSource(Source):
    folder: Path
    weights_under = ("", f"{CODEC_FOLDER}/")

    def __init__(self, model: str, options: Options) -> None:
        if options.max_batch != 1:
            raise EdgeLLMError("A speech model says one text at a time. Leave max_batch out.")
        others = ("quantize", "head_format", "kv_cache", "draft", "speculate", "vision")
        if asked := next((name for name in others if getattr(options, name)), None):
            raise EdgeLLMError(f"{asked} is for language models, not speech. Leave it out.")
        self._begin(options)
        self.folder = locate(model, [*SMALL_FILES, f"{CODEC_FOLDER}/config.json"])
        self.base = self.name = str(self.folder) if is_local(model) else model
        try:
            self.settings = Config(self.folder)
            whole = self.settings.whole
            if "quantization_config" in whole:
                raise CheckpointError(
                    f"{self.folder} is a quantized speech model, which is not read. Use the float one."
                )
            self.dtype = self._choose_dtype(
                whole.get("dtype") or whole.get("torch_dtype") or _stored_dtype(self.folder)
            )
            self.model = Qwen3TTS(self.settings, getattr(torch, self.dtype))
        except EdgeLLMError:
            raise
        except Exception as error:  # the configs' values are checked by use
            cause = f"they lack {error}" if isinstance(error, KeyError) else first_line(error)
            raise CheckpointError(
                f"Cannot build a model from the configs in {self.folder}: {cause}. Use those of the weights."
            ) from error
        self.config = self.model.talker.model.config
        self.context = self._choose_context()
        self.task = self.settings.task | {"span": SPAN, "lead": LEAD}

    def trace(self) -> Module:
        chunk = min(self.options.prefill_chunk, self.context)
        return trace_speech(self.model, self.settings, self.context, chunk, self.constants)

    def _certain(self) -> list[str]:
        """All of them, but for the second name that `Scaled` gives each scale."""
        return [name for name in self.model.state_dict() if not name.endswith("_proj.scale")]

    def tokenizer(self) -> Any:
        copy = Path(self._view_of(self.folder), "config.json")
        copy.unlink(missing_ok=True)  # it is of a type that transformers lacks
        return super().tokenizer()

    def generation_defaults(self) -> dict[str, Any]:
        return self.settings.generation_defaults()


def _stored_dtype(folder: Path) -> object:
    """For a config that names none. The published weights are bfloat16, and `Checkpoint` reports a damaged file."""
    for path in sorted(folder.glob("model*.safetensors")):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            return file.get_tensor("talker.model.norm.weight").dtype
    return "bfloat16"
