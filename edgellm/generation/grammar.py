"""Keeps a request's tokens to a grammar. llguidance says which may come next, and the sampler masks the others.

A stop token is allowed exactly where the grammar accepts the text, so a grammar never mentions one. Drafts are
tried and then rolled back, which llguidance cannot do in a rule with `stop=` or `max_tokens=`.
"""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Collection, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgellm.errors import EdgeLLMError, first_line
from edgellm.ir.sizes import ceil_div
from edgellm.runtime.sampling import Sampling

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

END = "<|end of edgellm's grammar|>"  # llguidance needs one EOS token. Ours differ by request, so it gets this one
MASK_THREADS = 4  # a mask takes tens of microseconds, so more take longer to wake than they save
KEPT_GRAMMARS = 16  # clients send the same few, and a copy costs far less than a compile
DEAD_END = "it allows no token here that the tokenizer has and the settings do not ban"


class GrammarCompiler:
    """It takes about a second to make, for a large vocabulary."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        """`tokenizer` is transformers', and `vocabulary` the width of the model's logits."""
        from llguidance import LLTokenizer

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise EdgeLLMError("A schema, a regex or a required tool needs a model with a tokenizer.json.")
        backend = copy.copy(tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.add_special_tokens([END])
        self.vocabulary, self.end = vocabulary, backend.token_to_id(END)
        size = max(vocabulary, max(backend.get_vocab().values()) + 1)
        try:
            self.tokenizer = LLTokenizer(_unspellable(backend.to_str()), n_vocab=size, eos_token=self.end)
        except ValueError as error:
            raise EdgeLLMError(f"llguidance cannot use this model's tokenizer: {first_line(error)}.") from None
        self._compiled = lru_cache(KEPT_GRAMMARS)(partial(_matcher, self.tokenizer))

    def compile(self, source: str, sampling: Sampling) -> Grammar:
        """For one request. `source` is Lark, or what `LLMatcher.grammar_from_*` gives."""
        matcher = self._compiled(source).deep_copy()
        grammar = Grammar(matcher, sampling, self.vocabulary, self.end, self.tokenizer.vocab_size)
        possible = not matcher.is_error() and grammar.allowed().any()
        if matcher.is_error():
            raise EdgeLLMError(f"The grammar cannot be enforced: {matcher.get_error().strip()[:500]}")
        if not possible:
            raise EdgeLLMError(f"The grammar cannot start: {DEAD_END}.")
        return grammar


def _matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


@cache
def _executor() -> LLExecutor:
    from llguidance import LLExecutor

    return LLExecutor(min(MASK_THREADS, os.cpu_count() or 1))


def is_kept_from_text(name: str, special: bool) -> bool:
    """Whether llguidance takes an added token for a control token."""
    return special or (name.startswith("<") and name.endswith(">"))


def _unspellable(tokenizer: str) -> str:
    """A tokenizer.json in which no text becomes a control token, so a grammar can name one only by its id.

    llguidance tokenizes text that a grammar forces. If that spelled a control token, it would demand it and then
    reject it.
    """
    data = json.loads(tokenizer)
    model, names = data["model"], {}
    for token in data["added_tokens"]:
        if is_kept_from_text(token["content"], token["special"]):
            names[token["content"]] = token["content"] = f"{END[:-2]} {token['id']}|>"
    if isinstance(vocab := model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): token for piece, token in vocab.items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocab]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return json.dumps(data)


class Grammar:
    """Follows one request's output. A mask has a bit for each token, from the lowest bit of its first byte on."""

    def __init__(self, matcher: LLMatcher, sampling: Sampling, vocabulary: int, end: int, size: int) -> None:
        """`size` counts the matcher's tokens, of which the model has `vocabulary`."""
        self._words = ceil_div(size, 32)
        self._matcher, self._sampling, self._vocabulary, self._count = matcher, sampling, vocabulary, 0
        banned = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        self._all, self._not_first = self._bits((), others=True), self._bits(sampling.begin_suppress_tokens)
        self._stops = self._bits(sampling.stop_tokens) & ~self._bits(banned)
        self._text = self._bits([*banned, *sampling.stop_tokens, end], others=True)
        self._holes = np.flatnonzero(self._text != 0xFF)  # the few bytes in which it forbids a token
        self._has_stops = bool(self._stops.any())

    @property
    def error(self) -> str:
        """Why `advance` failed."""
        reason = first_line(Exception(self._matcher.get_error())) if self._matcher.is_error() else DEAD_END
        return f"The answer could not be kept to its grammar: {reason}."

    @property
    def exhausted(self) -> bool:
        """The text is whole and cannot go on, but no stop token may say so."""
        return not self._may_stop(0) and self._matcher.is_accepting() and not self.allowed().any()

    @staticmethod
    def next_masks(grammars: Sequence[Grammar]) -> list[NDArray[np.uint8]]:
        """The first of each one's `masks`. Several are computed side by side, in llguidance's threads.

        NumPy gives up the GIL for any work on a whole mask, and a server's other threads then keep it for a while. So
        the loop over rows touches only a few bytes of each.
        """
        if len(grammars) < 2:
            return [grammar.masks()[0] for grammar in grammars]
        from llguidance.numpy import fill_next_token_bitmask_par

        rows = np.empty((len(grammars), grammars[0]._words), np.int32)
        fill_next_token_bitmask_par(_executor(), [(each._matcher, n) for n, each in enumerate(grammars)], rows)
        masks = rows.view(np.uint8)[:, : len(grammars[0]._text)]
        for grammar, mask in zip(grammars, masks, strict=True):
            grammar._restrict(mask, 0)
        return [mask if some else each._all for each, mask, some in zip(grammars, masks, masks.max(1), strict=True)]

    def allowed(self, ahead: int = 0) -> NDArray[np.uint8]:
        """For the next token, while the matcher is `ahead` drafts past the output."""
        mask = np.frombuffer(bytearray(self._matcher.compute_bitmask()), np.uint8, len(self._text))
        self._restrict(mask, ahead)
        return mask

    def _restrict(self, mask: NDArray[np.uint8], ahead: int) -> None:
        """Applies the request's settings to the matcher's mask, in place."""
        mask[self._holes] &= self._text[self._holes]
        if self._may_stop(ahead) and self._matcher.is_accepting():
            mask |= self._stops
        if not self._count + ahead:
            mask &= ~self._not_first

    def masks(self, drafts: Sequence[int] = ()) -> list[NDArray[np.uint8]]:
        """For the next token, and for the one after each draft, up to a draft that cannot be kept.

        An empty mask would look like logits that are not finite. So all is allowed after the answer's end, and at a
        dead end, where `advance` then fails.
        """
        masks = [self.allowed()]
        for draft in drafts:
            if not (masks[-1][draft // 8] & self._text[draft // 8]) >> draft % 8 & 1:
                break
            self._matcher.consume_token(draft)
            masks.append(self.allowed(len(masks)))
        if len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        if len(masks) <= len(drafts) and (drafts[len(masks) - 1] in self._sampling.stop_tokens or not masks[-1].any()):
            masks += [self._all] * (1 + len(drafts) - len(masks))
        return [mask if mask.any() else self._all for mask in masks]

    def advance(self, token: int) -> bool:
        """Whether it could take the output's next token."""
        self._count += 1
        if self._matcher.is_error():
            return False
        if token in self._sampling.stop_tokens:
            return self._matcher.is_accepting()
        return self._matcher.try_consume_tokens([token]) == 1

    def rewind(self, output: Sequence[int]) -> None:
        self._matcher.reset()
        self._count = 0
        for token in output:
            self.advance(token)

    def _may_stop(self, ahead: int) -> bool:
        return self._has_stops and self._count + ahead >= self._sampling.min_new_tokens

    def _bits(self, tokens: Collection[int], others: bool = False) -> NDArray[np.uint8]:
        chosen = np.zeros(self._vocabulary, bool)
        chosen[[token for token in tokens if token < self._vocabulary]] = True
        return np.packbits(chosen ^ others, bitorder="little")
