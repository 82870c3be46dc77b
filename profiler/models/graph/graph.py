"""A module in linalg, with what is known of its values."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from ...core.sizes import Polynomial, Shape, Size, Variable, count_of, substituted, variables_of
from ...emitters.layouts import Layout, dense_strides
from ...runtime.description import IN_PLACE_STEP
from ..weights import Weights, globals_of
from .affine import LinearIndex, layout_over_loops, linear_maps, loop_sizes
from .ir import (
    Module,
    Op,
    Value,
    body_arguments,
    body_of,
    element_of,
    functions_of,
    ops_of_functions,
    producer,
    splat_literal,
    values_read,
)
from .scalars import scalar_of
from .sizes import RESHAPES, SizeAnalysis

_PURE_DIALECTS = ("arith", "linalg", "math", "tensor", "iree_linalg_ext")
_PURE_OPS = ("flow.tensor.constant", "flow.tensor.reshape", "util.unfoldable_constant")


@dataclass(frozen=True)
class View:
    """A tensor that is made of the elements of `base`, laid out anew."""

    base: Value
    layout: Layout


@dataclass(frozen=True)
class LoopNest:
    """A linalg op's loops, and each operand with an axis for each of them."""

    sizes: Shape
    maps: Sequence[Sequence[LinearIndex]]
    views: Sequence[View]

    def loops_of(self, operand: int) -> list[int]:
        """Return the operand's loops that are longer than 1, in the order of its dimensions."""
        loops = (loop for terms, _ in self.maps[operand] for loop, _ in terms)
        return [loop for loop in loops if self.sizes[loop] != 1]

    @property
    def reduced(self) -> list[int]:
        kept = self.loops_of(-1)
        return [loop for loop, size in enumerate(self.sizes) if size != 1 and loop not in kept]

    def over_result(self, operand: int) -> Layout:
        """Lay an operand out along the last result's dimensions, less those of size 1."""
        return self.views[operand].layout.grouped([loop] for loop in self.loops_of(-1))


