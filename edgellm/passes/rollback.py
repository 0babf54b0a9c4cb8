"""Lets a program go back to any token of its last run. The input "kept" says which, counting from 0.

Caches need nothing, since entries past a sequence's length are masked and then overwritten.
"""

from __future__ import annotations

from edgellm.ir import Builder, DType, Graph, TensorType, Value
from edgellm.ir.ops import with_axis
from edgellm.ir.rewrite import derive_input
from edgellm.ops import recurrent_state
from edgellm.ops.recurrence import one_of_each_run


def _kept(rows: int) -> Value:
    return Value(TensorType(DType.I32, (rows,)), "kept", "input")


def history_name(state: str) -> str:
    return f"{state}.history"


def keep_history(graph: Graph, rows: int, tokens: int) -> None:
    """Makes each recurrent op keep its state after every token. That state is apart from the slots."""
    kept, done = _kept(rows), set[Graph]()
    for node in graph.nodes:
        if (where := recurrent_state(node)) and where.count_operand is not None:
            state, updated = node[where.operand], node.outputs[where.result]
            state.type = updated.type = TensorType(state.dtype, with_axis(state.shape, 0, rows * tokens))
            state.name, state.kind = history_name(state.name), "history"
            node.operands[where.count_operand], node.attrs = kept, node.attrs | {"history": True}
        elif node.op == "call":
            if (group := node.attrs["graph"]) not in done:
                done.add(group)
                keep_history(group, rows, tokens)
            node.operands.append(kept)
            for outer, inner in zip([*node.inputs, *node.outputs], [*group.inputs, *group.outputs], strict=True):
                outer.type = inner.type
                if inner.kind == "history":
                    outer.name, outer.kind = history_name(outer.name), "history"
    graph.inputs.append(kept)


def select_kept(graph: Graph) -> None:
    """Cuts the first output down to the kept token's row. The tokens after that one are padding."""
    b, (rows, tokens, width) = Builder(), graph.outputs[0].type.concrete()
    kept = _kept(rows)
    chosen = one_of_each_run(b, b.reshape(graph.outputs[0], (rows * tokens, width)), kept)
    graph.outputs[0] = b.reshape(chosen, (rows, 1, width))
    graph.inputs.append(kept)
    graph.nodes += b.nodes
    derive_input(graph, "count", lambda b, _: b.add(kept, 1))
