"""Math functions that IREE approximates outside their domain, or lacks for f64.

Each is written in the scalar ops that IREE gets right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from math import factorial, inf, log, nan, pi, prod, sqrt, tau
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith

from ...emitters.sines import pieces, turn_factors

_LN2 = Fraction("0.69314718055994530941723212145817656807")
_EXACT_POWER_BITS = 7


@dataclass(frozen=True)
class Scalar:
    """A value whose arithmetic writes ops at the current insertion point."""

    value: Any

    @property
    def is_f64(self) -> bool:
        return str(self.value.type) == "f64"

    def like(self, other: "Scalar | float") -> "Scalar":
        return (
            other
            if isinstance(other, Scalar)
            else Scalar(
                arith.constant(
                    self.value.type,
                    other if isinstance(self.value.type, ir.IntegerType) else float(other),
                )
            )
        )

    def op(self, name: str, *others: "Scalar | float", to: str = "") -> "Scalar":
        operands = [self.value, *(self.like(each).value for each in others)]
        kind = ir.Type.parse(to) if to else self.value.type
        return Scalar(ir.Operation.create(name, [kind], operands).result)

    def call(self, function: str) -> "Scalar":
        """Apply a math function, in our own form if it needs one."""
        own = replacement_for(name := f"math.{function}", self.is_f64)
        return own(self) if own else self.op(name)

    def __add__(self, other: "Scalar | float") -> "Scalar":
        return self.op("arith.addf", other)

    def __sub__(self, other: "Scalar | float") -> "Scalar":
        return self.op("arith.subf", other)

    def __mul__(self, other: "Scalar | float") -> "Scalar":
        return self.op("arith.mulf", other)

    def __truediv__(self, other: "Scalar | float") -> "Scalar":
        return self.op("arith.divf", other)

    def __neg__(self) -> "Scalar":
        return self.op("arith.negf")

    def __abs__(self) -> "Scalar":
        return self.op("math.absf")

    def pick(
        self, predicate: str, other: "Scalar | float", yes: "Scalar | float", no: "Scalar | float"
    ) -> "Scalar":
        """Return `yes` where this value compares so with `other`, and `no` elsewhere."""
        word = arith.CmpFPredicate[predicate.upper()]
        holds = arith.cmpf(word, self.value, self.like(other).value)
        return Scalar(arith.select(holds, self.like(yes).value, self.like(no).value))

    def signed(self, magnitude: "Scalar") -> "Scalar":
        return self.pick("olt", 0, -magnitude, magnitude)

    def series(self, coefficients: list[float]) -> "Scalar":
        """Evaluate a polynomial, whose coefficients start with the constant term."""
        *lower, highest = coefficients
        return reduce(lambda total, each: total * self + each, lower[::-1], self.like(highest))


def _nearest_integer(x: Scalar) -> Scalar:
    return (x + 0.5).call("floor")


def _within_half_a_turn(angle: Scalar) -> Scalar:
    """Count turns with exact products, and drops the whole turns of each before it adds them."""
    turns = angle.like(0)
    for scale, piece in turn_factors(angle.is_f64):
        factor = angle if scale == 1 else angle * scale
        product = factor * piece
        for part in (factor.op("math.fma", piece, -product), product):
            turns += part - _nearest_integer(part)
    return (turns - _nearest_integer(turns)) * tau


def _sin(x: Scalar) -> Scalar:
    angle = _within_half_a_turn(x)
    if x.is_f64:
        return angle * (angle * angle).series([(-1) ** n / factorial(2 * n + 1) for n in range(14)])
    near = abs(angle).pick("ogt", pi / 2, angle.signed(-abs(angle) + pi), angle)
    return near * (near * near).series([(-1) ** n / factorial(2 * n + 1) for n in range(7)])


def _cos(x: Scalar) -> Scalar:
    angle = abs(_within_half_a_turn(x))
    if x.is_f64:
        return (angle * angle).series([(-1) ** n / factorial(2 * n) for n in range(15)])
    return angle.op("math.cos")


def _power(x: Scalar, y: Scalar) -> Scalar:
    """IREE takes exp(y log x), which fails for x <= 0 and misses results that are exact."""
    product, square, bits = x.like(1), x, abs(y)
    for _ in range(_EXACT_POWER_BITS):
        higher = (bits * 0.5).call("floor")
        product = bits.pick("oeq", higher * 2, product, product * square)
        square, bits = square * square, higher
    magnitude = abs(x).pick("oeq", 1, 1, (y * abs(x).call("log")).call("exp"))
    large = y.pick("oeq", (y * 0.5).call("floor") * 2, magnitude, x.signed(magnitude))
    whole = bits.pick("oeq", 0, y.pick("olt", 0, x.like(1) / product, product), large)
    fractional = x.pick("olt", 0, x.pick("oeq", -inf, magnitude, nan), magnitude)
    return y.pick("oeq", y.call("floor"), whole, fractional)


def _sinh(x: Scalar) -> Scalar:
    grown = abs(x).call("expm1")
    return x.signed(abs(x).pick("olt", 20, (grown + grown / (grown + 1)) * 0.5, _cosh(x)))


def _cosh(x: Scalar) -> Scalar:
    root = (abs(x) * 0.5).call("exp")  # Its square overflows before the result does.
    return root * 0.5 * root + x.like(0.5) / root / root


def _asinh(x: Scalar) -> Scalar:
    near = (abs(x) + x * x / ((x * x + 1).call("sqrt") + 1)).call("log1p")
    return x.signed(abs(x).pick("olt", 1e9, near, abs(x).call("log") + log(2)))


def _acosh(x: Scalar) -> Scalar:
    near = (x - 1 + (x - 1).call("sqrt") * (x + 1).call("sqrt")).call("log1p")
    return x.pick("olt", 1e9, near, x.call("log") + log(2))


def _atanh(x: Scalar) -> Scalar:
    return x.signed((abs(x) * 2 / (-abs(x) + 1)).call("log1p") * 0.5)


def _exp(x: Scalar) -> Scalar:
    def two_to(exponent: Scalar) -> Scalar:
        biased = (exponent + 1023).op("arith.fptosi", to="i32").op("arith.extsi", to="i64")
        return biased.op("arith.shli", 52).op("arith.bitcast", to="f64")

    rest = x.pick("ogt", 710, 710, x.pick("ogt", -746, x, -746))
    twos = _nearest_integer(rest / log(2))
    for piece in pieces(_LN2, True, 2):
        rest = twos.op("math.fma", -piece, rest)
    half = (twos * 0.5).call("floor")
    result = rest.series([1 / factorial(n) for n in range(14)]) * two_to(half) * two_to(twos - half)
    return x.pick("uno", x, x, result)


def _log(x: Scalar) -> Scalar:
    bits, root_half = x.op("arith.bitcast", to="i64"), int(np.float64(sqrt(0.5)).view(np.int64))
    twos = bits.op("arith.subi", root_half).op("arith.shrsi", 52)
    near_one = bits.op("arith.subi", twos.op("arith.shli", 52)).op("arith.bitcast", to="f64")
    ratio = (near_one - 1) / (near_one + 1)
    result = ratio * (ratio * ratio).series([2 / (2 * n + 1) for n in range(11)])
    result += twos.op("arith.sitofp", to="f64") * log(2)
    return x.pick("ogt", 0, x.pick("oeq", inf, x, result), x.pick("oeq", 0, -inf, nan))


def _log1p(x: Scalar) -> Scalar:
    """The quotient corrects for what rounding the sum lost."""
    total = x + 1
    return total.pick("oeq", 1, x, x.pick("oeq", inf, x, _log(total) * (x / (total - 1))))


def _expm1(x: Scalar) -> Scalar:
    near = x * x.series([1 / factorial(n + 1) for n in range(15)])
    return abs(x).pick("olt", 0.5, near, _exp(x) - 1)


def _tanh(x: Scalar) -> Scalar:
    shrunk = _expm1(abs(x) * -2)
    return x.signed(-shrunk / (shrunk + 2))


def _erf(x: Scalar) -> Scalar:
    """This series has no negative terms to cancel. From 6 on, the result rounds to 1."""
    terms = (x * x).series([2**n / prod(range(1, 2 * n + 2, 2)) for n in range(100)])
    return abs(x).pick("ogt", 6, x.signed(x.like(1)), x * terms * _exp(-x * x) * (2 / sqrt(pi)))


def _remainder(x: Scalar, y: Scalar) -> Scalar:
    """Each round takes off 53 bits of the quotient, exactly."""
    rest, divisor = abs(x), abs(y)
    for _ in range(3):
        rest = (-(rest / divisor).call("floor")).op("math.fma", divisor, rest)
    rest = rest.pick("olt", 0, rest + divisor, rest)
    return abs(x).pick("olt", divisor, x, x.signed(rest))


_FOR_ANY_TYPE: dict[str, Callable[..., Scalar]] = {
    "math.sin": _sin,
    "math.cos": _cos,
    "math.tan": lambda x: _sin(x) / _cos(x),
    "math.powf": _power,
    "math.fpowi": lambda x, y: _power(x, y.op("arith.sitofp", to=str(x.value.type))),
    "math.sinh": _sinh,
    "math.cosh": _cosh,
    "math.asinh": _asinh,
    "math.acosh": _acosh,
    "math.atanh": _atanh,
    "math.log10": lambda x: x.call("log") / log(10),
}
_FOR_F64: dict[str, Callable[..., Scalar]] = {
    "math.exp": _exp,
    "math.log": _log,
    "math.log1p": _log1p,
    "math.expm1": _expm1,
    "math.erf": _erf,
    "math.tanh": _tanh,
    "arith.remf": _remainder,
}


def replacement_for(name: str, is_f64: bool) -> Callable[..., Scalar] | None:
    return _FOR_ANY_TYPE.get(name) or (_FOR_F64.get(name) if is_f64 else None)
