"""Gives `index_select` a kernel where its table is too large to be an input of an engine."""

from __future__ import annotations

from edgellm.base import targets
from edgellm.ir import DType, Node, Value, evaluate
from edgellm.kernels.launch import Blocks, Kernel, Launch
from edgellm.ops.fusion import Fusion, Scope

THREADS, WORD = 256, 16


def match_lookup(node: Node, scope: Scope) -> list[Fusion]:
    if node.op != "index_select" or node.attrs["axis"] or (table := node[0]).role != "weight":
        return []
    if evaluate(table.type.numel) <= targets.OLD_TENSOR_LIMIT or table.type.nbytes() // table.dim(0) % WORD:
        return []
    return [Fusion(node, [table, node[1]], [node.output], lookup_launch(table, node[1]))]


def lookup_launch(table: Value, index: Value) -> Launch:
    words = table.type.nbytes() // table.dim(0) // WORD
    kernel = Kernel.of("lookup", THREADS, ROWS=table.dim(0), WORDS=words, WIDE_INDEX=index.dtype is DType.I64)
    return Launch(kernel, (Blocks(index.type.numel),))
