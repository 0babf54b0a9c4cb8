"""Symbolic sizes: integer polynomials over named symbols, kept in one canonical form.

A size with no symbol left is a plain `int`, so `==` decides equality of any two sizes.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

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
    return sum(
        product(symbol(factor) if factor.isidentifier() else int(factor) for factor in term.split("*"))
        for term in text.split("+")
    )


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def symbols(size: Size) -> set[str]:
    return {name for names, _ in terms_of(size) for name in names}


def substitute(size: Size, values: Mapping[str, int]) -> Size:
    return sum(n * product(values.get(name, symbol(name)) for name in names) for names, n in terms_of(size))


def evaluate(size: Size, values: Mapping[str, int] | None = None) -> int:
    """The size as a number. With no `values` it must already be one."""
    known = values or {}
    return sum(n * math.prod(known[name] for name in names) for names, n in terms_of(size))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
