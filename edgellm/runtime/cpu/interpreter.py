"""Evaluates a graph node by node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from edgellm.ir import Graph, Node, Value, ops
from edgellm.ir.rewrite import fix_sizes
from edgellm.ops import FUSED
from edgellm.runtime.cpu.tensors import torch_dtype


def _prod(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True, dtype=x.dtype)
    return x


def _index_select(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.index_select(axis, index.flatten()).reshape(*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])


def _conv(x: Tensor, weight: Tensor, *, shape: tuple[int, ...], **how: Any) -> Tensor:
    result: Tensor = getattr(functional, f"conv{x.ndim - 2}d")(x, weight, **how)
    return result


# Of the plain ops. A fused op's is the reference in its record.
MEANINGS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in (*ops.ELEMENTWISE, "matmul") if hasattr(torch, name)},
    **{name: getattr(functional, name) for name in ("silu", "gelu", "softplus")},
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "constant": lambda value, dtype: torch.tensor(value, dtype=torch_dtype(dtype)),
    "size": lambda size: torch.tensor(size),
    "iota": lambda size: torch.arange(size),
    "cast": lambda x, dtype: x.to(torch_dtype(dtype)),
    "reshape": lambda x, shape: x.reshape(shape),
    "permute": lambda x, order: x.permute(order),
    "expand": lambda x, shape: x.expand(shape),
    "slice": lambda x, axis, start, size, step: x[(slice(None),) * axis + (slice(start, start + size * step, step),)],
    "cat": lambda *parts, axis: torch.cat(parts, axis),
    "sum": lambda x, axes: x.sum(axes, keepdim=True, dtype=x.dtype),
    "mean": lambda x, axes: x.mean(axes, keepdim=True),
    "amax": lambda x, axes: x.amax(axes, keepdim=True),
    "amin": lambda x, axes: x.amin(axes, keepdim=True),
    "prod": _prod,
    "conv": _conv,
    "softmax": lambda x, axis: x.softmax(axis),
    "cumsum": lambda x, axis: x.cumsum(axis, dtype=x.dtype),
    "topk": lambda x, k, axis, largest: x.topk(k, axis, largest),
    "index_select": _index_select,
    "gather": lambda x, index, axis: x.gather(axis, index.long()),
    "scatter": lambda x, index, source, axis: x.scatter(axis, index.long(), source),
    "store": lambda state, new: new,
    "store_slots": lambda state, new, slot: state.index_copy(0, slot[slot >= 0].long(), new[slot >= 0]),
}


def run(
    graph: Graph,
    inputs: Sequence[Tensor],
    sizes: Mapping[str, int],
    observe: Callable[[Node, Sequence[Tensor]], None] | None = None,
    step: Callable[[Node, Sequence[Any], Mapping[str, int]], Sequence[Any]] | None = None,
) -> list[Tensor]:
    """Run `graph` with each symbol at its value in `sizes`. Caches are updated in place. `step` replaces `run_node`."""
    values: dict[Value, Tensor] = dict(zip(graph.inputs, inputs, strict=True))
    remaining = graph.uses()
    for node in graph.nodes:
        results = (step or run_node)(node, [value and values[value] for value in node.operands], sizes)
        values.update(zip(node.outputs, results, strict=True))
        if observe:
            observe(node, results)
        for value in node.inputs:
            remaining[value] -= 1
            if not remaining[value]:
                del values[value]
    return [values[value] for value in graph.outputs]


def run_node(node: Node, operands: Sequence[Tensor | None], sizes: Mapping[str, int]) -> Sequence[Tensor]:
    if "graph" in node.attrs:
        return run(node.attrs["graph"], [tensor for tensor in operands if tensor is not None], sizes)
    meaning = FUSED[node.op].reference if node.op in FUSED else MEANINGS[node.op]
    result = meaning(*operands, **{name: fix_sizes(attr, sizes) for name, attr in node.attrs.items()})
    return [result] if isinstance(result, Tensor) else list(result)
