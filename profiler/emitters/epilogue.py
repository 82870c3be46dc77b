"""Scalar programs: the elementwise work that is fused after an operation, or done on a row."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf

import numpy as np

from ..core.arrays import NUMPY_TYPES
from ..core.elements import is_float
from ..core.sizes import Shape
from . import linalg
from .builder import Block, Function, Tensor, conversion, names_of, signless, types_of, zero_literal
from .layouts import Layout

_BINARY = "addf subf mulf divf maximumf minimumf maxnumf minnumf negf addi subi muli maxsi minsi"
_MATH = "absf ceil erf exp exp2 expm1 floor fma log log1p powf round roundeven rsqrt sin sqrt tanh"
_CONVERSIONS = "extf truncf sitofp fptosi uitofp fptoui extsi extui trunci bitcast"
_CASTS = [f"arith.{name}" for name in _CONVERSIONS.split()]
FUSABLE = frozenset(
    [
        *(f"arith.{name}" for name in f"{_BINARY} andi ori xori cmpf cmpi select".split()),
        *(f"math.{name}" for name in f"{_MATH} fpowi".split()),
        *_CASTS[:-1],
    ]
)
"""Ops that are safe on the unused lanes of a vector."""
CONSTANT, REDUCE = "arith.constant", "reduce"
_APPROXIMATED = ("math.erf", "math.exp", "math.tanh")


@dataclass(frozen=True)
class Step:
    """A step is one scalar op. Values are numbered: the main one, the operands, then the steps."""

    op: str
    arguments: tuple[int, ...]
    element: str
    attribute: str = ""
    """This is a constant's literal, a comparison's predicate, or the op that reduces a row."""


@dataclass(frozen=True)
class Fused:
    """An epilogue may take operands like this besides its main value."""

    dims: str
    """It varies along these of `bmn`: the batch, the rows and the columns."""
    element: str


@dataclass(frozen=True)
class Epilogue:
    operands: tuple[Fused, ...] = ()
    steps: tuple[Step, ...] = ()
    """The last step gives the result."""
    further_results: tuple[int, ...] = ()
    """These values follow from a reduction, and are results too."""

    @property
    def is_light(self) -> bool:
        """A light epilogue needs so few registers that it can work on a whole tile at once."""
        return not any(s.op.startswith("math.") or s.op == "arith.divf" for s in self.steps)

    def result_element(self, given: str) -> str:
        return self.steps[-1].element if self.steps else given

    def numbered(self) -> Iterator[tuple[int, Step]]:
        return enumerate(self.steps, len(self.operands) + 1)


class EpilogueWriter:
    def __init__(self, operands: Sequence[Fused], element: str) -> None:
        self._operands, self.element, self._steps = tuple(operands), element, list[Step]()

    def do(self, op: str, *arguments: int, attribute: str = "", element: str = "") -> int:
        self._steps.append(Step(op, arguments, element or self.element, attribute))
        return len(self._operands) + len(self._steps)

    def number(self, value: float) -> int:
        literal = f"{value:.9e}" if is_float(self.element) else str(int(value))
        return self.do(CONSTANT, attribute=literal)

    def convert(self, value: int, source: str, result: str) -> int:
        for op, element in conversion(source, result):
            value = self.do(op, value, element=element)
        return value

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self._operands, tuple(self._steps))


def ending_in(epilogue: Epilogue, given: str, wanted: str) -> Epilogue:
    """Convert the result of an epilogue whose main value has the type `given`, if need be."""
    steps = list(epilogue.steps)
    for op, element in conversion(epilogue.result_element(given), wanted):
        steps.append(Step(op, (len(epilogue.operands) + len(steps) if steps else 0,), element))
    return replace(epilogue, steps=tuple(steps))


def with_reciprocals(epilogue: Epilogue) -> Epilogue:
    """Multiply where it divides by a constant of f32 and the quotient goes only into a function
    that is approximated anyway. Elsewhere a rounding could show, as it does in front of floor."""
    steps, first = list(epilogue.steps), len(epilogue.operands) + 1
    users = defaultdict(list)
    for step in steps:
        for argument in step.arguments:
            users[argument].append(step.op)
    for number, step in epilogue.numbered():
        if (step.op, step.element) != ("arith.divf", "f32") or step.arguments[1] < first:
            continue
        divisor = steps[step.arguments[1] - first]
        is_hidden = users[number] and set(users[number]) <= set(_APPROXIMATED)
        if divisor.op != CONSTANT or len(users[step.arguments[1]]) > 1 or not is_hidden:
            continue
        if "0x" not in divisor.attribute and 1e-30 < abs(float(divisor.attribute)) < 1e30:
            reciprocal = f"{1 / float(divisor.attribute):.9e}"
            steps[step.arguments[1] - first] = replace(divisor, attribute=reciprocal)
            steps[number - first] = replace(step, op="arith.mulf")
    return replace(epilogue, steps=tuple(steps))


def taking_floats(epilogue: Epilogue) -> Epilogue:
    """Make an epilogue take its main value as a whole number in f32, instead of as i32."""
    first = len(epilogue.operands) + 1
    steps = [Step("arith.fptosi", (0,), "i32")]
    for step in epilogue.steps:
        if step == Step("arith.sitofp", (0,), "f32"):
            steps.append(replace(step, op="arith.bitcast"))
        else:
            arguments = (n + 1 if n >= first else n or first for n in step.arguments)
            steps.append(replace(step, arguments=tuple(arguments)))
    return replace(epilogue, steps=tuple(steps))


Replacements = Mapping[tuple[str, str], Callable[..., str]]
"""Functions that emit some ops from their operands' values, by the op's name and type."""


def emit_step(
    code: Block,
    step: Step,
    values: Sequence[str],
    elements: Sequence[str],
    lanes: int = 0,
    replacements: Replacements | None = None,
) -> str:
    """Emit a step on its arguments' values and types: vectors, or scalars without `lanes`."""
    if (own := (replacements or {}).get((step.op, step.element))) and "f64" not in elements:
        return own(*values)
    result, *types = (
        f"vector<{lanes}x{signless(each)}>" if lanes else signless(each)
        for each in (step.element, *elements)
    )
    arguments = ", ".join(values)
    if step.op == CONSTANT:
        literal = f"dense<{step.attribute}>" if lanes else step.attribute
        return code.constant("t", literal if result == "i1" else f"{literal} : {result}")
    if step.op in ("arith.cmpf", "arith.cmpi"):
        text = f"{step.attribute}, {arguments} : {types[0]}"
    elif step.op in ("arith.select", "math.fpowi"):
        text = f"{arguments} : {types[0]}, {types[1]}"
    elif step.op in _CASTS:
        text = f"{arguments} : {types[0]} to {result}"
    else:
        text = f"{arguments} : {result}"
    return code.value("t", f"{step.op} {text}")


