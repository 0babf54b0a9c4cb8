"""Finds attention: first where a model multiplies it out by hand, then where it is causal and reads a cache."""

from __future__ import annotations

from collections.abc import Iterator

from edgellm.errors import UnsupportedError
from edgellm.ir import Module, Node, Value
from edgellm.ir.match import match, matches, scalar, uncast, unrepeat
from edgellm.ir.rewrite import Rewriter, rewrite_module

MASKED = -1e4  # an additive mask at or below this hides a key


def fuse_attention(module: Module) -> int:
    rewrite_module(module, _written_out)
    fused = sum(node.op == "sdpa" for graph in module.walk() for node in graph.nodes)
    rewrite_module(module, _cached)
    for graph in module.walk():
        _check_cache_reads(graph.nodes)
    return fused


def _written_out(b: Rewriter, node: Node) -> Value | None:
    """softmax(q kᵀ * scale, under a mask or none) v, laid out [B, H, S, D] or [B, S, D]."""
    if node.op != "matmul" or not (found := match(("matmul", ("softmax", "scores"), "v"), node.output)):
        return None
    rank = node.output.rank
    if rank not in (3, 4) or uncast(node[0]).node.attrs["axis"] != rank - 1:
        return None
    for scores, mask in _unmasked(b, found["scores"]):
        scale = 1.0
        while scores.op in ("mul", "div") and (factor := scalar(scores.node[1])):
            scale, scores = scale * (factor if scores.op == "mul" else 1 / factor), uncast(scores.node[0])
        if scores.op != "matmul" or scores.shape != found["scores"].shape:
            continue
        q, k, v = uncast(scores.node[0]), uncast(b.transpose(uncast(scores.node[1]))), found["v"]
        alike = q.dtype is k.dtype is v.dtype and k.shape[:-1] == v.shape[:-1] and k.shape[:-2] == q.shape[:-2]
        if not alike or q.rank != rank or (rank == 4 and not isinstance(q.shape[1], int)):
            continue
        if rank == 3:
            q, k, v = (b.unsqueeze(x, 1) for x in (q, k, v))
            mask = b.unsqueeze(mask, 1) if mask and mask.rank == 3 else mask
        mixed = b.op("sdpa", b.transpose(q, 1, 2), k, v, mask, None, scale=scale, softcap=0.0)
        return b.reshape(b.cast(b.transpose(mixed, 1, 2), node.output.dtype), node.output.shape)
    return None


def _unmasked(b: Rewriter, scores: Value) -> Iterator[tuple[Value, Value | None]]:
    """Each way to read `scores` as other scores under a mask."""
    yield scores, None
    yield from ((found["scores"], found["mask"]) for found in matches(("add", "scores", "mask"), scores))
    if found := match(("where", "condition", "a", "b"), scores):
        if (scalar(found["b"]) or 0) <= MASKED:
            yield found["a"], found["condition"]
        elif (scalar(found["a"]) or 0) <= MASKED:
            yield found["b"], b.op("logical_not", found["condition"])


def _cached(b: Rewriter, node: Node) -> Value | None:
    if node.op != "sdpa" or (mask := _causal_mask(node.operands[3])) is None:
        return None
    if (sinks := node.operands[4]) and sinks.rank > 1:  # the kernels take one for each head
        return None
    q, keys, values = node[0], unrepeat(b, node[1], 1), unrepeat(b, node[2], 1)
    if keys.shape[1] != values.shape[1]:
        keys, values = node[1], node[2]
    limits = {name: mask.attrs[name] for name in ("window", "chunk")}
    return b.op("attention", q, keys, values, mask[0], node.operands[4], *mask.inputs[1:], **limits, **node.attrs)


def _causal_mask(mask: Value | None) -> Node | None:
    if mask is None:
        return None
    if (found := match(("where", "visible", 0.0, "hidden"), mask)) and (scalar(found["hidden"]) or 0) <= MASKED:
        mask = found["visible"]
    return mask.node if mask.op == "causal_mask" else None


def _check_cache_reads(nodes: list[Node]) -> None:
    """A cache has a fixed length, with stale entries at its end. Code that takes it for the past alone is wrong."""
    unmasked: set[Value] = set()  # values that depend on stale entries
    masks: set[Value] = set()
    for node in nodes:
        if node.op == "causal_mask" or (masks.intersection(node.inputs) and not _ends_attention(node)):
            masks.update(node.outputs)
        if node.op == "kv_update" or (unmasked.intersection(node.inputs) and not _ends_attention(node)):
            unmasked.update(node.outputs)
        if node.op in ("sdpa", "softmax") and unmasked.intersection(node.inputs) and masks.isdisjoint(node.inputs):
            raise UnsupportedError(f"attention over the cache with a mask of its own in {node.place}")


def _ends_attention(node: Node) -> bool:
    return node.op in ("attention", "sdpa", "softmax") or (node.op == "matmul" and _is_weights(node[0]))


def _is_weights(value: Value) -> bool:
    while value.op in ("cast", "reshape", "slice"):
        value = value.node[0]
    return value.op == "softmax"
