"""What `run` and `serve` do with --adapter."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from edgellm.base.options import Options
from edgellm.errors import EdgeLLMError


def parse_adapters(given: Iterable[str], models: Iterable[str]) -> dict[str, str]:
    """Each NAME=PATH. Clients choose an adapter as they do a model, so it may not have the name of one of `models`."""
    adapters, taken = dict[str, str](), set(models)
    for text in given:
        name, _, path = text.partition("=")
        if not (name and name.isprintable() and path):
            raise EdgeLLMError(f"--adapter takes NAME=PATH, as in sql=adapters/sql, not {text!r}.")
        if name in taken or name in adapters:
            raise EdgeLLMError(f"Two models would both be served as {name}. Give the adapter another name.")
        adapters[name] = path
    return adapters


def with_room(options: Options, paths: Iterable[str]) -> Options:
    """For a model that is yet to be compiled. The adapters are read now, so a bad one is refused before that."""
    from edgellm.frontend.checkpoint.lora_tables import LoraFactors

    rank = max((LoraFactors(path).largest_rank for path in paths), default=0)
    return replace(options, lora_rank=options.lora_rank or rank)
