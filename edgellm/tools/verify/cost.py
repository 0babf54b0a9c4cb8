"""What quantizing cost: how far a bundle's predictions are from the float model's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from edgellm.api.model import Model
from edgellm.errors import EdgeLLMError
from edgellm.frontend.calibration.samples import excerpts
from edgellm.frontend.eager.decoder import eager_logits
from edgellm.tools.verify.verdict import Cost

WINDOW, MOST_WINDOWS = 512, 8
# Prose, instructions, arithmetic and code, none of which a model has seen.
TEXT = """The ferry left the island twice a day, and the second crossing was usually empty. That evening it carried a \
nurse, two crates of apples and a surveyor who had spent a week measuring how quickly the cliffs were falling into the \
sea. He told the nurse that the lighthouse had perhaps thirty years left. She said that people had been telling her \
grandmother the same thing, and that the lighthouse had outlived all of them.

To replace a bicycle's inner tube, first let out any air that remains. Lever one side of the tyre over the rim, and \
pull the tube out, starting opposite the valve. Run a cloth around the inside of the tyre to find whatever caused the \
puncture. Inflate the new tube just enough to give it shape, tuck it in, and press the tyre back with your thumbs.

Question: A tank holds 240 litres and drains at 8 litres a minute. How long does it take until a quarter is left?
Answer: A quarter is 60 litres, so 180 litres must drain. That takes 180 / 8 = 22.5 minutes.

A heat pump does not make heat, but moves it. A refrigerant evaporates outdoors at low pressure, taking up energy from \
the air, and is then compressed until it is hot enough to condense indoors. Because the compressor only has to supply \
the difference, the house receives about three times the energy that the pump draws from the grid.

def longest_run(items):
    best = count = 0
    previous = object()
    for item in items:
        count = count + 1 if item == previous else 1
        best = max(best, count)
        previous = item
    return best

Le marché ouvre à sept heures le samedi, et les meilleurs fromages sont vendus avant midi.
"""


def measure_cost(
    model: Model, original: str, text: str | None, trust_remote_code: bool, progress: Callable[[str], None]
) -> Cost:
    """With no tokenizer, the tokens are random."""
    length = min(WINDOW, model.manifest.context)
    if model.tokenizer:
        windows = excerpts([text or TEXT], model.tokenizer, MOST_WINDOWS, length)
    else:
        windows = np.random.default_rng(0).choice(model.vocabulary, (1, length)).tolist()
    layers = [node.module for node in model.module["decoder"].nodes if node.op == "call"]

    def pairs() -> Iterable[tuple[NDArray[Any], NDArray[Any]]]:
        for n, expected in enumerate(eager_logits(original, windows, layers, trust_remote_code)):
            progress(f"Comparing with the float model: {n + 1} of {len(windows)}")
            if expected.shape[1] != model.vocabulary:
                raise EdgeLLMError(f"{original} has another vocabulary, so it is not this bundle's float model.")
            yield model.logits(windows[n]), expected

    return cost_of(pairs())


def cost_of(pairs: Iterable[Sequence[NDArray[Any]]]) -> Cost:
    """From a bundle's logits and the float model's, for each of several texts."""
    divergences, agreements = [], []
    for pair in pairs:
        ours, theirs = (torch.tensor(logits, dtype=torch.float32).log_softmax(-1) for logits in pair)
        divergences.append((theirs.exp() * (theirs - ours)).where(theirs > -torch.inf, 0).sum(-1))
        agreements.append(ours.argmax(-1) == theirs.argmax(-1))
    divergence, agreement = torch.cat(divergences), torch.cat(agreements)
    return Cost(divergence.mean().item(), agreement.float().mean().item(), len(divergence))
