"""What the scheduler must know of a model, read from its stored IR."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from edgellm.generation.work import Work
from edgellm.ir import Graph, Module, Node, Value
from edgellm.ir.match import scalar
from edgellm.passes.adapters import tables_of
from edgellm.passes.rounds import Shape, reads_hidden, round_shapes

Rings = tuple[tuple[int, int], ...]  # of each kind of ring buffer: its capacity, and the keys a token sees


class Drafting(NamedTuple):
    kind: Literal["", "ngram", "model", "head"] = ""
    shapes: tuple[Shape, ...] = ()  # that a round can have
    target_work: Work = Work()
    work: Work = Work()
    rings: Rings = ()  # the drafter's own

    @classmethod
    def of(cls, module: Module, drafts: int) -> Drafting:
        shapes, target = tuple(round_shapes(module, drafts)), Work.of(module["decoder"], module["head"])
        if (draft := module.find("draft")) is None:
            return cls("ngram", shapes, target)
        work = Work.of(draft, module["draft_head"])
        return cls("head" if reads_hidden(draft) else "model", shapes, target, work, _rings(draft))


@dataclass(frozen=True)
class Traits:
    slots: int
    context: int
    chunk: int  # tokens that one prefill takes
    stepwise: int = 1  # tokens that are quicker as decode steps than as a prefill
    drafts: int = 0
    prefix_cache: bool = True
    recurrent: bool = False  # its state can go back only to a snapshot
    rings: Rings = ()
    rope_switch: int | None = None  # longrope rotates every key differently once the text is longer than this
    lockstep: bool = False  # its code takes one position for the whole batch
    resumable: bool = True  # all its state follows from a prefill of its tokens. Otherwise it must generate them again
    drafting: Drafting = Drafting()  # noqa: RUF009 (immutable)
    adapters: int = 0  # that the device holds at once

    @classmethod
    def of(cls, module: Module, context: int, drafts: int, prefix_cache: bool) -> Traits:
        decoder, processor = module["decoder"], module.find("logits_processor")
        nodes = [node for graph in module.walk() for node in graph.nodes]
        return cls(
            slots=decoder.largest.get("batch", 1),
            context=context,
            chunk=decoder.largest["tokens"],
            stepwise=6 if module.find("encoder") else 1,
            drafts=drafts,
            prefix_cache=prefix_cache,
            recurrent=any(value.role == "recurrent" for value in decoder.inputs),
            rings=_rings(decoder),
            rope_switch=_rope_switch(nodes),
            lockstep=any(node.op == "amax" and _is_input(node[0], "past") for node in nodes),
            resumable=processor is None,
            drafting=Drafting.of(module, drafts) if drafts else Drafting(),
            adapters=max((table.dim(0) for table in tables_of(module)), default=0),
        )


def _rings(decoder: Graph) -> Rings:
    """A ring holds its window, less the new token, and a whole chunk."""
    capacities = {value.dim(2) for value in decoder.inputs if value.kind == "ring"}
    return tuple((capacity, capacity - decoder.largest["tokens"] + 1) for capacity in sorted(capacities))


def _rope_switch(nodes: list[Node]) -> int | None:
    limits = (scalar(node[1]) for node in nodes if node.op == "gt" and _is_input(node[0], "length"))
    return next((int(limit) for limit in limits if limit is not None), None)


def _is_input(value: Value, name: str) -> bool:
    while value.op in ("cast", "reshape"):
        value = value.node[0]
    return value.role == "input" and value.name == name
