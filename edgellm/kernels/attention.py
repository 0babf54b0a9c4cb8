"""Launches of attention.cu and rope.cu."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from edgellm.base.targets import Target
from edgellm.ir import DType, Node, Size, Value
from edgellm.ir.sizes import apply, ceil_div, evaluate, round_up
from edgellm.kernels.launch import Blocks, Define, Kernel, Launch, View
from edgellm.kernels.matmul import GEMV_ROWS

MAX_HEAD_SIZE = 512
MAX_PREPARED_RATIO = 8  # past this, preparing the queries in every block costs more than a kernel of its own
JOIN_GROUP = 7  # partial results that one block joins, where it does not join them all
PREFILL_SHARE = 256  # the fewest keys that are worth a block of their own in prefill
ROPE_WARPS = 16
DECODE_SHARE = 0.72  # of shared memory. The GEMVs that follow need the rest as L1


@dataclass(frozen=True)
class Heads:
    """What rope.cuh does to one of q, k and v."""

    view: View = View()  # noqa: RUF009 (immutable)
    heads: int = 0
    size: int = 0
    eps: float | None = None  # of its RMS norm, if it has one
    gain: DType | None = None
    rotary: int = 0

    def defines(self, name: str) -> dict[str, Define]:
        own: dict[str, Define] = {
            "HEADS": self.heads,
            "SIZE": self.size,
            "NORM": self.eps is not None,
            "EPS": float(self.eps or 0),
            "GAIN_DTYPE": self.gain,
            "ROTARY": self.rotary,
        }
        return self.view.defines(name) | {f"{name}_{key}": value for key, value in own.items()}


@dataclass(frozen=True)
class Preparation:
    """A part has no heads if it needs no work, as k and v do not in a layer that reads another's cache."""

    parts: Sequence[Heads] = (Heads(),) * 3
    rope: Node | None = None

    def defines(self) -> dict[str, Define]:
        rope = self.rope
        defines: dict[str, Define] = {
            "ANGLE_DTYPE": rope[1].dtype if rope else None,
            "ANGLES": rope[1].dim(2) if rope else 0,
            "SHARED_ANGLES": rope is not None and rope[1].shape[0] == 1,
            "INTERLEAVED": rope is not None and rope.attrs["interleaved"],
        }
        for name, part in zip("QKV", self.parts, strict=True):
            defines |= part.defines(name)
        return defines


def can_prepare(node: Node) -> bool:
    """Whether attention.cu can do rope.cu's work for this attention."""
    plain = node[1].op == "kv_update" and node[1].node[2] is node[3] and node.attrs.get("causal", True)
    return plain and node[0].shape[1] == 1 and node[0].dim(2) <= MAX_PREPARED_RATIO * node[1].dim(1)


