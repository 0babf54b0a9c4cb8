"""What generation needs of a device in order to loop over compiled programs. Addresses are plain integers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgellm.ir import Graph
from edgellm.runtime.sampling import Pick, Sampling

Observer = Callable[[str, NDArray[Any]], None]  # is told a layer's path, and one of its results


class Queue(Protocol):
    """Memory, and work that is done in order. `edgellm.runtime.gpu.device.Device` explains each method."""

    def current(self) -> AbstractContextManager[None]: ...
    def allocate(self, size: int) -> int: ...
    def zero(self, address: int, size: int) -> None: ...
    def copy(self, to: int, source: int, size: int) -> None: ...
    def copy_strided(self, to: int, source: int, size: int, count: int, stride: int) -> None: ...
    def upload(self, address: int, array: NDArray[Any]) -> None: ...
    def download(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]: ...
    def event(self, timed: bool = False) -> Any: ...
    def record(self, event: Any) -> None: ...
    def wait(self, event: Any) -> None: ...
    def seconds(self, start: Any, end: Any) -> float: ...
    def replay(self, key: Hashable, work: Callable[[], object]) -> None: ...


class Cursor(NamedTuple):
    """Where a decode step finds an int32 for each row. A sampler moves them on, so the next step needs no host."""

    slot: int  # -1 for a padding row
    tokens: int
    past: int
    length: int


class Round(NamedTuple):
    """The shape of a round of speculation, and the addresses of its int32s."""

    rows: int  # sequences, padding included
    width: int  # tokens of each that are verified: its last, and then the drafts
    proposed: int  # [rows, width]: those tokens
    picked: int  # [rows, width]: the target model's own token after each
    kept: int  # [rows]: how many drafts matched
    past: int  # [rows]: the position of the next token that the drafter is fed


class Sampler(Protocol):
    """Picks tokens on the device, with each slot's own settings. `logits` is the address of float32 rows."""

    def start(
        self, slot: int, sampling: Sampling, prompt: Sequence[int], new: Sequence[int], first: int, masked: bool = False
    ) -> None:
        """Gives a slot its settings, and the tokens that its penalties count. `first` is the position of `new[0]`."""

    def mask(self, allowed: Mapping[int, NDArray[np.uint8]]) -> None:
        """Limits these rows of the logits to the tokens whose bits are set: all those whose slots are `masked`."""

    def sample(self, rows: int, logits: int, cursor: Cursor) -> None:
        """Picks a token for each row, and moves the cursor on."""

    def draft(self, n: int, logits: int, cursor: Cursor, round: Round, tokens: int) -> None:
        """Picks each row's nth draft into `tokens` and `round.proposed`. `round.past` gets its position."""

    def verify(self, logits: int, cursor: Cursor, round: Round) -> None:
        """Fills `round.picked` and `round.kept`, and moves the cursor past the drafts that match.

        `round.past` gets the position of the first token picked, and the last one kept is the first proposed.
        """

    def read(self, slot: int, position: int) -> list[Pick]:
        """What a finished step gave the slot, from `position` on. It stays readable while one more step runs."""


class Machine(Protocol):
    """Every method but `close` must be called inside `device.current()`."""

    programs: dict[str, Graph]
    inputs: dict[str, int]  # the address of each input, weight and state, which programs share by name
    multiprocessors: int

    @property
    def device(self) -> Queue: ...

    def run(
        self, program: str, sizes: dict[str, int], output: int = 0, observe: Observer | None = None, /, **inputs: int
    ) -> None:
        """The first result goes to `output`, unless it is state. `inputs` are read from other addresses this once.

        Each row's state is in the slot that the input "slot" gives.
        """

    def sampler(self, head: str, slots: int) -> Sampler:
        """One that picks from the logits of the program `head`."""

    def close(self) -> None:
        """Free its memory."""
