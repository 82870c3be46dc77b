"""erf and exp on vectors of f32, in fewer than half of the instructions that IREE spends."""

from collections.abc import Sequence
from functools import partial
from math import log

from .builder import MINUS_INFINITY
from .epilogue import Replacements
from .sines import sine
from .vectors import Vectors, vector_type

# Minimax fits. erf(x) is x P(x²) / Q(x²) to within 4e-7, and exactly 1 from the limit on.
_ERF_LIMIT = 3.9
_ERF_P = (
    *(1.12837911, 0.198180847, 0.0503447189, 0.00363222439),
    *(0.000140597429, -1.96318914e-06, 2.01480438e-08),
)
_ERF_Q = (1.0, 0.508964948, 0.114280294, 0.0142077388, 0.000940565936)
# exp(x) to 1e-7 of itself, for |x| up to half of ln 2.
_EXP = (1.0, 0.999999689, 0.499991155, 0.16667675, 0.0419025261, 0.00828947364)
# 2**x to 1e-7 of itself, for x from 0 to 1.
_EXP2 = (1.0, 0.693151312, 0.24016445, 0.055799915, 0.00901702776, 0.00186713127)
_LN2_HIGH = 0.693359375  # Few enough bits for its multiples to be exact.
# Adding this rounds to a whole number, and leaves that plus f32's bias in the lowest bits.
_ROUNDER = 1.5 * 2**23 + 127


def minus_infinity(code: Vectors) -> str:
    return code.constant("lowest", f"dense<{MINUS_INFINITY}> : {code.type_of('f32')}")


def number(code: Vectors, value: float) -> str:
    return code.repeated(value, "f32")


def apply(code: Vectors, op: str, *operands: str) -> str:
    return code.op(op, *operands, element="f32")


def bounded(code: Vectors, x: str, predicate: str, limit: str) -> str:
    """Return `limit` where `x` is past it. This is one instruction, and keeps a NaN in `x`."""
    is_past = code.value("past", f"arith.cmpf {predicate}, {x}, {limit} : {code.type_of('f32')}")
    types = f"{vector_type(code.lanes, 'i1')}, {code.type_of('f32')}"
    return code.value("v", f"arith.select {is_past}, {limit}, {x} : {types}")


def _polynomial(code: Vectors, coefficients: Sequence[float], x: str) -> str:
    total = number(code, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = apply(code, "vector.fma", total, x, number(code, coefficient))
    return total


def erf(code: Vectors, x: str) -> str:
    x = bounded(code, x, "ogt", number(code, _ERF_LIMIT))
    x = bounded(code, x, "olt", number(code, -_ERF_LIMIT))
    square = apply(code, "arith.mulf", x, x)
    top = apply(code, "arith.mulf", x, _polynomial(code, _ERF_P, square))
    return apply(code, "arith.divf", top, _polynomial(code, _ERF_Q, square))


def fast_ops(code: Vectors) -> Replacements:
    """Return the ops that `emit_step` should replace, on whole vectors of f32."""

    def extreme(op: str, predicate: str, left: str, right: str) -> str:
        """LLVM's own takes five instructions on x86, to find a NaN that a constant cannot be."""
        x, limit = (right, left) if code.is_number(left) else (left, right)
        if code.is_number(limit):
            return bounded(code, x, predicate, limit)
        return apply(code, op, left, right)

    return {
        ("math.erf", "f32"): partial(erf, code),
        ("math.sin", "f32"): partial(sine, code),
        ("math.exp", "f32"): partial(exp, code),
        ("arith.truncf", "bf16"): code.rounded_to_bf16,
        ("arith.maximumf", "f32"): partial(extreme, "arith.maximumf", "olt"),
        ("arith.minimumf", "f32"): partial(extreme, "arith.minimumf", "ogt"),
    }


def exp(code: Vectors, x: str) -> str:
    """The result is infinite from a factor of √2 short of the largest f32."""
    return exp_of_negative(code, bounded(code, x, "ogt", number(code, 128 * log(2))))


def exp_of_negative(code: Vectors, x: str) -> str:
    """Compute exp for x up to 0. What would be a denormal is 0."""
    x = bounded(code, x, "olt", number(code, -127 * log(2)))
    biased = apply(code, "vector.fma", x, number(code, 1 / log(2)), number(code, _ROUNDER))
    twos = apply(code, "arith.subf", biased, number(code, _ROUNDER))
    # An FMA's product is exact, and f32 holds ln 2 to 2e-9.
    for part in (log(2),) if code.has_fma else (_LN2_HIGH, log(2) - _LN2_HIGH):
        x = apply(code, "vector.fma", twos, number(code, -part), x)
    return _times_power_of_two(code, _polynomial(code, _EXP, x), biased)


def exp2_of_negative(code: Vectors, x: str) -> str:
    """Compute 2**x for x up to 0. AVX-512 splits x and scales the result in an instruction each."""
    if code.lanes == 16 and "avx512dq" in code.features:
        floor = code.constant("floor", "9 : i32"), "i32"
        fraction = _avx512(code, "reduce", x, floor)
        return _avx512(code, "scalef", _polynomial(code, _EXP2, fraction), (x, code.type_of("f32")))
    x = bounded(code, x, "olt", number(code, -127))
    biased = apply(code, "arith.addf", x, number(code, _ROUNDER))
    x = apply(code, "arith.subf", x, apply(code, "arith.subf", biased, number(code, _ROUNDER)))
    coefficients = [each * log(2) ** power for power, each in enumerate(_EXP)]
    return _times_power_of_two(code, _polynomial(code, coefficients, x), biased)


def _avx512(code: Vectors, name: str, x: str, other: tuple[str, str]) -> str:
    """Call one of LLVM's masked intrinsics on all lanes, in the current rounding mode."""
    kind, mask = code.type_of("f32"), code.constant("all", "-1 : i16")
    operands = ", ".join([x, other[0], x, mask, code.constant("mode", "4 : i32")])
    call = f'llvm.call_intrinsic "llvm.x86.avx512.mask.{name}.ps.512"({operands})'
    return code.value("v", f"{call} : ({kind}, {other[1]}, {kind}, i16, i32) -> {kind}")


def _times_power_of_two(code: Vectors, x: str, biased: str) -> str:
    """The exponent has had `_ROUNDER` added to it."""
    integers = vector_type(code.lanes, "i32")
    bits = code.value("v", f"arith.bitcast {biased} : {code.type_of('f32')} to {integers}")
    shift = code.constant("shift", f"dense<23> : {integers}")
    bits = code.value("v", f"arith.shli {bits}, {shift} : {integers}")
    power = code.value("v", f"arith.bitcast {bits} : {integers} to {code.type_of('f32')}")
    return apply(code, "arith.mulf", x, power)


def larger(code: Vectors, left: str, right: str, predicate: str = "olt") -> str:
    """Return the maximum, or with `ogt` the minimum. A NaN in either operand stays one. This is
    three instructions on x86, where LLVM's own is six."""
    integers = (code.lanes, "i32")
    is_nan = code.value("nan", f"arith.cmpf uno, {right}, {right} : {code.type_of('f32')}")
    ones = code.cast("arith.extsi", is_nan, (code.lanes, "i1"), integers)
    bits = code.cast(
        "arith.bitcast", bounded(code, left, predicate, right), (code.lanes, "f32"), integers
    )
    bits = code.value("v", f"arith.ori {bits}, {ones} : {vector_type(*integers)}")
    return code.cast("arith.bitcast", bits, integers, (code.lanes, "f32"))
