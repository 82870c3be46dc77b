"""Polynomials, against their values at every point of their variables' ranges."""

from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from profiler.core.sizes import (
    Polynomial,
    Variable,
    floor_divided,
    highest,
    is_at_most,
    lowest,
    quotient,
    value_at,
)

A, B = Variable("%a", 1, 4), Variable("%b", 0, 3)
POINTS = [{A: a, B: b} for a, b in product(range(1, 5), range(4))]
a, b = Polynomial.of(A), Polynomial.of(B)
SIZES = st.lists(st.integers(-3, 3), min_size=5, max_size=5).map(
    lambda factors: sum(f * term for f, term in zip(factors, (1, a, b, a * b, a * a), strict=True))
)


def values(size):
    return [value_at(size, point) for point in POINTS]


@given(SIZES, SIZES)
def test_arithmetic_agrees_with_that_of_the_values(left, right):
    pairs = list(zip(values(left), values(right), strict=True))
    assert values(left + right) == [x + y for x, y in pairs]
    assert values(left - right) == [x - y for x, y in pairs]
    assert values(left * right) == [x * y for x, y in pairs]
    assert (left == right) == (values(left) == values(right))


@given(SIZES, SIZES)
def test_bounds_hold_everywhere(left, right):
    assert lowest(left) <= min(values(left)) <= max(values(left)) <= highest(left)
    assert not is_at_most(left, right) or min(values(right - left)) >= 0


@given(SIZES, SIZES.filter(lambda size: size != 0))
def test_a_quotient_is_exact_or_absent(left, right):
    assert quotient(left * right, right) == left
    found = quotient(left, right)
    assert found is None or found * right == left


def test_what_cancels_is_an_int_and_the_order_of_terms_does_not_matter():
    assert type((a + 2) * (a - 2) - a * a) is int
    assert len({a + b * a, a * b + a}) == 1
    assert (lowest(a * b + 2 * a), highest(a * b + 2 * a)) == (2, 20)


@given(SIZES, SIZES, st.integers(1, 6), st.integers(1, 4), st.integers(-3, 3))
def test_floor_division_agrees_with_that_of_the_values(left, right, first, second, factor):
    once = floor_divided(left, first) * factor + right
    twice = floor_divided(once, second)
    expected = [x // first * factor + y for x, y in zip(values(left), values(right), strict=True)]
    assert values(once) == expected
    assert values(twice) == [x // second for x in expected]
    for size in (once, twice):
        assert lowest(size) <= min(values(size)) <= max(values(size)) <= highest(size)


def test_equal_quotients_are_the_same_size():
    n = Polynomial.of(Variable("%n", 1, 999))
    halved = floor_divided(n - 1, 2) + 1
    assert halved == floor_divided(n + 1, 2)
    assert floor_divided(halved - 1, 2) + 1 == floor_divided(n + 3, 4)
    assert is_at_most(2 * floor_divided(n, 2), n)
    assert is_at_most(n, 2 * halved)
    assert not is_at_most(2 * halved, n)
