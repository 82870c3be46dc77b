"""The `direct` recipe: `blocked` for a convolution, reading each window where it lies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from math import gcd, prod

from ...core.arithmetic import ceil_div
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, after
from ...operations.conv import Conv
from ...operations.window import Window
from ..base import Candidate, Recipe
from ..config import Dispatch
from ..products import copies_patches, in_nhwc
from .gemm.base import NEST_KNOBS, STRIP, problem_of_tile
from .gemm.nest import emit_nest
from .gemm.space import nest_space, space_by_strips
from .gemm.workgroup import Workgroup
from .microkernels import micro_kernel, worth_trying
from .microkernels.base import MicroKernel
from .sinks.partial_sums import PartialSums, can_fuse
from .sources.conversions import Conversion
from .sources.panels import rhs_source, with_weights_packed
from .sources.windows import Windows

# It takes this many cycles to copy one vector into a strip.
_COPY_CYCLES = 1.5


class Direct(Recipe[Conv]):
    name = "direct"
    help = "explicit loops that read each window of the image where it lies"
    backend = "cpu"
    operation_type = Conv
    knobs = (*NEST_KNOBS, STRIP)
    takes_ranges = reads_layouts = True

    def supports(self, operation: Conv, target: Target) -> bool:
        window = operation.geometry
        is_simple = max(window.groups, *window.dilation, *window.stride) == 1
        if window.spread != (1, 1) and (not is_simple or min(_cropped(window)) < 0):
            return False
        return operation.input_type != "i8" and _narrowed(operation, target).vector_bytes >= 16

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        if not copies_patches(operation) and operation.is_plain:
            return  # `blocked` is the same, with simpler addresses.
        operation, target = _as_subpixel_conv(operation), _narrowed(operation, target)
        run, copying = operation.geometry.run, _COPY_CYCLES if operation.geometry.is_padded else 0
        for micro in worth_trying(operation.input_type, target):
            if run % micro.depth == 0:
                of_strip = partial(nest_space, self.name, slices=1, run=run // micro.depth)
                yield from space_by_strips(operation, micro, of_strip, copying)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        operation, config = _as_subpixel_conv(dispatch.operation), dispatch.config
        micro, run = _micro_kernel(dispatch, target), operation.geometry.run
        if config.word("pack") != "rhs":
            return "pack must be rhs"
        if config["kc"] % run:
            return f"kc must be a multiple of {run}"
        if run % micro.depth:  # A zero weight would not hide an infinity past the end of a run.
            return f"{micro.name} needs a multiple of {micro.depth} channels"
        return problem_of_tile(config, micro, operation)

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config
        if operation.geometry.spread != (1, 1):
            plain = Dispatch(_as_subpixel_conv(operation), config)
            convolve = partial(self.emit, function, plain, target)
            return [_transposed(function, operation, given, convolve)]
        matmul, micro = Dispatch(operation.as_matmul(), config), _micro_kernel(dispatch, target)

        def in_strips(given: Operands) -> Tensor:
            fuses = can_fuse(given.epilogue, operation.result_type)
            inner = given if fuses else Operands(given.tensors, layouts=given.layouts)
            inner = with_weights_packed(function, matmul, micro, inner)
            workgroup = Workgroup(micro, matmul, inner, operation)
            windows = Windows(workgroup, operation, Conversion(micro, operation.input_type))
            emit_nest(windows, rhs_source(matmul, workgroup), PartialSums(workgroup))
            result = workgroup.product(function, matmul.operation.result_shape)
            return result if fuses else after(function, result, "mn", given)

        return [in_nhwc(function, operation, given, in_strips)]


def _micro_kernel(dispatch: Dispatch[Conv], target: Target) -> MicroKernel:
    operation = dispatch.operation
    return micro_kernel(operation.input_type, _narrowed(operation, target), dispatch.config)


def _narrowed(operation: Conv, target: Target) -> Target:
    """Narrow the target's vectors until their lanes can be filters of one group."""
    groups, word = operation.geometry.groups, max(4, BYTES[operation.input_type])
    width = gcd(operation.n // groups * word, target.vector_bytes)
    return replace(target, vector_bytes=width) if groups > 1 else target


def _as_subpixel_conv(operation: Conv) -> Conv:
    """Rewrite a transposed convolution as a plain one with a set of filters for each phase of its
    stride. This skips the inserted zeros."""
    window = operation.geometry
    if window.spread == (1, 1):
        return operation
    taps = tuple(map(ceil_div, window.kernel, window.spread))
    reach = [ceil_div(_cropped(window)[i] + window.output[i], window.spread[i]) for i in (0, 1)]
    plain = Window.between(
        [size - 1 for size in taps],
        [max(0, reach[i] - window.size[i]) for i in (0, 1)],
        **{name: getattr(window, name) for name in ("images", "size", "channels")},
        kernel=taps,
    )
    shared = ("input_type", "result_type", "weight_type", "constant_weights")
    fields = {name: getattr(operation, name) for name in shared}
    filters = operation.n * prod(window.spread)
    return Conv.of(plain, filters, operation.size("images"), Conv.kinds[0], **fields)


def _cropped(window: Window) -> list[int]:
    return [window.kernel[i] - 1 - window.padding[i] for i in (0, 1)]


def _transposed(
    function: Function,
    operation: Conv,
    given: Operands,
    convolve: Callable[[Operands], list[Tensor]],
) -> Tensor:
    window, plain, weights = operation.geometry, _as_subpixel_conv(operation), function.weights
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
