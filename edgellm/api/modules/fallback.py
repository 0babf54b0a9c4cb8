"""Leaves the ops that have no translation to PyTorch, and compiles the runs of ops between them."""

from __future__ import annotations

import logging
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.passes.split_module import split_module

from edgellm.api.modules.dynamic import DynamicGraph, around_example
from edgellm.bundle.signature import strided_input
from edgellm.errors import EdgeLLMError
from edgellm.frontend.aten.strided import depends_on_layout, views
from edgellm.frontend.export import decomposed, is_scalar, needed_nodes, tracing
from edgellm.frontend.plain import refusal, translation_of
from edgellm.lowering.destination import Destination


class SplitModule(nn.Module):
    """`fallbacks` says what is left to PyTorch."""

    def __init__(self, parts: fx.GraphModule, program: ExportedProgram, fallbacks: list[str]) -> None:
        super().__init__()
        self.parts, self.fallbacks, self._spec = parts, fallbacks, program.call_spec
        self._reads_strides = any(map(depends_on_layout, needed_nodes(program.graph)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = self._spec.in_spec.flatten_up_to((args, kwargs))
        if self._reads_strides and not all(x.is_contiguous() for x in given if isinstance(x, Tensor)):
            raise strided_input("An input")
        with torch.no_grad():
            results = self.parts(*given)
        return self._spec.out_spec.unflatten(results)

    def save(self, path: object) -> NoReturn:
        raise EdgeLLMError(f"A bundle cannot hold what runs in PyTorch: {'; '.join(self.fallbacks)}.")


def split(module: nn.Module, program: ExportedProgram, where: Destination) -> SplitModule | None:
    """None if everything translates."""
    with tracing(module, refusal):
        program = decomposed(program, always=True)
    translation, _ = translation_of(program, around_example)
    if not translation.failures:
        return None
    logging.getLogger("edgellm").warning("Left to PyTorch: %s.", "; ".join(translation.causes))
    translated = {node.name for node in needed_nodes(program.graph) - translation.failures.keys()}
    whole = program.module(check_guards=False)
    for name in program.graph_signature.buffers_to_mutate.values():  # calls leave the caller's module as it was
        path, _, leaf = name.rpartition(".")
        setattr(whole.get_submodule(path), leaf, whole.get_buffer(name).clone())
    whole.graph.set_codegen(fx.graph.CodeGen())  # flat arguments and results
    whole.graph.eliminate_dead_code()
    whole.recompile()
    runs: dict[fx.Node, int] = {}  # even ones are ours
    current = 0
    for node in whole.graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem:
            runs[node] = current if node.op != "call_function" else runs[node.args[0]]
            continue
        ours = node.name in translated and not any(_is_complex(each) for each in (node, *node.all_input_nodes))
        if not is_scalar(node) or any(isinstance(each.meta.get("val"), Tensor) for each in node.all_input_nodes):
            current += current % 2 == (ours and not is_scalar(node))
        runs[node] = current
    if any(_loses_layout(node, runs) for node in runs if depends_on_layout(node)):
        raise refusal(
            module, "as_strided of a tensor that is not laid out as a new, contiguous one, after an op left to PyTorch"
        )
    parts = split_module(whole, whole, runs.__getitem__, keep_original_order=True)
    for name, part in list(parts.named_children()):
        if isinstance(part, fx.GraphModule) and int(name.removeprefix("submod_")) % 2 == 0:
            setattr(parts, name, DynamicGraph(part, where))
    return SplitModule(parts, program, translation.causes)


def _loses_layout(node: fx.Node, runs: dict[fx.Node, int]) -> bool:
    """Whether the memory that an `as_strided` reads comes from an engine, whose results are contiguous copies."""
    chain = views(node)
    ours = [each for each in chain if each.op == "call_function" and runs[each] != runs[node] and runs[each] % 2 == 0]
    return bool(ours) and (ours[0] is not chain[-1] or not ours[0].meta["val"].is_contiguous())


def _is_complex(node: fx.Node) -> bool:
    return isinstance(example := node.meta.get("val"), Tensor) and example.is_complex()
