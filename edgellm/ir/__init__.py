"""The intermediate representation: typed values, symbolic sizes and explicit state. It imports no torch."""

from edgellm.ir.builder import Builder
from edgellm.ir.graph import Graph, Module, Node, Range, Value
from edgellm.ir.sizes import Size, evaluate, product, symbol
from edgellm.ir.types import DType, TensorType

__all__ = [
    "Builder",
    "DType",
    "Graph",
    "Module",
    "Node",
    "Range",
    "Size",
    "TensorType",
    "Value",
    "evaluate",
    "product",
    "symbol",
]
