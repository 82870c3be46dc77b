"""Each form of a product, as plain linalg that rounds just as its kernels do.

The matchers read these as they read any quantised model, and the interpreter runs them as written.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np

from ...core.arrays import NUMPY_TYPES, Array
from ...core.sizes import count_of, largest
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import (
    EpilogueWriter,
    Fused,
    converted,
    elementwise,
    evaluate,
    identity_literal,
)
from ...operations.conv import Conv
from ...operations.product import Product
from ..planning.precision import Calibration, Form
from .calibration import STEPS, WEIGHT_STEPS, by_channel
from .groups import Member, in_rows

_LEAST_SCALE = 1e-30
# A form's steps on either side of zero, and its longest block of weights with one scale.
_BLOCKED = {Form.INT8_WEIGHTS: (WEIGHT_STEPS, 128), Form.INT4_WEIGHTS: (7, 32)}
Constants = Mapping[str, Tensor]


@dataclass(frozen=True)
class Narrowed:
    constants: Mapping[str, Array]
    emit: Callable[[Function, Tensor, Constants], Tensor]
    """Takes the activation with its channels last, and returns the product."""


def narrowed(member: Member, form: Form, calibration: Calibration | None) -> Narrowed:
    operation, weights = in_rows(member.operation), member.weights
    if form in _BLOCKED:
        return _in_blocks(operation, weights.reshape(operation.k, -1).T, *_BLOCKED[form])
    if form == Form.INT8:
        return _in_int8(operation, weights, calibration)

    def emit(function: Function, lhs: Tensor, given: Constants) -> Tensor:
        if form == Form.BF16_WEIGHTS:
            return operation.named_op(function, lhs, converted(function, given["rhs"], "f32"))
        return operation.named_op(function, converted(function, lhs, "bf16"), given["rhs"])

    rhs = weights.astype(NUMPY_TYPES["bf16"]).reshape(largest(operation.rhs_shape))
    return Narrowed({"rhs": rhs}, emit)


def _rounded(weights: Array, axes: tuple[int, ...], steps: int) -> tuple[Array, Array]:
    """Return whole numbers, and a scale for each slice along the axes."""
    peaks = np.maximum(weights.max(axes, keepdims=True), -weights.min(axes, keepdims=True))
    scales = np.maximum(peaks / steps, _LEAST_SCALE).astype(np.float32)
    return np.rint(weights / scales), scales


def _in_blocks(operation: Product, rows: Array, steps: int, longest: int) -> Narrowed:
    blocks = rows.reshape(operation.n, -1, gcd(operation.k, longest))
    whole, scales = _rounded(blocks, (2,), steps)

    def emit(function: Function, lhs: Tensor, given: Constants) -> Tensor:
        rhs = _dequantized(function, given["rhs"], "i8", (given["scales"], [0, 1]))
        rhs = linalg.reshape(function, rhs, (operation.n, operation.k))
        return operation.with_layout("tn").named_op(function, lhs, rhs)

    return Narrowed({"rhs": whole.astype(np.int8), "scales": scales[..., 0]}, emit)


def _in_int8(operation: Product, weights: Array, calibration: Calibration | None) -> Narrowed:
    scaled = weights / by_channel(calibration.factors, weights) if calibration else weights
    whole, scales = _rounded(scaled, (0, 1), WEIGHT_STEPS)
    rhs = whole.astype(np.int8).reshape(largest(operation.rhs_shape))
    constants, is_conv = {"rhs": rhs, "scales": scales.ravel()}, isinstance(operation, Conv)
    if not is_conv:
        constants["sums"] = whole.sum((0, 1)).ravel() * scales.ravel()
    if calibration:
        constants["factors"], centres = calibration.factors, calibration.centres
        if is_conv:  # Its padding has to stay 0, so only the mean of the weights' error is undone.
            lost, centres = scaled - whole * scales, centres * calibration.factors
        else:
            lost, constants["centres"] = weights, centres
        means = by_channel(centres, weights)[0, :, :, 0]
        constants["offsets"] = np.einsum("tcgn,cg->gn", lost, means).ravel()
    if not is_conv:
        return Narrowed(constants, partial(_by_row, operation))
    zero = calibration.zero if calibration else None
    return Narrowed(constants, partial(_by_image, operation, zero))


Input = Tensor | tuple[Tensor, Sequence[int]]
"""A tensor runs along the last dimensions, unless it is paired with others."""


def _computed(
    function: Function, write: Callable[..., object], first: Tensor, *others: Input
) -> Tensor:
    """Emit an elementwise op in the shape of `first`. `write` gets a writer and each operand."""
    rank = len(first.shape)
    inputs = [
        (each, range(rank - len(each.shape), rank)) if isinstance(each, Tensor) else each
        for each in (first, *others)
    ]
    writer = EpilogueWriter([Fused("", each.element) for each, _ in inputs[1:]], "f32")
    write(writer, *range(len(inputs)))
    epilogue = writer.epilogue
    body = partial(evaluate, function, epilogue, element=first.element)
    return elementwise(function, inputs, first.shape, epilogue.result_element(first.element), body)


def _dequantized(function: Function, whole: Tensor, element: str, scales: Input) -> Tensor:
    def write(w: EpilogueWriter, x: int, scale: int) -> None:
        w.do("arith.mulf", w.convert(x, element, "f32"), scale)

    return _computed(function, write, whole, scales)


def _extremes(function: Function, source: Tensor) -> list[Tensor]:
    """Return the least and the greatest along the last dimension."""
    axis = len(source.shape) - 1
    starts = {op: identity_literal(op, "f32") for op in ("arith.minimumf", "arith.maximumf")}
    return [
        linalg.reduce(function, source, axis, op, function.constant("start", f"{start} : f32"))
        for op, start in starts.items()
    ]


def _write_step(w: EpilogueWriter, low: int, high: int) -> None:
    step = w.do("arith.divf", w.do("arith.subf", high, low), w.number(STEPS))
    w.do("arith.maximumf", step, w.number(_LEAST_SCALE))


def _write_byte(w: EpilogueWriter, x: int) -> None:
    w.convert(w.do("math.roundeven", x), "f32", "i8")


def _write_clamped_byte(w: EpilogueWriter, x: int) -> None:
    for predicate, end in (("ogt", 0), ("olt", STEPS)):
        limit = w.number(end)
        is_inside = w.do("arith.cmpf", x, limit, attribute=predicate, element="i1")
        x = w.do("arith.select", is_inside, x, limit)
    _write_byte(w, x)


def _with_offsets(function: Function, product: Tensor, given: Constants) -> Tensor:
    if "offsets" not in given:
        return product
    return _computed(
        function, lambda w, *both: w.do("arith.addf", *both), product, given["offsets"]
    )


def _by_row(operation: Product, function: Function, lhs: Tensor, given: Constants) -> Tensor:
    """A row is its least value plus whole steps. That value multiplies the columns' sums."""

    def smooth(w: EpilogueWriter, x: int, centre: int, factor: int) -> None:
        w.do("arith.mulf", w.do("arith.subf", x, centre), factor)

    def quantize(w: EpilogueWriter, x: int, low: int, step: int) -> None:
        inverse = w.do("arith.divf", w.number(1), step)
        _write_byte(w, w.do("arith.mulf", w.do("arith.subf", x, low), inverse))

    def restore(w: EpilogueWriter, total: int, low: int, column_sum: int) -> None:
        w.do("math.fma", low, column_sum, total)

    if "factors" in given:
        lhs = _computed(function, smooth, lhs, given["centres"], given["factors"])
    low, high = _extremes(function, lhs)
    step = _computed(function, _write_step, low, high)
    whole = _computed(function, quantize, lhs, (low, [0]), (step, [0]))
    lhs = _dequantized(function, whole, "ui8", (step, [0]))
    rhs = _dequantized(function, given["rhs"], "i8", given["scales"])
    product = operation.named_op(function, lhs, rhs)
    product = _computed(function, restore, product, (low, [0]), given["sums"])
    return _with_offsets(function, product, given)


