"""A bundle's IR made ready for one target: its programs, their engines and kernels, and the memory they need."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edgellm.base.targets import GIB, Target
from edgellm.bundle import Manifest
from edgellm.errors import EdgeLLMError
from edgellm.ir import Graph, Module, Node, Value
from edgellm.ir.serialize import from_json, to_json
from edgellm.kernels.launch import Kernel, Launch
from edgellm.kernels.sampling import MARK, mask_bytes, random_kernel, sampling_kernels, scratch_bytes
from edgellm.passes import Pass, run_passes, target_passes, whole_network_passes
from edgellm.passes.adapters import tables_of
from edgellm.passes.empty import is_empty
from edgellm.passes.head import HEADS
from edgellm.passes.memory import SNAPSHOTS, Layout, buffer_sizes, lay_out, snapshot_sizes
from edgellm.passes.profiles import check_network, networks_of
from edgellm.passes.rounds import drafting_bytes


@dataclass(frozen=True)
class Memory:
    """In bytes. TensorRT's share of the workspace is an estimate until its engines are loaded."""

    weights: int
    state: int
    workspace: int
    snapshots: int = 0  # of recurrent state, for prefix reuse

    @property
    def total(self) -> int:
        return self.weights + self.state + self.workspace + self.snapshots


class Plan:
    @classmethod
    def of(cls, module: Module, target: Target, manifest: Manifest) -> Plan:
        """Of a bundle. Its export verified the IR after each pass, which would be a third of this call's time."""
        options = manifest.kernels, manifest.context, manifest.link, manifest.speculate, manifest.prefix_cache
        return cls(module, target, *options, verify_each=False)

    def __init__(
        self,
        module: Module,
        target: Target,
        kernels: str,
        context: int,
        link: str = "split",
        drafts: int = 0,
        prefix_cache: bool = True,
        verify_each: bool = True,
    ) -> None:
        self.module, self.target, self.context, self.drafts = module, target, context, drafts
        self.largest, self.prefix_cache = {"batch": 1} | module.largest, prefix_cache
        planned = from_json(to_json(module))
        passes = target_passes(target, kernels, link, drafts, self.largest["batch"])
        self.passes = run_passes(planned, passes, verify_each)
        self.programs = planned.graphs
        self.networks = networks_of(planned)
        self.weights = module.inputs("weight")
        self.states = planned.inputs("cache", "recurrent")
        self.vocabularies = {
            name: g.outputs[0].dim(-1) for name, g in self.programs.items() if g.role in HEADS.values()
        }

    @property
    def vocabulary(self) -> int:
        return self.vocabularies["head"]

    @cached_property
    def buffers(self) -> dict[str, int]:
        """The bytes of each input, weight and state. Programs share them by name."""
        return buffer_sizes(self.programs.values())

    @cached_property
    def launches(self) -> list[tuple[Launch, Graph]]:
        graphs = self.programs.values()
        return [(node.attrs["launch"], graph) for graph in graphs for node in graph.nodes if node.op == "kernel"]

    def kernels(self, random_weights: list[str]) -> list[Kernel]:
        """Every kernel that loading and generating will launch."""
        fills = (random_kernel(self.weights[name].dtype) for name in random_weights)
        sampling = (k for size in self.vocabularies.values() for k in sampling_kernels(size, self.drafts > 0))
        own = (launch.kernel for launch, _ in self.launches)
        return list(dict.fromkeys([*own, *sampling, *fills]))

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        return {name: lay_out(graph) for name, graph in self.programs.items()}

    @cached_property
    def groups(self) -> dict[Graph, list[Node]]:
        """Each group's graph, and the layers that call it."""
        groups = defaultdict(list)
        for node in (node for graph in self.module.graphs.values() for node in graph.nodes if node.op == "call"):
            groups[node.attrs["graph"]].append(node)
        return dict(groups)

    @cached_property
    def memory(self) -> Memory:
        results = {name: graph.outputs[0].type.nbytes(graph.largest) for name, graph in self.programs.items()}
        ends = sum(sorted(results.values())[-2:])
        workspace = (
            ends
            + max(layout.size for layout in self.layouts.values())
            + max((lay_out(network).size for network in self.networks), default=0)
            + self.largest["batch"]
            * sum(
                scratch_bytes(size) + mask_bytes(size) + MARK.itemsize * size
                for size in set(self.vocabularies.values())
            )
        )
        if self.drafts:
            workspace += drafting_bytes(self.module, self.drafts)
        weights = sum(value.type.nbytes() for value in (*self.weights.values(), *tables_of(self.module)))
        snapshots = self.prefix_cache * self.largest["batch"] * SNAPSHOTS * sum(snapshot_sizes(self.module).values())
        return Memory(weights, self._state(self.context), workspace, snapshots)

    def check_fit(self, available: int, where: str) -> None:
        memory = self.memory
        if memory.total <= available:
            return
        room = available - memory.weights - memory.workspace - memory.snapshots
        context = bisect_right(range(self.context), room, key=self._state) - 1
        way_out = f"A max_context of {context:,} would fit." if context >= 2 else "No context is short enough."
        way_out = way_out if self.states else "Compile with a smaller max_context or max_batch."
        snapshots = f", {memory.snapshots / GIB:.2f} for snapshots" if memory.snapshots else ""
        way_out += " prefix_cache=False leaves out the snapshots." if snapshots else ""
        raise EdgeLLMError(
            f"The model needs {memory.total / GIB:.2f} GiB at {self.context:,} tokens ({memory.weights / GIB:.2f} for "
            f"weights, {memory.state / GIB:.2f} for state, {memory.workspace / GIB:.2f} for workspace{snapshots}), "
            f"and {where} has {available / GIB:.2f}. {way_out}"
        )

    def _state(self, context: int) -> int:
        def size(state: Value) -> int:
            whole, slots = self.buffers[state.name], state.dim(2) if state.role == "cache" else 0
            spare = max(0, slots - self.context)  # up to format 3, a cache had room for drafts past the context
            follows_context = slots > 0 and spare <= self.drafts
            return whole // slots * min(slots, context + spare) if follows_context else whole

        return sum(map(size, self.states.values()))


def plain_network(module: Module, first: Sequence[Pass] = ()) -> tuple[Graph, list[int], list[int]]:
    """A plain module's one network, and which of the graph's inputs and outputs it has: none that is always empty."""
    planned = from_json(to_json(module))
    run_passes(planned, [*first, *whole_network_passes(None)])
    graph = planned["module"]
    writes = [n for n, value in enumerate(graph.outputs) if not is_empty(value)]
    graph.outputs = [graph.outputs[n] for n in writes]
    graph.prune()
    uses = graph.uses()
    reads = [n for n, value in enumerate(graph.inputs) if (uses[value] or value.type.symbols) and not is_empty(value)]
    graph.inputs = [graph.inputs[n] for n in reads]
    check_network(graph)
    return graph, reads, writes
