"""The builder that translations are given, and their registry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from edgellm.errors import UnsupportedError
from edgellm.ir import Builder, DType, Size, TensorType, Value, product, symbol
from edgellm.ir.graph import Role
from edgellm.ir.sizes import Polynomial, terms_of

Translation = TypeVar("Translation", bound=Callable[..., Any])
Scalar = Polynomial | float
TRANSLATIONS: dict[str, Callable[..., Any]] = {}


def translates(*names: str) -> Callable[[Translation], Translation]:
    """Registers a function of (translator, *the op's arguments). A name is "add", or "max.dim" for one overload."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(names, function))
        return function

    return register


def find_translation(op: Any) -> Callable[..., Any] | None:
    """An in-place op has the translation of its functional twin."""
    if getattr(op, "namespace", "") not in ("aten", "edgellm"):
        return None
    name, _, overload = op.__name__.partition(".")
    name = name if name.startswith("__") else name.removesuffix("_")
    return TRANSLATIONS.get(f"{name}.{overload}") or TRANSLATIONS.get(name)


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return DType(str(dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"tensors of type {dtype}") from None


class Translator(Builder):
    example: Any  # torch's fake result of the op being translated

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Value] = []
        self.symbols: dict[Any, Size] = {}  # torch's symbols -> ours
        self.data: dict[str, Value] = {}  # symbols that stand for a tensor's value, not for a size
        self._items: dict[Value, str] = {}

    @property
    def result(self) -> TensorType:
        return self.type_of(self.example)

    def input(self, name: str, role: Role, type: TensorType) -> Value:
        self.inputs.append(Value(type, name, role))
        return self.inputs[-1]

    def name_size(self, size: Any, name: str) -> None:
        if isinstance(size, torch.SymInt):
            self.symbols[size.node.expr] = symbol(name)

    def type_of(self, tensor: torch.Tensor) -> TensorType:
        result = TensorType(dtype_of(tensor.dtype), tuple(self._size(size) for size in tensor.shape))
        if result.symbols & self.data.keys():
            raise UnsupportedError("a size that depends on data")
        return result

    def scalar(self, example: Any, operand: Any) -> Scalar:
        """The value of an op that yields a number."""
        if not isinstance(example, torch.SymInt | int | float):
            raise UnsupportedError("a condition or a fraction that depends on sizes or data")
        if isinstance(example, torch.SymInt) and example.node.expr.is_Symbol and example.node.expr not in self.symbols:
            self.symbols[example.node.expr] = self._item(operand)
        number: Scalar = self._size(example)
        return number

    def tensor(self, x: Value | Scalar, dtype: DType) -> Value:
        """A tensor or a number as a value of the given type."""
        if isinstance(x, Polynomial):
            total = None
            for names, coefficient in terms_of(x):
                term = self.size(coefficient * product(symbol(name) for name in names if name not in self.data))
                for name in (name for name in names if name in self.data):
                    term = self.mul(term, self.data[name])
                total = term if total is None else self.add(total, term)
            assert total is not None
            x = total
        return self.cast(x, dtype) if isinstance(x, Value) else self.constant(x, dtype)

    def conform(self, result: Any, example: Any) -> Any:
        """Give `result` the element type that torch gives it, and the same axes of size 1."""
        if isinstance(example, list | tuple):
            return [self.conform(*pair) for pair in zip(result, example, strict=True)]
        wanted = self.type_of(example)
        if [n for n in result.shape if n != 1] != [n for n in wanted.shape if n != 1]:
            raise UnsupportedError(f"its result is {wanted}, not {result.type}")
        return self.reshape(self.cast(result, wanted.dtype), wanted.shape)

    def _item(self, x: Value) -> Size:
        """Sums are seen through, so that the distance from `past` to `past + tokens` is a known size."""
        if x.op == "add":
            return self._item(x.node[0]) + self._item(x.node[1])
        if x.op in ("constant", "size") and not x.dtype.is_float:
            known: Size = x.node.attrs.get("size") or int(x.node.attrs["value"])
            return known
        name = self._items.setdefault(x, f"item{len(self._items)}")
        self.data[name] = self.cast(self.reshape(x, ()), DType.I64)
        return symbol(name)

    def _size(self, size: Any) -> Any:
        return self._polynomial(size.node.expr) if isinstance(size, torch.SymInt) else size

    def _polynomial(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr in self.symbols:
            return self.symbols[expr]
        if expr.is_Add:
            return sum(map(self._polynomial, expr.args))
        if expr.is_Mul:
            return product(map(self._polynomial, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return product([self._polynomial(expr.base)] * int(expr.exp))
        raise UnsupportedError(f"the size {expr}, which is not a polynomial of the input sizes")
