"""The sizes of a model's values, as polynomials in its dynamic dimensions."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

import numpy as np
from iree.compiler import ir

from ...core.sizes import FOUND, Polynomial, Shape, Size, Variable, count_of, lowest
from .affine import linear_maps
from .cached_attention import is_cached_attention
from .ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    element_of,
    integer_attribute,
    name_of_producer,
    static_shape,
)
from .size_arithmetic import Number, Real, real_of, result_of

RESHAPES = (
    *("tensor.collapse_shape", "tensor.expand_shape", "tensor.reshape", "tensor.cast"),
    "flow.tensor.reshape",
)
_LONGEST_SHAPE = 16
"""A tensor of at most this length may hold a shape, or what one is computed from."""
_NUMBERS = ("i64", "i32", "i1", "f32", "f64")


class SizeAnalysis:
    """Infers shapes and sizes that hold while the inputs are within their ranges. What cannot be
    inferred is None."""

    def __init__(
        self,
        ops: Sequence[Op],
        argument_shapes: Mapping[Value, Shape],
        *,
        is_for_recipes: bool = False,
    ) -> None:
        """For recipes, a size that depends on values is taken to be at least 1."""
        self._is_for_recipes = is_for_recipes
        self.found: dict[Variable, Value] = {}
        """The sizes that depend on values."""
        self._shapes: dict[Value, Shape | None] = dict(argument_shapes)
        self.integers: dict[Value, Size] = {}
        """The integer scalars whose values are known."""
        self._reals: dict[Value, Real] = {}
        self._elements: dict[Value, Sequence[Number | None]] = {}
        for op in ops if argument_shapes or any(map(_marks_found_size, ops)) else ():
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
        if _marks_found_size(op):
            low, high = op.attributes["found"]
            name = f"{FOUND}{len(self.found)}{'' if low else '_or_0'}"
            variable = Variable(name, max(low, int(self._is_for_recipes)), high)
            self.found[variable], self.integers[op.result] = op.result, Polynomial.of(variable)
            return
        for index, result in enumerate(op.results):
            self._shapes.pop(result, None)
            if isinstance(result.type, ir.RankedTensorType):
                if not result.type.has_static_shape:
                    self._shapes[result] = self._shape_of(op, index)
                elif prod(result.type.shape) <= _LONGEST_SHAPE and len(op.results) == 1:
                    self._elements[result] = self._elements_of(op)
            elif isinstance(value := self._scalar(op, list(map(self._number, op.operands))), Real):
                self._reals[result] = value
            elif value is not None:
                self.integers[result] = value

    def elements(self, value: Value) -> list[Size] | None:
        """Return the elements of a small tensor of integers, if they are all known."""
        known = self._known_elements(value)
        sizes = [each for each in known if each is not None and not isinstance(each, Real)]
        return sizes if sizes and len(sizes) == len(known) else None

    def _number(self, value: Value) -> Number | None:
        if not isinstance(value.type, ir.FloatType):
            return self.integer(value)
        is_constant = name_of_producer(value) == "arith.constant"
        own = real_of(defining_op(value).attributes["value"].value) if is_constant else None
        return self._reals.get(value, own)

    def _scalar(self, op: Op, given: Sequence[Number | None]) -> Number | None:
        if op.name not in ("tensor.dim", "tensor.extract"):
            return result_of(op, given)
        source, place = op.operands[0], [each for each in given[1:] if isinstance(each, int)]
        if len(place) < len(given) - 1:
            return None
        if op.name == "tensor.dim":
            return shape[place[0]] if (shape := self.shape(source)) else None
        return self._element_at(source, place)

    def _element_at(self, tensor: Value, place: Sequence[int]) -> Number | None:
        known, number = self._known_elements(tensor), 0
        for at, size in zip(place, tensor.type.shape, strict=True) if known else ():
            if not 0 <= at < size:
                return None
            number = number * size + at
        return known[number] if known else None

    def _known_elements(self, value: Value) -> Sequence[Number | None]:
        if value not in self._elements and name_of_producer(value) == "arith.constant":
            self._elements[value] = self._elements_of(defining_op(value))
        return self._elements.get(value, ())

    def _elements_of(self, op: Op) -> Sequence[Number | None]:
        """Return the elements of a small tensor, or none of them."""
        shape = static_shape(op.result) or ()
        if element_of(op.result) not in _NUMBERS or prod(shape) > _LONGEST_SHAPE:
            return ()
        found: Sequence[Number | None] = ()
        if op.name == "arith.constant":
            attribute = op.attributes["value"]
            if isinstance(attribute, ir.DenseIntElementsAttr):
                found = list(map(int, attribute))
            elif isinstance(attribute, ir.DenseFPElementsAttr):
                found = [real_of(attribute[place]) for place in range(len(attribute))]
        elif op.name == "tensor.from_elements":
            found = list(map(self._number, op.operands))
        elif op.name in ("linalg.fill", "tensor.splat"):
            found = [self._number(op.operands[0])] * prod(shape)
        elif op.name == "tensor.concat" and integer_attribute(op, "dim") == 0:
            found = [each for part in op.operands for each in self._known_elements(part)]
        elif op.name in RESHAPES:
            found = self._known_elements(op.operands[0])
        elif op.name == "tensor.extract_slice":
            lists = self.mixed(op, "static_offsets", "static_sizes", "static_strides") or []
            numbers = [[each for each in own if isinstance(each, int)] for own in lists]
            if lists and numbers == lists:
                axes = (at + step * np.arange(n) for at, n, step in zip(*numbers, strict=True))
                places = product(*(axis.tolist() for axis in axes))
                found = [self._element_at(op.operands[0], place) for place in places]
        elif op.name in ("linalg.generic", "linalg.transpose", "linalg.broadcast"):
            found = [self._computed_at(op, place) for place in np.ndindex(shape)]
        return found if len(found) == prod(shape) else ()

    def _computed_at(self, op: Op, place: Sequence[int]) -> Number | None:
        known, last = self.within(op, place), body_of(op)[-1].operands[0]
        return known.get(last) if last in known or not known else self._number(last)

    def within(self, op: Op, place: Sequence[int]) -> Mapping[Value, Number | None]:
        """Run the body of an elementwise op for one element of its result."""
        maps = linear_maps(op)
        if not maps or "reduction" in str(op.attributes.get("iterator_types")):
            return {}
        loops = {terms[0][0]: at for (terms, _), at in zip(maps[-1], place, strict=True) if terms}
        known: dict[Value, Number | None] = {}
        for argument, operand, indices in zip(body_arguments(op), op.operands, maps, strict=False):
            read = [first + sum(loops.get(i, 0) * n for i, n in terms) for terms, first in indices]
            is_tensor = isinstance(operand.type, ir.ShapedType)
            known[argument] = (
                self._element_at(operand, read) if is_tensor else self._number(operand)
            )
        for inner in body_of(op):
            given = [
                known[each] if each in known else self._number(each) for each in inner.operands
            ]
            if inner.name == "linalg.index":
                known[inner.result] = loops.get(integer_attribute(inner, "dim"))
            elif len(inner.results) == 1:
                known[inner.result] = self._scalar(inner, given)
        return known

    def _shape_of(self, op: Op, index: int) -> Shape | None:
        kind, operands = op.results[index].type, list(op.operands)
        if is_cached_attention(op):
            return self.shape(operands[index])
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
        if op.name.startswith(("linalg.", "iree_linalg_ext.")) and len(operands) >= len(op.results):
            tied = operands[index - len(op.results)]
            return self.shape(tied) if tied.type == kind else None
        if op.name == "tensor.reshape":
            held = self.elements(operands[1])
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


def _marks_found_size(op: Op) -> bool:
    return op.name == "util.assume.int" and "found" in op.attributes


def _dynamic_axes(kind: Any) -> list[bool]:
    return [kind.is_dynamic_dim(axis) for axis in range(kind.rank)]
