"""From a dispatch to MLIR: a program of its own, or a piece for a model."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ..backends.registry import backend_of
from ..core.elements import is_float
from ..core.program import PREPARE, PREPARED, Program
from ..core.sizes import Polynomial, Shape, Variable, highest, variables_of
from ..core.target import Target
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands, converted
from ..emitters.layouts import Layout
from ..operations.base import Operand, Operation
from .base import check_config, recipe_of
from .config import Config, Dispatch, symbol_for

KEEP_F64 = "--iree-input-demote-f64-to-f32=false"
_Parts = tuple[tuple[Tensor, Layout], ...]


def flags_for(dispatch: Dispatch, target: Target) -> list[str]:
    check_config(dispatch, target)
    return recipe_of(dispatch.config).flags(dispatch.config, target)


def holds_under(dispatch: Dispatch, target: Target, flags: Sequence[str]) -> bool:
    """Tell whether a config gives the code that was timed when a model is built with `flags`."""
    modes = backend_of(target).stock_flags(target)
    met = [mode for mode, own in modes.items() if set(own) <= set(flags)]
    return set(flags_for(dispatch, target)) <= set(flags) and recipe_of(dispatch.config).holds_in(
        dispatch.config, met[-1]
    )


def program_for(dispatch: Dispatch, target: Target, symbol: str | None = None) -> Program:
    """Emit a function that takes the operands in their ordinary layout and returns the results.

    Where constants are prepared, it calls one function that prepares them and one that is timed.
    """
    operation, symbol = dispatch.operation, symbol or symbol_for(dispatch.name)
    flags = flags_for(dispatch, target)
    if any(each.element == "f64" for each in operation.inputs):
        flags.append(KEEP_F64)
    places = [place for place, each in enumerate(operation.inputs) if each.is_constant]
    function = Function(symbol, sets_weights_apart=bool(places))
    arguments = _arguments(function, operation.arguments)
    results = _apply(function, dispatch, target, operation.epilogue, arguments)
    parts, preparation = [function.definition(symbol, arguments, results)], ""
    if places and function.weights.defined:
        parts = _with_preparation(function, arguments, slice(places[0], places[-1] + 1), results)
        preparation = hashlib.sha256(function.weights.text(0).encode()).hexdigest()[:16]
    mlir = "\n".join([*parts, *function.executables]) + "\n"
    # Only dispatches can be repeated, and padding is a fill and a copy.
    is_repeatable = not re.search(r"tensor\.(pad|insert_slice|concat)", function.text(0))
    repeats = backend_of(target).repeats(operation.flops, operation.bytes) if is_repeatable else 1
    error = recipe_of(dispatch.config).error_bound(dispatch)
    evidence = tuple(function.evidence)
    return Program(mlir, symbol, tuple(flags), evidence, repeats, preparation, error_bound=error)


def _with_preparation(
    function: Function, arguments: list[Tensor], constants: slice, results: list[Tensor]
) -> list[str]:
    """What the first function returns takes the constants' place among the second's arguments."""
    symbol, raw = function.symbol, arguments[constants]
    used = set(re.findall(r"%\w+", function.text(0)))
    prepared = [each for each in (*function.weights.defined, *raw) if each.name in used]

    def in_their_place(tensors: list[Tensor]) -> list[Tensor]:
        return [*arguments[: constants.start], *tensors, *arguments[constants.stop :]]

    whole = Function(symbol)
    ready = whole.call(symbol + PREPARE, raw, prepared)
    returned = whole.call(symbol + PREPARED, in_their_place(ready), results)
    return [
        whole.definition(symbol, arguments, returned),
        function.weights.definition(symbol + PREPARE, raw, prepared),
        function.definition(symbol + PREPARED, in_their_place(prepared), results),
    ]


@dataclass(frozen=True)
class StoredOperand:
    """A model stores an operand in a tensor of its own shape and type, under some layout."""

    shape: Shape
    element: str
    layout: Layout
    is_read_in_place: bool = False
    """If it is not, or if the recipe cannot do so, the operand is made dense first."""


@dataclass(frozen=True)
class Piece:
    """A piece is an operation as it stands in a model."""

    operation: Operation
    epilogue: Epilogue
    operands: tuple[StoredOperand, ...]
    """Any after the operation's and the epilogue's are images whose channels follow the first's."""
    result_shape: Shape
    result_layout: Layout
    """This says where the model's value lies in the operation's result."""
    further_shapes: tuple[Shape, ...] = ()

    @property
    def variables(self) -> list[Variable]:
        shapes = [self.result_shape, *(each.shape for each in self.operands)]
        # A slice of a static tensor may have a dynamic size or start that no shape shows.
        layouts = [(*each.layout.shape, each.layout.offset) for each in self.operands]
        return variables_of(chain(*shapes, *layouts))


