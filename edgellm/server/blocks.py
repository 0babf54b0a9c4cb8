"""An answer as a series of blocks that each open, grow and close, as the Responses and Messages APIs have it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from edgellm.server.answering import Writer, arguments_of
from edgellm.server.driver import Delta
from edgellm.server.served import Served
from edgellm.server.wire import Json, new_id
from edgellm.tasks.generate import Answer
from edgellm.tasks.responses.structure import ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: ToolCall | None = None
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    def __init__(self, served: Served, answers: Sequence[Answer]) -> None:
        super().__init__(served, answers)
        (self.result,) = self.results
        self.blocks: list[Block] = []
        self.last: Delta | None = None
        self._open: Block | None = None

    @abstractmethod
    def started(self) -> Iterable[str]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def extended(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[str]: ...

    @abstractmethod
    def body(self) -> Json:
        """The whole response, once the answer has ended."""

    def whole(self, deltas: Sequence[Delta]) -> Json:
        for _ in self.feed(deltas[0]):
            pass
        return self.body()

    def feed(self, delta: Delta) -> Iterator[str]:
        first, self.last = self.last is None, delta
        if first:  # only now is it known how much of the prompt was cached
            yield from self.started()
        if delta.reasoning:
            yield from self._write("reasoning", delta.reasoning)
        if delta.content:
            yield from self._write("text", delta.content)
        for call in delta.calls:
            yield from self._write("call", arguments_of(call), call)
            yield from self._close()
        if delta.result:
            if not self.blocks:  # clients read the first block without looking
                yield from self._write("text", "")
            yield from self._close()

    def _write(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[str]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(kind, len(self.blocks), call)
            self.blocks.append(self._open)
            yield from self.opened(self._open)
        self._open.pieces.append(text)
        yield self.extended(self._open, text)

    def _close(self) -> Iterator[str]:
        if block := self._open:
            self._open = None
            yield from self.closed(block)
