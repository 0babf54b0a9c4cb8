"""Plans each network's optimisation profile from the shapes of its own inputs, and checks it before TensorRT does."""

from __future__ import annotations

from typing import NamedTuple

from edgellm.errors import UnsupportedError
from edgellm.ir import Graph, Module, Value

MAX_RANK = 8


class Profile(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def networks_of(module: Module) -> list[Graph]:
    engines = (node for graph in module.graphs.values() for node in graph.nodes if node.op == "engine")
    return list(dict.fromkeys(node.attrs["graph"] for node in engines))


def profile_of(value: Value, network: Graph) -> Profile:
    return Profile(*(value.type.concrete({name: r[n] for name, r in network.ranges.items()}) for n in range(3)))


def plan_profiles(module: Module) -> int:
    """Returns the number of inputs whose shape varies."""
    varying = 0
    for network in networks_of(module):
        for value in network.inputs:
            for axis, (low, best, high) in enumerate(zip(*profile_of(value, network), strict=True)):
                # Some releases of TensorRT crash on an input that is empty in a whole profile.
                if not (0 <= low <= best <= high and high > 0):
                    raise UnsupportedError(
                        f"an input of {network.name}, {value}, whose axis {axis} would range over {low}, {best}, {high}"
                    )
            varying += bool(value.type.symbols)
        for node in network.nodes:
            if node.output.rank > MAX_RANK:
                raise UnsupportedError(
                    f"a tensor of {node.output.rank} axes, past TensorRT's {MAX_RANK}, in {node.place}"
                )
    return varying
