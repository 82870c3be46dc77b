"""The sine of a vector of f32, whose angles are reduced exactly however large they are."""

from fractions import Fraction
from math import factorial, pi, tau

import numpy as np

from .vectors import Vectors

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
# Up to this angle, one product counts its half turns.
_LARGEST_PLAIN = 2.0**15
# Adding this rounds to a whole number, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**23
_SERIES = [(-1) ** n / factorial(2 * n + 1) for n in range(1, 7)]


def pieces(number: Fraction, is_f64: bool, count: int) -> list[float]:
    """Split a number into floats that add up to it."""
    found: list[float] = []
    for _ in range(count):
        rest = float(number - sum(map(Fraction, found)))
        found.append(rest if is_f64 else float(np.float32(rest)))
    return found


def turn_factors(is_f64: bool) -> list[tuple[float, float]]:
    """List pairs whose products add up to 1/2π, the least first. The first of a pair is a power of
    two, which keeps the second from underflowing."""
    scale = 2**32
    found = reversed(pieces(scale / (2 * PI), is_f64, 4 if is_f64 else 7))
    return [(1, piece / scale) if abs(piece) > 1 else (1 / scale, piece) for piece in found]


def sine(code: Vectors, x: str) -> str:
    def op(name: str, *operands: str | float) -> str:
        values = (
            each if isinstance(each, str) else code.repeated(each, "f32") for each in operands
        )
        return code.op(name, *values, element="f32")

    def fraction_of(turns: str) -> str:
        return op("arith.subf", turns, op("math.floor", op("arith.addf", turns, 0.5)))

    def within_half_a_turn() -> list[str]:
        turns = code.zeros(element="f32")
        for scale, piece in turn_factors(False):
            factor = op("arith.mulf", x, scale)
            product = op("arith.mulf", factor, piece)
            for part in (op("math.fma", factor, piece, op("arith.negf", product)), product):
                turns = op("arith.addf", turns, fraction_of(part))
        return [op("arith.mulf", fraction_of(turns), tau)]

    is_large = op("arith.cmpf ogt,", op("math.absf", x), _LARGEST_PLAIN)
    (angle,) = code.choose(
        (0, code.bits_of(is_large)), code.type_of("f32"), within_half_a_turn, [x]
    )
    biased = op("math.fma", angle, 1 / pi, _ROUNDER)
    halves = op("arith.subf", biased, _ROUNDER)
    for piece in pieces(PI, False, 3):
        angle = op("math.fma", halves, -piece, angle)
    square, total = op("arith.mulf", angle, angle), code.repeated(_SERIES[-1], "f32")
    for coefficient in reversed(_SERIES[:-1]):
        total = op("math.fma", total, square, coefficient)
    value = op("math.fma", op("arith.mulf", total, square), angle, angle)
    reals, words = (code.lanes, "f32"), (code.lanes, "i32")
    value, count = (code.cast("arith.bitcast", each, reals, words) for each in (value, biased))
    sign = code.op("arith.shli", count, code.repeated(31, "i32"), element="i32")
    return code.cast(
        "arith.bitcast", code.op("arith.xori", value, sign, element="i32"), words, reals
    )
