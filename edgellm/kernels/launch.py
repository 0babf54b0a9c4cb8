"""How a kernel is specialised and launched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from edgellm.ir import DType, Size, evaluate
from edgellm.ir.sizes import ceil_div

Define = float | DType | None
_CODES = {None: 0, DType.F32: 1, DType.F16: 2, DType.BF16: 3, DType.I32: 4}  # as `Element` in common.cuh reads them


@dataclass(frozen=True)
class Kernel:
    """One .cu file with its constants settled. Only numbers reach its source."""

    name: str
    defines: tuple[tuple[str, float], ...]
    threads: int
    shared: int  # bytes of dynamic shared memory
    resident: int = 1  # blocks that must find shared memory on one SM

    @classmethod
    def of(cls, name: str, threads: int, shared: int = 0, **defines: Define) -> Kernel:
        numbers = {key: _CODES[v] if v is None or isinstance(v, DType) else v for key, v in defines.items()}
        return cls(name, tuple(sorted((numbers | {"THREADS": threads}).items())), threads, shared)

    def blocks_per_sm(self, resident: int) -> Kernel:
        return replace(self, resident=resident)

    @property
    def entry(self) -> str:
        """The function's name, as a profiler shows it."""
        return f"edgellm_{self.name}"

    @property
    def source(self) -> str:
        lines = [f"#define {key} ({f'{v.hex()}f' if isinstance(v, float) else int(v)})" for key, v in self.defines]
        return "\n".join([*lines, f"#define ENTRY {self.entry}", f'#include "{self.name}.cu"\n'])


def block_size(threads: int) -> int:
    """The least with that many which `block_reduce` takes, or else the most that a block can have."""
    return min(1024, max(32, 1 << (threads - 1).bit_length()))


class Blocks(NamedTuple):
    """One axis of a grid: enough blocks for `work`, at `each` a block."""

    work: Size
    each: int = 1


@dataclass(frozen=True)
class Launch:
    """A kernel's arguments are: its node's operands (null where absent), the outputs that update no operand, the
    scratch memory and the counters if it asks for them, and then `scalars` as ints."""

    kernel: Kernel
    grid: tuple[Blocks, ...]
    scalars: tuple[Size, ...] = ()
    updates: Mapping[int, int] = field(default_factory=dict)  # output -> the operand that it overwrites
    scratch: Size = 0  # bytes
    counters: Size = 0  # int32s, which the kernel finds zero and leaves zero
    # The operands that a STATE_KERNEL can index by slot. Only passes read it, so a plugin does not store it.
    state: tuple[int, ...] = field(default=(), compare=False)

    def blocks(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return (*(ceil_div(evaluate(work, sizes), each) for work, each in self.grid), 1, 1)[:3]

    def with_slots(self) -> Launch:
        """The launch of a STATE_KERNEL whose first operand is each sequence's slot."""
        return replace(
            self,
            kernel=replace(self.kernel, defines=(*self.kernel.defines, ("SLOTS", 1))),
            updates={output: operand + 1 for output, operand in self.updates.items()},
            state=tuple(operand + 1 for operand in self.state),
        )

    def __repr__(self) -> str:
        return self.kernel.name


class View(NamedTuple):
    """Where [rows, heads, size] lies in a larger tensor, in elements."""

    dtype: DType | None = None
    offset: int = 0
    row_stride: int = 0
    head_stride: int = 0

    def defines(self, name: str) -> dict[str, Define]:
        return {f"{name}_{key.upper()}": value for key, value in self._asdict().items()}
