"""What a kernel matcher is given and returns, and how it finds an operand inside a larger tensor."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from edgellm.base.targets import Target
from edgellm.ir import Graph, Node, Value, evaluate
from edgellm.ir.match import matches
from edgellm.ir.rewrite import fix_sizes
from edgellm.kernels.launch import Launch, View
from edgellm.kernels.matmul import NORMS


@dataclass(frozen=True)
class Scope:
    graph: Graph
    target: Target
    uses: Counter[Value]
    read_by_engines: set[Value] = field(default_factory=set)  # by the later nodes that no kernel took

    def sole(self, value: Value) -> Value:
        """`value` before the reshapes and float casts that led to it, as far as nothing else uses them."""
        while value.op in ("reshape", "cast") and value.node[0].dtype.is_float and self.uses[value.node[0]] == 1:
            value = value.node[0]
        return value

    def gated(self, value: Value) -> tuple[Value, Value | None]:
        """(x, gate) if `value` is x * silu(gate), and nothing else uses x. Otherwise `value`, with no gate."""
        for found in matches(("mul", "x", ("silu", "gate")), value):
            if found["x"].shape == found["gate"].shape and self.uses[found["x"]] == 1:
                return found["x"], found["gate"]
        return value, None

    def summands(self, value: Value) -> list[tuple[Value, Value | None]]:
        """As `sole`, with the residual if one is added. The residual comes first, so it does not wait for the rest."""
        value = self.sole(value)
        if value.op != "add" or value.node[0].type != value.node[1].type:
            return [(value, None)]
        a, b = sorted(value.node.inputs, key=lambda v: self.graph.nodes.index(v.node) if v.producer else -1)
        return [(self.sole(b), a)] if self.uses[b] == 1 else []


@dataclass(frozen=True)
class Fusion:
    origin: Node
    operands: list[Value | None]
    outputs: list[Value]
    launch: Launch


def unshaped(value: Value) -> Value:
    """The value whose memory this is: itself, unless it is a reshape."""
    while value.op == "reshape":
        value = value.node[0]
    return value


def norm_before(x: Value) -> Node | None:
    """The norm that makes `x`, if a kernel that reads `x` can compute it instead."""
    if (normed := unshaped(x)).op not in NORMS or normed.shape[-1] != x.shape[-1]:
        return None
    norm = normed.node
    return norm if norm[0].dtype is x.dtype and all(value.role == "weight" for value in norm.inputs[1:]) else None


def routers(graph: Graph) -> set[Node]:
    """The GEMMs whose scores choose experts."""
    found, waiting = set[Node](), [node[2] for node in graph.nodes if node.op == "expert_linear"]
    while waiting:
        if (node := waiting.pop().producer) and node not in found:
            found.add(node)
            waiting += [] if node.op in ("linear", "expert_linear") else node.inputs
    return {node for node in found if node.op == "linear"}


def locate(value: Value, heads: int, size: int) -> tuple[Value, View]:
    """The earliest tensor in which `value`, read as [rows, heads, size], lies at fixed strides.

    The chain of slices and reshapes is run on a tensor of element numbers, and the strides are read off the result.
    """
    chain: list[Node] = []
    while _is_view(value):
        chain.insert(0, value.node)
        value = value.node[0]
    for n, node in enumerate(chain):
        index = _trace_elements(chain[n:]).reshape(-1, heads, size)
        offset = int(index[0, 0, 0])
        strides = [int(index[-1, 0, 0] - offset) // max(1, len(index) - 1), int(index[0, 1 % heads, 0] - offset)]
        row, head, element = np.indices(index.shape, sparse=True)
        if np.array_equal(index, offset + row * strides[0] + head * strides[1] + element):
            return node[0], View(node[0].dtype, offset, *strides)
    whole = chain[-1].output if chain else value
    return whole, View(whole.dtype, 0, heads * size, size)


def _is_view(value: Value) -> bool:
    if value.op == "cast":
        return value.node[0].dtype.is_float and value.dtype.itemsize > value.node[0].dtype.itemsize
    # A cut or a swap of an open axis, or of one before it, would give an offset or strides that change with its size.
    if value.op == "slice":
        attrs = value.node.attrs
        return all(isinstance(n, int) for n in (*value.node[0].shape[attrs["axis"] :], attrs["start"], attrs["size"]))
    if value.op == "permute":
        opened = [axis for axis, size in enumerate(value.node[0].shape) if not isinstance(size, int)]
        return all(value.node.attrs["order"][axis] == axis for axis in range(max(opened, default=-1) + 1))
    return value.op == "reshape"


def _trace_elements(chain: list[Node]) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    base = chain[0][0].type
    probe = dict.fromkeys(base.symbols, 3) | {"batch": 2, "tokens": 3}
    index = np.arange(evaluate(base.numel, probe)).reshape(base.concrete(probe))
    for node in chain:
        attrs = {name: fix_sizes(attr, probe) for name, attr in node.attrs.items()}
        if node.op == "slice":
            index = index.take(attrs["start"] + attrs["step"] * np.arange(attrs["size"]), attrs["axis"])
        elif node.op == "permute":
            index = index.transpose(attrs["order"])
        else:
            index = index.reshape(node.output.type.concrete(probe))
    return index
