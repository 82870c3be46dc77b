"""The named steps that may be fused after an operation: in MLIR, and in numpy."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.elements import is_float, range_of
from ..core.errors import ProfilerError, unknown
from ..emitters.epilogue import Epilogue, EpilogueWriter, Fused

OPERAND_DIMS = {"bias": "n", "scale": "n", "add": "bmn", "mul": "bmn"}
"""The steps that take an operand, and which of batch, rows and columns it varies along."""
ACTIVATIONS = ("gelu", "silu", "sigmoid", "tanh")
STEPS = (*OPERAND_DIMS, "relu", *ACTIVATIONS)
STEPS_PATTERN = f"(?P<steps>(?:_(?:{'|'.join(STEPS)})){{0,9}})"


def check_steps(steps: Sequence[str], result_type: str) -> None:
    for step in steps:
        if step not in STEPS:
            raise unknown("fused step", step, STEPS)
        if step in ACTIVATIONS and not is_float(result_type):
            raise ProfilerError(f"{step} needs a floating-point result, not {result_type}.")
    if len(set(steps)) < len(steps):
        raise ProfilerError("an operation can have each fused step once.")


def _sigmoid(x: Array) -> Array:
    logistic: Array = (1 + np.tanh(x / 2)) / 2
    return logistic


_IN_NUMPY: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("bias", "add"), np.add),
    **dict.fromkeys(("scale", "mul"), np.multiply),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def apply_steps(
    steps: Sequence[str], value: Array, result_dims: str, fused: Sequence[Array]
) -> Array:
    unused = iter(fused)
    for step in steps:
        operands = []
        if dims := OPERAND_DIMS.get(step):
            sizes = zip(value.shape, result_dims, strict=True)
            shape = [size if dim in dims else 1 for size, dim in sizes]
            operands.append(next(unused).astype(value.dtype).reshape(shape))
        value = _IN_NUMPY[step](value, *operands)
    return value


def epilogue_of(names: Sequence[str], element: str) -> Epilogue:
    dims = [OPERAND_DIMS[name] for name in names if name in OPERAND_DIMS]
    writer = EpilogueWriter([Fused(each, element) for each in dims], element)
    write_steps(writer, names, 0, iter(range(1, len(dims) + 1)))
    return writer.epilogue


def write_steps(
    writer: EpilogueWriter, names: Sequence[str], value: int, unused: Iterator[int]
) -> int:
    """Apply the steps to a value. `unused` gives the numbers of their operands."""
    letter, do, number = "f" if is_float(writer.element) else "i", writer.do, writer.number

    def times(left: int, right: int) -> int:
        return do(f"arith.mul{letter}", left, right)

    def plus(left: int, right: int) -> int:
        return do(f"arith.add{letter}", left, right)

    def over_logistic(top: int, x: int) -> int:
        return do("arith.divf", top, plus(do("math.exp", do("arith.negf", x)), number(1.0)))

    forms: dict[str, Callable[[int], int]] = {
        **dict.fromkeys(("bias", "add"), lambda x: plus(x, next(unused))),
        **dict.fromkeys(("scale", "mul"), lambda x: times(x, next(unused))),
        "relu": lambda x: do("arith.maximumf" if letter == "f" else "arith.maxsi", x, number(0.0)),
        "gelu": lambda x: times(
            times(x, number(0.5)), plus(do("math.erf", times(x, number(0.5**0.5))), number(1.0))
        ),
        "silu": lambda x: over_logistic(x, x),
        "sigmoid": lambda x: over_logistic(number(1.0), x),
        "tanh": lambda x: do("math.tanh", x),
    }

    for name in names:
        value = forms[name](value)
    return value


def write_rounding(writer: EpilogueWriter, value: int, zero: int | None, element: str) -> int:
    """Round to the nearest integer, add a zero point, and clamp to an 8-bit type."""
    value, ends = writer.do("math.roundeven", value), range_of(element)
    value = value if zero is None else writer.do("arith.addf", value, zero)
    value = writer.do("arith.maximumf", value, writer.number(ends[0]))
    return writer.convert(
        writer.do("arith.minimumf", value, writer.number(ends[-1])), "f32", element
    )


def rounded(value: Array, zero: Array | int, element: str) -> Array:
    """Do in numpy what `write_rounding` emits."""
    ends = range_of(element)
    return np.asarray(np.clip(np.rint(value) + zero, ends[0], ends[-1]), NUMPY_TYPES[element])


def nearest_steps(epilogue: Epilogue, element: str) -> tuple[str, ...]:
    """Choose named steps that cost about what a model's epilogue does, to stand in for it."""
    ends_in_product = bool(epilogue.steps) and epilogue.steps[-1].op == "arith.mulf"
    activations = {
        "math.erf": "gelu",
        "math.tanh": "gelu" if ends_in_product else "tanh",
        "math.exp": "silu" if ends_in_product else "sigmoid",
    }
    names, operands = [], dict(enumerate(epilogue.operands, 1))
    for step in epilogue.steps:
        scales = step.op in ("arith.mulf", "arith.muli", "arith.divf")
        for dims in (operands[index].dims for index in step.arguments if index in operands):
            if dims == "n":
                names.append("scale" if scales else "bias")
            elif "n" in dims:
                names.append("mul" if scales else "add")
        if step.op in activations and is_float(element):
            names.append(activations[step.op])
        elif step.op in ("arith.select", "arith.maximumf", "arith.maxnumf", "arith.maxsi"):
            names.append("relu")
    return tuple(dict.fromkeys(names))
