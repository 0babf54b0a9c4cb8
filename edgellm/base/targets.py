"""The GPUs that can be compiled for, and what the compiler needs to know of each."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from edgellm.base.options import check_choice
from edgellm.errors import EdgeLLMError

KIB = 1024
GIB = 1024**3


@dataclass(frozen=True)
class Target:
    sm: int
    shared_memory: int  # bytes that one block may opt in to
    multiprocessors: int  # of a typical part; sizes grids only, so a cubin suits every part with this SM
    rtx_sm: int  # the nearest architecture that TensorRT-RTX builds for with no GPU
    memory: int | None = None  # of the largest board, where the SM names a board

    @property
    def name(self) -> str:
        return f"sm{self.sm}"

    @property
    def dependent_launch(self) -> bool:
        return self.sm >= 90

    @property
    def shares_memory(self) -> bool:
        """With the host, and so with its page cache."""
        return self.sm in (87, 110, 121)

    @property
    def low_bit_formats(self) -> tuple[str, ...]:
        """Those that its tensor cores multiply."""
        return ("fp8", "nvfp4") if self.sm >= 100 else ("fp8",) if self.sm >= 89 else ()


TARGETS = {
    target.name: target
    for target in (
        Target(80, 163 * KIB, 108, 80),
        Target(86, 99 * KIB, 82, 86),
        Target(87, 163 * KIB, 16, 86, 64 * GIB),
        Target(89, 99 * KIB, 128, 89),
        Target(90, 227 * KIB, 132, 89),
        Target(100, 227 * KIB, 148, 120),
        Target(103, 227 * KIB, 148, 120),
        Target(110, 227 * KIB, 20, 120, 128 * GIB),
        Target(120, 99 * KIB, 170, 120),
        Target(121, 99 * KIB, 48, 121, 128 * GIB),
    )
}
BOARDS = {"thor": "sm110", "orin": "sm87"}
# With the memory that Linux reports on the 8 GB and the 16 GB module.
SMALL_BOARDS = {
    name: replace(TARGETS["sm87"], multiprocessors=8, memory=mebibytes * KIB**2)
    for name, mebibytes in (("orin-nano", 7620), ("orin-nx", 15656))
}
# The TensorRT of each JetPack, and the first JetPack of each board.
JETPACKS = {"6.2": (10, 3), "7.0": (10, 13), "7.1": (10, 13), "7.2": (10, 16), "7.2.2": (11, 0)}
FIRST_JETPACK = {"sm87": "6.2", "sm110": "7.0"}
OLD_TENSOR_LIMIT, LARGE_TENSORS = 2**31 - 1, (10, 10)  # the most elements of a tensor, before that TensorRT


def amount(count: int) -> str:
    """A number of bytes, for people."""
    return f"{count / GIB:.2f} GiB" if count >= GIB else f"{count / KIB**2:.2f} MiB"


def jetpack_level(target: Target, jetpack: str | None) -> tuple[int, int] | None:
    """The release of TensorRT that networks must keep to. The default is that of the board's first JetPack."""
    if (first := FIRST_JETPACK.get(target.name)) is None:
        if jetpack is not None:
            raise EdgeLLMError(f"jetpack goes with the targets orin and thor, not {target.name}. Leave it out.")
        return None
    name = first if jetpack is None else str(jetpack).strip()
    name = f"{name}.0" if name.isdigit() else name if name in JETPACKS else ".".join(name.split(".")[:2])
    check_choice(f"For {target.name}, jetpack", name, tuple(each for each in JETPACKS if each >= first))
    return JETPACKS[name]


def parse_target(text: str) -> Target:
    name = str(text).strip().lower()
    target = SMALL_BOARDS.get(re.sub("[ _]", "-", name)) or TARGETS.get(BOARDS.get(name, name.replace("_", "")))
    if target is None:
        raise EdgeLLMError(f"Unknown target {text!r}. Choose auto, {', '.join([*BOARDS, *SMALL_BOARDS, *TARGETS])}.")
    return target
