"""Keeps TensorRT from splitting a packed QKV projection whose weights are constants.

TensorRT-RTX 1.6 cuts such a matrix in three when slices of its result reach an attention. For layouts such as
[heads, size, 3] it cuts in the wrong places, with no error. It leaves gathers alone, and runs them in one kernel.
"""

from __future__ import annotations

from edgellm.ir import Builder, Graph, Node, Value
from edgellm.lowering.converters import convert
from edgellm.lowering.network import Network, Tensor

_GEMMS = ("linear", "matmul", "conv")
_BETWEEN = ("reshape", "permute", "slice", "cast", "add", "mul")


def packed_slices(graph: Graph) -> set[Node]:
    """The slices between a GEMM and a matmul, but for plain ranges of the GEMM's own columns, which it cuts rightly."""
    projected: set[Value] = set()
    for node in graph.nodes:
        if node.op in _GEMMS or (node.op in _BETWEEN and projected.intersection(node.inputs)):
            projected.update(node.outputs)
    attended: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op == "matmul" or (node.op not in _GEMMS and attended.intersection(node.outputs)):
            attended.update(node.inputs)
    slices = (node for node in graph.nodes if node.op == "slice" and node[0] in projected and node.output in attended)
    return {node for node in slices if not _takes_columns(node)}


def _takes_columns(node: Node) -> bool:
    return node[0].op == "linear" and (node.attrs["axis"], node.attrs["step"]) == (node[0].rank - 1, 1)


def gather_slice(n: Network, node: Node, x: Tensor) -> Tensor:
    b, attrs, tensors = Builder(), node.attrs, {node[0]: x}
    index = b.add(b.mul(b.iota(attrs["size"]), attrs["step"]), b.size(attrs["start"]))
    result = b.op("index_select", node[0], index, axis=attrs["axis"])
    for each in b.nodes:
        tensors.update(zip(each.outputs, convert(n, each, [tensors[value] for value in each.inputs]), strict=True))
    return tensors[result]
