"""Gets a graph of ATen ops out of torch.export, and turns its failures into refusals."""

from __future__ import annotations

import contextlib
import io
import logging
import operator
import re
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from edgellm.errors import UnsupportedError, first_line
from edgellm.frontend.aten import find_translation
from edgellm.frontend.clamping import clamping_slices
from edgellm.frontend.hf import compat

_one_at_a_time = threading.RLock()  # torch.export and the hooks both use global state
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_aten = torch.ops.aten
_CLAMPED = "edgellm_clamped"  # marks a program that must be traced again in the same way
# Core ops, which torch.export would keep, that are simplest as torch itself decomposes them.
_ALSO_DECOMPOSED = [
    *(_aten.upsample_nearest1d, _aten.upsample_nearest2d, _aten.upsample_nearest3d, _aten.upsample_linear1d),
    *compat.NEAREST_EXACT,
    *(_aten.upsample_bilinear2d, _aten.upsample_bicubic2d, _aten.upsample_trilinear3d),
    _aten.col2im,
]


def is_model_code(filename: str) -> bool:
    plumbing = filename.endswith(
        ("contextlib.py", "generic.py", "deprecation.py", "masking_utils.py", "integrations/moe.py")
    )
    return not filename.startswith((*_LIBRARIES, "<")) and not plumbing


@contextlib.contextmanager
def tracing(model: nn.Module, refusal: Callable[[nn.Module, str], UnsupportedError]) -> Iterator[None]:
    """Whatever stops the block becomes a refusal that names the module and the line of model code."""
    try:
        with _one_at_a_time, _quiet(), torch.no_grad(), compat.plain_pool_division():
            yield
    except compat.ContractError:
        raise
    except Exception as error:
        paths = {id(module): path for path, module in model.named_modules()}
        module = line = ""
        for frame, number in traceback.walk_tb(error.__traceback__):
            module = paths.get(id(frame.f_locals.get("self")), module)
            if is_model_code(frame.f_code.co_filename):
                line = f" in {module or 'the model'} ({Path(frame.f_code.co_filename).name}:{number})"
        raise refusal(model, _cause(error) + line) from error


@contextlib.contextmanager
def refusing(model: nn.Module, refusal: Callable[[nn.Module, str], UnsupportedError]) -> Iterator[None]:
    """For our own stages, whose refusals name their place already and whose other errors are bugs."""
    try:
        yield
    except UnsupportedError as error:
        raise refusal(model, str(error)) from error


def export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """With named `Dim`s, what torch cannot prove of them is left in the graph, for `Assumptions` to try."""
    named = any(isinstance(leaf, Dim) for leaf in compat.tree_leaves(dynamic_shapes))
    if named:  # torch takes a size that is at most 2 to be 2
        dynamic_shapes = compat.tree_map_only(
            Dim, lambda d: Dim(d.__name__, min=d.min, max=3) if d.max == 2 else d, dynamic_shapes
        )
    return torch.export.export(
        module,
        args,
        kwargs,
        dynamic_shapes=dynamic_shapes,
        strict=False,
        prefer_deferred_runtime_asserts_over_guards=named,
    )


def export_clamping(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], shapes: Any) -> ExportedProgram:
    """As `export`, but a slice may pass the end of an axis at some of its sizes."""
    with clamping_slices():
        program = export(module, args, kwargs, shapes)
    program.graph_module.meta[_CLAMPED] = True
    return program


def decomposed(program: ExportedProgram, always: bool = False) -> ExportedProgram:
    """With no mutation, and with torch's decomposition of each op that has no translation.

    This traces the whole model again, so it is spent only on graphs that need it.
    """
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))
    if not always and all(_is_direct(node) for graph in graphs for node in needed_nodes(graph)):
        return program
    table: Any = torch.export.default_decompositions()
    table.update(compat.decompositions(_ALSO_DECOMPOSED))
    for op in [op for op in table.keys() if find_translation(op)]:  # noqa: SIM118 (a lazy table)
        table.pop(op)
    with contextlib.ExitStack() as stack:
        if program.graph_module.meta.get(_CLAMPED):
            stack.enter_context(clamping_slices())
            stack.enter_context(compat.no_guards_on_small_sizes())  # torch looks at the old sizes before it traces
        result: ExportedProgram = program.run_decompositions(table)
    return result


def needed_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Dead code, such as a mask that the model builds and drops, need not be translatable."""
    needed = set(graph.find_nodes(op="output"))
    for node in reversed(graph.nodes):
        if node in needed or mutates(node):
            needed.update([node, *node.all_input_nodes])
    return needed


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, compat.OpOverload) and compat.is_mutable(node.target)


def is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def _is_direct(node: fx.Node) -> bool:
    """Whether the node translates as it stands. An in-place op does if nothing else can see its operand."""
    if not isinstance(node.target, compat.OpOverload) or is_scalar(node):
        return True
    if mutates(node):
        written = node.args[0]
        if not isinstance(written, fx.Node) or written.op != "call_function" or "out" in node.kwargs:
            return False
        if written.target is operator.getitem or any(map(_aliases, [written, *written.users])) or mutates(written):
            return False
    return find_translation(node.target) is not None


def _aliases(node: fx.Node) -> bool:
    if not isinstance(op := node.target, compat.OpOverload):
        return False
    return op.__name__.startswith(("dropout", "type_as")) or (op.is_view and not compat.is_mutable(op))


def _cause(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    if guard := re.search(r"(?m)generated guard (.*?)\.?$|specialized it to be (a constant.*?\))", str(error)):
        return f"code that holds only for some sizes ({guard[1] or guard[2]})"
    if "data-dependent" in str(error):
        return "a branch or a size that depends on data"
    return f"code that cannot be traced ({first_line(error)})"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failing export prints its partial graph and logs at length. The refusal says what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
