"""How a plain module is called: where its tensors lie among its arguments and results. A bundle stores it as JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgellm.errors import EdgeLLMError
from edgellm.ir import evaluate
from edgellm.ir.sizes import parse


def plain_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What lies inside dicts, lists and tuples, by the path that torch gives it."""
    leaves: dict[str, Any] = {}
    for path, tree in arguments.items():
        if isinstance(tree, dict):
            leaves |= plain_leaves({f"{path}[{key!r}]": part for key, part in tree.items()})
        elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
            leaves |= plain_leaves({f"{path}.{name}": getattr(tree, name) for name in tree._fields})
        elif isinstance(tree, list | tuple):
            leaves |= plain_leaves({f"{path}[{n}]": part for n, part in enumerate(tree)})
        else:
            leaves[path] = tree
    return leaves


def is_array(x: object) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


def strided_input(path: str) -> EdgeLLMError:
    """The refusal for a module that `reads_strides`."""
    return EdgeLLMError(f"{path} is not contiguous, and the module's as_strided depends on that. Copy it first.")


@dataclass
class Signature:
    arguments: list[str]  # in the order in which they may be given by position
    structure: Any  # of the results, with an index into `results` at each leaf
    constants: dict[str, Any] = field(default_factory=dict)  # arguments that are not tensors, by path
    # Each is a "value", a "size", or an "output" of the graph, which may be a "view_of" an input with a "layout".
    results: list[dict[str, Any]] = field(default_factory=list)
    written_inputs: dict[str, int] = field(default_factory=dict)  # name -> the output that is its new value
    written_weights: dict[str, int] = field(default_factory=dict)
    reads_strides: bool = False  # it has an `as_strided` that was traced for contiguous inputs

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        paths: Sequence[str],
        leaves: Callable[[Mapping[str, Any]], dict[str, Any]] = plain_leaves,
    ) -> list[Any]:
        """The tensors or arrays at `paths` in a call's arguments."""
        given = leaves({**dict(zip(self.arguments, args, strict=False)), **kwargs})
        if len(args) > len(self.arguments) or given.keys() != {*paths, *self.constants}:
            raise EdgeLLMError(
                f"The module was compiled for the arguments {', '.join([*paths, *self.constants])}, and was given "
                f"{len(args)} by position and {', '.join(kwargs) or 'none'} by name. Follow example_inputs."
            )
        for path, value in self.constants.items():
            if is_array(given[path]) or given[path] != value:
                raise EdgeLLMError(
                    f"The module was compiled with {path} fixed at {value!r}. Make it a tensor to vary it."
                )
        for path in (path for path in paths if not is_array(given[path])):
            raise EdgeLLMError(f"{path} must be a tensor or an array, not {type(given[path]).__name__}.")
        return [given[path] for path in paths]


class Record(dict[str, Any]):
    """What a loaded bundle returns for a dict, a named tuple or a dataclass. It reads by key, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


def result_of(how: Mapping[str, Any], outputs: Sequence[Any], sizes: Mapping[str, int]) -> Any:
    """`how` is one of a signature's `results`."""
    if "output" in how:
        return outputs[how["output"]]
    return how["value"] if "value" in how else evaluate(parse(how["size"]), sizes)


def rebuild(structure: Any, leaves: Sequence[Any]) -> Any:
    if isinstance(structure, int):
        return leaves[structure]
    ((kind, parts),) = structure.items()
    if kind == "record":
        return Record({key: rebuild(part, leaves) for key, part in parts})
    return (list if kind == "list" else tuple)(rebuild(part, leaves) for part in parts)
