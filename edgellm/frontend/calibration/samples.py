"""The tokens that calibrate a model: sampled from the model itself, or taken from the user's text."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgellm.errors import CheckpointError
from edgellm.frontend.calibration.float_model import FloatModel
from edgellm.generation.chat_template import PROBE, rendered, text_messages
from edgellm.ir import Value
from edgellm.ir.ops import state_of

LETTERS = 4  # in a token of English
SEED = 0


def sampled(model: FloatModel, tokenizer: Any, rows: int, progress: Callable[[str], None]) -> Tensor:
    """[rows, length] tokens at a temperature of 1. Of a chat model's texts, half start where a user would speak.

    The others start with a random token, which leads to other languages and to code.
    """
    random, vocabulary = np.random.default_rng(SEED), model.vocabulary
    given = np.full((rows, model.length), -1, np.int32)
    start, chat = _start(tokenizer)[: model.length - 1], _chat_start(tokenizer)[: model.length // 2]
    firsts = random.integers(min(len(tokenizer or ()) or vocabulary, vocabulary), size=rows)
    for row, first in enumerate(firsts):
        opening = chat if chat and row % 2 else [*start, first]
        given[row, : len(opening)] = opening
    texts = torch.from_numpy(given).to(model.device)
    states = [value for value in model.body.inputs if value.is_state]
    each = sum(value.type.substitute({"batch": 1}).nbytes() for value in states)
    done = 0
    for batch in texts.split(max(1, min(model.most_rows, model.state_room // max(each, 1)))):
        held = {value: model.given(value, batch) for value in states}
        for past in range(model.length - 1):
            progress(f"Sampling calibration text: {100 * (done + len(batch) * past / model.length) / rows:.0f}%")
            logits = _step(model, batch[:, past, None], past, held)[:, 0, :vocabulary]
            if logits.isnan().any() or logits.isposinf().any():
                raise overflow("the logits")
            below = logits.softmax(-1).cumsum(-1)
            drawn = torch.searchsorted(below, below[:, -1:] * below.new_tensor(random.random((len(batch), 1))))[:, 0]
            batch[:, past + 1] = batch[:, past + 1].where(batch[:, past + 1] >= 0, drawn.int())
        done += len(batch)
    model.release()
    return texts


def excerpts(texts: Sequence[str], tokenizer: Any, rows: int, length: int) -> list[list[int]]:
    """Up to `rows` of `length` tokens, spread evenly over the texts, or one shorter. Little else is tokenized."""
    start, size = _start(tokenizer)[: length // 2], LETTERS * length
    places = [(text, at) for text in texts for at in range(0, len(text), size)]
    letters = sum(map(len, texts))
    pieces = [text[at : at + size] for text, at in _spread(places, 2 * rows * size * len(places) // letters + 1)]
    ids = [token for each in tokenizer(pieces, add_special_tokens=False, verbose=False)["input_ids"] for token in each]
    body = min(length - len(start), len(ids)) or 1
    return [[*start, *ids[at : at + body]] for at in _spread(range(0, len(ids) - body + 1, body), rows)]


def overflow(where: str) -> CheckpointError:
    return CheckpointError(
        f'In calibration, {where} were not finite. If the model overflows float16, pass dtype="bfloat16". '
        "Otherwise check the checkpoint with edgellm verify."
    )


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    count = min(len(items), most)
    return [items[(2 * n + 1) * len(items) // (2 * count)] for n in range(count)]


def _start(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    first = tokenizer.encode(PROBE)[:1] if tokenizer else []
    return first if first and first[0] == tokenizer.bos_token_id else []


def _chat_start(tokenizer: Any) -> list[int]:
    if not getattr(tokenizer, "chat_template", None):
        return []
    text = rendered(text_messages([{"role": "user", "content": PROBE}], tokenizer, None), tokenizer, None)
    return list(tokenizer.encode(text.partition(PROBE)[0], add_special_tokens=False))


def _step(model: FloatModel, tokens: Tensor, past: int, held: dict[Value, Tensor]) -> Tensor:
    """The logits. `held` is the state, which is brought up to date."""
    sizes = {"batch": len(tokens), "tokens": 1}
    values = held | {value: model.given(value, tokens, past) for value in model.body.inputs if value.role == "input"}
    for graph in (model.body, model.head):
        if graph is model.head:
            held.update((state, values[value]) for value in model.body.outputs if (state := state_of(value)))
            values = {graph.inputs[0]: values[model.body.outputs[0]]}
        for node in graph.nodes:
            operands = [v and (model.weight(v, keep=True) if v.role == "weight" else values[v]) for v in node.operands]
            values.update(zip(node.outputs, model.run(node, operands, sizes), strict=True))
    return values[model.head.outputs[0]]
