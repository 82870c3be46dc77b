"""Elementwise work that is fused after a product."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ..core.dtypes import is_float
from ..core.operation import Operation
from ..core.tails import OPERAND_DIMS
from .builder import Block, Function, Tensor

_BINARY = "addf subf mulf divf maximumf minimumf maxnumf minnumf negf addi subi muli maxsi minsi"
_MATH = "absf ceil erf exp exp2 expm1 floor fma log log1p powf round roundeven rsqrt sqrt tanh"
_CASTS = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.fptosi", "arith.uitofp")
FUSABLE = frozenset(
    [
        *(f"arith.{name}" for name in f"{_BINARY} andi ori xori cmpf cmpi select".split()),
        *(f"math.{name}" for name in f"{_MATH} fpowi".split()),
        *_CASTS,
    ]
)
"""Ops that are safe on the unused lanes of a vector."""


@dataclass(frozen=True)
class Step:
    """A scalar op. Values are numbered: the product, the tail's operands, then the steps."""

    op: str
    arguments: tuple[int, ...]
    element: str
    attribute: str = ""
    """A constant's literal, or a comparison's predicate."""


@dataclass(frozen=True)
class Tail:
    operands: tuple[str, ...] = ()
    """For each, which of `bmn` it varies along. They have the product's element type."""
    steps: tuple[Step, ...] = ()
    """The last gives the result."""

    @property
    def is_light(self) -> bool:
        """Whether it needs so few registers that it can work on a whole tile at once."""
        return not any(
            step.op.startswith("math.") or step.op == "arith.divf" for step in self.steps
        )


def with_reciprocals(tail: Tail) -> Tail:
    """Multiply where it divides by a constant of f32, which differs by a rounding."""
    steps, first = list(tail.steps), len(tail.operands) + 1
    uses = Counter(argument for step in steps for argument in step.arguments)
    for index, step in enumerate(steps):
        divisor = (
            step.arguments[1] - first if (step.op, step.element) == ("arith.divf", "f32") else -1
        )
        if divisor < 0 or steps[divisor].op != "arith.constant" or uses[divisor + first] > 1:
            continue
        literal = steps[divisor].attribute
        if "0x" not in literal and 1e-30 < abs(float(literal)) < 1e30:
            steps[divisor] = replace(steps[divisor], attribute=f"{1 / float(literal):.9e}")
            steps[index] = replace(step, op="arith.mulf")
    return replace(tail, steps=tuple(steps))


def evaluate(
    code: Block,
    tail: Tail,
    values: Sequence[str],
    element: str,
    lanes: int = 0,
    replacements: Mapping[tuple[str, str], Callable[[str], str]] | None = None,
) -> str:
    """The tail's result from the product and the operands: vectors, or scalars without `lanes`.

    `replacements` emit some ops of one operand, by their name and type.
    """

    def typed(scalar: str) -> str:
        return f"vector<{lanes}x{scalar}>" if lanes else scalar

    names, types = list(values), [typed(element)] * len(values)
    for step in tail.steps:
        result = typed(step.element)
        arguments = ", ".join(names[index] for index in step.arguments)
        first, *others = [types[index] for index in step.arguments] or [""]
        if step.op == "arith.constant":
            text = f"dense<{step.attribute}>" if lanes else step.attribute
            text += "" if result == "i1" else f" : {result}"
        elif step.op in ("arith.cmpf", "arith.cmpi"):
            text = f"{step.attribute}, {arguments} : {first}"
        elif step.op in ("arith.select", "math.fpowi"):
            text = f"{arguments} : {first}, {others[0]}"
        else:
            text = f"{arguments} : {f'{first} to ' * (step.op in _CASTS)}{result}"
        own = (replacements or {}).get((step.op, step.element))
        names.append(own(arguments) if own else code.value("t", f"{step.op} {text}"))
        types.append(result)
    return names[-1]


def after(
    function: Function, operation: Operation, product: Tensor, tail: Tail, fused: Sequence[Tensor]
) -> Tensor:
    """The tail as an op of its own, which IREE fuses where it can."""
    if not tail.steps:
        return product

    def indexing(dims: str) -> str:
        loops = [f"d{index}" for index in range(len(product.shape))]
        used = [loop for loop, dim in zip(loops, operation.result_dims, strict=True) if dim in dims]
        return f"affine_map<({', '.join(loops)}) -> ({', '.join(used)})>"

    inputs, element = [product, *fused], product.element
    out = function.empty(product.shape, element)
    maps = ", ".join(map(indexing, ["bmn", *tail.operands, "bmn"]))
    kinds = ", ".join(['"parallel"'] * len(product.shape))
    result, scalars = function.fresh("result"), [function.fresh("element") for _ in (*inputs, out)]
    header = (
        f"{result} = linalg.generic {{\n    indexing_maps = [{maps}],\n"
        f"    iterator_types = [{kinds}]}}\n"
        f"    ins({', '.join(t.name for t in inputs)} : {', '.join(t.type for t in inputs)}) "
        f"outs({out.name} : {out.type}) {{\n^bb0({', '.join(f'{x}: {element}' for x in scalars)}):"
    )
    with function.nested(header, f"}} -> {out.type}"):
        function.line(f"linalg.yield {evaluate(function, tail, scalars[:-1], element)} : {element}")
    return Tensor(result, product.shape, element)


def tail_of(operation: Operation) -> Tail:
    """What the names in an operation's tail stand for."""
    element, letter = operation.result_type, "f" if is_float(operation.result_type) else "i"
    operands = tuple(OPERAND_DIMS[name] for name in operation.tail if name in OPERAND_DIMS)
    unused = iter(range(1, len(operands) + 1))
    steps: list[Step] = []

    def do(op: str, *arguments: int, attribute: str = "") -> int:
        steps.append(Step(op, arguments, element, attribute))
        return len(operands) + len(steps)

    def number(value: float) -> int:
        return do("arith.constant", attribute=repr(value if letter == "f" else int(value)))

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
    value = 0
    for name in operation.tail:
        value = forms[name](value)
    return Tail(operands, tuple(steps))
