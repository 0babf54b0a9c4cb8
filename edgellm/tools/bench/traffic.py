"""The bytes of weights and state that a step of a program must read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from edgellm.ir import Graph, Node, Value, evaluate
from edgellm.ir.ops import updates

HELD = ("weight", "cache", "recurrent")


@dataclass(frozen=True)
class Traffic:
    """Activations are left out, since they stay in the GPU's cache."""

    sizes: Mapping[str, int]
    context: int  # tokens in each sequence

    def of(self, step: Node, homes: Mapping[Value, Value]) -> int:
        """`step` is a kernel or an engine."""
        if (body := step.attrs.get("graph")) is None:
            return 0
        held = {own: homes[given] for own, given in zip(body.inputs, step.inputs, strict=True)}
        return round(
            sum(
                own.type.nbytes(self.sizes) * max(self._shares(own, body), default=0)
                for own, home in held.items()
                if home.role in HELD
            )
        )

    def _shares(self, value: Value, body: Graph) -> Iterator[float]:
        """How much of `value` each of its users reads."""
        for node in (node for node in body.nodes if value in node.inputs):
            if node.op in ("reshape", "dequantize", "cast"):
                yield from self._shares(node.output, body)
            elif node.op == "kernel":  # a plugin layer
                inner = node.attrs["graph"]
                yield from self._shares(inner.inputs[node.inputs.index(value)], inner)
                for updated in (node.outputs[n] for n, index in updates(node).items() if node[index] is value):
                    yield from self._shares(updated, body)
            elif node.op == "attention" and value in node.operands[1:3]:
                reach = node.attrs["window"] or node.attrs["chunk"] or self.context
                yield min(1, min(reach, self.context) / value.dim(2))
            elif node.op == "expert_linear" or (node.op == "index_select" and value is node[0]):
                index, axis = (node[1], node.attrs["axis"]) if node.op == "index_select" else (node[2], 0)
                share = min(1, evaluate(index.type.numel, self.sizes) / evaluate(value.shape[axis], self.sizes))
                yield share * (max(self._shares(node.output, body), default=1) if node.op == "index_select" else 1)
            elif node.op == "store_slots":
                yield 0
            elif node.op == "kv_update":
                yield from self._shares(node.output, body)
            else:
                yield 1
