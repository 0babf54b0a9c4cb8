"""Writes a plain module's 16-bit GEMMs so that TensorRT adds a bias, an activation or a residual in the same kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from edgellm.ir import DType, Graph, Node, Value, product
from edgellm.ir.ops import ELEMENTWISE, REDUCTIONS
from edgellm.ir.rewrite import Rewriter, rewrite
from edgellm.passes.im2col import TERMS


def flatten_gemms(graph: Graph) -> int:
    """TensorRT fuses nothing across a reshape, so a GEMM and the elementwise ops and norms behind it get two axes."""
    return rewrite(graph, _flatten)


def _flatten(b: Rewriter, node: Node) -> Value | None:
    if len(node.outputs) != 1 or (out := node.outputs[0]).rank < 3:
        return None
    rows, attrs = product(out.shape[:-1]), node.attrs
    if node.op == "linear" and out.dtype is DType.F16:
        return b.reshape(b.op("linear", b.reshape(node[0], (rows, node[0].shape[-1])), *node.operands[1:]), out.shape)
    if node.op in REDUCTIONS and attrs["axes"] == (out.rank - 1,):
        attrs = {"axes": (1,)}
    elif node.op not in ELEMENTWISE:
        return None
    if not any(x.op == "reshape" and x.node[0].shape == (rows, x.shape[-1]) for x in node.inputs if x.rank):
        return None
    if not all(x.shape[:-1] == out.shape[:-1] or product(x.shape[:-1]) == 1 for x in node.inputs):
        return None
    operands = (b.reshape(x, (product(x.shape[:-1]), x.shape[-1])) if x.rank else x for x in node.inputs)
    return b.reshape(b.op(node.op, *operands, **attrs), out.shape)


def absorb_sibling_biases(graph: Graph) -> int:
    """For constant weights. TensorRT joins q, k and v into one GEMM, and then adds each bias in a kernel of its own.

    So each bias becomes a column of its matrix, and their input gains a column of ones.
    """

    def has_constant_bias(node: Node) -> bool:
        if node.op != "linear" or len(node.inputs) < 3 or node.output.dtype is not DType.F16:
            return False
        return all(each.role == "weight" for each in node.inputs[1:])

    siblings = Counter(node[0] for node in graph.nodes if has_constant_bias(node))
    chosen = {node for node in graph.nodes if has_constant_bias(node) and siblings[node[0]] == 3}
    extended: dict[Value, Value] = {}

    def absorb(b: Rewriter, node: Node) -> Value | None:
        if node not in chosen:
            return None
        x, weight, bias = node.inputs
        if x not in extended:
            extended[x] = b.cat([x, b.expand(b.constant(1, x.dtype), (*x.shape[:-1], TERMS))], -1)
        zeros = b.expand(b.constant(0, x.dtype), (*bias.shape, TERMS - 1))
        return b.op("linear", extended[x], b.cat([weight, b.unsqueeze(bias, 1), zeros], 1), None)

    return rewrite(graph, absorb)


def split_biases(graph: Graph) -> int:
    """Adds each bias in an op of its own, whose reshape `declare_reshaped` can then remove."""

    def split(b: Rewriter, node: Node) -> Value | None:
        if node.op != "linear" or len(node.inputs) < 3 or node.output.dtype is not DType.F16:
            return None
        y = b.op("linear", node[0], node[1], None)
        return b.add(y, b.reshape(node[2], (*[1] * (y.rank - 1), y.shape[-1])))

    return rewrite(graph, split)


def declare_reshaped(graph: Graph, weights: Collection[Value]) -> int:
    """Gives a live weight the shape that it is used in. TensorRT would launch a kernel to reshape each bias."""
    uses, declared = graph.uses(), set(weights)

    def declare(b: Rewriter, node: Node) -> Value | None:
        if node.op != "reshape":
            return None
        if node[0] not in declared or uses[node[0]] > 1:
            return None
        node[0].type = node.output.type
        if uses[node.output] > 1:
            declared.remove(node[0])
        return node[0]

    return rewrite(graph, declare)
