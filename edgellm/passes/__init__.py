"""The passes, in order, and the driver that runs them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from edgellm.base.targets import Target
from edgellm.errors import CompilerError
from edgellm.ir import Module
from edgellm.ir.verify import verify
from edgellm.passes.activations import fuse_activations
from edgellm.passes.adapters import add_adapters
from edgellm.passes.attention import fuse_attention
from edgellm.passes.choose_kernels import choose_kernels
from edgellm.passes.decompose import decompose
from edgellm.passes.delta_rule import fuse_head_repeat
from edgellm.passes.empty import fold_empty
from edgellm.passes.fold import fold_constants
from edgellm.passes.fp8_caches import Factors, quantize_caches
from edgellm.passes.full_chunks import pin_full_chunks
from edgellm.passes.group import group_layers
from edgellm.passes.head import split_head
from edgellm.passes.inline import inline_layers
from edgellm.passes.norms import fuse_norms
from edgellm.passes.pack import Chooser, pack_weights
from edgellm.passes.partition import partition
from edgellm.passes.positions import anchor_positions
from edgellm.passes.profiles import plan_profiles, repair_ranges
from edgellm.passes.quantize_activations import quantize_activations
from edgellm.passes.query_scale import fuse_query_scale
from edgellm.passes.rings import shrink_rings
from edgellm.passes.rope import fuse_rope
from edgellm.passes.scatters import pad_scatters
from edgellm.passes.short_prefill import add_short_prefill
from edgellm.passes.siblings import fuse_siblings
from edgellm.passes.simplify import simplify
from edgellm.passes.slots import index_slots
from edgellm.passes.sort_experts import sort_experts
from edgellm.passes.specialise import specialise

Pass = Callable[[Module], int]  # changes the module, and says how many places matched


@dataclass(frozen=True)
class PassReport:
    name: str
    matched: int
    seconds: float


def fusing_passes() -> list[Pass]:
    """The first of the portable passes. After them each matrix has the name that it is packed under."""
    return [
        fold_empty,
        simplify,
        anchor_positions,
        fold_constants,
        fuse_activations,
        fuse_norms,
        fuse_rope,
        fuse_attention,
        fuse_query_scale,
        fuse_head_repeat,
    ]


def portable_passes(
    packings: Chooser | None = None, cache_factors: Factors | None = None, *, lora: tuple[int, int] = (0, 0)
) -> list[Pass]:
    """These depend on no target. A bundle stores their result. `lora` is the rank and the entries for adapters."""
    pack: list[Pass] = [partial(pack_weights, choose=packings), simplify] if packings else []
    return [
        *fusing_passes(),
        *pack,
        fuse_siblings,
        *([partial(add_adapters, rank=lora[0], entries=lora[1])] if lora[0] else []),
        simplify,
        fold_constants,
        shrink_rings,
        *([partial(quantize_caches, factors=cache_factors)] if cache_factors else []),
        split_head,
        group_layers,
    ]


def plain_passes() -> list[Pass]:
    """For a plain module. None of them makes new weights, so the engine can read the module's own."""
    return [fold_empty, simplify, fuse_activations, fuse_norms, fuse_rope, fuse_attention, simplify, repair_ranges]


def target_passes(target: Target, kernels: str, link: str = "split", drafts: int = 0, slots: int = 1) -> list[Pass]:
    """These turn stored IR into programs for one GPU. They run again at load, so a bundle outlives its engines."""
    chosen = _kernel_passes(target) if kernels == "auto" else []
    cut: list[Pass] = [inline_layers, partial(partition, plugins=True)] if link == "plugin" else [partition]
    short: list[Pass] = [add_short_prefill] if chosen else []
    programs: list[Pass] = [partial(specialise, drafts=drafts), *short, fold_empty, repair_ranges]
    networks: list[Pass] = [*cut, partial(pin_full_chunks, target=target), plan_profiles]
    return [
        *programs,
        partial(quantize_activations, target=target),
        *chosen,
        decompose,
        pad_scatters,
        partial(index_slots, slots=slots),
        *networks,
    ]


def whole_network_passes(plugins_for: Target | None) -> list[Pass]:
    """These leave each graph as one network."""
    chosen = _kernel_passes(plugins_for) if plugins_for else []
    return [*chosen, decompose, pad_scatters, inline_layers, fold_empty]


def _kernel_passes(target: Target) -> list[Pass]:
    return [sort_experts, partial(choose_kernels, target=target)]


def run_passes(module: Module, passes: Sequence[Pass], verify_each: bool = True) -> list[PassReport]:
    """The last pass is always verified."""
    reports = []
    for step in passes:
        name, start = getattr(step, "func", step).__name__, time.perf_counter()
        matched = step(module)
        try:
            if verify_each or step is passes[-1]:
                verify(module)
        except CompilerError as error:
            raise CompilerError(f"After the pass {name}: {error}") from None
        reports.append(PassReport(name, matched, round(time.perf_counter() - start, 3)))
    return reports
