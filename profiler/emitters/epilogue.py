"""Elementwise work that is fused after a product."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    """A scalar op. Values are numbered: the product, the epilogue's operands, then the steps."""

    op: str
    arguments: tuple[int, ...]
    element: str
    attribute: str = ""
    """A constant's literal, or a comparison's predicate."""


@dataclass(frozen=True)
class Epilogue:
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


def with_reciprocals(epilogue: Epilogue) -> Epilogue:
    """Multiply where it divides by a constant of f32, which differs by a rounding."""
    steps, first = list(epilogue.steps), len(epilogue.operands) + 1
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
    return replace(epilogue, steps=tuple(steps))


def evaluate(
    code: Block,
    epilogue: Epilogue,
    values: Sequence[str],
    element: str,
    lanes: int = 0,
    replacements: Mapping[tuple[str, str], Callable[[str], str]] | None = None,
) -> str:
    """The epilogue's result from the product and the operands: vectors, or scalars without `lanes`.

    `replacements` emit some ops of one operand, by their name and type.
    """

    def typed(scalar: str) -> str:
        return f"vector<{lanes}x{scalar}>" if lanes else scalar

    names, types = list(values), [typed(element)] * len(values)
    for step in epilogue.steps:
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


@dataclass(frozen=True)
class Operands:
    """The values that an operation is given."""

    tensors: tuple[Tensor, ...]
    epilogue: Epilogue = field(default_factory=Epilogue)
    fused: tuple[Tensor, ...] = ()
    """The epilogue's operands."""

    @property
    def lhs(self) -> Tensor:
        return self.tensors[0]

    @property
    def rhs(self) -> Tensor:
        return self.tensors[1]


def after(function: Function, product: Tensor, result_dims: str, given: Operands) -> Tensor:
    """The epilogue as an op of its own, which IREE fuses where it can."""
    epilogue, fused = given.epilogue, given.fused
    if not epilogue.steps:
        return product

    def indexing(dims: str) -> str:
        loops = [f"d{index}" for index in range(len(product.shape))]
        used = [loop for loop, dim in zip(loops, result_dims, strict=True) if dim in dims]
        return f"affine_map<({', '.join(loops)}) -> ({', '.join(used)})>"

    inputs, element = [product, *fused], product.element
    out = function.empty(product.shape, element)
    maps = ", ".join(map(indexing, ["bmn", *epilogue.operands, "bmn"]))
    kinds = ", ".join(['"parallel"'] * len(product.shape))
    result, scalars = function.fresh("result"), [function.fresh("element") for _ in (*inputs, out)]
    header = (
        f"{result} = linalg.generic {{\n    indexing_maps = [{maps}],\n"
        f"    iterator_types = [{kinds}]}}\n"
        f"    ins({', '.join(t.name for t in inputs)} : {', '.join(t.type for t in inputs)}) "
        f"outs({out.name} : {out.type}) {{\n^bb0({', '.join(f'{x}: {element}' for x in scalars)}):"
    )
    with function.nested(header, f"}} -> {out.type}"):
        function.line(
            f"linalg.yield {evaluate(function, epilogue, scalars[:-1], element)} : {element}"
        )
    return Tensor(result, product.shape, element)
