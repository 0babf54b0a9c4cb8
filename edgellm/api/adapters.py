"""The LoRA adapters that a model has loaded, by name. They are on the host, so none of this needs the device."""

from __future__ import annotations

import os
from collections.abc import Sequence

from edgellm.errors import EdgeLLMError
from edgellm.generation.adapters import Adapter
from edgellm.ir import Module
from edgellm.passes.adapters import projections_of


class Adapters:
    """Each change is one operation on a dict, so threads need no lock."""

    def __init__(self, module: Module, rank: int) -> None:
        self.module, self.rank = module, rank
        self.loaded: dict[str, Adapter] = {}

    def load(self, name: str, path: str | os.PathLike[str]) -> None:
        if not isinstance(name, str) or not name:
            raise EdgeLLMError(f"An adapter's name must be a string that is not empty, not {name!r}.")
        if not isinstance(path, str | os.PathLike):
            raise EdgeLLMError(f"The adapter {name!r} must be a folder or a hub id, not a {type(path).__name__}.")
        from edgellm.frontend.checkpoint.lora_tables import LoraFactors  # imports the hub's client

        try:
            self.require_room()
            adapter = Adapter(name, LoraFactors(os.fspath(path)).tables(projections_of(self.module), self.rank))
        except EdgeLLMError as error:
            raise type(error)(f"Cannot load the adapter {name!r}. {error}") from error
        if self.loaded.setdefault(name, adapter) is not adapter:
            raise EdgeLLMError(f"An adapter is loaded as {name!r} already. Unload it first, or choose another name.")

    def unload(self, name: str) -> None:
        self.loaded.pop(self.named(name).name, None)

    def named(self, name: object) -> Adapter:
        self.require_room()
        if not isinstance(name, str) or (adapter := self.loaded.get(name)) is None:
            others = f"The loaded ones are {', '.join(self.loaded)}." if self.loaded else "Call load_adapter first."
            raise EdgeLLMError(f"No adapter is loaded as {name!r}. {others}")
        return adapter

    def for_each(self, given: object, prompts: int) -> list[Adapter | None]:
        """From `generate`'s setting: a name or None, or a list with one of those for each prompt."""
        names = given if isinstance(given, Sequence) and not isinstance(given, str) else [given] * prompts
        if len(names) != prompts:
            raise EdgeLLMError(f"adapter has {len(names)} names for {prompts} prompts. Give one name, or one for each.")
        return [None if name is None else self.named(name) for name in names]

    def require_room(self) -> None:
        if not self.rank:
            raise EdgeLLMError(
                "The model has no room for an adapter. Compile a decoder-only model with lora_rank (--lora-rank)."
            )
