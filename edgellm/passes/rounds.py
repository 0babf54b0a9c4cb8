"""The shapes that a round of speculation can have, and what its programs do beyond the stored graphs.

verify, head_verify   the target model, on each row's last token and its drafts
draft_first           the drafter, on the tokens that the round before picked. It gives the state of the last one kept
draft, draft_head     the drafter on its own last draft, and its logits
draft_prefill         the drafter on a chunk of one sequence
draft_follow          a draft head on the tokens of a plain step, which keeps its KV cache whole

Each drafter's `past` is the position of the first token that it is fed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from edgellm.base.options import MAX_DRAFTS
from edgellm.ir import Builder, Graph, Module, Value
from edgellm.ir.rewrite import copy_nodes, derive_input
from edgellm.passes.rollback import keep_history, select_kept

Shape = tuple[int, int]  # the rows of a batch, and the drafts for each


def round_shapes(module: Module, drafts: int) -> list[Shape]:
    """Those whose tokens the GEMV kernels take. Each has programs of its own, so only a few counts are offered."""
    if not drafts:
        return []
    slots = module["decoder"].largest.get("batch", 1)
    buckets = sorted({min(rows, slots, draft_batch(module)) for rows in (1, 2, 4)})
    counts = sorted({min(count, drafts) for count in (1, 3, MAX_DRAFTS)})
    return [(rows, count) for rows in buckets for count in counts if rows * (count + 1) <= MAX_DRAFTS + 1]


def round_suffix(rows: int, count: int, drafts: int) -> str:
    """Of the names of a shape's programs. One row with all the drafts has none."""
    return "" if (rows, count) == (1, drafts) else f"_{rows}x{count + 1}"


def draft_batch(module: Module) -> int:
    """The most rows that the drafter takes. Up to format 3, an MTP head took one."""
    return (module.find("draft") or module["decoder"]).largest.get("batch", 1)


def reads_hidden(draft: Graph) -> bool:
    """Whether it is a head, which pairs each token with the target model's hidden state at the position before."""
    return any(value.name == "hidden" for value in draft.inputs)


def drafting_bytes(module: Module, drafts: int) -> int:
    """The workspace of a drafter with weights: its hidden states, and the recurrent state that it saves in a round."""
    if (draft := module.find("draft")) is None:
        return 0
    rows = max(rows for rows, _ in round_shapes(module, drafts))
    saved = sum(value.type.nbytes({"batch": rows}) for value in draft.inputs if value.role == "recurrent")
    return saved + 2 * draft.outputs[0].type.nbytes(draft.largest | {"batch": 1})


def adapt_to_rounds(module: Module, shapes: Sequence[Shape], features: Graph | None) -> None:
    """`module` has the programs, as copies of the stored graphs."""
    drafts = max((count for _, count in shapes), default=0)
    for rows, count in shapes:
        suffix = round_suffix(rows, count, drafts)
        keep_history(module.graphs[f"verify{suffix}"], rows, count + 1)
        if first := module.graphs.get(f"draft_first{suffix}"):
            select_kept(first)
    for name, head in module.graphs.items():
        if head.role == "draft" and reads_hidden(head):
            derive_input(head, "past", lambda b, past: b.binary("maximum", b.sub(past, 1), 0))  # 0 in a padding row
            if features and name.startswith(("draft_first", "draft_prefill", "draft_follow")):
                derive_input(head, "hidden", partial(_project, features))


def _project(features: Graph, b: Builder, hidden: Value) -> Value:
    sizes = {name: size for name, size in zip(("batch", "tokens"), hidden.shape, strict=False) if isinstance(size, int)}
    values = {value: replace(value, type=value.type.substitute(sizes)) for value in features.inputs}
    copy_nodes(b, features.nodes, values, sizes)
    return values[features.outputs[0]]
