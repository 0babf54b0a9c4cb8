"""Adds a drafter that was compiled on its own to the target model's module, in a namespace of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping

from edgellm.ir import Builder, Module
from edgellm.ir.graph import GraphRole
from edgellm.ir.rewrite import derive_input
from edgellm.ir.serialize import from_json, to_json

NAMESPACE = "draft."  # of its weights, its state, its groups and its modules
ROLES: dict[GraphRole, GraphRole] = {"decoder": "draft", "head": "draft_head"}


def join_drafter(module: Module, drafter: Module, shared: Mapping[str, str]) -> None:
    """`shared` gives the target model's name for each weight that the drafter takes from it."""
    drafter = from_json(to_json(drafter))
    for graph in drafter.walk():
        graph.role = ROLES.get(graph.role, graph.role)
        graph.name = graph.role or NAMESPACE + graph.name
        for node in (node for node in graph.nodes if node.module):
            node.module = NAMESPACE + node.module
    for graph in drafter.graphs.values():
        for value in (value for value in graph.inputs if value.role != "input"):
            value.name = shared.get(value.name, NAMESPACE + value.name)
        module.graphs[graph.name] = graph
    _fit_vocabulary(module)


def _fit_vocabulary(module: Module) -> None:
    """Two models with one tokenizer may pad their embeddings to different sizes."""
    head, builder = module["draft_head"], Builder()
    logits, wanted = head.outputs[0], module["head"].outputs[0].dim(-1)
    if (own := logits.dim(-1)) < wanted:
        never = builder.reshape(builder.constant(-math.inf, logits.dtype), (1, 1, 1))
        logits = builder.cat([logits, builder.expand(never, (*logits.shape[:-1], wanted - own))], -1)
        derive_input(module["draft"], "tokens", lambda b, tokens: b.binary("minimum", tokens, own - 1))
    head.outputs[0] = builder.slice(logits, -1, 0, wanted)
    head.nodes += builder.nodes
