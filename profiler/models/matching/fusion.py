"""Finding the elementwise ops after a product that can be fused into it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import prod
from typing import Any

from iree.compiler.dialects import arith

from ...core.elements import is_float
from ...emitters.epilogue import FUSABLE, Epilogue, Step
from ...operations.product import Product
from ..bindings import element_of, static_shape
from ..indexing import (
    RESHAPES,
    Access,
    accesses,
    body_of,
    is_elementwise,
    is_zero,
    source_of,
    splat_literal,
)

_MAX_OPERANDS = 8
_PREDICATES = {"arith.cmpf": arith.CmpFPredicate, "arith.cmpi": arith.CmpIPredicate}
_ELEMENTS = ("f64", "f32", "f16", "bf16", "i64", "i32", "i16", "i8", "i1")


class _UnfusableError(Exception):
    pass


@dataclass
class Fusion:
    """A product with its epilogue. Until `epilogue` renumbers them, operands count down from -1."""

    result: Any
    ops: list[Any]
    operands: list[tuple[Any, str]] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    def copy(self) -> "Fusion":
        return Fusion(self.result, [*self.ops], [*self.operands], [*self.steps])

    @property
    def epilogue(self) -> Epilogue:
        def number(value: int) -> int:
            return -value if value <= 0 else len(self.operands) + value

        steps = (replace(s, arguments=tuple(map(number, s.arguments))) for s in self.steps)
        return Epilogue(tuple(dims for _, dims in self.operands), tuple(steps))


def fuse(root: Any, operation: Product, places: Mapping[Any, int], taken: Container[Any]) -> Fusion:
    """The longest epilogue of which only the last value is used elsewhere.

    `places` numbers the ops in program order; those in `taken` belong to other products.
    """
    chain = _Chain(root, operation)
    best = chain.fusion.copy()
    while users := chain.outside_users():
        first = min(users, key=lambda op: _place(op, places))
        try:
            if first in taken or first not in places or first.parent != root.parent:
                break
            chain.absorb(first)
        except _UnfusableError:
            break
        if chain.is_closed():
            best = chain.fusion.copy()
    return best


def _place(op: Any, places: Mapping[Any, int]) -> int:
    while op not in places:
        op = op.parent
    return places[op]


class _Chain:
    def __init__(self, root: Any, operation: Product) -> None:
        self._operation, self.fusion = operation, Fusion(root.result, [root])
        self._numbers = {root.result: 0}
        initial = root.operands[len(root.operands) - 1]
        if not is_zero(initial):
            shape = static_shape(initial) or ()
            whole = Access(initial, tuple(None if s == 1 else i for i, s in enumerate(shape)))
            add = "arith.addf" if is_float(operation.result_type) else "arith.addi"
            arguments = (0, self._operand(whole, whole.order, shape))
            self._numbers[root.result] = self._add(Step(add, arguments, operation.result_type))

    def outside_users(self, *skipped: Any) -> list[Any]:
        values = [value for value in self._numbers if value not in skipped]
        users = (use.owner.operation for value in values for use in value.uses)
        return [op for op in users if op not in self.fusion.ops]

    def is_closed(self) -> bool:
        fusion = self.fusion
        return (
            element_of(fusion.result) == self._operation.result_type
            and self._numbers[fusion.result] == len(fusion.steps)
            and not self.outside_users(fusion.result)
        )

    def absorb(self, op: Any) -> None:
        if op.name in RESHAPES:
            number = self._numbers[op.operands[0]]
        elif is_elementwise(op) and (found := accesses(op)):
            number = self._inline(op, found)
        else:
            raise _UnfusableError
        self._numbers[op.result] = number
        self.fusion.ops.append(op)
        self.fusion.result = op.result

    def _inline(self, op: Any, found: list[Access]) -> int:
        *inputs, out = found
        shape, numbers = static_shape(out.value) or (), {}
        if prod(shape) != prod(self._operation.result_shape):
            raise _UnfusableError
        for access, scalar in zip(inputs, op.regions[0].blocks[0].arguments, strict=False):
            if access.value not in self._numbers:
                numbers[scalar] = self._operand(access, out.order, shape)
            elif access.order == out.order:
                numbers[scalar] = self._numbers[access.value]
            else:
                raise _UnfusableError

        def number_of(scalar: Any) -> int:
            return numbers[scalar] if scalar in numbers else self._constant(scalar)

        *body, end = body_of(op)
        for inner in (inner for inner in body if inner.name != "arith.constant"):
            if inner.name not in FUSABLE or element_of(inner.result) not in _ELEMENTS:
                raise _UnfusableError
            words = _PREDICATES.get(inner.name)
            predicate = str(words(inner.attributes["predicate"].value)) if words else ""
            arguments = tuple(map(number_of, inner.operands))
            step = Step(inner.name, arguments, element_of(inner.result), predicate)
            numbers[inner.result] = self._add(step)
        return number_of(end.operands[0])

    def _add(self, step: Step) -> int:
        self.fusion.steps.append(step)
        return len(self.fusion.steps)

    def _constant(self, value: Any) -> int:
        literal = splat_literal(value)
        if literal is None or element_of(value) not in _ELEMENTS:
            raise _UnfusableError
        return self._add(Step("arith.constant", (), element_of(value), literal))

    def _operand(self, given: Access, loops: list[int], shape: tuple[int, ...]) -> int:
        """`loops` run along the dimensions of `shape` that are longer than 1."""
        if splat_literal(source_of(given).value) is not None:
            return self._constant(source_of(given).value)
        operands, letters = self.fusion.operands, self._letters([s for s in shape if s != 1])
        for access in (source_of(given), given):
            dims = {letters[loops.index(loop)] for loop in access.order}
            covered = [loop for loop, letter in zip(loops, letters, strict=True) if letter in dims]
            is_whole = access.order == loops
            if not is_whole and (access.order != covered or "?" in letters):
                continue
            if element_of(access.value) == self._operation.result_type:
                operand = (access.value, "".join(d for d in "bmn" if d in dims or "?" in dims))
                if operand not in operands and len(operands) == _MAX_OPERANDS:
                    break
                operands += [operand] * (operand not in operands)
                return -1 - operands.index(operand)
        raise _UnfusableError

    def _letters(self, sizes: list[int]) -> list[str]:
        """Which of batch, m and n each dimension of a reshaped result lies in; `?` for several."""
        dims = zip(self._operation.result_dims, self._operation.result_shape, strict=True)
        groups = [(dim, prod(s for _, s in run)) for dim, run in groupby(dims, lambda d: d[0])]
        letters: list[str] = []
        for letter, left in groups:
            while left > 1:
                if left % sizes[len(letters)]:
                    return ["?"] * len(sizes)
                left //= sizes[len(letters)]
                letters.append(letter)
        return letters


def names_of(epilogue: Epilogue, element: str) -> tuple[str, ...]:
    """The named steps that cost about what a epilogue does. They stand in for it while tuning."""
    ends_in_product = bool(epilogue.steps) and epilogue.steps[-1].op == "arith.mulf"
    curves = {
        "math.erf": "gelu",
        "math.tanh": "gelu" if ends_in_product else "tanh",
        "math.exp": "silu" if ends_in_product else "sigmoid",
    }
    names = []
    for step in epilogue.steps:
        scales = step.op in ("arith.mulf", "arith.muli", "arith.divf")
        for dims in (
            epilogue.operands[i - 1] for i in step.arguments if 0 < i <= len(epilogue.operands)
        ):
            if dims == "n":
                names.append("scale" if scales else "bias")
            elif "n" in dims:
                names.append("mul" if scales else "add")
        if step.op in curves and is_float(element):
            names.append(curves[step.op])
        elif step.op in ("arith.select", "arith.maximumf", "arith.maxnumf", "arith.maxsi"):
            names.append("relu")
    return tuple(dict.fromkeys(names))
