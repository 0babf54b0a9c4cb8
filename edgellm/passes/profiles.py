"""Plans each network's optimisation profile from the shapes of its own inputs, and checks it before TensorRT does."""

from __future__ import annotations

from typing import NamedTuple

from edgellm.base import targets
from edgellm.errors import UnsupportedError
from edgellm.ir import Graph, Module, Node, Range, Value, evaluate

MAX_RANK = 8


class Profile(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def networks_of(module: Module) -> list[Graph]:
    engines = (node for graph in module.graphs.values() for node in graph.nodes if node.op == "engine")
    return list(dict.fromkeys(node.attrs[key] for node in engines for key in ("graph", "full") if key in node.attrs))


def profile_of(value: Value, network: Graph) -> Profile:
    return Profile(*(value.type.concrete({name: r[n] for name, r in network.ranges.items()}) for n in range(3)))


def repair_ranges(module: Module) -> int:
    """Gives each size a max of at least 1, and a min at which every op is defined.

    Some releases of TensorRT crash on an input that is empty throughout a profile. torch traces as if no size were
    0 or 1, so it may allow those where, say, a convolution's window would not fit.
    """
    repaired = 0
    for graph in module.walk():
        before = dict(graph.ranges)
        graph.ranges = {name: Range(r.min, max(r.opt, 1), max(r.max, 1)) for name, r in before.items()}
        for node in graph.nodes:
            names = {name for value in (*node.inputs, *node.outputs) for name in value.type.symbols}
            for floor in (1, 2):
                if names and not _is_defined(node, {name: r.min for name, r in graph.ranges.items()}):
                    lifted = {n: min(max(graph.ranges[n].min, floor), graph.ranges[n].opt) for n in names}
                    graph.ranges |= {name: graph.ranges[name]._replace(min=low) for name, low in lifted.items()}
        repaired += sum(before[name] != bounds for name, bounds in graph.ranges.items())
    return repaired


def _is_defined(node: Node, sizes: dict[str, int]) -> bool:
    try:
        shapes = [value.type.concrete(sizes) for value in (*node.inputs, node.output)]
    except ZeroDivisionError:
        return False
    if any(size < 0 for size in shapes[-1]):
        return False
    if node.op == "slice":
        start, size, step = (evaluate(node.attrs[name], sizes) for name in ("start", "size", "step"))
        return size == 0 or 0 <= start <= start + (size - 1) * step < shapes[0][node.attrs["axis"]]
    if node.op == "topk":
        return bool(node.attrs["k"] <= shapes[0][node.attrs["axis"]])
    if node.op == "rnn":
        return shapes[0][0] > 0
    if node.op == "conv":
        return 0 not in shapes[0][1:] + shapes[-1][1:]
    return node.op not in ("amax", "amin", "gather", "index_select") or 0 not in shapes[0] or 0 in shapes[-1]


def plan_profiles(module: Module) -> int:
    """Returns the number of inputs whose shape varies."""
    networks = networks_of(module)
    for network in networks:
        check_network(network)
    return sum(bool(value.type.symbols) for network in networks for value in network.inputs)


def check_volumes(network: Graph, release: tuple[float, ...]) -> None:
    """`release` is that of the TensorRT which is to build it."""
    if release >= targets.LARGE_TENSORS:
        return
    for node in network.nodes:
        for value in (*node.inputs, *node.outputs):
            if (count := evaluate(value.type.numel, network.largest)) > targets.OLD_TENSOR_LIMIT:
                raise UnsupportedError(
                    f"{node.place} has a tensor of {count:,} elements, and TensorRT takes under 2³¹ before 10.10. "
                    'Use a later JetPack, kernels="auto", or a smaller max_context, max_batch or prefill_chunk.'
                )


def check_network(network: Graph) -> None:
    for value in network.inputs:
        for axis, (low, best, high) in enumerate(zip(*profile_of(value, network), strict=True)):
            if not (0 <= low <= best <= high and high > 0):
                raise UnsupportedError(
                    f"an input of {network.name}, {value}, whose axis {axis} would range over {low}, {best}, {high}"
                )
    for node in network.nodes:
        if node.output.rank > MAX_RANK:
            raise UnsupportedError(f"a tensor of {node.output.rank} axes, past TensorRT's {MAX_RANK}, in {node.place}")
        if node.op == "kernel" and any(0 in value.shape for value in node.inputs):
            raise UnsupportedError(f"an input of a kernel that is always empty in {node.place}")
