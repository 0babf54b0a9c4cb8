"""Launches of route.cu, sort_choices.cu and combine.cu: what a mixture of experts does around its matmuls."""

from __future__ import annotations

from edgellm.ir import DType, Node, Value
from edgellm.kernels.launch import Blocks, Kernel, Launch, block_size

MAX_ROUTED_EXPERTS = 1024  # route.cu has a thread for each
MAX_SORTED_EXPERTS = 4096  # sort_choices.cu counts them in shared memory
SQUASHES = (None, "softmax", "sigmoid")  # in the order of route.cu's enum


def route_launch(logits: Value, squash: str | None, top: Value) -> Launch:
    """`top` is [rows, chosen]."""
    experts = logits.dim(-1)
    kernel = Kernel.of(
        "route",
        block_size(experts),
        DTYPE=logits.dtype,
        OUT_DTYPE=top.dtype,
        EXPERTS=experts,
        CHOSEN=top.dim(1),
        SQUASH=SQUASHES.index(squash),
    )
    return Launch(kernel, (Blocks(top.shape[0]),))


def sort_launch(node: Node) -> Launch:
    kernel = Kernel.of("sort_choices", 512, EXPERTS=node.attrs["experts"], ROWS=node.attrs["rows"])
    return Launch(kernel, (Blocks(1),), (node[0].type.numel, node.output.shape[0]))


def combine_launch(y: Value, weights: DType, normalise: bool, residual: bool) -> Launch:
    """`y` is [rows, chosen, width]."""
    each = 1 if y.dim(2) % 4 else 4
    kernel = Kernel.of(
        "combine",
        128,
        DTYPE=y.dtype,
        WEIGHT_DTYPE=weights,
        N=y.dim(2),
        EACH=each,
        CHOSEN=y.dim(1),
        NORMALISE=normalise,
        RESIDUAL=residual,
    )
    return Launch(kernel, (Blocks(y.shape[0]), Blocks(y.dim(2), each * kernel.threads)))
