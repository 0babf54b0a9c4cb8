"""The launch of lora_shrink.cu, and what a matmul's kernel is told of the update that it adds."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from edgellm.ir import Node, Value, product
from edgellm.ir.sizes import ceil_div
from edgellm.kernels.launch import Blocks, Define, Kernel, Launch, block_size

RANK_STEP = 8  # a table's rank is a multiple of this, so that B's rows are whole vectors
MAX_PARTS = 8  # projections in one GEMM
MAX_AHEAD = 6  # steps of A that a thread holds in registers


class Expansion(NamedTuple):
    rank: int
    widths: tuple[int, ...]  # the outputs of each projection
    tokens: int  # rows of each sequence; 0 if there is only one

    def defines(self) -> dict[str, Define]:
        ends = [*accumulate(self.widths), *[sum(self.widths)] * MAX_PARTS]
        starts = {f"LORA_START{n}": ends[n - 1] for n in range(1, MAX_PARTS)}
        return {"LORA_RANK": self.rank, "LORA_PARTS": len(self.widths), "LORA_TOKENS": self.tokens, **starts}


def tokens_of(x: Value) -> int | None:
    """`Expansion.tokens` for x[B, S, ...]. None if both sizes vary, which no kernel takes."""
    return 0 if x.shape[0] == 1 else x.shape[1] if isinstance(x.shape[1], int) else None


def shrink_launch(x: Value, table: Value, norm: Node | None, few: bool, tokens: int) -> Launch:
    """Only `few` rows may have a norm."""
    vectors, rows = table.dim(2) * x.dtype.itemsize // 16, product(x.shape[:-1])
    tile_tokens, tile_ranks = (1, 1) if few else (1, 4) if tokens else (8, RANK_STEP)
    threads = min(256, block_size(vectors)) if few or tokens else 64
    gain, shift = (value and value.dtype for value in norm.operands[1:]) if norm else (None, None)
    kernel = Kernel.of(
        "lora_shrink",
        threads,
        DTYPE=x.dtype,
        K=table.dim(2),
        N=table.dim(1),
        NORM=0 if norm is None else 2 if norm.op == "layer_norm" else 1,
        EPS=float(norm.attrs["eps"] if norm else 0),
        GAIN_DTYPE=gain,
        SHIFT_DTYPE=shift,
        TOKENS=tile_tokens,
        RANKS=tile_ranks,
        AHEAD=min(ceil_div(vectors, threads), MAX_AHEAD) if few else 0,
        LORA_TOKENS=tokens,
    )
    return Launch(kernel, (Blocks(table.dim(1), tile_ranks), Blocks(rows, tile_tokens)), (rows,))
