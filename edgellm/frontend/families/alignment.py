"""The program that shows where in its source each of a decoder's tokens looks. Only those who ask for that run it."""

from __future__ import annotations

from collections.abc import Sequence

from edgellm.ir import Builder, Graph
from edgellm.ir.graph import ancestors
from edgellm.passes.specialise import with_sizes


def alignment_graph(body: Graph, heads: Sequence[Sequence[int]]) -> Graph:
    """A prefill of one sequence that gives float32 [1, tokens, heads, source]: cross-attention's weights.

    `heads` are (layer, head). The attention kernel never writes its weights out, so plain layers compute them again.
    They do so after the last layer, so that layers with different heads still share their engines.
    """
    graph, b = with_sizes(body, "alignment", {"batch": 1}), Builder()
    cross = [node for node in graph.nodes if node.op == "attention" and node[1].kind == "cross"]
    scores = []
    for layer, head in heads:
        node = cross[layer]
        queries = b.transpose(b.slice(node[0], 2, head, 1), 1, 2)  # [1, 1, tokens, size]
        keys = b.transpose(b.slice(node[1], 1, head, 1))  # [1, 1, size, source]
        scores.append(b.mul(b.matmul(b.widen(queries), b.widen(keys)), node.attrs["scale"]))
    weights = b.op("softmax", b.transpose(b.cat(scores, 1), 1, 2), axis=3)
    needed = set(ancestors([weights]))
    graph.nodes, graph.role = graph.nodes + b.nodes, ""
    graph.outputs = [weights, *(cache for cache in graph.outputs[1:] if cache.producer in needed)]
    graph.prune()
    graph.prune_inputs()
    return graph
