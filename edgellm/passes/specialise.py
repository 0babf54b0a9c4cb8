"""Makes the programs that generation runs, each a copy of the body or the head with at most one size left open.

Prefill takes one sequence at a time, so no sequence is ever padded to another's length.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from edgellm.ir import Builder, Graph, Module, Node, Range, Value
from edgellm.ir.rewrite import Rewriter, copy_nodes, rewrite
from edgellm.ops.attention import has_blocks
from edgellm.passes.rounds import adapt_to_rounds, draft_batch, reads_hidden, round_shapes, round_suffix

SCORED_TOKENS = 64  # rows of logits that `logits` computes at a time
# Batches up to these sizes have programs of their own, so that a large max_batch does not slow them. Larger ones
# share one program, padded to a power of two.
SMALL_BATCHES = (2, 4, 8)
Programs = dict[str, tuple[Graph, dict[str, int]]]  # what each is a copy of, and its fixed sizes


def specialise(module: Module, drafts: int = 0) -> int:
    """Any other graph, such as an encoder, is a program as it stands."""
    decoder = module.find("decoder")
    programs = _generating(module) if decoder else {}
    programs |= _speculating(module, drafts) if drafts else {}
    shapes, features = round_shapes(module, drafts), module.find("draft_features")
    copied = {features, *(graph for graph, _ in programs.values())}
    programs |= {name: (graph, {}) for name, graph in module.graphs.items() if graph not in copied}
    module.graphs = {name: with_sizes(graph, name, sizes) for name, (graph, sizes) in programs.items()}
    adapt_to_rounds(module, shapes, features)
    return len(programs)


def batch_bucket(rows: int, max_batch: int) -> tuple[int, str]:
    """The size that a batch is padded to, and the suffix of the names of its decode and head programs."""
    size = min(1 << (rows - 1).bit_length(), max_batch)
    return size, "" if size == 1 else f"_{size}" if size in SMALL_BATCHES and size < max_batch else "_batch"


def _generating(module: Module) -> Programs:
    body, head = module["decoder"], module["head"]
    rows = min(SCORED_TOKENS, body.ranges["tokens"].max)
    programs: Programs = {
        "prefill": (body, {"batch": 1}),
        "decode": (body, {"batch": 1, "tokens": 1}),
        "head": (head, {"batch": 1, "tokens": 1}),
        "head_rows": (head, {"batch": 1, "tokens": rows}),
    }
    if "batch" in body.ranges:
        programs |= {"decode_batch": (body, {"tokens": 1}), "head_batch": (head, {"tokens": 1})}
        for size in (size for size in SMALL_BATCHES if size < body.ranges["batch"].max):
            sizes = {"batch": size, "tokens": 1}
            programs |= {f"decode_{size}": (body, sizes), f"head_{size}": (head, sizes)}
    return programs


def _speculating(module: Module, drafts: int) -> Programs:
    """`edgellm.passes.rounds` says what each is for."""
    body, draft, shapes = module["decoder"], module.find("draft"), round_shapes(module, drafts)
    slots, programs = body.largest.get("batch", 1), Programs()
    for rows, count in shapes:
        suffix, sizes = round_suffix(rows, count, drafts), {"batch": rows, "tokens": count + 1}
        programs |= {f"verify{suffix}": (body, sizes), f"head_verify{suffix}": (module["head"], sizes)}
        programs |= {f"draft_first{suffix}": (draft, sizes)} if draft else {}
    if draft is None:
        return programs

    def step(name: str, graph: Graph, rows: int) -> Programs:
        size, suffix = batch_bucket(rows, slots)
        return {f"{name}{suffix}": (graph, {"tokens": 1} | ({} if suffix == "_batch" else {"batch": size}))}

    programs |= {"draft_prefill": (draft, {"batch": 1})} | step("draft", draft, 1)
    for rows, count in shapes:
        programs |= step("draft_head", module["draft_head"], rows) | (step("draft", draft, rows) if count > 1 else {})
    for rows in range(1, draft_batch(module) + 1) if reads_hidden(draft) else ():
        programs |= step("draft_follow", draft, rows)
    return programs


def with_sizes(graph: Graph, name: str, sizes: Mapping[str, int]) -> Graph:
    """A copy in which each of `sizes` is fixed."""
    inputs = [replace(value, type=value.type.substitute(sizes)) for value in graph.inputs]
    values, builder = dict(zip(graph.inputs, inputs, strict=True)), Builder()
    groups: dict[Graph, Graph] = {}
    for node in graph.nodes:
        if node.op == "call":
            group = node.attrs["graph"]
            if group not in groups:
                groups[group] = with_sizes(group, f"{name}.{group.name}", sizes)
            node = replace(node, attrs={"graph": groups[group]})
        copy_nodes(builder, [node], values, sizes)
    ranges: dict[str, Range] = {symbol: bounds for symbol, bounds in graph.ranges.items() if symbol not in sizes}
    copy = Graph(name, inputs, builder.nodes, [values[value] for value in graph.outputs], ranges, graph.role)
    rewrite(copy, _drop_trivial)
    rewrite(copy, _drop_blocks)
    return copy


def _drop_blocks(b: Rewriter, node: Node) -> Value | None:
    """Only prefill takes tokens that see each other. A step of a fixed length is causal, and so has a kernel."""
    fixed = has_blocks(node) and isinstance(node[0].shape[1], int)
    return b.op("attention", *node.operands[:5], **node.attrs) if fixed else None


def _drop_trivial(b: Rewriter, node: Node) -> Value | None:
    """With sizes of 1 known, some rearrangements move nothing."""
    if node.op == "permute":
        moved = [axis for axis in node.attrs["order"] if node[0].shape[axis] != 1]
        trivial = moved == sorted(moved)
    else:
        trivial = node.op in ("reshape", "expand", "slice") and node[0].type.numel == node.output.type.numel
    return b.reshape(node[0], node.output.shape) if trivial else None
