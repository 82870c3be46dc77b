"""The sizes of a model's values, as polynomials in its dynamic dimensions."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any

from iree.compiler import ir

from ...core.sizes import Shape, Size, count_of, is_at_most, lowest, quotient
from .ir import (
    Op,
    Value,
    defining_op,
    element_of,
    integer_attribute,
    name_of_producer,
    predicate_of,
    static_shape,
)

RESHAPES = (
    *("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast"),
    "flow.tensor.reshape",
)
_COPIES = ("arith.index_cast", "arith.index_castui", "arith.extsi", "arith.extui", "arith.trunci")
_LONGEST_SHAPE = 16
"""An integer tensor of at most this length may hold a shape."""


def _is_less(left: Size, right: Size) -> int | None:
    return 1 if is_at_most(left + 1, right) else 0 if is_at_most(right, left) else None


def _is_equal(left: Size, right: Size) -> int | None:
    return 1 if left == right else 0 if _is_less(left, right) or _is_less(right, left) else None


def _ordered(left: Size, right: Size) -> tuple[Size, Size] | tuple[None, None]:
    if is_at_most(left, right):
        return left, right
    return (right, left) if is_at_most(right, left) else (None, None)


_ARITHMETIC: dict[str, Callable[..., Size | None]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    **dict.fromkeys(("divsi", "divui", "floordivsi", "ceildivsi", "ceildivui"), quotient),
    **dict.fromkeys(("remsi", "remui"), lambda a, b: None if quotient(a, b) is None else 0),
    **dict.fromkeys(("minsi", "minui"), lambda a, b: _ordered(a, b)[0]),
    **dict.fromkeys(("maxsi", "maxui"), lambda a, b: _ordered(a, b)[1]),
    "andi": lambda a, b: a & b if {a, b} <= {0, 1} else None,
    "ori": lambda a, b: a | b if {a, b} <= {0, 1} else None,
    "xori": lambda a, b: a ^ b if {a, b} <= {0, 1} else None,
    "select": lambda condition, a, b: {1: a, 0: b}.get(condition),
}


def _compared(predicate: str, left: Size, right: Size) -> int | None:
    if predicate in ("gt", "le"):
        left, right = right, left
    holds = _is_equal(left, right) if predicate in ("eq", "ne") else _is_less(left, right)
    return 1 - holds if holds is not None and predicate in ("ne", "le", "ge") else holds


class SizeAnalysis:
    """Infers shapes and sizes that hold while the inputs are within their ranges. What cannot be
    inferred is None."""

    def __init__(self, ops: Iterable[Op], argument_shapes: Mapping[Value, Shape]) -> None:
        self._shapes: dict[Value, Shape | None] = dict(argument_shapes)
        self.integers: dict[Value, Size] = {}
        """The integer scalars whose values are known."""
        self._elements: dict[Value, list[Size]] = {}
        for op in ops if argument_shapes else ():
            self.add(op)

    def shape(self, value: Value) -> Shape | None:
        """Return a value's shape, which is () for a scalar."""
        if value not in self._shapes:
            is_shaped = isinstance(value.type, ir.ShapedType)
            self._shapes[value] = static_shape(value) if is_shaped else ()
        return self._shapes[value]

    def integer(self, value: Value) -> Size | None:
        if value not in self.integers and name_of_producer(value) == "arith.constant":
            attribute = defining_op(value).attributes["value"]
            if isinstance(attribute, ir.IntegerAttr | ir.BoolAttr):
                return int(attribute.value)
        return self.integers.get(value)

    def mixed(self, op: Op, *names: str, first: int = 1) -> list[list[Size]] | None:
        """Return lists such as a slice's offsets and sizes, whose dynamic parts are the op's
        operands from `first` on."""
        dynamic, lists = iter(list(op.operands)[first:]), []
        for name in names:
            given = list(op.attributes[name])
            found = [
                self.integer(next(dynamic)) if ir.ShapedType.is_dynamic_size(size) else size
                for size in given
            ]
            lists.append([size for size in found if size is not None])
            if len(lists[-1]) < len(given):
                return None
        return lists

    def add(self, op: Op) -> None:
        """Analyse the next op in program order."""
        for index, result in enumerate(op.results):
            self._shapes.pop(result, None)
            if isinstance(result.type, ir.RankedTensorType):
                if not result.type.has_static_shape:
                    self._shapes[result] = self._shape_of(op, index)
                elif (elements := self._elements_of(op)) is not None:
                    self._elements[result] = elements
            elif (value := self._integer_of(op, list(map(self.integer, op.operands)))) is not None:
                self.integers[result] = value

    def _integer_of(self, op: Op, given: list[Size | None]) -> Size | None:
        if op.name in ("tensor.dim", "tensor.extract"):
            source, place = op.operands[0], given[1] if given[1:] else 0
            known = self.shape(source) if op.name == "tensor.dim" else self._known_elements(source)
            return known[place] if known and isinstance(place, int) and len(given) < 3 else None
        values = [value for value in given if value is not None]
        if len(values) < len(given) or not values:
            return None
        if op.name in _COPIES:
            return values[0] if element_of(op.result) in ("index", "i64", "i32") else None
        if op.name == "arith.cmpi":
            predicate = predicate_of(op)
            is_sound = not predicate.startswith("u") or min(map(lowest, values)) >= 0
            return _compared(predicate[-2:], *values) if is_sound else None
        if op.name == "affine.apply":
            affine_map = op.attributes["map"].value
            return _affine_value(affine_map.results[0], values, affine_map.n_dims)
        compute = _ARITHMETIC.get(op.name.removeprefix("arith."))
        return compute(*values) if compute else None

    def _known_elements(self, value: Value) -> list[Size] | None:
        if value not in self._elements and name_of_producer(value) == "arith.constant":
            attribute = defining_op(value).attributes["value"]
            if isinstance(attribute, ir.DenseIntElementsAttr) and len(attribute) <= _LONGEST_SHAPE:
                return list(map(int, attribute))
        return self._elements.get(value)

    def _elements_of(self, op: Op) -> list[Size] | None:
        """Return the elements of a small tensor of sizes."""
        shape = static_shape(op.results[0]) or ()
        if element_of(op.results[0]) != "i64" or len(shape) > 1 or prod(shape) > _LONGEST_SHAPE:
            return None
        parts: list[Sequence[Size | None] | None] = [None]
        if op.name == "tensor.from_elements":
            parts = [list(map(self.integer, op.operands))]
        elif op.name == "linalg.fill":
            parts = [[self.integer(op.operands[0])] * prod(shape)]
        elif op.name == "tensor.concat":
            parts = list(map(self._known_elements, op.operands))
        elif op.name in RESHAPES:
            parts = [self._known_elements(op.operands[0])]
        values = [value for part in parts for value in part or [None]]
        return None if None in values else [value for value in values if value is not None]

    def _shape_of(self, op: Op, index: int) -> Shape | None:
        kind, operands = op.results[index].type, list(op.operands)
        if op.name in ("tensor.empty", "tensor.splat", "flow.dispatch", "flow.tensor.reshape"):
            # The dynamic sizes of all the results are the last operands.
            later = [result.type for result in list(op.results)[index:]]
            count = sum(each.is_dynamic_dim(axis) for each in later for axis in range(each.rank))
            sizes = iter(operands[-count:])
            found = [
                self.integer(next(sizes)) if kind.is_dynamic_dim(axis) else size
                for axis, size in enumerate(kind.shape)
            ]
            return None if None in found else tuple(size for size in found if size is not None)
        if op.name.startswith(("linalg.", "iree_linalg_ext.")) and len(operands) > len(op.results):
            tied = operands[index - len(op.results)]
            return self.shape(tied) if tied.type == kind else None
        if op.name == "tensor.reshape":
            held = self._known_elements(operands[1])
            return tuple(held) if held and min(map(lowest, held)) >= 0 else None
        if op.name == "tensor.expand_shape":
            lists = self.mixed(op, "static_output_shape")
            return tuple(lists[0]) if lists else None
        if op.name == "tensor.extract_slice":
            lists = self.mixed(op, "static_offsets", "static_sizes")
            kept = list(lists[1]) if lists else []
            while len(kept) > kind.rank and 1 in kept:
                kept.remove(1)
            is_like = [not isinstance(size, int) for size in kept] == _dynamic_axes(kind)
            return tuple(kept) if lists and (len(lists[1]) == kind.rank or is_like) else None
        shapes = [self.shape(each) for each in operands if isinstance(each.type, ir.ShapedType)]
        known = [shape for shape in shapes if shape is not None]
        return self._from_shapes(op, known) if known and len(known) == len(shapes) else None

    def _from_shapes(self, op: Op, shapes: list[Shape]) -> Shape | None:
        if op.name in ("tensor.cast", "util.optimization_barrier") or op.name.startswith("arith."):
            return shapes[0]
        if op.name == "tensor.insert_slice":
            return shapes[1]
        if op.name == "tensor.collapse_shape":
            groups = op.attributes["reassociation"]
            return tuple(count_of(shapes[0][axis.value] for axis in group) for group in groups)
        if op.name == "tensor.concat":
            along = integer_attribute(op, "dim")
            return tuple(
                sum(sizes) if axis == along else sizes[0]
                for axis, sizes in enumerate(zip(*shapes, strict=True))
            )
        if op.name == "tensor.pad" and (margins := self.mixed(op, "static_low", "static_high")):
            return tuple(map(sum, zip(shapes[0], *margins, strict=True)))
        return None


def _dynamic_axes(kind: Any) -> list[bool]:
    return [kind.is_dynamic_dim(axis) for axis in range(kind.rank)]


def _affine_value(expression: Any, values: Sequence[Size], dims: int) -> Size | None:
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
        is_symbol = isinstance(expression, ir.AffineSymbolExpr)
        return values[int(expression.position) + (dims if is_symbol else 0)]
    left, right = (_affine_value(side, values, dims) for side in (expression.lhs, expression.rhs))
    if left is None or right is None or isinstance(expression, ir.AffineModExpr):
        return None
    if isinstance(expression, ir.AffineAddExpr):
        return left + right
    return left * right if isinstance(expression, ir.AffineMulExpr) else quotient(left, right)
