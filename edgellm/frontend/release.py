"""Tells a fault of an untested transformers release from a fault of the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from edgellm.base.folders import temporary_folder
from edgellm.base.options import Options
from edgellm.errors import EdgeLLMError, UnsupportedError, first_line
from edgellm.frontend.hf import compat
from edgellm.frontend.source import Source
from edgellm.frontend.trace import trace

# A tiny model that reaches the hooks for attention, masks, the cache, convolutions, the delta rule and experts.
KNOWN_GOOD: dict[str, Any] = {
    "model_type": "qwen3_5_moe_text",
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("vocab_size", "hidden_size", "head_dim", "linear_key_head_dim", "linear_value_head_dim"), 32),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "num_experts"), 4),
}


@contextmanager
def suspecting_release() -> Iterator[None]:
    """Under a release newer than any tested, a failure is the release's if a model known to compile fails too."""
    try:
        yield
    except Exception as error:
        doubt = f"The cause may be that this transformers is newer than edgellm. {compat.way_back('transformers')}"
        blames_model = str(error).startswith("Unsupported architecture") and doubt not in str(error)
        unexpected = not isinstance(error, EdgeLLMError | OSError | MemoryError)
        if not (blames_model or unexpected) or not compat.is_untested("transformers"):
            raise
        if fault := _fault_of_known_model():
            raise compat.ContractError(f"even edgellm's own test model fails ({fault})") from error
        if unexpected:
            raise
        raise UnsupportedError(f"{error} {doubt}") from error


def _fault_of_known_model() -> str:
    with temporary_folder() as folder, torch.random.fork_rng(devices=[]):
        try:
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**KNOWN_GOOD)).save_pretrained(folder)
            source = Source(folder, Options(max_context=16))
            source.open_weights(fetch=True)
            trace(source)
        except OSError:
            raise
        except Exception as error:
            first: BaseException = error
            while isinstance(first, EdgeLLMError) and first.__cause__:  # a refusal's own words are about the model
                first = first.__cause__
            return first_line(first)
    return ""
