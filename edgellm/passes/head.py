"""Cuts the output head from the body, so that prefill computes logits for the last token alone."""

from __future__ import annotations

from edgellm.errors import UnsupportedError
from edgellm.ir import Builder, Graph, Module, Node, Value
from edgellm.ir.graph import GraphRole, ancestors
from edgellm.ir.ops import ELEMENTWISE, state_of
from edgellm.ir.rewrite import derive_input, outline
from edgellm.passes.norms import NORMS

HEADS: dict[GraphRole, GraphRole] = {"decoder": "head", "draft": "draft_head"}


def split_head(module: Module) -> int:
    heads = [_split(graph) for graph in module.graphs.values() if graph.role in HEADS]
    module.graphs |= {head.name: head for head in heads}
    return len(heads)


def _split(body: Graph) -> Graph:
    logits = body.outputs[0]
    gemms = [node for node in ancestors([logits]) if node.op == "linear"]
    if not gemms:
        raise UnsupportedError("no linear output head")
    hidden = gemms[-1][0]
    hidden = hidden.node[0] if hidden.op in NORMS else hidden
    if hidden is gemms[-1][0] and hidden.shape[:-1] == (*logits.shape[:-1], 1):  # as a mean over streams leaves it
        hidden = _squeezed(body, gemms[-1])
    nodes = ancestors([logits], stop=[hidden])
    leaves = dict.fromkeys(
        value for node in nodes for value in node.inputs if not value.producer and value is not hidden
    )
    if (
        hidden.shape[:-1] != logits.shape[:-1]
        or not all(map(_by_token, nodes))
        or any(v.role != "weight" for v in leaves)
    ):
        raise UnsupportedError(f"an output head that is not a function of one token's state in {gemms[-1].place}")
    head = outline(HEADS[body.role], body, [hidden, *leaves], [logits])
    head.role, head.inputs[0].name = HEADS[body.role], "hidden"
    body.outputs[0] = hidden
    if tapped := [value for value in body.outputs[1:] if state_of(value) is None]:
        _carry(body, head, tapped)
    body.prune()
    body.prune_inputs()
    return head


def _squeezed(body: Graph, gemm: Node) -> Value:
    """The GEMM's input without its last axis but one. The GEMM comes to read that."""
    b, x, place = Builder(), gemm[0], body.nodes.index(gemm)
    hidden = b.op("reshape", x, shape=(*x.shape[:-2], x.shape[-1]))
    gemm.operands[0] = b.op("reshape", hidden, shape=x.shape)
    body.nodes[place:place] = b.nodes
    return hidden


def _carry(body: Graph, head: Graph, tapped: list[Value]) -> None:
    """The layers' states that a drafter reads go after the hidden state, in one row, so they go wherever it does."""
    hidden, builder = body.outputs[0], Builder()
    row = builder.cat([hidden, *(builder.cast(value, hidden.dtype) for value in tapped)], -1)
    body.nodes += builder.nodes
    body.outputs = [row, *(value for value in body.outputs[1:] if value not in tapped)]
    derive_input(head, "hidden", lambda b, _: b.slice(Value(row.type, "hidden", "input"), -1, 0, hidden.dim(-1)))


def _by_token(node: Node) -> bool:
    if node.op in ("slice", "cat", "softmax", "index_select"):
        return bool(node.attrs["axis"] == node.output.rank - 1)
    return node.op in (*ELEMENTWISE, *NORMS, "linear", "dequantize", "constant", "reshape", "expand")
