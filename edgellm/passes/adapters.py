"""Makes room for LoRA adapters: each of the decoder's projections gets an update, from tables that start empty.

The tables are inputs that the runtime fills, so they are not stored, and a new adapter needs no new engine. Routers,
experts and the output head get none.
"""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from edgellm.errors import UnsupportedError
from edgellm.ir import DType, Graph, Module, Node, TensorType, Value, product
from edgellm.ir.graph import ancestors
from edgellm.ir.match import uncast
from edgellm.ir.rewrite import Rewriter, rewrite
from edgellm.ir.sizes import round_up
from edgellm.kernels.lora import RANK_STEP
from edgellm.ops.fusion import routers
from edgellm.passes.pack import part_name

ADAPTER = "adapter"  # the input that gives each sequence's entry in the tables


class Projection(NamedTuple):
    """Where a module's factors go, in an entry of each table."""

    a: Value
    b: Value
    ranks: slice  # its rows of A
    outputs: slice  # its rows of B


def add_adapters(module: Module, rank: int, entries: int) -> int:
    """It must follow `fuse_siblings` directly, while a joined matrix is still a `cat` of the modules' own."""
    graph, rank = module["decoder"], round_up(rank, RANK_STEP)
    batch, tokens = graph.outputs[0].shape[:2]
    adapter, tables = Value(TensorType(DType.I32, (batch,)), ADAPTER, "input"), dict[str, Value]()
    chosen = _adaptable(graph)

    def table(name: str, dtype: DType, *shape: int) -> Value:
        return tables.setdefault(name, Value(TensorType(dtype, (entries, *shape)), name, "input", kind="lora"))

    def rule(b: Rewriter, node: Node) -> Value | None:
        if node not in chosen:
            return None
        x, y, widths = _own_input(node), b.op("linear", *node.operands), chosen[node]
        rows = batch, product(y.shape[1:-1]) * (1 if y.shape[0] == batch else tokens)
        a = table(f"{node.module}:lora_a", y.dtype, len(widths) * rank, x.dim(-1))
        shrunk = b.op("lora_shrink", b.reshape(b.cast(x, y.dtype), (*rows, x.dim(-1))), a, adapter)
        operands = b.reshape(y, (*rows, y.dim(-1))), shrunk, table(f"{node.module}:lora_b", y.dtype, y.dim(-1), rank)
        return b.reshape(b.op("lora_expand", *operands, adapter, widths=widths), y.shape)

    if not (count := rewrite(graph, rule)):
        raise UnsupportedError("no linear layer that could take an adapter (leave lora_rank out)")
    graph.inputs += [adapter, *tables.values()]
    return count


def tables_of(module: Module) -> list[Value]:
    return [value for value in module.inputs("input").values() if value.kind == "lora"]


def projections_of(module: Module) -> dict[str, Projection]:
    """By the path of each module that can take an adapter."""
    decoder, found = module["decoder"], {}
    for step in decoder.nodes:
        group = step.attrs.get("graph")
        outer = dict(zip(group.inputs, step.inputs, strict=True)) if group else {}
        for node in (node for node in (group.nodes if group else [step]) if node.op == "lora_expand"):
            a, b = (outer.get(table, table) for table in (node[1].node[1], node[2]))
            rank, starts = b.dim(2), [0, *accumulate(node.attrs["widths"])]
            for n, path in enumerate(_paths(b.name.rpartition(":")[0])):
                found[path] = Projection(a, b, slice(n * rank, (n + 1) * rank), slice(*starts[n : n + 2]))
    return found


def _adaptable(graph: Graph) -> dict[Node, tuple[int, ...]]:
    """The GEMMs that are all that their modules do to the result, and the outputs of each module."""
    batch, tokens = graph.outputs[0].shape[:2]
    gemms = [node for node in graph.nodes if node.op == "linear"]
    head = [node for node in ancestors(graph.outputs[:1]) if node.op == "linear"][-1:]
    unfit = {*head, *routers(graph)}
    for node in graph.nodes:  # a subclass of Linear may scale or clamp its result, and PEFT adds to that
        makers = () if node.op in ("reshape", "slice") else map(_gemm_of, node.inputs)
        unfit.update(gemm for gemm in makers if gemm and node.module in _paths(gemm.module))
    for node in gemms:
        names, paths = [value.name for value in _matrices(node)], _paths(node.module)
        own = len(names) == len(paths) and all(map(str.startswith, names, (f"{path}.weight" for path in paths)))
        if not own or node[0].rank < 2 or node[0].shape[0] not in (batch, batch * tokens):
            unfit.add(node)
    refused = {path for node in unfit for path in _paths(node.module)}  # a module may be called more than once
    return {
        node: tuple(value.dim(0) for value in _matrices(node))
        for node in gemms
        if refused.isdisjoint(_paths(node.module))
    }


def _own_input(gemm: Node) -> Value:
    """The module's, which an adapter was trained on. `pack_weights` may have smoothed it, and then reordered it."""
    x = gemm[0]
    for op, part in (("index_select", "order"), ("mul", "smoothing")):
        if (step := uncast(x)).op == op and step.node[1].name.endswith(part_name("", part)):
            x = step.node[0]
    return x


def _gemm_of(value: Value) -> Node | None:
    while value.op in ("reshape", "slice"):
        value = value.node[0]
    return value.node if value.op == "linear" else None


def _matrices(gemm: Node) -> list[Value]:
    """Those that it joins, or their codes."""
    matrix = gemm[1].node[0] if gemm[1].op == "dequantize" else gemm[1]
    return matrix.node.inputs if matrix.op == "cat" else [matrix]


def _paths(joined: str) -> list[str]:
    """`fuse_siblings` calls a GEMM "parent.first+second"."""
    parent, dot, names = joined.rpartition(".")
    return [parent + dot + name for name in names.split("+")]
