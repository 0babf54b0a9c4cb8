"""Symbolic sizes: integer polynomials over named symbols, kept in one canonical form.

A quotient, a minimum or a maximum is an `Atom`, which stands in a polynomial as a symbol does.
A size with no symbol left is a plain `int`, so `==` decides equality of any two sizes.
"""

from __future__ import annotations

import ast
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any, TypeAlias, TypeVar

Term: TypeAlias = tuple[tuple[str, ...], int]  # sorted symbols, coefficient


@dataclass(frozen=True)
class Polynomial:
    terms: tuple[Term, ...]

    def __add__(self, other: Size) -> Size:
        return from_terms([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        return from_terms((a + b, m * n) for a, m in self.terms for b, n in terms_of(other))

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "+".join("*".join([str(n)] * (n != 1 or not names) + list(names)) for names, n in self.terms)


Size: TypeAlias = int | Polynomial


FUNCTIONS: dict[str, Callable[[int, int], int]] = {"floordiv": operator.floordiv, "min": min, "max": max}
# What TensorRT calls each of `compute`'s operations, in shape tensors and in a plugin's shape expressions.
SIZE_OPERATIONS = {"add": "SUM", "mul": "PROD", "floordiv": "FLOOR_DIV", "min": "MIN", "max": "MAX"}
Result = TypeVar("Result")


class Atom(str):
    """One of FUNCTIONS applied to two sizes. Its text is its identity."""

    function: str
    operands: tuple[Size, Size]


def apply(function: str, a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return FUNCTIONS[function](a, b)
    whole: Size = 0
    if function == "floordiv" and isinstance(b, int) and b > 0:
        whole = from_terms((names, n // b) for names, n in terms_of(a) if n % b == 0 or not names)
        if isinstance(a := a - whole * b, int):
            return whole
    atom = Atom(f"{function}({a},{b})")
    atom.function, atom.operands = function, (a, b)
    return whole + symbol(atom)


def compute(
    size: Size, number: Callable[[int], Result], named: Callable[[str], Result], join: Callable[..., Result]
) -> Result:
    """A size in another arithmetic. `join` takes "add", "mul" or one of FUNCTIONS, and two results."""

    def factor(name: str) -> Result:
        if isinstance(name, Atom):
            return join(name.function, *(compute(each, number, named, join) for each in name.operands))
        return named(name)

    terms = []
    for names, n in terms_of(size):
        factors = [*map(factor, names), *([number(n)] if n != 1 or not names else [])]
        terms.append(reduce(partial(join, "mul"), factors))
    return reduce(partial(join, "add"), terms)


def symbol(name: str) -> Polynomial:
    return Polynomial((((name,), 1),))


def terms_of(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def from_terms(terms: Iterable[Term]) -> Size:
    total: Counter[tuple[str, ...]] = Counter()
    for names, coefficient in terms:
        total[tuple(sorted(names))] += coefficient
    kept = tuple(sorted(term for term in total.items() if term[1]))
    return Polynomial(kept) if any(names for names, _ in kept) else total[()]


def parse(text: str) -> Size:
    """Invert `repr`."""
    return _parse(ast.parse(text, mode="eval").body)


def _parse(node: ast.expr) -> Size:
    match node:
        case ast.Name(name):
            return symbol(name)
        case ast.BinOp(a, ast.Add() | ast.Mult() as op, b):
            return _join("add" if isinstance(op, ast.Add) else "mul", _parse(a), _parse(b))
        case ast.Call(ast.Name(function), [a, b]):
            return apply(function, _parse(a), _parse(b))
    return int(ast.literal_eval(node))


def _join(function: str, a: Any, b: Any) -> Size:
    result: Size = a + b if function == "add" else a * b if function == "mul" else apply(function, a, b)
    return result


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def symbols(size: Size) -> set[str]:
    if isinstance(size, int):
        return set()
    return compute(size, lambda _: set(), lambda name: {name}, lambda _, a, b: a | b)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    return compute(size, lambda n: n, lambda name: values.get(name, symbol(name)), _join)


def evaluate(size: Size, values: Mapping[str, int] | None = None) -> int:
    """The size as a number. With no `values` it must already be one."""
    result = size if isinstance(size, int) else _evaluated(size, tuple((values or {}).items()))
    assert isinstance(result, int)
    return result


@lru_cache(maxsize=4096)
def _evaluated(size: Polynomial, values: tuple[tuple[str, int], ...]) -> Size:
    """Every layer of a group asks for the same grids."""
    return compute(size, int, dict(values).__getitem__, _join)


def as_line(size: Size) -> tuple[str, int, int] | None:
    """(s, a, b) if the size is a * s + b for a symbol s, which an axis of that size therefore tells."""
    varying = [(names, n) for names, n in terms_of(size) if names]
    if len(varying) != 1 or len(varying[0][0]) != 1 or isinstance(name := varying[0][0][0], Atom):
        return None
    return name, varying[0][1], evaluate(size, {name: 0})


def solve(axes: Iterable[tuple[Size, int]]) -> dict[str, int]:
    """Each symbol's value, from the first axis that tells it. An axis is its size and its actual length."""
    values: dict[str, int] = {}
    for size, length in axes:
        if line := as_line(size):
            values.setdefault(line[0], (length - line[2]) // line[1])
    return values


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
