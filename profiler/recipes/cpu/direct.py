"""The `direct` recipe: `blocked` for a convolution, reading each window where it lies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import gcd, prod

from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, after
from ...emitters.words import Word
from ...operations.conv import Conv
from ...operations.window import Window
from ..base import Candidate, Recipe
from ..config import Dispatch
from ..products import copies_patches, in_nhwc
from .gemm.base import problem_of_tile
from .gemm.nest import NEST_KNOBS, with_weights_packed
from .gemm.windows import WindowNest, window_space
from .gemm.workgroup import Workgroup
from .strips import STRIP


class Direct(Recipe[Conv]):
    name = "direct"
    help = "explicit loops that read each window of the image where it lies"
    backend = "cpu"
    operation_type = Conv
    knobs = (*NEST_KNOBS, STRIP)
    takes_ranges = reads_layouts = True

    def supports(self, operation: Conv, target: Target) -> bool:
        window, word = operation.geometry, Word.of(operation.input_type)
        is_simple = max(window.groups, *window.dilation, *window.stride) == 1
        if window.spread != (1, 1) and (not is_simple or min(_cropped(window)) < 0):
            return False
        return word.depth == 1 and _vector_bytes(operation, target) >= 16

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        if not copies_patches(operation) and operation.is_plain:
            return  # `blocked` is the same, with simpler addresses.
        operation = _by_phases(operation) if operation.geometry.spread != (1, 1) else operation
        target = replace(target, vector_bytes=_vector_bytes(operation, target))
        yield from window_space(self.name, operation, target, Word.of(operation.input_type).bytes)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        operation, config = dispatch.operation, dispatch.config
        operation = _by_phases(operation) if operation.geometry.spread != (1, 1) else operation
        window = operation.geometry
        if config.word("pack") != "rhs":
            return "pack must be rhs"
        if config["kc"] % window.run:
            return f"kc must be a multiple of {window.run}"
        if window.groups > 1 and operation.n // window.groups % config["nr"]:
            return "nr must divide the filters of a group"
        return problem_of_tile(
            dispatch, replace(target, vector_bytes=_vector_bytes(operation, target))
        )

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config
        if operation.geometry.spread != (1, 1):
            convolve = partial(self.emit, function, Dispatch(_by_phases(operation), config), target)
            return [_transposed(function, operation, given, convolve)]
        matmul = Dispatch(operation.as_matmul(), config)
        target = replace(target, vector_bytes=_vector_bytes(operation, target))

        def in_strips(given: Operands) -> Tensor:
            element = operation.result_type
            fuses = given.epilogue.result_element(element) == element
            inner = given if fuses else Operands(given.tensors, layouts=given.layouts)
            workgroup = Workgroup(matmul, target, with_weights_packed(function, matmul, inner))
            WindowNest(workgroup, operation.geometry, operation.size("images")).emit()
            result = workgroup.product(function, matmul.operation.result_shape)
            return result if fuses else after(function, result, "mn", given)

        return [in_nhwc(function, operation, given, in_strips)]


def _vector_bytes(operation: Conv, target: Target) -> int:
    """A vector's lanes are filters of one group."""
    groups, word = operation.geometry.groups, Word.of(operation.input_type).bytes
    return (
        gcd(operation.n // groups * word, target.vector_bytes)
        if groups > 1
        else target.vector_bytes
    )


def _by_phases(operation: Conv) -> Conv:
    """A transposed convolution as a plain one, with filters for each of the result's pixels that
    lie between two of the image's. No product is with one of the zeros between them."""
    window = operation.geometry
    taps = (
        ceil_div(window.kernel[0], window.spread[0]),
        ceil_div(window.kernel[1], window.spread[1]),
    )
    reach = [ceil_div(_cropped(window)[i] + window.output[i], window.spread[i]) for i in (0, 1)]
    plain = Window.between(
        [size - 1 for size in taps],
        [max(0, reach[i] - window.size[i]) for i in (0, 1)],
        **{name: getattr(window, name) for name in ("images", "size", "channels")},
        kernel=taps,
    )
    shared = ("input_type", "result_type", "weight_type", "constant_weights")
    fields = {name: getattr(operation, name) for name in shared}
    return Conv.of(
        plain, operation.n * prod(window.spread), operation.size("images"), Conv.kinds[0], **fields
    )


def _cropped(window: Window) -> list[int]:
    return [window.kernel[i] - 1 - window.padding[i] for i in (0, 1)]


def _transposed(
    function: Function,
    operation: Conv,
    given: Operands,
    convolve: Callable[[Operands], list[Tensor]],
) -> Tensor:
    window, plain, weights = operation.geometry, _by_phases(operation), function.weights
    (down, across), taps, n = window.spread, plain.geometry.kernel, operation.n
    missing = [taps[i] * window.spread[i] - window.kernel[i] for i in (0, 1)]
    filters = linalg.surround(weights, given.rhs, [*missing, 0, 0], [0] * 4)
    filters = linalg.reshape(weights, filters, (taps[0], down, taps[1], across, window.channels, n))
    for axis in (1, 3):  # A later tap gives an earlier pixel.
        filters = linalg.reverse(weights, filters, axis)
    filters = linalg.transpose(weights, filters, (0, 2, 4, 1, 3, 5))
    filters = linalg.reshape(weights, filters, plain.rhs_shape)
    (phases,) = convolve(Operands((given.lhs, filters), layouts=given.layouts))
    images, (height, width) = operation.size("images"), plain.geometry.output
    phases = linalg.reshape(function, phases, (images, height, width, down, across * n))
    whole = linalg.transpose(function, phases, (0, 1, 3, 2, 4))
    whole = linalg.reshape(function, whole, (images, height * down, width * across, n))
    result = linalg.crop(function, whole, operation.result_shape, [0, *_cropped(window), 0])
    return after(function, result, operation.result_dims, given)
