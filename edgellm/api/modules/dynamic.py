"""An fx graph as a function that is compiled when it is called, and again if its inputs leave the profile."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from edgellm.api.modules.build import finish
from edgellm.api.modules.executable import MAX_CHECKED_SHAPES, Executable, Shapes
from edgellm.api.modules.program import Program
from edgellm.api.modules.weights import LiveWeights, Stamps, snapshot
from edgellm.base.artifacts import Artifacts, cache_folder
from edgellm.bundle.signature import strided_input
from edgellm.errors import EdgeLLMError
from edgellm.frontend.guards import Assumptions
from edgellm.frontend.hf import compat
from edgellm.frontend.plain import Traced, export_module, trace_module
from edgellm.ir import Range
from edgellm.lowering.destination import Destination

LARGEST_COUNT = 1 << 24


class Flat(nn.Module):
    """The graph as a function of tensors alone. A whole number that varies arrives as the length of one."""

    def __init__(self, graph: fx.GraphModule, arguments: Sequence[Any]) -> None:
        super().__init__()
        self.graph = graph
        self.examples = [example_of(node) for node in graph.graph.find_nodes(op="placeholder")]
        results = map(example_of, graph.graph.output_node().all_input_nodes)
        self.results = [x for x in results if isinstance(x, Tensor)]  # whose device counts if no argument has one
        self.kinds = self.classify(arguments)
        self.fixed = [_fixed(x) if kind == "fixed" else None for x, kind in zip(arguments, self.kinds, strict=True)]
        self.places = [n for n, kind in enumerate(self.kinds) if kind in ("tensor", "count")]  # of the tensors
        self.numbers = [(n, kind) for n, kind in enumerate(self.kinds) if kind in ("count", "fixed")]

    def classify(self, arguments: Sequence[Any]) -> list[Any]:
        """Each is a "tensor", a "count", "fixed", or the argument and axis whose size it is."""
        axes = {
            compat.expression(size): (n, axis)
            for n, example in enumerate(self.examples)
            if isinstance(example, Tensor)
            for axis, size in enumerate(example.shape)
            if isinstance(size, torch.SymInt)
        }
        kinds: list[Any] = []
        for x, example, node in zip(
            arguments, self.examples, self.graph.graph.find_nodes(op="placeholder"), strict=True
        ):
            if isinstance(x, Tensor):
                wrapped_float = x.dtype == torch.float64 and all(user.target == "item" for user in node.users)
                kinds.append("fixed" if wrapped_float else "tensor")
            elif not isinstance(example, torch.SymInt) or not node.users:
                kinds.append("fixed" if node.users else "unused")
            else:
                kinds.append(axes.get(compat.expression(example)) or ("count" if 2 <= x <= LARGEST_COUNT else "fixed"))
        return kinds

    def tensors(self, arguments: Sequence[Any]) -> list[Tensor] | None:
        """None if the arguments differ in what is fixed."""
        given = list(arguments)
        for n, kind in self.numbers:
            if not (2 <= given[n] <= LARGEST_COUNT if kind == "count" else _fixed(given[n]) == self.fixed[n]):
                return None
            if kind == "count":
                given[n] = torch.empty(given[n], dtype=torch.bool)
        return list(map(given.__getitem__, self.places))

    def dynamic_shapes(self) -> list[dict[int, Any]]:
        pairs = zip(self.examples, self.kinds, strict=True)
        shapes = ([x] if kind == "count" else x.shape for x, kind in pairs if kind in ("tensor", "count"))
        return [{axis: Dim.AUTO for axis, size in enumerate(s) if isinstance(size, torch.SymInt)} for s in shapes]

    def forward(self, tensors: list[Tensor]) -> Any:
        given = iter(tensors)
        slots: list[Any] = [next(given) if kind in ("tensor", "count") else None for kind in self.kinds]
        arguments = []
        for slot, kind, fixed, example in zip(slots, self.kinds, self.fixed, self.examples, strict=True):
            if kind == "fixed":
                arguments.append(SimpleNamespace(item=lambda x=fixed: x) if isinstance(example, Tensor) else fixed)
            elif isinstance(kind, tuple):
                arguments.append(slots[kind[0]].shape[kind[1]])
            else:
                arguments.append(slot.shape[0] if kind == "count" else slot)
        return fx.Interpreter(self.graph).run(*arguments)  # unlike a call, this keeps each node's source line


@dataclass
class _Variant:
    """`inputs`, `live` and `fixed` are places among the graph's tensors, which the traced constants follow."""

    flat: Flat
    traced: Traced
    program: Program
    weights: LiveWeights
    inputs: list[int]
    live: list[int]
    fixed: list[int]
    frozen: Stamps  # of `fixed`
    _holds: dict[tuple[int, ...], bool] = field(default_factory=dict)

    def fit(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Shapes] | None:
        if (tensors := self.flat.tensors(arguments)) is None:
            return None
        try:
            shapes = self.program.shapes_of([tensors[n] for n in self.inputs])
        except EdgeLLMError:
            return None
        if (key := tuple(shapes.sizes.values())) not in self._holds:
            if len(self._holds) >= MAX_CHECKED_SHAPES:
                self._holds.clear()
            self._holds[key] = self.traced.assumptions.hold(shapes.sizes)
        return (tensors, shapes) if self._holds[key] and self._has_frozen(tensors) else None

    def run(self, tensors: list[Tensor], shapes: Shapes) -> Any:
        program, everything = self.program, [*tensors, *self.traced.tensors.values()]
        if program.signature.reads_strides and not all(x.is_contiguous() for x in tensors):
            raise strided_input("An input")
        with program.counting_memory(shapes.sizes):
            program.start()
            weights = self.weights.bind(list(map(everything.__getitem__, self.live)))
            home = program.home_of(tensors or self.flat.results)
            results = program([tensors[n] for n in self.inputs], weights, shapes, home)
        return self.traced.results.unflatten(results)

    def _has_frozen(self, tensors: list[Tensor]) -> bool:
        """torch.compile gives one graph to every module of a class, so the weights may be another module's."""
        if self.frozen.unchanged(given := list(map(tensors.__getitem__, self.fixed))):
            return True
        if self.frozen.same_tensors(given):
            raise EdgeLLMError(
                "A parameter or buffer has changed since torch.compile froze it. Call torch.compiler.reset() to "
                "freeze the new values, or leave out freeze."
            )
        return False