class Graph:
    def __init__(
        self,
        module: Module,
        weights: Weights,
        shapes: Mapping[str, Sequence[Shape]] | None = None,
        steps: Mapping[Variable, Size] | None = None,
        *,
        is_for_recipes: bool = False,
    ) -> None:
        """`shapes` gives each function's argument shapes, with variables for dynamic sizes.
        `steps` has what some of those are equal to, in every call that is not refused."""
        self.steps = steps = steps or {}
        self.module, self.weights, self.argument_shapes = module, weights, shapes or {}
        self.ops = ops_of_functions(module)
        self.places = {op: place for place, op in enumerate(self.ops)}
        self.sized_arguments = {
            argument: tuple(substituted(n, lambda v: steps.get(v, Polynomial.of(v))) for n in shape)
            for name, function in functions_of(module).items()
            for argument, shape in zip(
                body_arguments(function), self.argument_shapes.get(name, ()), strict=False
            )
            if variables_of(shape)
        }
        self.sizes = SizeAnalysis(self.ops, self.sized_arguments, is_for_recipes=is_for_recipes)
        self.globals = globals_of(module)

        # The twin of `main` reads each weight just as `main` does.
        twins = [op for name, op in functions_of(module).items() if name == IN_PLACE_STEP]
        loads = (op for op in self.ops if op.name == "util.global.load" and op.parent not in twins)
        self._loads = Counter(op.attributes["global"].value for op in loads)
        self._constants: set[Value] = set()
        self._nests: dict[Op, LoopNest | None] = {}
        for op in self.ops:
            if self._is_constant_op(op):
                self._constants.update(op.results)

    def _is_constant_op(self, op: Op) -> bool:
        if op.name == "util.global.load":
            return "is_mutable" not in self.globals[op.attributes["global"].value].attributes
        is_pure = op.name.partition(".")[0] in _PURE_DIALECTS or op.name in _PURE_OPS
        return is_pure and all(value in self._constants for value in values_read(op))

    def is_constant(self, value: Value) -> bool:
        """Tell whether no input of the model affects the value."""
        return value in self._constants

    def shape(self, value: Value) -> Shape | None:
        return self.sizes.shape(value)

    def count(self, value: Value) -> Size | None:
        shape = self.shape(value)
        return None if shape is None else count_of(shape)

    def learn(self, op: Op) -> None:
        """Bring the analyses up to date with an op that was added or changed."""
        self._nests.pop(op, None)
        self.sizes.add(op)

    def nest(self, op: Op) -> LoopNest | None:
        """Return the loops of a linalg op whose shapes are known and whose indices are sums of
        loops."""
        if op not in self._nests:
            self._nests[op] = None
            maps = linear_maps(op) if len(op.results) and len(op.regions) else None
            shapes = [s for s in map(self.shape, op.operands) if s is not None] if maps else []
            if (
                maps
                and len(shapes) == len(maps)
                and (sizes := loop_sizes(maps, shapes)) is not None
            ):
                views = [
                    View(value, layout_over_loops(indices, dense_strides(shape), sizes))
                    for value, indices, shape in zip(op.operands, maps, shapes, strict=True)
                ]
                self._nests[op] = None if 0 in sizes else LoopNest(sizes, maps, views)
        return self._nests[op]

    def is_elementwise(self, op: Op) -> bool:
        """Tell whether the op is a linalg op that writes each element of one result once."""
        nest = self.nest(op) if op.name.startswith("linalg.") and len(op.results) == 1 else None
        if nest is None or nest.reduced:
            return False
        return nest.over_result(-1).is_dense and count_of(nest.sizes) == self.count(op.result)

    def copied_view(self, value: Value) -> View | None:
        """Return where a value's elements came from, if its op only moved them."""
        op, shape = producer(value), self.shape(value)
        if op is None or shape is None or not len(op.operands):
            return None
        source = op.operands[0]
        if op.name in RESHAPES:
            is_whole = self.count(source) == count_of(shape)
            return View(source, Layout.dense(shape)) if is_whole else None
        if op.name == "tensor.extract_slice":
            lists = self.sizes.mixed(op, "static_offsets", "static_sizes", "static_strides")
            if lists is None or (whole := self.shape(source)) is None:
                return None
            (starts, sizes, steps), strides = lists, dense_strides(whole)
            axes = zip(sizes, map(operator.mul, steps, strides), strict=True)
            offset = sum(map(operator.mul, starts, strides))
            return View(source, Layout.of(([axis] for axis in axes), offset))
        if not self.is_elementwise(op) or len(body := body_of(op)) > 1:
            return None
        nest, inputs = self.nest(op), body_arguments(op)[: len(op.operands) - 1]
        if nest is None or body[0].operands[0] not in inputs:
            return None
        place = inputs.index(body[0].operands[0])
        is_tensor = isinstance(op.operands[place].type, ir.RankedTensorType)
        return View(op.operands[place], nest.over_result(place)) if is_tensor else None

    def step_back(self, view: View) -> View | None:
        inner = self.copied_view(view.base)
        layout = inner and view.layout.through(inner.layout)
        return View(inner.base, layout) if inner and layout else None

    def origins(self, view: View) -> list[View]:
        """Return the view, and then the same elements in each value that they were moved from."""
        views = [view]
        while earlier := self.step_back(views[-1]):
            views.append(earlier)
        return views

    def whole_origin(self, view: View) -> View | None:
        """Return the earliest origin that the view only permutes or broadcasts."""
        return next(filter(self.is_whole, reversed(self.origins(view))), None)

    def is_whole(self, view: View) -> bool:
        count = self.count(view.base)
        return count is not None and view.layout.storage_order(count) is not None

    def dense_view(self, value: Value) -> View:
        shape = self.shape(value)
        assert shape is not None
        return View(value, Layout.dense(shape))

    def global_of(self, view: View) -> str:
        """Return the symbol of the global that a view's elements come from, or an empty string."""
        op = producer(self.origins(view)[-1].base)
        return str(op.attributes["global"].value) if op and op.name == "util.global.load" else ""

    def is_shared(self, view: View) -> bool:
        """Tell whether several entry points load the view's global."""
        return self._loads[self.global_of(view)] > 1

    def literal(self, view: View) -> str | None:
        """Return the view's one number, if it is a splat constant or a fill."""
        return splat_literal(self.origins(view)[-1].base)

    def is_filled_with(self, value: Value, number: float) -> bool:
        literal = self.literal(self.dense_view(value)) if self.shape(value) is not None else None
        return literal is not None and float(scalar_of(literal, element_of(value))) == number