def _by_image(
    operation: Product, zero: int | None, function: Function, image: Tensor, given: Constants
) -> Tensor:
    """A window's pixels share one scale, since they are summed as integers."""
    if zero is None:
        image = _in_its_own_range(function, image)
    else:

        def quantize(w: EpilogueWriter, x: int, factor: int) -> None:
            x = w.do("arith.mulf", x, factor)
            _write_clamped_byte(w, w.do("arith.addf", x, w.number(zero)) if zero else x)

        def centre(w: EpilogueWriter, x: int) -> None:
            w.do("arith.subf", w.convert(x, "ui8", "f32"), w.number(zero))

        image = _computed(function, centre, _computed(function, quantize, image, given["factors"]))
    rhs = _dequantized(function, given["rhs"], "i8", given["scales"])
    return _with_offsets(function, operation.named_op(function, image, rhs), given)


def _in_its_own_range(function: Function, image: Tensor) -> Tensor:
    """Round a tensor to steps that span it and 0."""

    def with_zero(op: str, extreme: Tensor) -> Tensor:
        return _computed(function, lambda w, x: w.do(op, x, w.number(0)), extreme)

    def find_zero(w: EpilogueWriter, low: int, step: int) -> None:
        _write_clamped_byte(w, w.do("arith.divf", w.do("arith.negf", low), step))

    def quantize(w: EpilogueWriter, x: int, step: int, zero: int) -> None:
        x = w.do("arith.mulf", x, w.do("arith.divf", w.number(1), step))
        _write_clamped_byte(w, w.do("arith.addf", x, w.convert(zero, "ui8", "f32")))

    def restore(w: EpilogueWriter, x: int, step: int, zero: int) -> None:
        centred = w.do("arith.subf", *(w.convert(each, "ui8", "f32") for each in (x, zero)))
        w.do("arith.mulf", centred, step)

    low, high = _extremes(function, linalg.reshape(function, image, [count_of(image.shape)]))
    low, high = with_zero("arith.minimumf", low), with_zero("arith.maximumf", high)
    step = _computed(function, _write_step, low, high)
    zero = _computed(function, find_zero, low, step)
    return _computed(
        function, restore, _computed(function, quantize, image, step, zero), step, zero
    )
