"""A plain module's one network, with its weights as inputs or frozen into constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from edgellm.ir import Graph, Module
from edgellm.lowering.build import Standalone, with_constants
from edgellm.lowering.library import TensorRT
from edgellm.passes.epilogues import absorb_sibling_biases, declare_reshaped, flatten_gemms, split_biases
from edgellm.passes.freeze import fold_batch_norms
from edgellm.passes.half_attention import ends_attention, use_half_attention
from edgellm.passes.half_gelu import use_half_gelu
from edgellm.passes.im2col import convolutions_as_gemms, ends_convolution
from edgellm.passes.join_batch_norms import join_batch_norms
from edgellm.passes.plan import plain_network
from edgellm.passes.simplify import simplify
from edgellm.passes.sink_permutes import sink_permutes
from edgellm.passes.true_masks import drop_true_masks

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class ModuleNetwork:
    graph: Graph  # its inputs are `inputs`, then `weights`, then the constants
    inputs: list[int]  # which of a call's tensors it reads
    weights: list[str]
    outputs: list[int]  # which of the module's outputs it writes
    frozen: Standalone | None


def module_network(module: Module, tensorrt: TensorRT, constants: Arrays | None = None) -> ModuleNetwork:
    """The weights that `constants` names are frozen."""
    first = [drop_true_masks, use_half_attention, *([] if constants else [join_batch_norms]), simplify]
    graph, reads, writes = plain_network(module, first)
    given = [n for n, value in enumerate(module["module"].inputs) if value.role == "input"]
    place = {n: index for index, n in enumerate(given)}
    inputs = [value for value in graph.inputs if value.role == "input"]
    weights = [value for value in graph.inputs if value.role == "weight" and value.name not in (constants or {})]
    read, names = [place[n] for n in reads if n in place], [value.name for value in weights]
    arrays = dict(constants or {})
    if constants:
        for value in weights:
            value.role = "input"
        fold_batch_norms(graph, arrays)
    if tensorrt.is_rtx and convolutions_as_gemms(graph):
        sink_permutes(graph, ends_convolution)
    sink_permutes(graph, ends_attention)
    if constants:
        absorb_sibling_biases(graph)
    flatten_gemms(graph)
    use_half_gelu(graph)
    split_biases(graph)
    declare_reshaped(graph, weights)
    uses = graph.uses()
    fixed = [value for value in graph.inputs if constants and value.role == "weight" and uses[value]]
    graph.inputs = [*inputs, *weights, *fixed]
    return ModuleNetwork(graph, read, names, writes, with_constants(graph, arrays) if constants else None)
