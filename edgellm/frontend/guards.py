"""Checks what a trace assumed about its sizes. torch gives up on much that is true, so the sizes are tried instead."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import sympy
import torch
from torch import fx

from edgellm.errors import UnsupportedError
from edgellm.ir import Range, Size, evaluate
from edgellm.ir.sizes import symbols

TRIALS = 4096


def check_guards(graph: fx.Graph, sizes: Mapping[sympy.Symbol, Size], ranges: Mapping[str, Range]) -> None:
    """torch traces as if no size were 0 or 1, so those are not tried."""
    for expr in (expr for expr in _assumptions(graph) if expr.free_symbols <= sizes.keys()):
        names = sorted({name for each in expr.free_symbols for name in symbols(sizes[each])})
        for values in itertools.product(*(_spread(ranges[name], round(TRIALS ** (1 / len(names)))) for name in names)):
            point = dict(zip(names, values, strict=True))
            if not expr.xreplace({each: sympy.Integer(evaluate(sizes[each], point)) for each in expr.free_symbols}):
                where = " and ".join(f"{name} is {value}" for name, value in point.items())
                raise UnsupportedError(f"code that takes another path, or fails, when {where}")


def settled_sizes(graph: fx.Graph) -> dict[sympy.Symbol, int]:
    """Sizes read from data that the code then matches to a number, as it matches a count of keys to the cache."""
    equations = (expr for expr in _assumptions(graph) if isinstance(expr, sympy.Eq))
    return {e.lhs: int(e.rhs) for e in equations if e.lhs.is_Symbol and e.rhs.is_Integer}


def _assumptions(graph: fx.Graph) -> list[sympy.Expr]:
    checks = graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    conditions = (node.args[0].meta.get("val") for node in checks if isinstance(node.args[0], fx.Node))
    return [each.node.expr for each in conditions if isinstance(each, torch.SymBool) and each.node.expr.free_symbols]


def _spread(bounds: Range, count: int) -> list[int]:
    """Every size if there are few. Otherwise runs at both ends, and even steps between."""
    every = range(max(bounds.min, 2), bounds.max + 1)
    part = max(2, count // 3)
    return (
        list(every) if len(every) <= count else sorted({*every[:part], *every[:: len(every) // part], *every[-part:]})
    )
