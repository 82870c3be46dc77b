"""Sizes and indices: whole numbers, or polynomials in values that are known only at run time."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Variable:
    """A dynamic dimension, or a loop's counter. Both ends of its range are included."""

    name: str
    low: int = 0
    high: int = 2**31 - 1


Monomial = tuple[Variable, ...]


class Polynomial:
    """It has a variable in it: arithmetic that cancels them all gives an `int`."""

    def __init__(self, terms: Iterable[tuple[Monomial, int]], offset: int = 0) -> None:
        self.terms, self.offset = tuple(terms), offset
        self._identity = frozenset(self.terms), offset

    @classmethod
    def of(cls, variable: Variable) -> "Polynomial":
        return cls([((variable,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __add__(self, other: "Size") -> "Size":
        return _collected([*_parts(self), *_parts(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _collected(
            (tuple(sorted(left + right)), a * b)
            for left, a in _parts(self)
            for right, b in _parts(other)
        )

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: int) -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        terms = (
            "*".join([str(factor), *(variable.name for variable in monomial)]).removeprefix("1*")
            for monomial, factor in sorted(_parts(self), reverse=True)
            if factor
        )
        return " + ".join(terms)


Size = int | Polynomial
Shape = tuple[Size, ...]


def _parts(size: Size) -> list[tuple[Monomial, int]]:
    return [((), size)] if isinstance(size, int) else [*size.terms, ((), size.offset)]


def _collected(parts: Iterable[tuple[Monomial, int]]) -> Size:
    factors: dict[Monomial, int] = {}
    for monomial, factor in parts:
        factors[monomial] = factors.get(monomial, 0) + factor
    offset = factors.pop((), 0)
    terms = [term for term in factors.items() if term[1]]
    return Polynomial(terms, offset) if terms else offset


def crossed(sizes: Iterable[int]) -> str:
    """As names write a shape: 128x64."""
    return "x".join(map(str, sizes))
