"""What speculation asks of a drafter: to propose tokens for each row, and to hear how many were kept.

Whatever it proposes, a request gets the tokens of plain decoding. A drafter can only change how soon.
"""

# ruff: noqa: B027 (a drafter with no state leaves the hooks empty)
from __future__ import annotations

from abc import ABC, abstractmethod

from edgellm.generation.request import Request
from edgellm.generation.steps import Admit, Decode, Prefill
from edgellm.runtime.machine import Round


class Drafter(ABC):
    """Rounds come in runs, of the same requests and shape. A drafter with state is told of all other steps too.

    Every step before `begin` and `end` has been read.
    """

    on_host = False  # it needs each round's tokens to propose again, and learns its acceptance with no round

    @abstractmethod
    def acceptance(self, request: Request) -> float:
        """The chance that a draft is kept, if those before it were."""

    @abstractmethod
    def propose(self, step: Decode, round: Round) -> None:
        """Queues what fills in the drafts of `round.proposed`."""

    def hear(self, request: Request, slot: int, drafts: int, kept: int) -> None:
        """The round's tokens are not in the request yet."""

    def begin(self, step: Decode, round: Round) -> list[int]:
        """Makes it as if a round had just given each request's last token. Returns what that round kept for each."""
        return [0] * len(step.requests)

    def end(self, round: Round, kept: list[int]) -> None:
        """The run's inputs and results are still on the device."""

    def leave(self) -> None:
        """The next step has other rows, and will write over the last one's results."""

    def admit(self, step: Admit) -> None:
        """Follows the admission of the target model's state."""

    def follow_prefill(self, step: Prefill, start: int, length: int, hidden: int) -> None:
        """The target model has run `length` tokens of the step, padding included, and left their states at `hidden`."""

    def follow_step(self, requests: tuple[Request, ...], slots: tuple[int, ...]) -> None:
        """A token has been picked for each, with no drafts."""

    def reset(self) -> None:
        """After a fault. Every slot is admitted anew."""


class Acceptance:
    """An estimate of the chance that a draft is kept, in which old rounds count less."""

    PRIOR_WEIGHT, DECAY = 2.0, 0.93

    def __init__(self, chance: float) -> None:
        self.chance, self._weight = chance, self.PRIOR_WEIGHT

    def add(self, drafts: int, kept: int) -> None:
        """The drafts after a rejected one were never tried."""
        old = self._weight * self.DECAY
        self._weight = old + min(drafts, kept + 1)
        self.chance = (self.chance * old + kept) / self._weight

    def age(self) -> None:
        """The text has moved on since the last round."""
        self._weight = min(self._weight, self.PRIOR_WEIGHT)