def emit_piece(
    piece: Piece, config: Config, target: Target, *, stands_alone: bool = False
) -> Program:
    """Emit a function on a model's own values, and then on the values of `piece.variables`. One
    that `stands_alone` takes each of those as the length of a further tensor."""
    dispatch = Dispatch(piece.operation, config)
    check_config(dispatch, target)
    # Pieces that are alike get one name, and so share their executables.
    digest = hashlib.sha256(repr((piece, piece.operation.ranges, config)).encode()).hexdigest()[:24]
    function = Function(f"{symbol_for(piece.operation.name)}_{digest}", is_labelled=True)
    declared = [*piece.operation.inputs, *piece.operation.fused_inputs(piece.epilogue)]
    arguments, tensors, layouts = [], [], {}
    joined: _Parts = ()
    last = piece.operands[len(declared) :]
    others = [Tensor(function.fresh("part"), each.shape, each.element) for each in last]
    for place, (stored, wanted) in enumerate(zip(piece.operands, declared, strict=False)):
        tensor = Tensor(function.fresh(wanted.name), stored.shape, stored.element)
        arguments.append(tensor)
        if others and not place:
            parts = list(zip([tensor, *others], [stored, *last], strict=True))
            (tensor, layout), *rest = _image_parts(function, dispatch, parts)
            layouts, joined = {0: layout} if rest else {}, tuple(rest)
        elif stored.is_read_in_place and recipe_of(config).reads_layouts:
            layouts[place] = stored.layout
        else:
            tensor = linalg.laid_out(function, tensor, stored.layout, wanted.shape)
        # A constant may be held in a wider type than it needs, and integers have no sign there.
        if wanted.element.startswith("u") and not is_float(stored.element):
            tensor = replace(tensor, element=f"u{stored.element}")
        tensors.append(converted(function, tensor, wanted.element))
    arguments += others
    result, *further = _apply(function, dispatch, target, piece.epilogue, tensors, layouts, joined)
    results = [
        linalg.laid_out(function, result, piece.result_layout, piece.result_shape),
        *map(partial(linalg.reshape, function), further, piece.further_shapes),
    ]
    if stands_alone:
        arguments += [
            Tensor(function.fresh("length"), (Polynomial.of(v),), "i8") for v in piece.variables
        ]
    text = function.definition(
        function.symbol, arguments, results, [] if stands_alone else piece.variables
    )
    mlir = "\n".join([text, *function.executables]) + "\n"
    return Program(mlir, function.symbol, (), tuple(function.evidence))


def _image_parts(
    function: Function, dispatch: Dispatch, parts: Sequence[tuple[Tensor, StoredOperand]]
) -> _Parts:
    """Give each part its channels last, and join the parts if the recipe cannot read them apart."""
    wanted, widths = (
        dispatch.operation.inputs[0],
        [highest(own.layout.shape[-1]) for _, own in parts],
    )
    reads_parts = recipe_of(dispatch.config).reads_parts(dispatch, widths)
    reads_parts &= parts[0][0].element == wanted.element
    found = []
    for tensor, stored in parts:
        layout = stored.layout
        if not (reads_parts and stored.is_read_in_place and layout.is_contiguous_along(-1)):
            tensor = linalg.laid_out(function, tensor, layout, layout.shape)
            layout = Layout.dense(layout.shape)
        found.append((tensor, layout))
    if reads_parts:
        return tuple(found)
    whole = linalg.concatenate(function, [each for each, _ in found], len(layout.axes) - 1)
    return ((linalg.reshape(function, whole, wanted.shape), Layout.dense(wanted.shape)),)


def _arguments(function: Function, operands: Sequence[Operand]) -> list[Tensor]:
    return [Tensor(function.fresh(each.name), each.shape, each.element) for each in operands]


def _apply(
    function: Function,
    dispatch: Dispatch,
    target: Target,
    epilogue: Epilogue,
    tensors: Sequence[Tensor],
    layouts: Mapping[int, Layout] | None = None,
    joined: _Parts = (),
) -> list[Tensor]:
    count = len(dispatch.operation.inputs)
    given = Operands(
        tuple(tensors[:count]), epilogue, tuple(tensors[count:]), layouts or {}, joined
    )
    return recipe_of(dispatch.config).emit(function, dispatch, target, given)