def evaluate(
    code: Block,
    epilogue: Epilogue,
    values: Sequence[str],
    element: str,
    lanes: int = 0,
    replacements: Replacements | None = None,
) -> str:
    """Emit an epilogue on its main value, which has the type `element`, and its operands."""
    names, elements = list(values), [element, *(each.element for each in epilogue.operands)]
    for step in epilogue.steps:
        given = ([each[index] for index in step.arguments] for each in (names, elements))
        names.append(emit_step(code, step, next(given), next(given), lanes, replacements))
        elements.append(step.element)
    return names[-1] if epilogue.steps else names[0]


@dataclass(frozen=True)
class Operands:
    """These are the values that an operation is given."""

    tensors: tuple[Tensor, ...]
    epilogue: Epilogue = field(default_factory=Epilogue)
    fused: tuple[Tensor, ...] = ()
    """The epilogue takes these."""
    layouts: Mapping[int, Layout] = field(default_factory=dict)
    """An operand that is read where it lies has a layout, by its place in `tensors` and `fused`."""
    joined: tuple[tuple[Tensor, Layout], ...] = ()
    """These images have the channels that follow those of lhs, which then has a layout too."""

    @property
    def lhs(self) -> Tensor:
        return self.tensors[0]

    @property
    def rhs(self) -> Tensor:
        return self.tensors[1]

    def with_tensors(self, *values: Tensor | int | None) -> "Operands":
        """Replace the tensors by those of the values that are tensors."""
        return replace(self, tensors=tuple(each for each in values if isinstance(each, Tensor)))

    def without_epilogue(self) -> "Operands":
        return replace(self, epilogue=Epilogue(), fused=())

    def layout(self, place: int, shape: Shape) -> Layout:
        return self.layouts.get(place) or Layout.dense(shape)


