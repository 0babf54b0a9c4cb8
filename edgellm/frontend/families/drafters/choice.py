"""Opens the checkpoint that `draft` names, and refuses one that cannot draft for the model, before weights are read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from edgellm.base.options import NGRAM
from edgellm.errors import EdgeLLMError
from edgellm.frontend.checkpoint.files import CONFIG, locate, read_json
from edgellm.frontend.checkpoint.scheme import read_scheme
from edgellm.frontend.families.drafters.eagle3_config import is_head
from edgellm.frontend.families.drafters.eagle3_source import Eagle3Source
from edgellm.frontend.source import Source


def attach_drafter(target: Source) -> Source:
    """It takes the target model's type, context, batch and rounding. One that is quantized already stays as it is."""
    if (name := target.options.draft) in (None, NGRAM):
        return target
    assert name is not None
    options = replace(target.options, dtype=target.dtype, max_context=target.context, draft=None, speculate=0)
    options = replace(options, vision=False, max_image_tokens=None, calibration=None, revision=None)
    with naming_draft(target):
        folder = locate(name)
        if (folder / CONFIG).exists() and read_scheme(folder).method:
            options = replace(options, quantize_head=False, quantize_embeddings=False, head_format=None)
            options = replace(options, quantize=None, group_size=None)
        if (folder / CONFIG).exists() and is_head(read_json(folder / CONFIG)):
            target.drafter = head = Eagle3Source(name, options, target)
            target.tapped_layers = head.settings.tapped_layers
        else:
            target.drafter = Source(name, options)
        if target.drafter.model.config.is_encoder_decoder:
            raise EdgeLLMError("It has an encoder. Give a decoder-only model.")
        theirs = target.drafter.tokenizer()
    ours = target.tokenizer()
    with naming_draft(target):
        _check_tokens(target, target.drafter, ours and ours.get_vocab(), theirs and theirs.get_vocab())
    return target


@contextmanager
def naming_draft(target: Source) -> Iterator[None]:
    """Says in a refusal that it is about the drafter, not the model."""
    try:
        yield
    except EdgeLLMError as error:
        error.args = (f"draft={target.options.draft!r} cannot be used. {error}",)
        raise


def _check_tokens(target: Source, drafter: Source, ours: dict[str, int] | None, theirs: dict[str, int] | None) -> None:
    """One tokenizer may have more tokens after all of the other's, as a chat model adds to its base."""
    way_out = f'Give a model of the same family as {target.name}, or draft="{NGRAM}".'
    if ours and theirs:
        tokens = [{number: token for token, number in each.items()} for each in (theirs, ours)]
        for number in range(min(map(max, tokens)) + 1):
            if (one := tokens[0].get(number)) != (other := tokens[1].get(number)):
                raise EdgeLLMError(
                    f"It has another tokenizer: its token {number} is {one!r}, and the model's is {other!r}. {way_out}"
                )
    elif (sizes := [each.model.get_input_embeddings().weight.shape[0] for each in (drafter, target)])[0] != sizes[1]:
        raise EdgeLLMError(
            f"It seems to have another tokenizer: it has {sizes[0]:,} tokens, and the model has {sizes[1]:,}. {way_out}"
        )