def attention_launch(
    node: Node, largest: dict[str, int], target: Target, work: Preparation | None, gate: View
) -> Launch | None:
    """None for a head size that the kernel does not take, or a number of keys that varies."""
    q, keys, values, attrs = node[0], node[1], node[2], node.attrs
    if not isinstance(keys.shape[2], int):
        return None
    (batch, tokens, _, _), (kv_heads, capacity, key_size), value_size = q.shape, map(keys.dim, (1, 2, 3)), values.dim(3)
    fp8 = keys.op == "dequantize"
    if any(size % (16 if fp8 else 8) or size > MAX_HEAD_SIZE for size in (key_size, value_size)):
        return None
    ratio, vector = q.dim(2) // kv_heads, 16 // q.dtype.itemsize
    decode = isinstance(tokens, int) and tokens <= GEMV_ROWS
    causal = attrs.get("causal", True)
    by_values = (8 if value_size >= 128 else 4, 2) if decode else (ceil_div(value_size, 256),)
    by_rows = (1,) if decode else (4, 2, 1)
    key_stride = round_up(key_size, 2 * vector) + vector
    widest = max(key_size, value_size) * q.dtype.itemsize
    tile_sizes = [n for n in (64, 32, 16) if n * widest <= 16384] or [16]
    room = int(target.shared_memory * (DECODE_SHARE if decode else 1))
    teams = kv_heads * ceil_div(ratio, 16)  # of blocks that share their rows, in one sequence's decode step
    reach, sequences = attrs["window"] or attrs["chunk"] or capacity, evaluate(batch, largest)
    # Over a long cache a third stage pays or, for a batch, a second block. Over a short one they mostly stand in the
    # way of the next kernel's blocks. Cross-attention reads all of its cache, so there the third stage pays too.
    long = decode and teams * ceil_div(reach, tile_sizes[0]) * sequences > 8 * target.multiprocessors
    deep = [(by_values[0], 3, 1, tile_sizes[0])] if sequences == 1 and (long or (decode and not causal)) else []
    # The first layout that fits, from the fastest down.
    for value_warps, stages, row_warps, tile in [*deep, *product(by_values, (2, 1), by_rows, tile_sizes)]:
        value_stride = round_up(value_size, 16 * value_warps) + vector
        shared = (16 * row_warps * key_stride + stages * tile * (key_stride + value_stride)) * q.dtype.itemsize
        if value_warps > 1:  # they exchange their parts of the scores
            shared += 4 * row_warps * (8 if decode and ratio <= 8 else 16) * max(tile, 16 * value_warps)
        if shared + 16 <= room:
            break
    resident = 3 if not decode else 2 if long and stages < 3 and 2 * (shared + 2048) <= room else 1
    splits_keys = decode or (causal and reach > PREFILL_SHARE)
    kernel = Kernel.of(
        "attention",
        32 * row_warps * value_warps,
        shared,
        DTYPE=q.dtype,
        HEADS=q.dim(2),
        KV_HEADS=kv_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        CAPACITY=capacity,
        FP8=fp8,
        CAUSAL=causal,
        WINDOW=attrs["window"],
        CHUNK=attrs["chunk"],
        SCALE=float(attrs["scale"]),
        SOFTCAP=float(attrs["softcap"]),
        SINKS=node.operands[4] is not None,
        ROW_WARPS=row_warps,
        VALUE_WARPS=value_warps,
        KEYS=tile,
        STAGES=stages,
        DECODE=decode,
        MIN_SHARE=(tile if decode else PREFILL_SHARE) * splits_keys,
        GROUP=JOIN_GROUP,
        PREPARES=work is not None,
        **(work or Preparation()).defines(),
        **gate.defines("GATE"),
    ).blocks_per_sm(resident)
    rows = Blocks(tokens * (round_up(ratio, 16) if decode else ratio), 16 * row_warps)
    splits: Size
    records: Size
    counters: Size
    if decode:
        wanted = max(1, resident * target.multiprocessors // (teams * sequences))
        splits = min(wanted, ceil_div(reach, tile))
        groups = ceil_div(splits, JOIN_GROUP)
        records, counters = batch * tokens * teams * (splits + groups), batch * teams * tokens * (groups + 1)
    elif splits_keys:
        # The few tokens of a chat's next turn would leave most SMs idle, so they split a long cache as decode does.
        blocks, unsplit = (
            2 * target.multiprocessors,
            batch * kv_heads * apply("floordiv", rows.work + rows.each - 1, rows.each),
        )
        splits = apply("max", 1, apply("min", JOIN_GROUP, apply("floordiv", blocks, unsplit)))
        records, counters = 2 * blocks, blocks  # bounds for any size that splits
    else:
        splits, records, counters = 1, 1, 1
    return Launch(
        kernel,
        (rows, Blocks(splits), Blocks(batch * kv_heads)),
        (tokens,),
        updates={1: 8, 2: 9} if work else {},
        scratch=records * rows.each * (value_size + 4) * 4,
        counters=counters,
        state=(8, 9),
    )


def rope_launch(q: Value, work: Preparation, cache: Value) -> Launch:
    (batch, tokens, _, _), (queries, keys, _) = q.shape, work.parts
    fp8 = cache.dtype is DType.I32
    kernel = Kernel.of("rope", 32 * ROPE_WARPS, 0, DTYPE=q.dtype, CAPACITY=cache.dim(2), FP8=fp8, **work.defines())
    grid = (Blocks(batch * tokens), Blocks(queries.heads + 2 * keys.heads, ROPE_WARPS))
    first = 1 if queries.heads else 0  # the caches' place among the outputs
    return Launch(kernel, grid, (tokens,), updates={first: 9, first + 1: 10} if keys.heads else {}, state=(9, 10))
