"""Walks an exported fx graph and builds IR from it. `aten/` holds the translation of each op."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten import Translator, find_translation
from edgellm.frontend.aten.complex import involves_complex, translate_complex
from edgellm.frontend.guards import check_guards, settled_sizes
from edgellm.ir import Graph, Range, Value
from edgellm.ir.ops import InvalidOpError

FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
# Context managers that export keeps as nested graphs: name -> position of the graph among the arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def is_model_code(filename: str) -> bool:
    plumbing = filename.endswith(("contextlib.py", "generic.py", "masking_utils.py", "integrations/moe.py"))
    return not filename.startswith(_LIBRARIES) and not plumbing


def translate(
    program: ExportedProgram, axes: Sequence[str], ranges: dict[str, Range]
) -> tuple[Graph, dict[str, torch.Tensor]]:
    """The graph, and the tensors that the traced code made itself. `axes` names each input's leading axes."""
    if not all(map(_is_direct, _calls(program.graph_module))):
        # This retraces the whole model, so it is spent only on graphs that need it.
        program = program.run_decompositions(_decompositions())
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise UnsupportedError("a buffer or an input that changes during the forward pass")

    t, constants = Translator(), dict[str, torch.Tensor]()
    placeholders = program.graph.find_nodes(op="placeholder")
    for node in placeholders:
        for size, name in zip(node.meta["val"].shape, axes, strict=False):
            t.name_size(size, name)
    check_guards(program.graph, t.symbols, ranges)
    t.symbols = settled_sizes(program.graph) | t.symbols
    arguments: list[Any] = []
    by_identity: dict[int, Value] = {}  # tied parameters are one weight
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(t.input(node.name, "input", t.type_of(node.meta["val"])))
            continue
        target = str(spec.target)
        tensor = program.state_dict[target] if target in program.state_dict else program.constants[target]
        name = target.removeprefix("model.")
        if not node.users:
            arguments.append(None)
            continue
        if spec.kind is InputKind.CONSTANT_TENSOR:
            constants[name] = tensor
        if id(tensor) not in by_identity:
            by_identity[id(tensor)] = t.input(name, "weight", t.type_of(tensor))
        arguments.append(by_identity[id(tensor)])
    outputs = _walk(t, program.graph_module, arguments)
    graph = Graph("body", t.inputs, t.nodes, list(outputs), ranges)
    graph.prune()
    graph.prune_inputs()
    return graph, constants


def _decompositions() -> Any:
    """torch's decompositions of the ops that have no translation."""
    table = torch.export.default_decompositions()
    for op in [op for op in table.keys() if find_translation(op)]:  # noqa: SIM118 (a lazy table)
        table.pop(op)
    return table


def _calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    for nested in module.modules():
        if isinstance(nested, fx.GraphModule):
            yield from (node for node in _needed(nested.graph) if node.op == "call_function")


def _is_direct(node: fx.Node) -> bool:
    """Whether the node translates as it stands. An in-place op does if nothing else can see its operand."""
    op = node.target
    if not isinstance(op, torch._ops.OpOverload) or _is_scalar(node):
        return True
    if _mutates(node):
        written = node.args[0]
        if not isinstance(written, fx.Node) or written.op != "call_function":
            return False
        if written.target is operator.getitem or any(map(_aliases, [written, *written.users])):
            return False
    return find_translation(op) is not None


def _aliases(node: fx.Node) -> bool:
    if not isinstance(op := node.target, torch._ops.OpOverload):
        return False
    return op.__name__.startswith(("dropout", "type_as")) or (op.is_view and not op._schema.is_mutable)


def _is_scalar(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int | float)


def _walk(t: Translator, module: fx.GraphModule, arguments: Sequence[Any]) -> Sequence[Value]:
    values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    needed = _needed(module.graph)
    for node in filter(needed.__contains__, module.graph.nodes):
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            outputs: Sequence[Value] = args[0]
            return outputs
        if node.op == "get_attr":
            values[node] = getattr(module, node.target)
        elif node.op == "call_function":
            _locate(t, node)
            values[node] = _call(t, node, args, kwargs)
            if _mutates(node):
                values[node.args[0]] = values[node]
    raise AssertionError("an fx graph ends with its output")


def _needed(graph: fx.Graph) -> set[fx.Node]:
    """Dead code, such as a mask that the model builds and drops, need not be translatable."""
    needed = set(graph.find_nodes(op="output"))
    for node in reversed(graph.nodes):
        if node in needed or _mutates(node):
            needed.update([node, *node.all_input_nodes])
    return needed


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _locate(t: Translator, node: fx.Node) -> None:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    frames = [frame for frame in FRAME.findall(node.meta.get("stack_trace") or "") if is_model_code(frame[0])]
    t.module = paths[-1].partition(".")[2] if paths else ""
    t.source = f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def _call(t: Translator, node: fx.Node, args: Any, kwargs: Any) -> Any:
    op, example, name = node.target, node.meta.get("val"), getattr(node.target, "__name__", "")
    if name in _WRAPPERS:
        if name == "wrap_with_autocast" and args[2]:
            raise UnsupportedError(f"autocast in {t.module}")
        return _walk(t, args[_WRAPPERS[name]], args[_WRAPPERS[name] + 1 :])
    if op is operator.getitem:
        return args[0][args[1]]
    try:
        if _is_scalar(node):
            return t.scalar(example, args[0] if args else None)
        if involves_complex(args, example):
            return translate_complex(t, op, args, kwargs, node.meta["val"])
        if (translation := find_translation(op)) is None:
            raise UnsupportedError("no translation")
        t.example = example
        return t.conform(translation(t, *args, **kwargs), example)
    except (UnsupportedError, InvalidOpError) as error:
        cause = error if getattr(op, "namespace", "") == "edgellm" else f"the op {op} ({error})"
        raise UnsupportedError(f"{cause} in {t.module or 'the model'} ({t.source})") from error
