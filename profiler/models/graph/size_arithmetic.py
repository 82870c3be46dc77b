"""Scalar ops on sizes. Each gives None unless its result is certain for all their values."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import isfinite
from typing import Any

from iree.compiler import ir

from ...core.elements import SIGNIFICAND_BITS
from ...core.sizes import Size, ceil_divided, floor_divided, highest, is_at_most, lowest, quotient
from .ir import Op, element_of, predicate_of

_COPIES = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci")
_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Real:
    """A float that no op has rounded: a size over a power of two."""

    numerator: Size
    denominator: int = 1


Number = Size | Real


def real_of(value: float) -> Real | None:
    return Real(*value.as_integer_ratio()) if isfinite(value) else None


def _is_less(left: Size, right: Size) -> int | None:
    return 1 if is_at_most(left + 1, right) else 0 if is_at_most(right, left) else None


def _is_equal(left: Size, right: Size) -> int | None:
    return 1 if left == right else 0 if _is_less(left, right) or _is_less(right, left) else None


def _ordered(left: Size, right: Size) -> tuple[Size, Size] | tuple[None, None]:
    if is_at_most(left, right):
        return left, right
    return (right, left) if is_at_most(right, left) else (None, None)


def _floored(dividend: Size, divisor: Size) -> Size | None:
    if isinstance(divisor, int) and divisor > 0:
        return floor_divided(dividend, divisor)
    return (
        0 if lowest(dividend) >= 0 and _is_less(dividend, divisor) else quotient(dividend, divisor)
    )


def _ceiled(dividend: Size, divisor: Size) -> Size | None:
    below = _floored(-dividend, divisor)
    return None if below is None else -below


def _truncated(dividend: Size, divisor: Size) -> Size | None:
    if lowest(dividend) >= 0:
        return _floored(dividend, divisor)
    return _ceiled(dividend, divisor) if highest(dividend) <= 0 else quotient(dividend, divisor)


def _remainder(dividend: Size, divisor: Size) -> Size | None:
    times = _truncated(dividend, divisor)
    return None if times is None else dividend - times * divisor


_SIGNED: dict[str, Callable[..., Size | None]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _truncated,
    "floordivsi": _floored,
    "ceildivsi": _ceiled,
    "remsi": _remainder,
    "minsi": lambda a, b: _ordered(a, b)[0],
    "maxsi": lambda a, b: _ordered(a, b)[1],
    "absi": lambda a: _ordered(a, -a)[1],
    "andi": lambda a, b: a & b if {a, b} <= {0, 1} else None,
    "ori": lambda a, b: a | b if {a, b} <= {0, 1} else None,
    "xori": lambda a, b: a ^ b if {a, b} <= {0, 1} else None,
}


def _compared(predicate: str, left: Size, right: Size) -> int | None:
    if predicate in ("gt", "le"):
        left, right = right, left
    holds = _is_equal(left, right) if predicate in ("eq", "ne") else _is_less(left, right)
    return 1 - holds if holds is not None and predicate in ("ne", "le", "ge") else holds


def result_of(op: Op, given: Sequence[Number | None]) -> Number | None:
    """Compute a scalar op from what is known of its operands."""
    if op.name == "arith.select":
        return given[2 - given[0]] if isinstance(given[0], int) else None
    if None in given or not given:
        return None
    if reals := [each for each in given if isinstance(each, Real)]:
        return _of_reals(op, *reals) if len(reals) == len(given) else None
    values = [each for each in given if each is not None and not isinstance(each, Real)]
    name, predicate = op.name.partition(".")[2], predicate_of(op)
    if op.name in _COPIES:
        return values[0] if element_of(op.result) in ("index", "i64", "i32") else None
    if op.name == "affine.apply":
        affine_map = op.attributes["map"].value
        return _affine_value(affine_map.results[0], values, affine_map.n_dims)
    if (name.endswith("ui") or predicate.startswith("u")) and min(map(lowest, values)) < 0:
        return None
    if op.name == "arith.sitofp" and element_of(op.operands[0]) != "i1":
        return _unrounded(Real(values[0]), element_of(op.result))
    if predicate:
        return _compared(predicate[-2:], *values)
    compute = _SIGNED.get(name.replace("ui", "si"))
    return compute(*values) if compute else None


def _unrounded(real: Real, element: str) -> Real | None:
    top = max(highest(real.numerator), -lowest(real.numerator))
    fits = (
        element in ("f32", "f64") and max(top, real.denominator) <= 2 ** SIGNIFICAND_BITS[element]
    )
    return real if fits else None


def _of_reals(op: Op, left: Real, right: Real = Real(1)) -> Number | None:
    a, b, element = left.numerator, right.numerator, element_of(op.results[0])
    over = max(left.denominator, right.denominator)
    alike = a * (over // left.denominator), b * (over // right.denominator)
    name, found = op.name.partition(".")[2], None
    if name == "fptosi":
        return _truncated(a, left.denominator) if element in ("i64", "i32") else None
    if name == "cmpf":
        predicate = predicate_of(op)[1:]
        return _compared(predicate, *alike) if predicate in _ORDERS else None
    if name in ("extf", "truncf"):
        found = left
    elif name in ("floor", "ceil"):
        found = Real((floor_divided if name == "floor" else ceil_divided)(a, left.denominator))
    elif name in ("addf", "subf"):
        found = Real(alike[0] + alike[1] * (1 if name == "addf" else -1), over)
    elif name == "mulf":
        found = Real(a * b, left.denominator * right.denominator)
    elif name == "divf" and isinstance(b, int) and b:
        inverse = Fraction(right.denominator, b)
        if inverse.denominator.bit_count() == 1:
            found = Real(a * inverse.numerator, left.denominator * inverse.denominator)
    return found and _unrounded(found, element)


def _affine_value(expression: Any, values: Sequence[Size], dims: int) -> Size | None:
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
        is_symbol = isinstance(expression, ir.AffineSymbolExpr)
        return values[int(expression.position) + (dims if is_symbol else 0)]
    left, right = (_affine_value(side, values, dims) for side in (expression.lhs, expression.rhs))
    if left is None or right is None:
        return None
    if isinstance(expression, ir.AffineAddExpr):
        return left + right
    if isinstance(expression, ir.AffineMulExpr):
        return left * right
    times = (_ceiled if isinstance(expression, ir.AffineCeilDivExpr) else _floored)(left, right)
    is_remainder = isinstance(expression, ir.AffineModExpr)
    return left - times * right if is_remainder and times is not None else times
