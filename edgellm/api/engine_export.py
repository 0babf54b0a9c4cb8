"""The way from a model or a bundle to a standalone engine. From a bundle it needs no torch, so a board can do it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgellm import bundle
from edgellm.api.standalone import check_standalone, write_standalone
from edgellm.base.artifacts import private_folder
from edgellm.base.options import Options
from edgellm.base.paths import user_path
from edgellm.errors import EdgeLLMError
from edgellm.lowering.destination import Destination


def export_engine(
    model: object, where: Destination, options: Options, path: Path, progress: Callable[[str], None] = lambda _: None
) -> dict[str, Any]:
    """A standalone engine, by way of a bundle unless `model` is one. Returns its description."""
    check_standalone(
        where, options.link, bool(options.quantize or options.head_format), options.speculate, options.lora_rank
    )
    chosen = replace(options, link="auto") != Options()
    if isinstance(model, str | os.PathLike) and ((folder := user_path(model)) / bundle.MANIFEST).exists():
        if chosen:
            raise EdgeLLMError(f"{model} is compiled already, so only the target and the link can be chosen.")
        if folder.resolve() == user_path(path).resolve():
            raise EdgeLLMError(f"The engine would replace its own bundle, {model}. Choose another folder.")
        return write_standalone(bundle.Bundle(folder), where, options.link, path, progress)
    with private_folder() as folder:
        if callable(save := getattr(model, "save", None)):
            if chosen:
                message = "The model is compiled already, so only the target and the link apply to its engine."
                logging.getLogger("edgellm").warning(message)
            save(folder)
        else:
            from edgellm.api.pipeline import export  # imports torch

            asked = options.vision or options.max_image_tokens  # a standalone engine takes text only
            export(model, where, options if asked else replace(options, vision=False), folder, progress, build=False)
        return write_standalone(bundle.Bundle(folder), where, options.link, path, progress)
