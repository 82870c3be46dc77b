"""Sizes and indices: whole numbers, or polynomials in values that are known only at run time."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import gcd, prod

FOUND = "%found"
"""This starts the name of a variable that a model computes from values."""


@dataclass(frozen=True, order=True)
class Variable:
    """A dynamic dimension, or a loop's counter. Both ends of its range are included."""

    name: str
    low: int = 0
    high: int = 2**31 - 1
    division: "tuple[Polynomial, int] | None" = field(default=None, compare=False, repr=False)
    """It may stand for this quotient, rounded down. Its name then says of what."""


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


def count_of(shape: Iterable[Size]) -> Size:
    count: Size = 1
    for size in shape:
        count = count * size
    return count


def variables_of(sizes: Iterable[Size]) -> list[Variable]:
    """List the plain variables, with those that quotients are computed from."""
    found = {v for size in sizes for monomial, _ in _parts(size) for v in monomial}
    own = (variables_of([v.division[0]]) if v.division else [v] for v in found)
    return sorted({v for each in own for v in each})


def substituted(size: Size, value_of: Callable[[Variable], Size]) -> Size:
    """Replace each plain variable."""

    def within(variable: Variable) -> Size:
        if variable.division is None:
            return value_of(variable)
        return floor_divided(substituted(variable.division[0], value_of), variable.division[1])

    return _replaced(size, within)


def _replaced(size: Size, value_of: Callable[[Variable], Size]) -> Size:
    if isinstance(size, int):
        return size
    return sum(count_of([factor, *map(value_of, monomial)]) for monomial, factor in _parts(size))


def with_values(size: Size, values: Mapping[Variable, int]) -> Size:
    """Replace only the variables that have a value."""
    return substituted(size, lambda each: values.get(each, Polynomial.of(each)))


def may_be_zero(variable: Variable) -> bool:
    """Recipes take such a variable to be at least 1, and their dispatches are skipped at 0."""
    return variable.name.startswith(FOUND) and variable.name.endswith("_or_0")


def value_at(size: Size, values: Mapping[Variable, int]) -> int:
    value = substituted(size, values.__getitem__)
    assert isinstance(value, int)
    return value


def lowest(size: Size) -> int:
    """A bound, which is reached if the size grows with each of its variables."""
    return size if isinstance(size, int) else _lowest(size)


@lru_cache(1 << 14)
def _lowest(size: Polynomial) -> int:
    from_low = _parts(_replaced(size, lambda variable: Polynomial.of(variable) + variable.low))
    bound = sum(
        factor * prod(variable.high - variable.low for variable in monomial)
        for monomial, factor in from_low
        if factor < 0 or not monomial
    )
    # A quotient moves with its dividend, which other terms may cancel, as in n - 2 * (n // 2).
    for (variable, *others), factor in size.terms if size.terms[1:] else ():
        if variable.division and not others:
            (dividend, divisor), rest = variable.division, size - Polynomial.of(variable) * factor
            scaled = rest * divisor + dividend * factor - max(factor, 0) * (divisor - 1)
            return max(bound, -(-lowest(scaled) // divisor))
    return bound


def highest(size: Size) -> int:
    return -lowest(-size)


def largest(shape: Iterable[Size]) -> tuple[int, ...]:
    """A static shape is its own."""
    return tuple(map(highest, shape))


def is_at_most(left: Size, right: Size) -> bool:
    """Whether that is certain."""
    return lowest(right - left) >= 0


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it divides exactly, whatever the variables are."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None

    def leading(size: Size) -> tuple[Monomial, int]:
        parts = [part for part in _parts(size) if part[1]]
        return max(parts, key=lambda part: (len(part[0]), part[0][::-1]), default=((), 0))

    result: Size = 0
    while dividend != 0:
        (monomial, factor), (own, own_factor) = leading(dividend), leading(divisor)
        if not own_factor or factor % own_factor or Counter(own) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(own)).elements()))
        term = _collected([(rest, factor // own_factor)])
        result, dividend = result + term, dividend - term * divisor
    return result


def floor_divided(dividend: Size, divisor: int) -> Size:
    """Divide by a positive number. Quotients that are equal mostly come out the same, as
    `(n - 1) // 2 + 1` and `(n + 1) // 2` do, and no dividend within them is ever negative."""
    whole = _collected((monomial, factor // divisor) for monomial, factor in _parts(dividend))
    rest = dividend - whole * divisor
    if isinstance(rest, int):
        return whole
    common = gcd(divisor, *(factor for _, factor in rest.terms))
    if common > 1:
        reduced = _collected((monomial, factor // common) for monomial, factor in _parts(rest))
        return whole + floor_divided(reduced, divisor // common)
    for (variable, *others), factor in sorted(rest.terms):
        if variable.division and not others and factor == 1:
            inner, own = variable.division
            joined = inner + (rest - Polynomial.of(variable)) * own
            return whole + floor_divided(joined, divisor * own)
    low, high = lowest(rest) // divisor, highest(rest) // divisor
    ranges = ", ".join(f"{each.low}..{each.high}" for each in variables_of([rest]))
    variable = Variable(f"({rest} for {ranges})//{divisor}", low, high, (rest, divisor))
    return whole + (low if low == high else Polynomial.of(variable))


def ceil_divided(dividend: Size, divisor: int) -> Size:
    return floor_divided(dividend + (divisor - 1), divisor)


def ranged(name: str, low: int, high: int) -> Size:
    return low if low == high else Polynomial.of(Variable(name, low, high))


def size_label(size: Size) -> str:
    """As names write it: 128, or 1..512."""
    return str(size) if isinstance(size, int) else f"{lowest(size)}..{highest(size)}"


def crossed(sizes: Iterable[Size]) -> str:
    """As names write a shape: 128x64."""
    return "x".join(map(size_label, sizes))


def shape_label(shape: Shape) -> str:
    """As numpy writes a shape, with ranges in it."""
    return f"({', '.join(map(size_label, shape))}{',' * (len(shape) == 1)})"


def fits(shape: Shape, actual: Sequence[int], known: dict[Variable, int]) -> bool:
    """For sizes that are numbers or plain variables. Their values are added to `known`."""

    def holds(size: Size, value: int) -> bool:
        is_consistent = all(known.setdefault(v, value) == value for v in variables_of([size]))
        return is_consistent and lowest(size) <= value <= highest(size)

    return len(shape) == len(actual) and all(map(holds, shape, actual))
