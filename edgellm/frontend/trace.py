"""Traces one step of a causal language model: any number of new tokens after any number of past ones."""

from __future__ import annotations

import contextlib
import inspect
import io
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgellm.errors import UnsupportedError
from edgellm.frontend.cache import TracingCache
from edgellm.frontend.hooks import Hooks
from edgellm.frontend.skeleton import first_line
from edgellm.frontend.source import Source
from edgellm.frontend.translate import is_model_code, translate
from edgellm.ir import Module, Range

_one_at_a_time = threading.Lock()  # torch.export and the hooks both use global state


class Step(nn.Module):
    """(tokens[B, S], past[B], count[B], length[B]) -> (logits[B, S, vocabulary], *updated state).

    `past` tokens came before these, the first `count` of the S are real, and the text being fed has `length` in all.
    """

    def __init__(self, model: Any, capacity: int) -> None:
        super().__init__()
        self.model, self.capacity, self.hooks = model, capacity, Hooks(model)
        arguments = inspect.signature(model.forward).parameters
        if "past_key_values" not in arguments:
            raise UnsupportedError("a model that keeps no attention cache")
        # Some embeddings number positions from their padding id, which only they know how to do.
        own_numbering = any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules())
        self.takes_positions = "position_ids" in arguments and not own_numbering

    def forward(self, tokens: Tensor, past: Tensor, count: Tensor, length: Tensor) -> tuple[Tensor, ...]:
        cache = self.hooks.cache = TracingCache(self.capacity, past, count, length)
        offsets = torch.minimum(torch.arange(tokens.shape[1]), count[:, None] - 1)
        positions = {"position_ids": past[:, None] + offsets} if self.takes_positions else {}
        logits = self.model(input_ids=tokens.long(), past_key_values=cache, use_cache=True, **positions).logits
        if cache.convolving or not cache.updated:
            raise UnsupportedError("state that is kept outside the cache's own methods")
        return logits.float(), *cache.updated.values()


def trace(source: Source) -> Module:
    """A module with one graph, "body"."""
    chunk, batch = min(source.options.prefill_chunk, source.context), source.options.max_batch
    ranges = {"tokens": Range(1, chunk, chunk)} | ({"batch": Range(1, batch, batch)} if batch > 1 else {})
    dims = {name: torch.export.Dim(name, min=1, max=bounds.max) for name, bounds in ranges.items()}
    by_sequence = {0: dims["batch"]} if batch > 1 else {}
    # Example sizes of 1 would be specialised.
    example = torch.zeros(min(batch, 2), min(chunk, 3), dtype=torch.int32)
    lengths = [torch.ones(len(example), dtype=torch.int32) for _ in range(3)]
    with _one_at_a_time, _refusing(source.model), _quiet(), torch.no_grad():
        step = Step(source.model, source.context)
        with step.hooks.installed():
            shapes = [by_sequence | {1: dims["tokens"]}, *[by_sequence] * 3]
            program = torch.export.export(
                step,
                (example, *lengths),
                dynamic_shapes=shapes,
                strict=False,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
        graph, source.constants = translate(program, ("batch", "tokens"), ranges)
    return Module({"body": graph})


def refusal(model: nn.Module, cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"Unsupported architecture: {type(model).__name__} has {cause}. docs/models.md lists those that compile."
    )


@contextlib.contextmanager
def _refusing(model: nn.Module) -> Iterator[None]:
    """Turns whatever stops a trace into a refusal that names the module and the line of model code."""
    try:
        yield
    except Exception as error:
        paths = {id(module): path for path, module in model.named_modules()}
        module = line = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = paths.get(id(frame.f_locals.get("self")), module)
            if is_model_code(frame.f_code.co_filename):
                line = f" in {module or 'the model'} ({Path(frame.f_code.co_filename).name}:{number})"
        cause = (
            str(error) if isinstance(error, UnsupportedError) else f"code that cannot be traced ({first_line(error)})"
        )
        if guard := re.search(r"generated guard (.*)\.|specialized it to be (a constant.*?\))", str(error)):
            cause = f"code that holds only for some sizes ({guard[1] or guard[2]})"
        raise refusal(model, cause + line) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints its partial graph and logs at length. The refusal says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
