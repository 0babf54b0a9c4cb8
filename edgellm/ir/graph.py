"""Values, nodes, graphs and the module that holds them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, final

from edgellm.ir.sizes import Size, evaluate
from edgellm.ir.types import DType, TensorType

# A "cache" is state whose stale entries are masked; "recurrent" state is zero at the start of a sequence.
Role = Literal["input", "weight", "cache", "recurrent", "result"]
# What an input is, where its role does not say enough.
Kind = Literal[
    "",
    "ring",  # a KV cache that holds only a sliding window, as a ring buffer
    "cross",  # the KV cache of cross-attention, which the encoder writes
    "history",  # recurrent state after each token of a round, so that drafts can be rolled back
    "zero_points",  # of a low-bit matrix
    "kv_scale",  # of an FP8 KV cache
    "lora",  # a table of adapters' factors, which the runtime fills
]
# What an entry graph, and each program made from it, is for.
GraphRole = Literal[
    "",  # a group of layers, a network, or a program that only its own task knows
    "decoder",  # tokens to hidden states
    "head",  # hidden states to logits, from which tokens are sampled
    "draft",  # the decoder and the head of a drafter
    "draft_head",
    "draft_features",  # the decoder's result to the hidden state that a drafter takes
    "encoder",
    "text_encoder",  # a padded batch of texts to an embedding or a score for each
    "vision",
    "logits_processor",  # runs between the head and the sampler
    "module",  # the whole of a plain module
]


@final
@dataclass(eq=False, repr=False)
class Value:
    type: TensorType
    name: str = ""
    role: Role = "result"
    producer: Node | None = None
    kind: Kind = ""

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def op(self) -> str:
        """The op that makes this value; empty for an input."""
        return self.producer.op if self.producer else ""

    @property
    def node(self) -> Node:
        assert self.producer is not None
        return self.producer

    @property
    def is_state(self) -> bool:
        return self.role in ("cache", "recurrent")

    def dim(self, axis: int) -> int:
        """The size of a static axis."""
        return evaluate(self.type.shape[axis])

    def __repr__(self) -> str:
        return f"{self.name or self.op}: {self.type}"


@dataclass(eq=False, repr=False)
class Node:
    op: str
    operands: list[Value | None]  # None stands for an optional operand that is absent
    attrs: dict[str, Any]
    outputs: list[Value] = field(default_factory=list)
    module: str = ""  # path of the nn.Module that ran it
    source: str = ""  # file:line

    @property
    def inputs(self) -> list[Value]:
        """The operands that are present."""
        return [value for value in self.operands if value is not None]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def place(self) -> str:
        return (self.module or "the model") + (f" ({self.source})" if self.source else "")

    def __getitem__(self, index: int) -> Value:
        """An operand that must be present."""
        value = self.operands[index]
        assert value is not None
        return value


class Range(NamedTuple):
    min: int
    opt: int
    max: int


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order that can be run. Weights and state are inputs; updated state is an output."""

    name: str
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    ranges: dict[str, Range] = field(default_factory=dict)  # of each symbol
    role: GraphRole = ""
    layers: list[list[Value]] = field(default_factory=list)  # the results of each call that `partition` has inlined

    @property
    def largest(self) -> dict[str, int]:
        return {name: bounds.max for name, bounds in self.ranges.items()}

    def uses(self) -> Counter[Value]:
        return Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

    def prune(self) -> None:
        """Drop the nodes that no output needs."""
        needed = set(ancestors(self.outputs))
        self.nodes = [node for node in self.nodes if node in needed]

    def prune_inputs(self) -> None:
        uses = self.uses()
        self.inputs = [value for value in self.inputs if uses[value]]


@dataclass(eq=False)
class Module:
    """Entry graphs. Their weight and state inputs are shared by name."""

    graphs: dict[str, Graph]
    # How a folded weight is computed from others. Spent once the weights are written, so never stored.
    recipes: dict[str, Value] = field(default_factory=dict)

    @property
    def largest(self) -> dict[str, int]:
        """Of each symbol, in any graph."""
        return dict(sorted(pair for graph in self.graphs.values() for pair in graph.largest.items()))

    def find(self, role: GraphRole) -> Graph | None:
        """The first entry graph with this role."""
        return next((graph for graph in self.graphs.values() if graph.role == role), None)

    def __getitem__(self, role: GraphRole) -> Graph:
        """As `find`, for a graph that must be there."""
        graph = self.find(role)
        assert graph is not None, role
        return graph

    def walk(self) -> Iterator[Graph]:
        """The entry graphs and the layer groups that they call, each once, groups first."""
        called = (node.attrs["graph"] for graph in self.graphs.values() for node in graph.nodes if node.op == "call")
        return iter([*dict.fromkeys(called), *self.graphs.values()])

    def inputs(self, *roles: Role) -> dict[str, Value]:
        return {value.name: value for graph in self.graphs.values() for value in graph.inputs if value.role in roles}


def ancestors(values: Iterable[Value], stop: Iterable[Value] = ()) -> list[Node]:
    """The nodes that compute `values` from `stop` and the inputs, in an order that follows structure alone."""
    done, stops = dict[Node, None](), set(stop)
    stack = [(value.producer, False) for value in reversed(list(values)) if value not in stops]
    while stack:
        node, ready = stack.pop()
        if node is None or node in done:
            continue
        if ready:
            done[node] = None
        else:
            stack.append((node, True))
            stack.extend((value.producer, False) for value in reversed(node.inputs) if value not in stops)
    return list(done)
