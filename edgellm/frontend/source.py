"""A model to compile, however it was given: a skeleton to trace, and its tensors and tokenizer on demand."""

from __future__ import annotations

import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from edgellm.base.options import DEFAULT_CONTEXT, DTYPES, MAX_WIDTH, Options
from edgellm.errors import CheckpointError, EdgeLLMError, UnsupportedError
from edgellm.frontend.checkpoint.adapter import Adapter, find_base
from edgellm.frontend.checkpoint.config import read_config
from edgellm.frontend.checkpoint.files import fetch_weights, has_weights, is_local, locate, origin, tidied
from edgellm.frontend.checkpoint.generation_config import GenerationSettings
from edgellm.frontend.checkpoint.reader import Checkpoint
from edgellm.frontend.checkpoint.remote import NotFetchedError, remote_tensors
from edgellm.frontend.checkpoint.scheme import Scheme, read_scheme
from edgellm.frontend.checkpoint.tensor_files import Stored
from edgellm.frontend.checkpoint.tokenizer import has_tokenizer, read_tokenizer
from edgellm.frontend.checkpoint.vision_settings import PUBLISHED, includes_tower, is_asked_for, processor_template
from edgellm.frontend.hf import compat, skeleton
from edgellm.frontend.hf.draft import MARK, attach_head, no_head

_MATCH_THEM = "Use the config that came with these weights."