class DynamicGraph(nn.Module):
    """Parameters are among its arguments, so unless they are frozen the engine reads them as they are now."""

    def __init__(self, graph: fx.GraphModule, where: Destination, freeze: bool = False) -> None:
        super().__init__()
        self.source, self.where, self.freeze = graph, where, freeze
        self.variants: list[_Variant] = []
        self._buffers_at = [compat.is_buffer(node) for node in graph.graph.find_nodes(op="placeholder")]
        self._lock = threading.Lock()

    def forward(self, *arguments: Any) -> Any:
        with self._lock:
            for variant in reversed(self.variants):
                if fit := variant.fit(arguments):
                    return variant.run(*fit)
            self.variants.append(variant := self._compile(arguments))
            fit = variant.fit(arguments)
            assert fit is not None
            return variant.run(*fit)

    def _compile(self, arguments: Sequence[Any]) -> _Variant:
        flat, tensors, exported = export_graph(self.source, arguments)
        traced, artifacts = trace_module(flat, exported, (tensors,), {}, around_example), Artifacts([cache_folder()])
        module, signature = traced.module, traced.signature
        given = list(module.inputs("input").values())
        aliased = {*signature.written_inputs, *(result.get("view_of") for result in signature.results)}
        for value, x, n in zip(given, tensors, flat.places, strict=True):
            resident = isinstance(x, nn.Parameter) or self._buffers_at[n]
            if resident and value.name not in aliased and not value.type.symbols:
                value.role = "weight"
        place = {name: n for n, name in enumerate([*(value.name for value in given), *traced.tensors])}
        everything = [*tensors, *traced.tensors.values()]
        fixed = [
            v for name, v in module.inputs("weight").items() if self.freeze and name not in signature.written_weights
        ]
        constants = {value.name: snapshot(value, everything[place[value.name]]) for value in fixed}
        finish(module, flat, self.where, artifacts, constants)
        executable = Executable(module, signature, artifacts, constants.copy if self.freeze else None)
        program = Program(executable, self.where.device)
        inputs, live = ([place[name] for name in names] for names in (program.paths, executable.weights))
        frozen = [place[name] for name in constants if name not in traced.tensors]
        weights, stamps = LiveWeights(program, copy_always=True), Stamps([tensors[n] for n in frozen])
        return _Variant(flat, traced, program, weights, inputs, live, frozen, stamps)


def export_graph(graph: fx.GraphModule, arguments: Sequence[Any]) -> tuple[Flat, list[Tensor], ExportedProgram]:
    flat = Flat(graph, arguments)
    tensors = flat.tensors(arguments)
    assert tensors is not None
    shapes = (flat.dynamic_shapes(),) if tensors else None  # torch fails on the shapes of no tensors
    with torch.inference_mode(False):
        return flat, tensors, export_module(flat, (tensors,), {}, shapes)


def around_example(ranges: dict[str, Range], assumptions: Assumptions) -> dict[str, Range]:
    """A profile that ends at a power of two, so that nearby sizes share it, unless the trace fails at its ends."""
    ranges = {
        name: Range(r.min, r.opt, min(r.max, max(16, 2 << (r.opt - 1).bit_length()))) for name, r in ranges.items()
    }
    low, best, high = ({name: bounds[n] for name, bounds in ranges.items()} for n in range(3))
    low, high = (end if assumptions.hold(end) else best for end in (low, high))
    return {name: Range(low[name], max(low[name], high[name] // 2), high[name]) for name in ranges}


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _fixed(x: Any) -> Hashable:
    fixed: Hashable = x.item() if isinstance(x, Tensor) else x
    return fixed
