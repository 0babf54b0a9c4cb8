"""A text encoder's checkpoint as a source: the encoder, and what its sentence-transformers files put around it."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES

from edgellm.base.options import MAX_WIDTH, Options
from edgellm.errors import CheckpointError, EdgeLLMError, UnsupportedError
from edgellm.frontend.checkpoint.files import fetch_weights, weight_files
from edgellm.frontend.checkpoint.tensor_files import open_tensors
from edgellm.frontend.families.text_encoder.pooling import DenseLayer, Pooler
from edgellm.frontend.families.text_encoder.probe import probe
from edgellm.frontend.families.text_encoder.program import trace_encoder
from edgellm.frontend.families.text_encoder.recipe import Recipe
from edgellm.frontend.hf import compat, skeleton
from edgellm.frontend.source import Source
from edgellm.ir import Module

FOR_GENERATORS = (
    *("quantize", "head_format", "activations", "kv_cache"),
    *("draft", "speculate", "prefill_chunk", "max_image_tokens"),
)
TRAINED_LENGTH = 512  # of a model, such as T5, whose positions have no end


class EncoderSource(Source):
    def __init__(self, model: object, options: Options, recipe: Recipe) -> None:
        asked = [name for name in FOR_GENERATORS if getattr(options, name) != getattr(Options(), name)]
        if asked or options.vision:
            raise EdgeLLMError(f"{[*asked, 'vision'][0]} is for models that generate, not text encoders. Leave it out.")
        self.recipe = recipe
        if isinstance(model, PreTrainedModel) and recipe.kind == "embed":
            model = model.base_model  # without the head that it was trained with
        super().__init__(model, options)
        self._check_tokenizer()
        self.pad_token = max(getattr(self.config, "pad_token_id", None) or 0, 0)
        width = probe(self.model, self.context, self.pad_token)
        self.pooler = Pooler(recipe, width) if recipe.kind == "embed" else None

    def trace(self) -> tuple[Module, dict[str, Any]]:
        """The program, and what the host must know to feed it."""
        typed = self._tokenizer is not None and "token_type_ids" in self._tokenizer("a")
        recipe, graph = self.recipe, trace_encoder(self, self.pooler, typed)
        if self.pooler:
            self.constants |= self.pooler.state_dict(prefix="pooling.")  # views, which `open_weights` fills
        task = {
            "kind": recipe.kind,
            "prompts": recipe.prompts,
            "default_prompt": recipe.default_prompt,
            "lower_case": recipe.lower_case,
            "truncation_side": getattr(self._tokenizer, "truncation_side", "right"),
            "pad_token": self.pad_token,
            "vocabulary": self.model.get_input_embeddings().weight.shape[0],
            "token_types": getattr(self.config, "type_vocab_size", 0),
        }
        return Module({graph.name: graph}), task

    def open_weights(self, *, fetch: bool) -> bool:
        told = super().open_weights(fetch=fetch)
        if fetch and self.pooler and not self.options.random_weights:
            for layer in self.pooler.steps:
                if isinstance(layer, DenseLayer):
                    self._read_dense(layer)
        return told

    def generation_defaults(self) -> dict[str, Any]:
        return {}

    def _read_dense(self, layer: DenseLayer) -> None:
        assert self.folder is not None  # the recipe came from it
        fetch_weights(self.name, under=f"{layer.settings.folder}/")
        stored = open_tensors(weight_files(folder := self.folder / layer.settings.folder))
        for name, tensor in layer.state_dict().items():
            if name not in stored or tuple(stored[name].header.shape) != tensor.shape:
                raise CheckpointError(
                    f"{folder} has no {name} of shape {list(tensor.shape)}, which its config.json implies. Use the "
                    "config that came with these weights."
                )
            tensor.copy_(stored[name].read())

    def _auto_class(self, config: Any) -> Any:
        if self.recipe.kind == "rerank":
            return AutoModelForSequenceClassification
        return (
            AutoModelForTextEncoding if config.model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES else AutoModel
        )

    def _skeleton(self, config: Any) -> Any:
        dtype, trusted = getattr(torch, self.dtype), self.options.trust_remote_code
        model = skeleton.from_config(config, dtype, trusted, auto=self._auto_class(config))
        unread = [r"\.position_ids$"]  # a buffer that older releases of transformers stored
        if self.recipe.kind == "embed" and not all(str(name).endswith("Model") for name in config.architectures or ()):
            unread.append(rf"^(?!{model.base_model_prefix}\.)")  # the head that it was trained with
        compat.expect_unused(model, unread)
        return model

    def _copy_of_loaded(self) -> Any:
        return skeleton.from_model(self.loaded, getattr(torch, self.dtype), self._auto_class(self.loaded.config))

    def _certain(self) -> list[str]:
        table = self.model.get_input_embeddings().weight
        return [name for name, tensor in self.model.named_parameters() if tensor is table]

    def _refuse_rounding_twice(self, quantized: bool) -> None:
        if quantized:
            raise UnsupportedError(f"{self.name} is a quantized text encoder, which is not read. Use the float one.")

    @cached_property
    def _tokenizer(self) -> Any:
        with suppress(EdgeLLMError):  # `check` needs no tokenizer, and an export refuses a bad one next
            return self.tokenizer()
        return None

    def _check_tokenizer(self) -> None:
        if (tokenizer := self._tokenizer) is None:
            return
        if self.context <= (special := tokenizer.num_special_tokens_to_add(pair=self.recipe.kind == "rerank")):
            raise EdgeLLMError(f"The tokenizer adds {special} tokens to each text, so max_context must be larger.")
        if self.recipe.lower_case and not tokenizer.is_fast:
            raise UnsupportedError(
                f"{self.name} sets do_lower_case for {type(tokenizer).__name__}, which has no normalizer to do that. "
                "Take the setting out, and give texts in lower case."
            )

    def _choose_context(self) -> int:
        positions = getattr(self.config, "max_position_embeddings", None)
        positions = positions if isinstance(positions, int) and positions > 0 else MAX_WIDTH
        for name, table in self.model.named_modules():  # RoBERTa's are numbered from after the padding token
            if name.endswith("position_embeddings") and (padding := getattr(table, "padding_idx", None)) is not None:
                positions = min(positions, table.weight.shape[0] - padding - 1)
        if (asked := self.options.max_context) and asked > positions:
            raise EdgeLLMError(f"max_context is {asked:,}, but the model has {positions:,} positions. Ask for no more.")
        stated = asked or self.recipe.max_length or getattr(self._tokenizer, "model_max_length", MAX_WIDTH)
        if (context := int(min(stated, positions))) < 2:
            raise CheckpointError(f"The files of {self.name} allow a text {context} tokens, and it needs 2. Mend them.")
        return TRAINED_LENGTH if context == MAX_WIDTH else context
