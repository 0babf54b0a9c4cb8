"""Drafts what followed the text's last tokens where they occurred before. It runs on the host, and has no weights."""

from __future__ import annotations

import sys
from weakref import WeakKeyDictionary

import numpy as np

from edgellm.base.options import MAX_DRAFTS
from edgellm.generation.drafting.drafter import Acceptance, Drafter
from edgellm.generation.request import Request
from edgellm.generation.steps import Admit, Decode
from edgellm.runtime.machine import Queue, Round

PRIORS = {2: 0.3, 3: 0.45, 4: 0.6, 8: 0.8, 16: 0.9}  # by the length of a match, its acceptance until some are seen


class Lookup:
    """One request's matches. Each is scored against the text that comes, whether or not a round verified it."""

    def __init__(self) -> None:
        self.drafts, self.matched = [0] * MAX_DRAFTS, 0
        self._text = ""  # a character for each token, which `rfind` searches in C
        self._acceptances = {length: Acceptance(prior) for length, prior in PRIORS.items()}

    @property
    def acceptance(self) -> float:
        return self._acceptances[self.matched].chance if self.matched else 0.0

    def update(self, tokens: list[int]) -> Lookup:
        if not (new := tokens[len(self._text) :]):
            return self
        if self.matched:
            right = [draft == token for draft, token in zip(self.drafts, new, strict=False)]
            self._acceptances[self.matched].add(len(right), [*right, False].index(False))
        self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in new])
        self.matched, end = 0, len(tokens) - 1
        for length in PRIORS:  # the latest of the longest matches, none of which ends after a shorter one
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            self.matched, end = length, start + length
        self.drafts = (tokens[end : end + MAX_DRAFTS] * MAX_DRAFTS)[:MAX_DRAFTS]  # a match near the end is a loop
        return self


class NgramDrafter(Drafter):
    on_host = True

    def __init__(self, device: Queue) -> None:
        self.device, self._lookups = device, WeakKeyDictionary[Request, Lookup]()

    def admit(self, step: Admit) -> None:
        self._lookups[step.request] = Lookup()

    def acceptance(self, request: Request) -> float:
        return self._lookups[request].update(request.tokens).acceptance

    def propose(self, step: Decode, round: Round) -> None:
        rows = [[r.tokens[-1], *self._lookups[r].update(r.tokens).drafts[: step.drafts]] for r in step.requests]
        self.device.upload(round.proposed, np.array(rows, np.int32))
