"""Computes the weights that a compiled module needs from the source's tensors, a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from edgellm.frontend.quantized.choice import Part
from edgellm.frontend.source import Source
from edgellm.ir import Module, Value
from edgellm.ir.graph import ancestors
from edgellm.runtime.cpu import to_numpy, torch_dtype
from edgellm.runtime.cpu.interpreter import run_node

BLOCK_ELEMENTS = 1 << 24


class Weights:
    def __init__(self, module: Module, source: Source, parts: Mapping[str, Part] | None = None) -> None:
        """`parts` are those of low-bit matrices and caches."""
        self.recipes, self.source, self.parts = module.recipes, source, parts or {}

    def origins(self, weight: Value) -> set[str]:
        """The names of the source tensors that `weight` is made from."""
        leaves = self.leaves(weight)
        matrices = [self.parts[name].matrix for name in leaves & self.parts.keys()]
        return leaves - self.parts.keys() | {name for matrix in matrices if matrix for name in self.leaves(matrix)}

    def leaves(self, weight: Value) -> set[str]:
        """The source tensors and the parts that its recipe starts from."""
        if (recipe := self.recipes.get(weight.name)) is None:
            return {weight.name}
        leaves = [value for node in ancestors([recipe]) for value in node.inputs if value.producer is None]
        return {name for leaf in leaves for name in self.leaves(leaf)}

    def places(self, weights: Iterable[Value]) -> dict[str, list[Any]]:
        """For each tensor whose rows lie unchanged in one of `weights`: that one's name, and the first such row."""
        places = {}
        for weight in weights:
            value, row = self._resolve(weight), 0
            for piece in value.node.inputs if value.op == "cat" and value.node.attrs["axis"] == 0 else [value]:
                places[piece.name] = [weight.name, row]
                row += piece.dim(0) if piece.rank else 0
        return places

    def is_random(self, weight: Value) -> bool:
        leaves = self.leaves(weight)
        return any(not self.parts[n].pieces if n in self.parts else self.source.is_random(n) for n in leaves)

    def blocks(self, value: Value) -> Iterator[NDArray[Any]]:
        """The elements of `value` in order. A join of rows or a cast is never held whole."""
        value = self._resolve(value)
        if value.op == "cat" and value.node.attrs["axis"] == 0:
            for part in value.node.inputs:
                yield from self.blocks(part)
        elif value.op in ("cast", "reshape"):
            yield from (block.astype(value.dtype.numpy, copy=False) for block in self.blocks(value.node[0]))
        else:
            yield from (to_numpy(rows.to(torch_dtype(value.dtype))) for rows in self._rows(value))

    def _rows(self, value: Value) -> Iterator[torch.Tensor]:
        for piece in map(torch.atleast_1d, self._pieces(value)):
            yield from piece.cpu().split(max(1, BLOCK_ELEMENTS * len(piece) // max(1, piece.numel())))

    def _pieces(self, value: Value) -> Iterable[torch.Tensor]:
        value = self._resolve(value)
        if value.op == "permute" and (order := value.node.attrs["order"])[0] == 0:
            return (piece.permute(order) for piece in self._pieces(value.node[0]))
        if (part := self.parts.get(value.name)) and part.pieces:
            return (piece for piece in part.pieces(self._rows) if piece is not None)
        return [self.whole(value)] if value.producer else self.source.pieces(value.name)

    def _resolve(self, value: Value) -> Value:
        return self.recipes.get(value.name, value) if value.producer is None else value

    def whole(self, value: Value) -> torch.Tensor:
        """Of a float weight."""
        value = self._resolve(value)
        if value.producer is None:
            return self.source.tensor(value.name).to("cpu", torch_dtype(value.dtype))
        operands = [None if operand is None else self.whole(operand) for operand in value.node.operands]
        return run_node(value.node, operands, {})[value.node.outputs.index(value)]
