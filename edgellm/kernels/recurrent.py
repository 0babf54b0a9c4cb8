"""Launches of causal_conv.cu, the three delta_*.cu and selective_scan.cu."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from edgellm.ir import DType, Node
from edgellm.ir.sizes import round_up
from edgellm.kernels.launch import Blocks, Define, Kernel, Launch, View

CONV_TOKENS = 16
CHUNK = 32
MAX_DELTA_HEAD_SIZE = 192
SCAN_THREADS, SCAN_TOKENS, MAX_SCAN_STATE_SIZE = 256, 16, 256


def conv_launch(node: Node, x: View) -> Launch | None:
    (batch, tokens, _), (channels, width) = node[0].shape, node[1].type.concrete()
    if not 2 <= width <= CONV_TOKENS:
        return None
    kernel = Kernel.of(
        "causal_conv",
        128,
        0,
        DTYPE=node[0].dtype,
        CHANNELS=channels,
        WIDTH=width,
        TOKENS=CONV_TOKENS,
        KEEP_HISTORY=node.attrs.get("history", False),
        BIAS=node.operands[2] is not None,
        SILU=node.attrs["silu"],
        **x.defines("X"),
    )
    return Launch(
        kernel, (Blocks(channels, 128), Blocks(tokens, CONV_TOKENS), Blocks(batch)), (tokens,), {1: 3}, state=(3,)
    )


@dataclass(frozen=True)
class DeltaFusion:
    """What is done in the kernel around the delta rule itself."""

    views: Mapping[str, View]  # Q, K, V, DECAY, BETA and, with a gated norm, GATE
    rate: DType | None
    time_bias: DType | None
    beta_sigmoid: bool
    gain: DType | None = None
    eps: float = 0.0
    gate_sigmoid: bool = False  # and not SiLU


def takes_delta(node: Node) -> bool:
    return node[2].dim(3) % 4 == 0 and node[0].dim(3) <= MAX_DELTA_HEAD_SIZE and node[2].dim(3) <= 256


def decays_by_channel(node: Node) -> bool:
    return node[3].rank == 4


def is_stepwise(node: Node) -> bool:
    return node[2].shape[1] == 1 or bool(node.attrs.get("history"))


def delta_launch(node: Node, fusion: DeltaFusion) -> Launch:
    (batch, tokens, _, _), heads, key_size, value_size = node[2].shape, node[2].dim(2), node[0].dim(3), node[2].dim(3)
    defines: dict[str, Define] = {
        "DTYPE": node[2].dtype,
        "HEADS": heads,
        "KEY_HEADS": node[0].dim(2),
        "KEY_SIZE": key_size,
        "VALUE_SIZE": value_size,
        "L2NORM": node.attrs["l2norm"],
        "RATE_DTYPE": fusion.rate,
        "TIME_BIAS_DTYPE": fusion.time_bias,
        "BETA_SIGMOID": fusion.beta_sigmoid,
    }
    for name, view in {"GATE": View(), **fusion.views}.items():
        defines |= view.defines(name)
    if is_stepwise(node):
        defines |= {"KEEP_HISTORY": node.attrs.get("history", False), "TOKENS": node[2].dim(1)}
        defines |= {"GATED": "GATE" in fusion.views, "GAIN_DTYPE": fusion.gain, "EPS": float(fusion.eps)}
        defines |= {"GATE_SIGMOID": fusion.gate_sigmoid, "CHANNEL_DECAY": decays_by_channel(node)}
        return Launch(
            Kernel.of("delta_step", 512, 0, **defines), (Blocks(heads), Blocks(batch)), updates={1: 7}, state=(7,)
        )
    grid = (Blocks(value_size, CHUNK), Blocks(heads), Blocks(batch))
    if decays_by_channel(node):
        return Launch(Kernel.of("delta_scan", 256, 0, **defines), grid, (tokens,), {1: 7}, state=(7,))
    shared = 4 * CHUNK * (3 * (round_up(key_size, 16) + 4) + 4 * (CHUNK + 4) + 3)
    return Launch(
        Kernel.of("delta_chunk", 256, shared, **defines).blocks_per_sm(3), grid, (tokens,), {1: 7}, state=(7,)
    )


def takes_scan(node: Node) -> bool:
    return node[2].dim(3) % 4 == 0 and node[2].dim(3) <= MAX_SCAN_STATE_SIZE


def scan_launch(node: Node, views: Mapping[str, View], dtype: DType) -> Launch:
    """`views` are X, STEP, B, C and GATE, and `dtype` is the result's."""
    (batch, tokens), heads, size = node[0].shape[:2], node[0].dim(2), node[0].dim(3)
    groups, width = node[2].dim(2), node[2].dim(3)
    lanes = 4 if width <= 16 else 8
    kernel = Kernel.of(
        "selective_scan",
        SCAN_THREADS,
        0,
        DTYPE=dtype,
        HEADS=heads,
        HEAD_SIZE=size,
        GROUPS=groups,
        STATE_SIZE=width,
        SHARERS=lanes,
        TILE=min(tokens, SCAN_TOKENS) if isinstance(tokens, int) else SCAN_TOKENS,
        RATES=node[4].dim(1) > 1,
        LOW=float(node.attrs["low"]),
        HIGH=float(node.attrs["high"]),
        KEEP_HISTORY=node.attrs.get("history", False),
        **{key: value for name, view in views.items() for key, value in view.defines(name).items()},
    )
    grid = (Blocks(heads * size // groups, SCAN_THREADS // lanes), Blocks(groups), Blocks(batch))
    return Launch(kernel, grid, (tokens,), {1: 8}, state=(8,))
