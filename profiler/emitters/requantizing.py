"""Rounding to a quantised type in half the cycles, with the same results.

A model says `integer(clamp(round(x / scale) + zero))`. Here x is clamped first, so it is finite and
its quotient small. The quotient is a product with the reciprocal, which two FMAs correct to the
division's own result (Brisebarre, Muller and Raina, 2004). An addition then does the rounding.
"""

from dataclasses import dataclass, replace

import numpy as np

from .epilogue import CONSTANT, Epilogue, EpilogueWriter, Step

# Adding this rounds to a whole number, and leaves it in the lowest bits.
_ROUNDER = np.float32(1.5 * 2**23)
_LARGEST_STEP = 2**16
_EXTREME_SCALE = 1e20


@dataclass(frozen=True)
class _Requantization:
    value: int
    scale: float
    zero: float
    low: float
    high: float


def with_quick_requantizing(epilogue: Epilogue) -> Epilogue:
    """Rewrite each requantisation for a target that has FMAs. The compiler drops unused steps."""
    steps, writer = dict(epilogue.numbered()), EpilogueWriter(epilogue.operands, "f32")
    moved = {number: number for number in range(len(epilogue.operands) + 1)}
    for number, step in steps.items():
        if found := _requantization(steps, step):
            moved[number] = _write(writer, replace(found, value=moved[found.value]))
        else:
            arguments = (moved[each] for each in step.arguments)
            moved[number] = writer.do(
                step.op, *arguments, attribute=step.attribute, element=step.element
            )
    further = tuple(moved[each] for each in epilogue.further_results)
    return replace(writer.epilogue, further_results=further)


def _requantization(steps: dict[int, Step], cast: Step) -> _Requantization | None:
    def with_constant(number: int, op: str) -> tuple[int, float] | None:
        """If a step is this op with a constant second argument, return both arguments."""
        step = steps.get(number)
        if not step or step.element != "f32" or _meaning(steps, step) != op:
            return None
        value, other = step.arguments[-2:]
        constant = steps.get(other)
        if not constant or constant.op != CONSTANT or "0x" in constant.attribute:
            return None
        return value, float(np.float32(constant.attribute))

    if (cast.op, cast.element) != ("arith.fptosi", "i32"):
        return None
    high = with_constant(cast.arguments[0], "minimum")
    low = high and with_constant(high[0], "maximum")
    if not high or not low:
        return None
    rounded, zero = with_constant(low[0], "arith.addf") or (low[0], 0.0)
    rounding = steps.get(rounded)
    if not rounding or rounding.op != "math.roundeven":
        return None
    quotient = with_constant(rounding.arguments[0], "arith.divf")
    is_small = all(x.is_integer() and abs(x) <= _LARGEST_STEP for x in (zero, low[1], high[1]))
    if not quotient or not is_small or not 1 / _EXTREME_SCALE < quotient[1] < _EXTREME_SCALE:
        return None
    return _Requantization(*quotient, zero, low[1], high[1])


def _meaning(steps: dict[int, Step], step: Step) -> str:
    """Name a step's op, ignoring what it does with a NaN, which has no value as an integer."""
    test = steps.get(step.arguments[0]) if step.op == "arith.select" else None
    if test and test.op == "arith.cmpf" and test.arguments == step.arguments[1:]:
        return {"gt": "maximum", "lt": "minimum"}.get(test.attribute[1:], step.op)
    return {"arith.maximumf": "maximum", "arith.minimumf": "minimum"}.get(step.op, step.op)


def _write(writer: EpilogueWriter, found: _Requantization) -> int:
    do, number, x = writer.do, writer.number, found.value
    for predicate, end in (("ogt", found.low), ("olt", found.high)):
        limit = number((end - found.zero) * found.scale)
        x = do(
            "arith.select", do("arith.cmpf", x, limit, attribute=predicate, element="i1"), x, limit
        )
    reciprocal = number(float(1 / np.float32(found.scale)))
    guess = do("arith.mulf", x, reciprocal)
    quotient = do("math.fma", do("math.fma", guess, number(-found.scale), x), reciprocal, guess)
    # An odd zero point would change which way a tie goes, so only its even part is added here.
    even, odd = found.zero // 2 * 2, int(found.zero % 2)
    bits = do(
        "arith.bitcast", do("arith.addf", quotient, number(float(_ROUNDER) + even)), element="i32"
    )
    offset = do(CONSTANT, attribute=str(odd - int(_ROUNDER.view(np.int32))), element="i32")
    return do("arith.addi", bits, offset, element="i32")
