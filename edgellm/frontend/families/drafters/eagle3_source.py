"""An EAGLE-3 checkpoint as a source."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

import torch

from edgellm.base.options import Options
from edgellm.errors import CheckpointError, UnsupportedError
from edgellm.frontend.checkpoint.files import fetch_weights, has_weights, is_local, locate, weight_files
from edgellm.frontend.checkpoint.reader import Checkpoint
from edgellm.frontend.checkpoint.tensor_files import Stored, open_tensors
from edgellm.frontend.families.drafters.eagle3_config import Eagle3Config
from edgellm.frontend.families.drafters.eagle3_model import DraftStep, FeatureStep, build_head, set_vocabulary
from edgellm.frontend.hf import skeleton
from edgellm.frontend.hf.hooks import Hooks
from edgellm.frontend.source import Source
from edgellm.frontend.trace import trace_head
from edgellm.ir import Module

EMBEDDING = "model.embed_tokens.weight"
RENAMES = {r"^midlayer\.": "layers.0.", r"^fc_norm\.": "fc_norm.tap", r"^(?!lm_head\.|model\.)": "model."}
FOR_TRAINING = re.compile(r"t2d$|verifier_|.*rotary_emb\.inv_freq$")


class Eagle3Source(Source):
    folder: Path

    def __init__(self, name: str, options: Options, target: Source) -> None:
        self._begin(options)
        self.base = self.name = name
        self.folder, self._target = locate(name), target
        self.dtype, self.context = target.dtype, target.context
        self.settings = Eagle3Config.read(self.folder, target.config)
        if not isinstance(getattr(target.model.get_decoder(), "layers", None), torch.nn.ModuleList):
            raise UnsupportedError(f"An EAGLE-3 head cannot find the layers of {type(target.model).__name__}.")
        self.model = build_head(self.settings, getattr(torch, self.dtype))
        self.config = self.model.config
        table = target.model.get_input_embeddings().weight
        self._borrows: bool = table.shape == self.model.get_parameter(EMBEDDING).shape

    def trace(self) -> Module:
        settings, hooks = self.settings, Hooks(self.model)
        row = (1 + len(settings.tapped_layers)) * settings.target_width
        draft = trace_head(
            self, "draft", DraftStep(self.model, settings, self.context, hooks), hooks, self.config.hidden_size
        )
        features = trace_head(self, "draft_features", FeatureStep(self.model, settings), hooks, row)
        return Module({graph.name: graph for graph in (draft, features)})

    def shared_weights(self, tables: Collection[str]) -> dict[str, str]:
        """Most heads store no embeddings, or a copy of the target model's, which is one of `tables`."""
        names = [name for name in self._table_names() if name in tables]
        if self._borrows and not names:
            raise UnsupportedError("It has no embeddings of its own, and the model does not hold its own as a table.")
        return {EMBEDDING: names[0]} if self._borrows else {}

    def open_weights(self, *, fetch: bool) -> bool:
        if (
            self.options.random_weights
            or self.checkpoint
            or not (fetch or is_local(self.base) or has_weights(self.folder))
        ):
            return False
        fetch_weights(self.base)
        stored = open_tensors(weight_files(self.folder))
        self._read_vocabulary(stored.pop("d2t", None))
        files = {_renamed(key): each for key, each in stored.items() if not FOR_TRAINING.match(key)}
        checkpoint = self.checkpoint = Checkpoint(self.folder, self.model, files=files)
        if strays := checkpoint.strays([]):
            raise UnsupportedError(f"It holds {strays[0]}, which an EAGLE-3 head of its config has no place for.")
        assumed = self._borrows
        self._borrows &= EMBEDDING not in checkpoint.shapes or self._is_targets(checkpoint.tensor(EMBEDDING))
        self._find(checkpoint, [name for name in self.model.state_dict() if name != EMBEDDING or not self._borrows])
        return assumed != self._borrows

    def _table_names(self) -> list[str]:
        table = self._target.model.get_input_embeddings().weight
        return [name for name, tensor in skeleton.tensors_of(self._target.model).items() if tensor is table]

    def _is_targets(self, table: torch.Tensor) -> bool:
        stored = self._target.checkpoint
        names = [name for name in self._table_names() if stored and name in stored.shapes]
        return stored is not None and bool(names) and torch.equal(table, stored.tensor(names[0]).to(table.dtype))

    def _read_vocabulary(self, offsets: Stored | None) -> None:
        """d2t has, for each of the head's logits, its token less its own number."""
        size, whole = self.config.vocab_size, self.settings.vocabulary
        if offsets is None and size == whole:
            return
        if offsets is None or offsets.header.shape != (size,):
            raise CheckpointError(f"{self.folder} lacks a d2t of its {size:,} draft tokens. Download it again.")
        tokens = torch.arange(size) + offsets.read().long()
        if tokens[0] < 0 or tokens[-1] >= whole or (tokens.diff() <= 0).any():
            raise CheckpointError(f"The d2t in {self.folder} does not give ascending tokens under {whole:,}.")
        set_vocabulary(self.model, tokens)


def _renamed(key: str) -> str:
    for pattern, replacement in RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key
