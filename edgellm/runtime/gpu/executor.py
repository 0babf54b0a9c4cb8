"""Queues a program's engines, kernels and copies, each with its addresses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from edgellm.base.progress import counting
from edgellm.ir import Graph, Module, Node, Value, evaluate
from edgellm.kernels.loader import arguments_of
from edgellm.passes.memory import Layout
from edgellm.passes.profiles import networks_of
from edgellm.runtime.gpu.device import Device
from edgellm.runtime.machine import Observer


class Executor:
    """Programs run one after another, so they share one arena and one TensorRT workspace."""

    def __init__(self, device: Device, programs: Mapping[str, Graph], layouts: Mapping[str, Layout]) -> None:
        self.device, self.programs, self.layouts = device, programs, layouts
        steps = [(node, graph) for graph in programs.values() for node in graph.nodes]
        networks = networks_of(Module(dict(programs)))
        self.engines = {network: device.load_engine(network) for network in counting("engine", networks)}
        counters = [evaluate(node.attrs["launch"].counters, g.largest) for node, g in steps if node.op == "kernel"]
        self.arena = device.allocate(max(layout.size for layout in layouts.values()))
        self.workspace = device.allocate(max((engine.workspace_size for engine in self.engines.values()), default=0))
        self.counters = device.allocate(4 * max(counters, default=0))
        self.rehearsing = False  # as `GpuMachine.rehearsal` says

    def run(
        self,
        name: str,
        sizes: dict[str, int],
        inputs: Mapping[str, int],
        output: int,
        observe: Observer | None = None,
        only: Iterable[Node] | None = None,
        apart: Mapping[Value, int] | None = None,
    ) -> list[int]:
        """`inputs` gives each input's address by name, and `output` that of the first output. Returns those of all.

        `only` gives the steps to queue, and is read as they are. For timing, `apart` puts values outside the arena.
        """
        graph, layout = self.programs[name], self.layouts[name]
        locate = self.locator(name, inputs, output, apart)

        def addresses(values: Iterable[Value | None]) -> list[int]:
            return [locate(value) if value else 0 for value in values]

        if self.rehearsing and not self.device.capturing:
            only = _until_each_engine_has_run(graph)
        for node in graph.nodes if only is None else only:
            operands, results = addresses(node.operands), addresses(node.outputs)
            if node.op == "engine":
                full = "full" in node.attrs and graph.largest.items() <= sizes.items()
                self.device.enqueue(
                    self.engines[node.attrs["full" if full else "graph"]], sizes, operands + results, self.workspace
                )
            elif node.op == "store":
                self.device.copy(operands[0], operands[1], node.output.type.nbytes(sizes))
            elif node.op == "kernel":
                launch, scratch = node.attrs["launch"], self.arena + layout.scratch
                arguments = arguments_of(launch, sizes, operands, results, scratch, self.counters)
                self.device.launch(launch.kernel, launch.blocks(sizes), arguments)
            for value, address in zip(node.outputs, results, strict=True):
                if observe and value.name and not layout.homes[value].is_state:
                    observe(value.name, self.device.download(address, value.type.concrete(sizes), value.dtype.numpy))
        return addresses(graph.outputs)

    def locator(
        self, name: str, inputs: Mapping[str, int], output: int, apart: Mapping[Value, int] | None = None
    ) -> Callable[[Value], int]:
        """Gives each value's address in a `run` with these arguments."""
        graph, layout = self.programs[name], self.layouts[name]
        homes = {value: self.arena + offset for value, offset in layout.offsets.items()} | dict(apart or {})
        homes |= {layout.homes[graph.outputs[0]]: output} | {value: inputs[value.name] for value in graph.inputs}
        return lambda value: homes[layout.homes[value]]


def _until_each_engine_has_run(program: Graph) -> list[Node]:
    """Layers share their engines, so this is seldom more than the first few."""
    firsts = {node.attrs["graph"]: n for n, node in reversed(list(enumerate(program.nodes))) if node.op == "engine"}
    return program.nodes[: max(firsts.values(), default=-1) + 1]
