"""Compiles the checkpoint that `draft` names as a model of its own, and joins it to the target model's bundle."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from edgellm.frontend.export import refusing
from edgellm.frontend.families.drafters.choice import naming_draft
from edgellm.frontend.families.drafters.eagle3_source import Eagle3Source
from edgellm.frontend.quantized.choice import LowBits
from edgellm.frontend.source import Source
from edgellm.frontend.trace import refusal, trace
from edgellm.frontend.weights import Weights
from edgellm.ir import Module, Value
from edgellm.ir.packing import PARTS, Packing
from edgellm.passes import portable_passes, run_passes
from edgellm.passes.join_drafter import NAMESPACE, join_drafter
from edgellm.passes.pack import part_name


class CompiledDrafter:
    """Its methods take and give the names that the bundle has."""

    def __init__(self, low_bits: LowBits, source: Source, module: Module) -> None:
        """`low_bits` and `module` are the target model's, after the portable passes. That gets the drafter's graphs."""
        target, shared = low_bits.source, dict[str, str]()
        self.target, self.source, self.low_bits = target, source, LowBits(source)
        with naming_draft(target):
            own = source.trace() if isinstance(source, Eagle3Source) else trace(source)
            if isinstance(source, Eagle3Source):
                shared = source.shared_weights([*low_bits.tables, *module.inputs("weight")])
            for name, theirs in list(shared.items()):
                if theirs in low_bits.tables:
                    self.low_bits.share_table(name, low_bits.packings[theirs])
                    shared |= {part_name(name, part): part_name(theirs, part) for part in PARTS}
            with refusing(source.model, refusal):
                run_passes(own, portable_passes(*self.low_bits.choosers))
        join_drafter(module, own, shared)
        self.values = {NAMESPACE + name: value for name, value in own.inputs("weight").items() if name not in shared}
        self._weights = Weights(own, source, self.low_bits.parts)

    @property
    def packings(self) -> dict[str, Packing]:
        return {NAMESPACE + name: packing for name, packing in self.low_bits.packings.items()}

    def bind(self) -> None:
        with naming_draft(self.target):
            self.source.bind({name for value in self.values.values() for name in self._weights.origins(value)})
        self.low_bits.report_wide({name for value in self.values.values() for name in self._weights.leaves(value)})

    def is_random(self, weight: Value) -> bool:
        return self._weights.is_random(self.values[weight.name])

    def blocks(self, weight: Value) -> Iterator[NDArray[Any]]:
        return self._weights.blocks(self.values[weight.name])


def open_drafter_weights(target: Source, *, fetch: bool) -> bool:
    """As `Source.open_weights`."""
    with naming_draft(target):
        return target.drafter is not None and target.drafter.open_weights(fetch=fetch)
