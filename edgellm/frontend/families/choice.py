"""Tells which family a model that comes with no example inputs belongs to, and opens it as that family's source."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from edgellm.base.options import Options
from edgellm.errors import UnsupportedError
from edgellm.frontend.checkpoint.adapter import find_base
from edgellm.frontend.checkpoint.files import ADAPTER_CONFIG, CONFIG, at_revision, locate, read_json
from edgellm.frontend.families.drafters.choice import attach_drafter
from edgellm.frontend.families.qwen3_tts.config import is_qwen3_tts
from edgellm.frontend.families.qwen3_tts.source import SpeechSource
from edgellm.frontend.families.text_encoder.recipe import MODULES, list_modules, read_recipe
from edgellm.frontend.families.text_encoder.source import EncoderSource
from edgellm.frontend.release import suspecting_release
from edgellm.frontend.source import Source, folder_of

GENERATORS = (  # these also hold the classes that a program has registered
    auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    auto.MODEL_FOR_MULTIMODAL_LM_MAPPING,
)
ENCODERS = auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.keys() - auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys()
OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForQuestionAnsweringSimple", "ForMultipleChoice")


@suspecting_release()
def open_source(model: object, options: Options) -> Source:
    folder: Path | None
    if options.revision:
        model = at_revision(model, options.revision)
    if isinstance(model, PreTrainedModel) and not model.can_generate():
        name, config, architecture = str(model.name_or_path), model.config.to_dict(), type(model).__name__
        folder = folder_of(name)
    elif isinstance(model, str | os.PathLike):
        if is_qwen3_tts(folder := locate(name := os.fspath(model))):
            return SpeechSource(name, options)
        config = _config_of(name, folder)
        listed = config.get("architectures")
        architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
    else:
        return attach_drafter(Source(model, options))
    kind = str(config.get("model_type"))
    if not _is_encoder(config, architecture, folder):
        if _is_other(kind) and not config.get("auto_map"):
            raise _needs_examples(f"{architecture or kind} neither generates text nor encodes it")
        return attach_drafter(Source(model, options))
    if folder and (folder / ADAPTER_CONFIG).exists():
        raise UnsupportedError(
            f"{name} is an adapter of a text encoder. Merge it with PEFT's merge_and_unload, and compile the result."
        )
    recipe = read_recipe(name, folder, classifier=architecture.endswith("ForSequenceClassification"))
    if architecture.endswith(OTHER_HEADS) and not (folder and (folder / MODULES).exists()):
        raise _needs_examples(f"{architecture} gives neither embeddings nor scores")
    if recipe.kind == "rerank" and (labels := _count_labels(config)) != 1:
        raise _needs_examples(f"{architecture} has {labels} labels, and a reranker has one")
    return EncoderSource(model, options, recipe)


def _config_of(name: str, folder: Path) -> dict[str, Any]:
    """Empty if there is none, which `Source` explains."""
    if (folder / CONFIG).exists():
        return read_json(folder / CONFIG)
    if (folder / ADAPTER_CONFIG).exists():
        return read_json(find_base(name)[1] / CONFIG)
    if (folder / MODULES).exists():
        list_modules(folder)  # refuses a model that is not a transformer
    return {}


def _is_encoder(config: Mapping[str, Any], architecture: str, folder: Path | None) -> bool:
    """A causal decoder is never one, whatever files it has."""
    kind = str(config.get("model_type"))
    if kind in ENCODERS:
        return not (config.get("is_decoder") or config.get("causal") or architecture.endswith("ForCausalLM"))
    if architecture.endswith("EncoderModel"):  # the first half of T5
        return kind in auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    bidirectional = config.get("use_bidirectional_attention") is True or config.get("is_causal") is False
    return bidirectional and folder is not None and (folder / MODULES).exists()


def _is_other(kind: str) -> bool:
    """Whether transformers knows the type, and has no class that generates from it."""
    return kind in CONFIG_MAPPING and not any(CONFIG_MAPPING[kind] in classes for classes in GENERATORS)


def _count_labels(config: Mapping[str, Any]) -> Any:
    names = config.get("id2label")
    return len(names) if isinstance(names, dict) else config.get("num_labels", 2)


def _needs_examples(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"{cause}, so it needs example_inputs. Load it with transformers, and compile it as a module: "
        "edgellm.compile(module, example_inputs=...)."
    )
