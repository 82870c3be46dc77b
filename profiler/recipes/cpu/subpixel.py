"""A transposed convolution as a plain one that has a set of filters for each phase of its stride.

So the zeros between the image's pixels are never multiplied.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from math import prod

from ...core.arithmetic import ceil_div
from ...core.sizes import count_of
from ...emitters import linalg
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.layouts import Layout
from ...emitters.loops import Values
from ...operations.conv import Conv
from ...operations.window import Sliding, Window
from ..config import Config, Dispatch
from .gemm.nest import LoopState, Sink
from .gemm.workgroup import K_GRANULE, Workgroup
from .microkernels.base import MicroKernel
from .sinks.partial_sums import PartialSums
from .sources.conversions import Conversion
from .sources.windows import Windows


def cropped(window: Window) -> list[int]:
    """Count the pixels that are cut from the start of the phases' result."""
    return [size - 1 - before for size, before in zip(window.kernel, window.padding, strict=True)]


def _missing_taps(window: Window) -> list[int]:
    """So many phases along each axis have one tap less than the others."""
    return [-size % stride for size, stride in zip(window.kernel, window.spread, strict=True)]


def subpixel_conv(operation: Conv) -> Conv:
    """Return the plain convolution. One that is not transposed is its own."""
    window = operation.geometry
    if not window.is_spread:
        return operation
    taps = tuple(map(ceil_div, window.kernel, window.spread))
    sliding = Sliding.over(
        operation.size("images"),
        operation.sliding.size,
        before=[size - 1 for size in taps],
        after=[n // stride for n, stride in zip(window.after, window.spread, strict=True)],
        channels=window.channels,
        kernel=taps,
        groups=window.groups,
    )
    return operation.over(sliding, operation.n * prod(window.spread))


def subpixel_filters(weights: Function, operation: Conv, filters: Tensor) -> Tensor:
    """The plain convolution's filters are in order of group, phase and filter."""
    window, plain, rank = operation.geometry, subpixel_conv(operation), operation.geometry.rank
    inner = window.channels, operation.n // window.groups
    filters = linalg.reshape(weights, filters, (*window.kernel, *inner))
    filters = linalg.surround(weights, filters, [*_missing_taps(window), 0, 0], [0] * (rank + 2))
    split = chain(*zip(plain.geometry.kernel, window.spread, strict=True))
    filters = linalg.reshape(weights, filters, (*split, *inner))
    phases = range(1, 2 * rank, 2)
    for axis in phases:  # A later tap gives an earlier pixel.
        filters = linalg.reverse(weights, filters, axis)
    order = (*range(0, 2 * rank + 1, 2), *phases, 2 * rank + 1)
    return linalg.reshape(weights, linalg.transpose(weights, filters, order), plain.rhs_shape)


def interleaved(function: Function, operation: Conv, phases: Tensor) -> Tensor:
    """Copy the plain convolution's result into the order of the transposed one's."""
    window, images, rank = operation.geometry, operation.size("images"), operation.geometry.rank
    output = subpixel_conv(operation).sliding.output
    pairs = ([1 + axis, 1 + rank + axis] for axis in range(rank))
    layout = Layout.dense([images, *output, *window.spread, operation.n])
    layout = layout.grouped([[0], *pairs, [2 * rank + 1]])
    whole = linalg.laid_out(function, phases, layout, layout.shape)
    shape = (images, *operation.sliding.output, operation.n)
    result = linalg.crop(function, whole, shape, [0, *cropped(window), 0])
    return linalg.reshape(function, result, operation.result_shape)


def share_multiplied(operation: Conv, config: Config, micro: MicroKernel) -> float:
    """Return the share of the plain convolution's taps that a config multiplies."""
    window, taps = operation.geometry, subpixel_conv(operation).geometry.kernel
    real = prod(window.kernel[-2:]) / prod([*taps[-2:], *window.spread[-2:]])
    return real if _skips_taps(operation, config, micro) else 1


def _skips_taps(operation: Conv, config: Config, micro: MicroKernel) -> bool:
    """That takes panels that are of one phase, and taps that unrolled loops divide."""
    window = operation.geometry
    fits = operation.n % config["nr"] == window.channels % (K_GRANULE * micro.depth) == 0
    return fits and window.groups == 1 and any(_missing_taps(window)[-2:])


class PhasedWorkgroup(Workgroup):
    """Each vector of the plain convolution's result goes straight to its own pixel. That takes
    filters that fill whole vectors."""

    def __init__(self, micro: MicroKernel, dispatch: Dispatch[Conv], given: Operands) -> None:
        self.transposed, self.plain = dispatch.operation, subpixel_conv(dispatch.operation)
        matmul = Dispatch(self.plain.as_matmul(), dispatch.config)
        super().__init__(micro, matmul, given, self.plain.planar)
        self._sizes |= {"m": self.transposed.sliding.pixels, "n": self.transposed.n}
        self.result = replace(self.result, size=count_of(self.transposed.result_shape))

    def result_offset(self, batch: Index, row: Index, column: Index) -> Index:
        return row * self.n + column

    def phase_of(self, column: Index) -> list[Index]:
        """Return a column's phase along each axis, and then its filter."""
        window = self.transposed.geometry
        width = self.transposed.n // window.groups
        group, *phases, own = self.code.digits(column, [window.groups, *window.spread, width])
        return [*phases, own if window.groups == 1 else group * width + own]

    def finisher(self, batch: Index, column: Index, valid: int) -> Callable[[Index, str], None]:
        code, window, plain = self.code, self.transposed.geometry, self.plain.sliding
        *phases, column = self.phase_of(column)
        finish = super().finisher(batch, column, valid)
        axes = list(
            zip(window.spread, cropped(window), self.transposed.sliding.output, strict=True)
        )

        def place(row: Index, total: str) -> None:
            pixel, *cell = code.digits(row, [plain.images, *plain.output])
            pixel = 0 if plain.images == 1 else pixel
            with ExitStack() as inside:
                for at, count, phase, axis in zip(cell, plain.output, phases, axes, strict=True):
                    stride, cut, size = axis
                    at = (0 if count == 1 else at * stride) + (0 if stride == 1 else phase) - cut
                    if cut:
                        inside.enter_context(code.when(-1, at))
                    if count * stride - cut != size:
                        inside.enter_context(code.when(at, size))
                    pixel = pixel * size + at
                finish(pixel, total)

        return place


class PhasedWindows(Windows):
    def __init__(self, workgroup: PhasedWorkgroup, conversion: Conversion) -> None:
        super().__init__(workgroup, workgroup.plain, conversion)
        self._phased = workgroup

    def unused_taps(self, tile: LoopState) -> Sequence[Index]:
        operation = self._phased.transposed
        if not _skips_taps(operation, self.config, self.micro):
            return 0, 0
        window, phases = operation.geometry, self._phased.phase_of(tile.panel * self.nr)[:-1]
        axes = zip(phases, _missing_taps(window), window.spread, strict=True)
        return [self.code.divide(at + n, stride) if n else 0 for at, n, stride in axes][-2:]


class PhasedSums(PartialSums):
    """The result has another shape than the partial sums, so they have a buffer of their own."""

    def __init__(self, workgroup: PhasedWorkgroup) -> None:
        Sink.__init__(self, workgroup)
        self.sums = workgroup.result
        if workgroup.kc < workgroup.k_words:
            self.sums = workgroup.further_result(workgroup.m * workgroup.n, workgroup.element)

    def finish(self, tile: LoopState, totals: Values) -> None:
        code, workgroup = self.code, self.workgroup
        totals = [code.convert(each, code.lane_type, workgroup.element) for each in totals]
        last = partial(Sink.finish, self, tile, totals)
        code.branch(tile.k[1], workgroup.k_words, partial(self.store, tile, totals), last)