class Source:
    folder: Path | None
    adapter: Adapter | None = None
    drafter: Source | None = None  # the checkpoint that `draft` names
    tapped_layers: tuple[int, ...] = ()  # those whose inputs the drafter reads
    weights_under: tuple[str, ...] = ("",)  # the folders that hold weights, within the checkpoint's
    has_tower = False  # whether a vision tower is compiled
    needs_tower = True  # if not, a tower that does not compile is left out
    tower_weights: Collection[str] = ()  # known once it is traced
    _whole_config: Any = None  # of a multimodal checkpoint, while the skeleton is its text model's own class
    _whole = False

    def __init__(self, model: object, options: Options) -> None:
        self._begin(options, model if isinstance(model, PreTrainedModel) else None)
        if self.loaded is not None:
            if getattr(self.loaded, "hf_quantizer", None) or getattr(self.loaded, "is_quantized", False):
                raise EdgeLLMError("A model that was loaded quantized cannot be traced. Give its folder or hub id.")
            if options.mtp:
                raise no_head("transformers drops it on loading, so give the folder or the hub id")
            self._refuse_drafting(self.loaded.config)
            self.name = str(self.loaded.name_or_path)
            self.dtype = self._choose_dtype(self.loaded.dtype)
            self.model = self._copy_of_loaded()
            self.folder = folder_of(self.name)
        elif isinstance(model, str | os.PathLike):
            given = os.fspath(model)
            self.base, self.folder, self.adapter = find_base(given)  # the base is the model itself, if not an adapter
            self.name = str(locate(given)) if is_local(given) else given
            config = read_config(self.folder, self._view_of(self.folder), options.trust_remote_code)
            self.scheme = read_scheme(self.folder)
            self.dtype = self._choose_dtype(config.dtype or config.get_text_config().dtype or torch.float32)
            self.model = self._skeleton(config)
            if type(self.model.config) is not type(config):
                self._whole_config = config
        elif hasattr(model, "peft_config"):
            raise EdgeLLMError("For a PEFT model, give its saved adapter's folder, or what merge_and_unload returns.")
        else:
            raise EdgeLLMError(
                f"Cannot compile a {type(model).__name__} as a language model. Give a hub id, a checkpoint folder or a "
                "transformers model; any other module needs example_inputs."
            )
        self.config = self.model.config.get_text_config(decoder=True)
        self._refuse_rounding_twice(bool(self.scheme.usual or self.scheme.by_layer))
        self.context = self._choose_context()
        self.has_tower = includes_tower(self.model.config, options, self.folder)
        self.needs_tower = bool(is_asked_for(options)) or self.model.config.model_type in PUBLISHED

    def _begin(self, options: Options, loaded: Any = None) -> None:
        """What every source holds before it has read anything."""
        self.options, self.loaded, self.scheme = options, loaded, Scheme()
        self.checkpoint: Checkpoint | None = None
        self.images: dict[str, Any] = {}  # the manifest's task, once the tower is traced
        self.constants: dict[str, torch.Tensor] = {}  # made by the model's code; the trace finds them
        self._stored_as: dict[str, str] = {}
        # These live as long as the source, since a tokenizer reads its files again when it is saved.
        self._views: dict[Path, str] = {}
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)

    @property
    def origin(self) -> tuple[str, str]:
        """Its hub id or folder, and its commit if it was fetched from the hub."""
        folder = self.adapter.folder if self.adapter else self.folder
        return origin(self.name, folder if self.loaded is None else None)

    def _view_of(self, folder: Path) -> str:
        if folder not in self._views:
            self._views[folder] = self._cleanup.enter_context(tidied(folder))
        return self._views[folder]

    def open_weights(self, *, fetch: bool) -> bool:
        """Read the checkpoint's headers, and refuse the faults that need no trace to be seen.

        Without `fetch`, weights that are still on the hub are left there. Returns whether they told something that the
        config could not, which needs a new trace.
        """
        if self.loaded is not None or self.options.random_weights or self.checkpoint or self.folder is None:
            return False
        folders = [self.folder / under for under in self.weights_under]
        if not fetch and not is_local(self.base) and not all(map(has_weights, folders)):
            self._check_on_hub(self.folder)
            return False
        for under in self.weights_under:
            fetch_weights(self.base, under=under)
        before = self.model
        checkpoint = self.checkpoint = self._read(self.folder, others=folders[1:])
        if self.adapter:
            self._follow_vocabulary(checkpoint)
        self._untie(checkpoint)
        self._check(checkpoint)
        told = (checkpoint.layers, self.scheme.method, self.options.kv_cache, self.options.mtp)
        return self.model is not before or any(told)

    def _read(self, folder: Path, **where: Any) -> Checkpoint:
        """Some text models' own classes find none of their tensors in a multimodal checkpoint. The whole model does."""
        checkpoint = Checkpoint(folder, self.model, self.scheme, adapter=self.adapter, **where)
        if self._whole_config is None or len(checkpoint.shapes) > 1:  # more than the head
            return checkpoint
        config, self._whole_config, self._whole = self._whole_config, None, True
        self.model = self._skeleton(config)
        self.config = self.model.config.get_text_config(decoder=True)
        return self._read(folder, **where)

    def _check_on_hub(self, folder: Path) -> None:
        """What the headers alone cannot tell is checked once the weights are here."""
        files: dict[str, Stored] = {}
        try:
            for under in self.weights_under:
                files |= remote_tensors(self.base, folder, under)
            checkpoint = self._read(folder, files=files)
        except NotFetchedError:
            return
        if self.adapter:
            self._follow_vocabulary(checkpoint)
        self._check(checkpoint)

    def _check(self, checkpoint: Checkpoint) -> None:
        self._refuse_rounding_twice(bool(checkpoint.layers))
        if self.options.mtp and MARK not in checkpoint.shapes:
            raise no_head(f"{self.name} lacks {MARK}, so leave speculate out")
        self._find(checkpoint, self._certain())

    def _certain(self) -> list[str]:
        """The tensors that are sure to be used. Of the others, only the trace tells."""
        model = self.model
        parts = [model.get_decoder(), model.get_output_embeddings()]
        parts += [model.get_encoder()] if model.config.is_encoder_decoder else []
        parts += [getattr(model.base_model, "visual", None)] if self.has_tower and self.needs_tower else []
        parts += [model.mtp] if self.options.mtp else []
        certain = {id(tensor) for part in parts if part not in (None, model) for tensor in part.parameters()}
        return [name for name, tensor in model.named_parameters() if id(tensor) in certain]

    def _untie(self, checkpoint: Checkpoint) -> None:
        """As in `from_pretrained`, tensors that are stored twice and differ are not tied, whatever the config says."""
        pairs = [pair for pair in self.model.all_tied_weights_keys.items() if checkpoint.shapes.keys() >= set(pair)]
        untied = [name for name, other in pairs if not torch.equal(checkpoint.tensor(name), checkpoint.tensor(other))]
        if untied:
            self.model = self._skeleton(self.model.config)
        for name in untied:
            skeleton.assign(self.model, name, torch.nn.Parameter(skeleton.hollow(self.model.get_parameter(name))))

    def _follow_vocabulary(self, checkpoint: Checkpoint) -> None:
        """An adapter that was trained with added tokens holds whole embeddings, of another size than its base's."""
        table, tensors = self.model.get_input_embeddings().weight, skeleton.tensors_of(self.model)
        rows = {shape[0] for name, shape in checkpoint.shapes.items() if tensors[name] is table} - {len(table)}
        if rows:
            self.config.vocab_size = max(rows)
            self.model = self._skeleton(self.model.config)
            self.config = self.model.config.get_text_config(decoder=True)

    def bind(self, names: Collection[str]) -> list[str]:
        """Find each of `names` in the checkpoint, at the right shape. Returns the stored tensors left unused."""
        if self.checkpoint is None:
            return []
        self._stored_as |= self._find(self.checkpoint, names)
        if strays := self.checkpoint.strays(compat.ignored_keys(self.model, "load_unexpected")):
            message = "%s holds %d tensors that its config has no place for, such as %s. They are left out."
            logging.getLogger("edgellm").warning(message, self.folder, len(strays), strays[0])
        return self.checkpoint.unused(self._stored_as.values())

    def _find(self, checkpoint: Checkpoint, names: Collection[str]) -> dict[str, str]:
        """The name that each is stored under, which for a tied tensor may be another."""
        where = self.folder if is_local(self.base) else self.base
        tensors, saved, found = skeleton.tensors_of(self.model), self.model.state_dict(), {}
        aliases = defaultdict(list)
        for name, tensor in tensors.items():
            aliases[id(tensor)].append(name)
        for name in (name for name in names if name in saved):
            stored = next((n for n in (name, *aliases[id(tensors[name])]) if n in checkpoint.shapes), None)
            optional = name in compat.ignored_keys(self.model, "load_missing")
            if stored is None and optional and not isinstance(tensors[name], torch.nn.Parameter):
                continue  # a buffer, which the skeleton has made
            if stored is None and name in compat.ignored_keys(self.model, "save"):
                raise UnsupportedError(
                    f"{type(self.model).__name__} does not store {name}, but computes it when it is loaded. Load it "
                    "with from_pretrained, and give that model to edgellm.compile."
                )
            if stored is None:
                raise CheckpointError(f"{where} lacks the tensor {name}, which config.json implies. {_MATCH_THEM}")
            if (shape := checkpoint.shapes[stored]) != tuple(tensors[name].shape):
                raise CheckpointError(
                    f"{stored} in {where} has shape {list(shape)}, but config.json implies "
                    f"{list(tensors[name].shape)}. {_MATCH_THEM}"
                )
            if tensors[name].is_floating_point():
                checkpoint.require_floats(stored)
            found[name] = stored
        return found

    def is_random(self, name: str) -> bool:
        """Whether the tensor has no values until the model is loaded."""
        if not self.options.random_weights or name in self.constants:
            return False
        tensor = self.model.get_parameter_or_buffer(name)
        return isinstance(tensor, torch.nn.Parameter) and tensor.ndim > 1

    def tensor(self, name: str) -> torch.Tensor:
        """In the type that it is stored in, which may not be the model's."""
        if name in self.constants:
            return self.constants[name]
        if self.checkpoint and name in self._stored_as:
            return self.checkpoint.tensor(self._stored_as[name])
        own: torch.Tensor = self.model.get_parameter_or_buffer(name)
        if self.loaded is not None and isinstance(own, torch.nn.Parameter):
            own = self.loaded.get_parameter(name)
            if own.is_meta:
                raise CheckpointError(f"{name} is on the meta device and has no values. Compile from the folder.")
        return own.detach()

    def pieces(self, name: str) -> Iterable[torch.Tensor]:
        """`tensor`, cut along its first axis where that saves memory."""
        if self.checkpoint and name in self._stored_as:
            return self.checkpoint.pieces(self._stored_as[name])
        return [self.tensor(name)]

    def tokenizer(self) -> Any:
        """An adapter's own, if it was saved with one."""
        folder = self.adapter.folder if self.adapter and has_tokenizer(self.adapter.folder) else self.folder
        if folder is None or not has_tokenizer(folder):
            return None
        settings = processor_template(folder)
        settings |= {"config": self.model.config} if self.adapter else {}
        return read_tokenizer(folder, self._view_of(folder), self.options.trust_remote_code, **settings)

    def generation_defaults(self) -> dict[str, Any]:
        """The checkpoint's settings, as `generate` takes them. A speech recogniser has none: it has its own rules."""
        if self.model.config.is_encoder_decoder and self.model.main_input_name != "input_ids":
            return {}
        return self._generation.defaults(getattr(self.config, "vocab_size", MAX_WIDTH))

    @cached_property
    def _generation(self) -> GenerationSettings:
        """Read once, so that it warns once however often the model is traced."""
        tokenizer = None
        with suppress(EdgeLLMError):  # `check` needs no tokenizer, and an export has refused a bad one before this
            tokenizer = self.tokenizer()
        folder = self.folder if self.loaded is None else None
        return GenerationSettings(self.name, self.model, folder, tokenizer, self.context)

    def _skeleton(self, config: Any) -> Any:
        self._refuse_drafting(config)
        if self.options.mtp and skeleton.auto_class(config) is not AutoModelForCausalLM:
            raise no_head(f"{config.model_type} has none, so leave speculate out")
        whole = includes_tower(config, self.options, self.folder) or self._whole
        model = skeleton.from_config(config, getattr(torch, self.dtype), self.options.trust_remote_code, whole)
        if self.options.mtp:
            attach_head(model)
        return model

    def _copy_of_loaded(self) -> Any:
        return skeleton.from_model(self.loaded, getattr(torch, self.dtype))

    def _refuse_drafting(self, config: Any) -> None:
        if (option := self.options.speculation_option) and config.is_encoder_decoder:
            raise EdgeLLMError(
                f"{option} is for decoder-only models, and {config.model_type} has an encoder. Leave it out."
            )

    def _refuse_rounding_twice(self, quantized: bool) -> None:
        if quantized and self.options.quantize:
            raise EdgeLLMError(f"{self.name} is quantized already. Leave quantize out, or give the float checkpoint.")

    def _choose_dtype(self, own: object) -> str:
        name = self.options.dtype or str(own).removeprefix("torch.")
        if name not in DTYPES:
            raise EdgeLLMError(f"The model's weights are {name}. Pass a dtype: {', '.join(DTYPES)}.")
        return name

    def _choose_context(self) -> int:
        names = ("max_position_embeddings", "max_target_positions", "max_seq_len")
        limit = next((n for name in names if isinstance(n := getattr(self.config, name, None), int) and n > 0), None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
            limit = max(limit, int(rope["factor"] * rope.get("original_max_position_embeddings", limit)))
        if limit == 1:
            raise CheckpointError(f"The config of {self.name} has one position, and a text needs two. Mend it.")
        asked = self.options.max_context
        if asked and limit and asked > limit:
            raise EdgeLLMError(f"max_context is {asked:,}, but the model has {limit:,} positions. Ask for no more.")
        if self.model.config.is_encoder_decoder:
            limit = limit or 512  # T5's positions have no end, but it was trained on this many
        return asked or min(limit or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def folder_of(name: str) -> Path | None:
    """Where a loaded model came from, if that is still at hand. Without it the model takes token ids only."""
    try:
        return locate(name) if name else None
    except CheckpointError:
        return None
