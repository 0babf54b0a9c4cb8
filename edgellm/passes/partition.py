"""Cuts each program at its kernels and layers, and wraps the plain ops between the cuts as `engine` nodes.

Afterwards a program is a flat list of `engine`, `kernel`, `store` and `reshape` nodes; a reshape moves nothing.
Networks of the same structure are one object, and become one engine.
"""

from __future__ import annotations

from collections.abc import Sequence

from edgellm.ir import Builder, Graph, Module, Node, Value
from edgellm.ir.graph import ancestors
from edgellm.ir.ops import REDUCTIONS, updates
from edgellm.ir.printer import fingerprint
from edgellm.ir.rewrite import copy_nodes, outline, size_carriers
from edgellm.ops.fusion import unshaped
from edgellm.passes.inline import inline

# Reductions over alternating axes that one engine may chain, as Sinkhorn's iteration does. TensorRT's build time grows
# exponentially with them: 8 take half a minute.
MAX_TURNS = 4


def partition(module: Module, plugins: bool = False) -> int:
    """With `plugins`, kernels stay inside the networks."""
    cuts = ("call", "store") if plugins else ("kernel", "call", "store")
    networks: dict[str, Graph] = {}
    for graph in list(module.walk()):
        _Cutter(graph, networks, cuts).run()
    return len(networks)


class _Cutter:
    """Plain ops wait until a cut needs them, which gathers them into the fewest engines."""

    def __init__(self, graph: Graph, networks: dict[str, Graph], cuts: tuple[str, ...]) -> None:
        self.cuts = cuts
        self.graph, self.networks, self.builder = graph, networks, Builder()
        self.ready: dict[Value, Value] = {value: value for value in graph.inputs}  # in memory, as the new graph's value
        self.constant: set[Value] = set()  # depends on no input, so each engine makes its own
        for node in graph.nodes:
            if self.constant.issuperset(node.inputs):
                self.constant.update(node.outputs)
        self.engines = 0
        self.chains: dict[Value, tuple[int, tuple[int, ...]]] = {}  # such reductions, and the last one's axes

    def run(self) -> None:
        for n, node in enumerate(self.graph.nodes):
            if node.op == "call":
                # All that a layer does not depend on is done before it, not between it and the next.
                late = set(node.outputs)
                for later in self.graph.nodes[n + 1 :]:
                    if later.op in self.cuts or late.intersection(later.inputs):
                        late.update(later.outputs)
                ahead = [v for x in self.graph.nodes[n:] if x.op in self.cuts for v in x.inputs if v not in late]
                self._provide(ahead if self._pending(node.inputs) else node.inputs)
                self._inline(node)
            elif node.op in self.cuts:
                self._provide([*node.inputs, *self._results_from_old_state(node)])
                copy_nodes(self.builder, [node], self.ready)
            elif node.op not in ("matmul", "conv") and node.output not in self.constant:
                self._limit_chain(node)
        self._provide(self.graph.outputs)
        self.graph.nodes, self.graph.outputs = self.builder.nodes, [self.ready[v] for v in self.graph.outputs]

    def _limit_chain(self, node: Node) -> None:
        waiting = (self.chains[value] for value in node.inputs if value in self.chains and value not in self.ready)
        turns, last = max(waiting, default=(0, ()))
        if node.op in REDUCTIONS and (axes := tuple(axis - node.output.rank for axis in node.attrs["axes"])) != last:
            if turns == MAX_TURNS:
                self._provide(node.inputs)
            turns, last = turns % MAX_TURNS + 1, axes
        self.chains[node.output] = turns, last

    def _results_from_old_state(self, cut: Node) -> list[Value]:
        """These cannot wait, since `cut` overwrites what they are computed from."""
        states = {cut[index] for index in updates(cut).values()}
        readers = (
            x for x in self.graph.nodes if x.op not in (*self.cuts, "reshape") and states & set(map(unshaped, x.inputs))
        )
        return [value for node in readers for value in node.outputs]

    def _inline(self, call: Node) -> None:
        results = inline(self.builder, call, [self.ready[value] for value in call.inputs])
        self.ready.update(zip(call.outputs, results, strict=True))
        self.graph.layers = [*self.graph.layers, results]
        for value in results:
            value.name = call.module  # lets `verify` find each layer's result

    def _pending(self, values: Sequence[Value]) -> list[Value]:
        return [root for root in dict.fromkeys(map(unshaped, values)) if root not in self.ready]

    def _provide(self, values: Sequence[Value]) -> None:
        if wanted := self._pending(values):
            self._engine(wanted)
        for value in values:
            if value not in self.ready:
                self.ready[value] = self.builder.reshape(self.ready[unshaped(value)], value.shape)

    def _engine(self, wanted: list[Value]) -> None:
        nodes = ancestors(wanted, stop=self.ready)
        inside = set(nodes)
        # A result that later work needs too is kept, rather than computed again.
        waiting = [x for x in self.graph.nodes if x not in inside and x.op != "reshape" and x.output not in self.ready]
        later = {unshaped(value) for value in [*(v for node in waiting for v in node.inputs), *self.graph.outputs]}
        kept = [value for node in nodes for value in node.outputs if value in later and value not in self.constant]
        outputs = list(dict.fromkeys([*wanted, *kept]))
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value in self.ready))
        inputs += size_carriers(nodes, inputs, self.ready)
        network = outline(f"{self.graph.name}.{self.engines}", self.graph, inputs, outputs)
        self.engines += 1
        self.builder.module, self.builder.source = nodes[-1].module, nodes[-1].source
        network = self.networks.setdefault(fingerprint(network), network)
        engine = self.builder.node("engine", *(self.ready[value] for value in inputs), graph=network)
        self.ready.update(zip(outputs, engine.outputs, strict=True))
