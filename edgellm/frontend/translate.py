"""Walks an exported fx graph and builds IR from it. `aten/` holds the translation of each op."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from edgellm.errors import UnsupportedError
from edgellm.frontend.aten import Translator, find_translation
from edgellm.frontend.aten.complex import involves_complex, translate_complex
from edgellm.frontend.aten.eight_bit import widened_operands
from edgellm.frontend.aten.strided import AS_STRIDED, translate_as_strided
from edgellm.frontend.export import is_model_code, is_scalar, mutates, needed_nodes
from edgellm.frontend.guards import settled_sizes
from edgellm.frontend.hf import compat
from edgellm.ir import Range, Size, Value
from edgellm.ir.ops import InvalidOpError

FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# Context managers that export keeps as nested graphs: name -> position of the graph among the arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
# torch lets these name axis 0 of a tensor that has none.
_TAKE_AN_AXIS = frozenset(
    "softmax _softmax log_softmax _log_softmax cumsum topk sort max min argmax argmin transpose flip gather "  # noqa: SIM905
    "index_select index_reduce scatter scatter_add scatter_reduce linalg_vector_norm unfold cummax cummin".split()
)
_LOST = object()  # stands for a result that the IR has no type for


class Translation:
    """It goes on past an op that it cannot translate, so that one refusal lists them all."""

    def __init__(
        self, program: ExportedProgram, symbols: Mapping[Any, Size], ranges: Mapping[str, Range], root: str = ""
    ) -> None:
        """`root` is the path, in the exported module, of the one that the user knows."""
        self.builder, self.root = Translator(ranges), root
        self.builder.symbols = settled_sizes(program.graph) | dict(symbols)
        self.tensors: dict[str, Tensor] = {}  # of each weight
        self.constants: set[str] = set()  # the weights that are neither parameters nor buffers
        self.failures: dict[fx.Node, tuple[str, str]] = {}  # cause and place; empty if it only follows from another
        self._weights: dict[int, Value] = {}
        pairs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        self.arguments = [self._argument(program, node, spec) for node, spec in pairs]
        self.results = self._walk(program.graph_module, self.arguments)

    @property
    def causes(self) -> list[str]:
        """Each once, with the first place where it arose."""
        first = dict(reversed(list(self.failures.values())))
        return [f"{cause} in {first[cause]}" for cause in dict(self.failures.values()) if cause]

    def require_whole(self) -> None:
        if self.failures:
            raise UnsupportedError("; ".join(self.causes))

    def _argument(self, program: ExportedProgram, node: fx.Node, spec: Any) -> Any:
        t, example = self.builder, node.meta.get("val")
        if spec.kind is InputKind.USER_INPUT:
            name, role = node.name, "input"
        else:
            example = (program.state_dict if spec.target in program.state_dict else program.constants)[spec.target]
            name, role = str(spec.target).removeprefix(self.root), "weight"
        if not isinstance(example, Tensor):
            return example
        if role == "weight" and id(example) in self._weights:  # tied parameters are one weight
            return self._weights[id(example)]
        try:
            value = t.input(name, "weight" if role == "weight" else "input", t.type_of(example))
        except UnsupportedError as error:
            if role == "input" or node in needed_nodes(program.graph):
                self.failures[node] = (str(error), name)
            return _LOST
        if role == "weight":
            self._weights[id(example)], self.tensors[name] = value, example
        if spec.kind is InputKind.CONSTANT_TENSOR:
            self.constants.add(name)
        return value

    def _walk(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Sequence[Any]:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in filter(needed_nodes(module.graph).__contains__, module.graph.nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                outputs: Sequence[Any] = args[0]
                return outputs
            if node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                self._locate(node)
                try:
                    values[node] = self._call(node, args, kwargs, values)
                except (UnsupportedError, InvalidOpError) as error:
                    values[node] = self._fail(node, str(error))
                if mutates(node):
                    values[node.args[0]] = values[node]
        raise AssertionError("an fx graph ends with its output")

    def _locate(self, node: fx.Node) -> None:
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        frames = [frame for frame in FRAME.findall(node.meta.get("stack_trace") or "") if is_model_code(frame[0])]
        self.builder.module = f"{paths[-1]}.".removeprefix(self.root).rstrip(".") if paths else ""
        self.builder.source = f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""

    def _call(self, node: fx.Node, args: Any, kwargs: Any, values: Mapping[fx.Node, Any]) -> Any:
        t, op, example, name = self.builder, node.target, node.meta.get("val"), getattr(node.target, "__name__", "")
        if name in _WRAPPERS:
            if name == "wrap_with_autocast" and args[2]:
                raise UnsupportedError("autocast")
            return self._walk(args[_WRAPPERS[name]], args[_WRAPPERS[name] + 1 :])
        if any(leaf is _LOST for leaf in compat.tree_leaves((args, kwargs))):
            raise UnsupportedError("")
        if op is operator.getitem:
            return args[0][args[1]]
        if is_scalar(node):
            return t.scalar(example, args[0] if args else None)
        if involves_complex(args, example):
            return translate_complex(t, op, args, kwargs, node.meta["val"])
        if (translation := find_translation(op)) is None:
            if op is AS_STRIDED:  # unlike a translation, this needs the nodes that its operand is a view of
                return translate_as_strided(t, node, values)
            raise UnsupportedError("no translation")
        t.example = example
        if isinstance(example, Tensor) and 0 in t.result.shape:
            return t.expand(t.constant(0, t.type_of(example).dtype), t.result.shape)
        name = name.partition(".")[0].removesuffix("_")
        args, kwargs = widened_operands(t, node, name, args, kwargs)
        if name in _TAKE_AN_AXIS and not args[0].rank:
            args = [t.reshape(x, (1,)) if isinstance(x, Value) and not x.rank else x for x in args]
        try:
            inspect.signature(translation).bind(t, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedError(f"no translation of this overload: {error}") from None
        return t.conform(translation(t, *args, **kwargs), example)

    def _fail(self, node: fx.Node, reason: str) -> Any:
        """Returns stand-ins for the node's results."""
        t, example = self.builder, node.meta.get("val")
        cause = (
            reason
            if not reason or getattr(node.target, "namespace", "") == "edgellm"
            else f"the op {node.target} ({reason})"
        )
        self.failures[node] = (cause, (t.module or "the model") + (f" ({t.source})" if t.source else ""))
        examples = example if isinstance(example, list | tuple) else [example]
        try:
            results = [Value(t.type_of(each)) if isinstance(each, Tensor) else _LOST for each in examples]
        except UnsupportedError:
            return _LOST
        return results if examples is example else results[0]
