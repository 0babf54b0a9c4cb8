"""An estimate of a decode step's time from the IR, as the bytes that the GPU could read meanwhile."""

from __future__ import annotations

from typing import NamedTuple

from edgellm.ir import Graph, Value
from edgellm.ir.graph import ancestors

LAYER_LATENCY = 2**18  # for each SM. It is what a layer takes on an H100 beyond reading its weights


class Work(NamedTuple):
    """One token's pass through a model."""

    layers: int = 0
    shared_bytes: int = 0  # of weights that all tokens of a step share
    expert_bytes: int = 0  # of those that each reads for itself

    @classmethod
    def of(cls, body: Graph, head: Graph) -> Work:
        layers = [node.attrs["graph"] for node in body.nodes if node.op == "call"]
        shared = experts = 0
        for graph in (*layers, head):
            shares = _expert_shares(graph)
            weights = [value for value in graph.inputs if value.role == "weight"]
            shared += sum(value.type.nbytes() for value in weights if value not in shares)
            experts += sum(round(value.type.nbytes() * shares.get(value, 0)) for value in weights)
        return cls(len(layers), shared, experts)

    def time(self, multiprocessors: int) -> int:
        return self.shared_bytes + self.expert_bytes + self.layers * LAYER_LATENCY * multiprocessors


def _expert_shares(graph: Graph) -> dict[Value, float]:
    """Of each weight that holds experts, the part that one token reads."""
    return {
        value: node[2].dim(1) / node[1].dim(0)
        for node in graph.nodes
        if node.op == "expert_linear"
        for value in (node[1], *(each for maker in ancestors([node[1]]) for each in maker.inputs))
    }
