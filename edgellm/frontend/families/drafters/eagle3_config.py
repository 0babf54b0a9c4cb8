"""The config of an EAGLE-3 head, in its authors' layout or that of the `speculators` package."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from edgellm.base.options import MAX_WIDTH, check_integer
from edgellm.errors import CheckpointError, EdgeLLMError, UnsupportedError, first_line
from edgellm.frontend.checkpoint.config import check_limits
from edgellm.frontend.checkpoint.files import CONFIG, read_json

KIND, TAPS = "speculators_model_type", "eagle_aux_hidden_state_layer_ids"
_TRAINED_FOR = "Give a head that was trained for this model."


def is_head(config: Mapping[str, Any]) -> bool:
    return KIND in config or "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()


@dataclass(frozen=True)
class Eagle3Config:
    layers: Any  # a stock config of its decoder layers. Its vocabulary is the one that it drafts from
    vocabulary: int  # the target model's
    target_width: int
    tapped_layers: tuple[int, ...]  # of the target model, whose inputs it reads
    norm_before_residual: bool  # the first residual is the hidden state after its norm
    norm_before_fc: bool  # one norm over all the tapped states
    fc_norm: bool  # a norm for each
    norm_output: bool  # the next draft takes the state after the final norm

    @classmethod
    def read(cls, folder: Path, target: Any) -> Eagle3Config:
        """`target` is the text config of the model that it is to draft for."""
        raw = read_json(path := folder / CONFIG)
        check_limits(path, raw)
        if raw.get(KIND, "eagle3") != "eagle3":
            raise UnsupportedError(f"It is a speculator of type {raw[KIND]!r}, and only eagle3 is read.")
        if "quantization_config" in raw:
            raise UnsupportedError("It is a quantized EAGLE-3 head. Give the float one; quantize can round that.")
        layers = _layers(path, raw.get("transformer_layer_config") if KIND in raw else raw | {"model_type": "llama"})
        vocabulary, width = layers.vocab_size, raw.get("target_hidden_size") or layers.hidden_size
        if (vocabulary, width) != (target.vocab_size, target.hidden_size):
            raise EdgeLLMError(
                f"It is an EAGLE-3 head for a model with {vocabulary:,} tokens and a hidden size of {width}, and this "
                f"one has {target.vocab_size:,} and {target.hidden_size}. {_TRAINED_FOR}"
            )
        check_integer("draft_vocab_size", drafted := raw.get("draft_vocab_size") or vocabulary, 1, MAX_WIDTH)
        layers.vocab_size = drafted
        nested = raw["eagle_config"] if isinstance(raw.get("eagle_config"), dict) else {}
        settings = raw | nested
        if settings.get("use_aux_hidden_state") is False:
            raise UnsupportedError("It is an EAGLE-3 head that sets use_aux_hidden_state to false, which is not read.")
        flags = (
            bool(settings.get(name)) for name in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
        )
        taps = _tapped_layers(settings.get(TAPS), target.num_hidden_layers, of_outputs=bool(nested.get(TAPS)))
        return cls(layers, vocabulary, width, taps, *flags)


def _layers(path: Path, given: Any) -> Any:
    if not isinstance(given, dict):
        raise CheckpointError(f"{path} has no transformer_layer_config. Download it again.")
    if (kind := given.get("model_type", "llama")) not in ("llama", "qwen3"):
        raise UnsupportedError(f"It is an EAGLE-3 head with {kind} layers, and only llama and qwen3 are read.")
    own = {name: value for name, value in given.items() if name not in ("model_type", "auto_map")}
    try:
        config = AutoConfig.for_model(kind, **own | {"tie_word_embeddings": False, "pad_token_id": None})
    except Exception as error:
        raise CheckpointError(f"Cannot read {path}: {first_line(error)}. Mend it or download it again.") from error
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise UnsupportedError("It is an EAGLE-3 head with sliding windows, which are not read.")
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError("It is an EAGLE-3 head with a partial_rotary_factor, which is not read.")
    return config


def _tapped_layers(given: Any, count: int, of_outputs: bool) -> tuple[int, ...]:
    """By default a low, a middle and a high one. SpecForge's `eagle_config` numbers the layer before each."""
    layers = given or [2, count // 2, count - 3]
    numbers = isinstance(layers, list) and all(type(layer) is int for layer in layers)
    if not numbers or not all(low < high for low, high in pairwise([-1, *layers, count - of_outputs])):
        raise EdgeLLMError(
            f"It is an EAGLE-3 head that reads the {'outputs' if of_outputs else 'inputs'} of the layers {layers} "
            f"({TAPS}), which must ascend from 0 to at most {count - of_outputs - 1}. {_TRAINED_FOR}"
        )
    return tuple(layer + of_outputs for layer in layers)