def after(function: Function, product: Tensor, result_dims: str, given: Operands) -> Tensor:
    """Emit the epilogue as an op of its own, which IREE fuses where it can."""
    epilogue = given.epilogue
    if not epilogue.steps:
        return product

    def along(dims: str) -> list[int]:
        return [loop for loop, dim in enumerate(result_dims) if dim in dims]

    inputs = [(product, along("bmn"))]
    inputs += zip(given.fused, (along(each.dims) for each in epilogue.operands), strict=True)
    return elementwise(
        function,
        inputs,
        product.shape,
        epilogue.result_element(product.element),
        lambda scalars: evaluate(function, epilogue, scalars, product.element),
    )


def elementwise(
    function: Function,
    inputs: Sequence[tuple[Tensor, Sequence[int]]],
    shape: Shape,
    element: str,
    body: Callable[[list[str]], str],
) -> Tensor:
    """Emit a `linalg.generic`. Each input is paired with the result's dimensions that it has."""
    out, loops = function.empty(shape, element), [f"d{loop}" for loop in range(len(shape))]
    tensors = [tensor for tensor, _ in inputs]
    maps = [[loops[loop] for loop in dims] for _, dims in inputs]
    result, scalars = function.fresh("result"), [function.fresh("element") for _ in (*inputs, out)]
    arguments = (
        f"{x}: {signless(t.element)}" for x, t in zip(scalars, [*tensors, out], strict=True)
    )
    kinds = ", ".join(['"parallel"'] * len(shape))
    header = (
        f"{result} = linalg.generic {{\n    {linalg.indexing_maps(loops, [*maps, loops])},\n"
        f"    iterator_types = [{kinds}]}}\n"
        f"    ins({names_of(tensors)} : {types_of(tensors)}) "
        f"outs({out.name} : {out.type}) {{\n^bb0({', '.join(arguments)}):"
    )
    with function.nested(header, f"}} -> {out.type}"):
        function.line(f"linalg.yield {body(scalars[:-1])} : {signless(element)}")
    function.defined.append(Tensor(result, shape, element))
    return function.defined[-1]


def mapped(function: Function, source: Tensor, epilogue: Epilogue, *others: Tensor) -> Tensor:
    """Apply an epilogue to `source`. Its operands run along the source's last dimensions."""
    if not epilogue.steps:
        return source
    rank, element = len(source.shape), epilogue.result_element(source.element)
    inputs = [(each, range(rank - len(each.shape), rank)) for each in (source, *others)]
    body = partial(evaluate, function, epilogue, element=source.element)
    return elementwise(function, inputs, source.shape, element, body)


def converted(function: Function, source: Tensor, element: str, offset: int = 0) -> Tensor:
    """Convert each element to another type, and then add `offset`."""
    writer = EpilogueWriter((), signless(element))
    value = writer.convert(0, source.element, element)
    if offset:
        writer.do("arith.addf" if is_float(element) else "arith.addi", value, writer.number(offset))
    return replace(mapped(function, source, writer.epilogue), element=element)


def centred(function: Function, source: Tensor, zero: Tensor | float, element: str) -> Tensor:
    """Subtract a zero point, which runs along the last dimensions, from quantised values."""
    zeros = [zero] if isinstance(zero, Tensor) else []
    writer = EpilogueWriter([Fused("", each.element) for each in zeros], element)
    writer.do(
        "arith.subf" if is_float(element) else "arith.subi",
        writer.convert(0, source.element, element),
        writer.convert(1, zero.element, element)
        if isinstance(zero, Tensor)
        else writer.number(zero),
    )
    return mapped(function, source, writer.epilogue, *zeros)


IDENTITIES = {
    **dict.fromkeys(("arith.addf", "arith.addi", "arith.ori"), 0.0),
    **dict.fromkeys(("arith.maximumf", "arith.maxnumf"), -inf),
    **dict.fromkeys(("arith.minimumf", "arith.minnumf"), inf),
}
"""The ops by which a row may be reduced, each with the value that changes nothing."""


def identity_literal(op: str, element: str) -> str:
    if not IDENTITIES[op]:
        return "false" if element == "i1" else zero_literal(element)
    value = np.array(IDENTITIES[op], NUMPY_TYPES[element])
    return f"0x{value.view(f'u{value.itemsize}'):X}"
