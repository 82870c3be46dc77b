"""The loops of `channelwise`.

A register tile is a few neighbouring pixels of one row. Taps that fall in the padding are left out.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from math import prod
from operator import add, mul

from ....core.arithmetic import ceil_div
from ....core.elements import is_float
from ....core.sizes import count_of
from ....core.target import Target
from ....emitters.activations import bounded, larger, minus_infinity
from ....emitters.builder import Function, Index, Tensor
from ....emitters.epilogue import Operands
from ....emitters.layouts import dense_strides
from ....emitters.loops import Values
from ....emitters.vectors import Buffer, Vectors
from ....operations.conv import Conv
from ....operations.pool import Pool
from ....operations.quantized import QuantizedProduct
from ....operations.window import Sliding, Window
from ...config import Dispatch
from ..gemm.tiles import Tiles
from ..loop_kernel import LoopKernel
from ..sharing import Axis, Sharing

# Wider windows are a loop, unless a part of them is padding.
WIDEST_UNROLLED = 11
# A window with more taps sums each row by itself, which keeps its rounding error small.
_LONGEST_SUM = 128
Windowed = Conv | Pool | QuantizedProduct
_Step = Callable[[Index, Values], Values]


def sliding_of(operation: Windowed) -> Sliding:
    plain = operation.product if isinstance(operation, QuantizedProduct) else operation
    assert isinstance(plain, Conv | Pool)
    return plain.sliding


def channelwise_sharing(operation: Windowed, target: Target, vectors: int) -> Sharing:
    sliding = sliding_of(operation)
    window, rows = sliding.window, count_of([sliding.images, *sliding.output[:-1]])
    # Whole rows are read in order, so they are cut only where that evens the shares out.
    channels = Axis("gn", window.channels, vectors * target.vector_bytes // 4, 0.05)
    work = 8 * window.pixels * window.depth * window.groups
    return Sharing(target, work, Axis("gm", rows), channels)


class SlidingKernel(LoopKernel):
    def __init__(
        self, target: Target, dispatch: Dispatch[Windowed], given: Operands, element: str
    ) -> None:
        operation, code = dispatch.operation, Vectors("f32", target.vector_bytes, target.features)
        self.sliding, self._shape = sliding_of(operation), operation.outputs[0].shape
        self.window = self.sliding.window
        sizes = (1, count_of(self._shape[:-1]), self.window.channels)
        sharing = channelwise_sharing(operation, target, dispatch.config["vectors"])
        super().__init__(code, dispatch.config, sharing, given, sizes, element)
        self.has_weights = not isinstance(operation, Pool)
        self.takes_maximum = isinstance(operation, Pool) and operation.takes_maximum
        self.zero = ""  # A quantised image has a zero point.

    def _load(self, source: Buffer, element: str, valid: int) -> str:
        code, vector = self.code, self.code.load(source, valid)
        if not is_float(element):
            vector, element = code.convert(vector, element, "i32"), "i32"
            if self.zero:
                vector = code.op("arith.subi", vector, self.zero, element="i32")
        return code.convert(vector, element, "f32")

    def _add_tap(self, total: str, pixel: str, weight: str) -> str:
        if self.has_weights:
            return self.code.multiply_add(pixel, weight, total)
        if not self.takes_maximum:
            return self.code.add(total, pixel)
        if is_float(self.given.lhs.element):
            return larger(self.code, total, pixel)
        return bounded(self.code, total, "olt", pixel)

    def slide(self, function: Function) -> list[Tensor]:
        rows = count_of([self._shape[0], *self.sliding.output[:-1]])
        with self.code.loop("row", *self.share(rows, 0)) as row:
            self.slide_along(row)
        tile = self.config.but(nr=self.config["vectors"] * self.code.lanes, kr=1)
        return self.call(function, self._shape, tile)

    def line_of(self, image: Index, place: Sequence[Index]) -> Index:
        """Return where an image's row lies among all the rows of the input."""
        for at, size in zip(place, self.sliding.size, strict=False):
            image = image * size + at
        return image

    def slide_along(self, row: Index) -> None:
        """Compute one row of the result. Rows are counted through all the images."""
        code, window, mr = self.code, self.window, self.config["mr"]
        width = window.output[-1]
        last_whole = (window.size[-1] + window.padding[-1] - window.span[-1]) // window.stride[-1]
        first_whole = ceil_div(window.padding[-1], window.stride[-1])
        # The tiles that touch no padding are alike, and make a loop.
        inner = range(ceil_div(first_whole, mr), min(last_whole + 1, width) // mr)
        tiles = self._tiles_of(row)
        if not isinstance(self.sliding.size[-1], int):
            even = Tiles(code, self.sliding.output[-1], mr)
            even.each((0, even.count), lambda _, x, count: tiles(x, count))
            return
        for tile in range(ceil_div(width, mr)):
            if tile not in inner:
                tiles(tile * mr, min(mr, width - tile * mr))
            elif tile == inner.start:
                with code.loop("x", inner.start * mr, inner.stop * mr, mr) as x:
                    tiles(x, mr)

    def _tiles_of(self, row: Index) -> Callable[[Index, int], None]:
        """Return what computes a few pixels of the row, in all of the workgroup's channels."""
        code, window = self.code, self.window
        step = self.config["vectors"] * code.lanes
        blocks = self.share(ceil_div(window.channels, step), 1)

        def tiles(x: Index, count: int) -> None:
            with code.loop("channels", *blocks) as block:
                emit = partial(self._tile, row, x, count, block * step)
                code.by_size(block, window.channels, step, emit)

        return tiles

    def _tile(self, row: Index, x: Index, count: int, channel: Index, width: int) -> None:
        code, window = self.code, self.window
        vectors = [(channel + lane, valid) for lane, valid in code.split(width)]
        length, (*rows, columns) = self.sliding.size[-1], window.kernel
        images, output = self._shape[0], self.sliding.output
        image, *ys = (
            code.digits(row, [images, *output[:-1]])
            if images != 1
            else (0, *code.digits(row, output[:-1]))
        )
        *tops, left = (
            at * stride - before
            for at, stride, before in zip([*ys, x], window.stride, window.padding, strict=True)
        )
        bounds = list(map(self._taps_inside, range(len(tops)), tops))

        def taps(kys: Sequence[Index], own: Sequence[Index], totals: Values) -> Values:
            line = self.line_of(image, list(map(add, tops, map(mul, kys, window.dilation))))
            tap_row, totals = sum(map(mul, kys, dense_strides(rows))), list(totals)
            for number, (lane, valid) in enumerate(vectors):
                start = self.inputs[0] + line * length * window.channels + lane
                pixel = cache(partial(self._pixel, start, valid, left, count))
                weights = [""] * len(own)
                if self.has_weights:
                    places = (
                        self.inputs[1] + (tap_row * columns + kx) * window.channels for kx in own
                    )
                    weights = [self._load(at + lane, at.element, valid) for at in places]
                for at, place, tap in _in_reading_order(count, window, own):
                    if loaded := pixel(at):
                        total = number * count + place
                        totals[total] = self._add_tap(totals[total], loaded, weights[tap])
            return totals

        def loop(
            bounds: tuple[Index, Index, int], most: int, step: _Step, totals: Values
        ) -> Values:
            if self.takes_maximum:
                return code.carry("tap", bounds, totals, code.register, step)
            return code.summed("tap", bounds, most, totals, step)

        def over(kys: Sequence[Index], totals: Values) -> Values:
            """Add the taps that have these first indices."""

            def step(tap: Index, totals: Values) -> Values:
                if is_long_sum:
                    return list(map(code.add, totals, over([*kys, tap], starts)))
                return over([*kys, tap], totals)

            if len(kys) < len(rows):
                return loop(bounds[len(kys)], rows[len(kys)], step, totals)
            if columns <= WIDEST_UNROLLED or window.padded[-1] != window.size[-1]:
                return taps(kys, range(columns), totals)
            return loop((0, columns, 1), columns, lambda kx, own: taps(kys, [kx], own), totals)

        starts = [self._nothing()] * (count * len(vectors))
        is_long_sum = prod(window.kernel) > _LONGEST_SUM and not self.takes_maximum
        totals = [code.convert(total, "f32", self.element) for total in over([], starts)]
        self._finish(row * output[-1] + x, count, vectors, totals)

    def _nothing(self) -> str:
        return minus_infinity(self.code) if self.takes_maximum else self.code.zeros()

    def _taps_inside(self, axis: int, top: Index) -> tuple[Index, Index, int]:
        code, window = self.code, self.window
        if not (window.padding[axis] or window.after[axis]):
            return 0, window.kernel[axis], 1
        ends, gap = (0, self.sliding.size[axis]), window.dilation[axis]
        first, stop = (code.ceil_divide(code.maximum(at - top, 0), gap) for at in ends)
        return first, code.minimum(stop, window.kernel[axis]), 1

    def _pixel(self, line: Buffer, valid: int, left: Index, count: int, at: Index) -> str:
        """Load the pixel that is `at` columns into the windows of a tile of `count`, or nothing
        where that is known to be padding."""
        code, window, length, x = self.code, self.window, self.sliding.size[-1], left + at
        if isinstance(length, int) and isinstance(x, int) and not 0 <= x < length:
            return ""
        # Wherever a tile is, only as many of its outer columns as the padding has can be padding.
        reach = (count - 1) * window.stride[-1] + window.span[-1] - window.after[-1]
        nearest = x
        if isinstance(at, int) and not isinstance(length, int):
            nearest = code.maximum(nearest, 0) if at < window.padding[-1] else nearest
            nearest = code.minimum(nearest, length - 1) if at >= reach else nearest
        return self._unless_moved(line, valid, x, nearest)

    def _unless_moved(self, line: Buffer, valid: int, x: Index, nearest: Index) -> str:
        """Load the image's pixel that is nearest to column `x`, which counts only if it is that."""
        code = self.code
        loaded = self._load(line + nearest * self.window.channels, self.given.lhs.element, valid)
        if nearest == x:
            return loaded
        inside = code.value(
            "inside", f"arith.cmpi eq, {code.index(nearest)}, {code.index(x)} : index"
        )
        return code.op("arith.select", inside, loaded, self._nothing())

    def _finish(
        self, first: Index, count: int, vectors: Sequence[tuple[Index, int]], totals: Values
    ) -> None:
        if self.epilogue.is_light:
            for total, (vector, place) in zip(totals, product(vectors, range(count)), strict=True):
                self.finish(0, first + place, *vector, total)
            return
        code, spilled = self.code, self.spill(totals, self.element)
        finishers = [self.finisher(0, *vector) for vector in vectors]
        with code.loop("pixel", 0, count) as pixel:
            for place, finish in enumerate(finishers):
                finish(first + pixel, code.load(spilled + (place * count + pixel) * code.lanes))


def _in_reading_order(
    count: int, window: Window, taps: Sequence[Index]
) -> list[tuple[Index, int, int]]:
    """List each use of a pixel: its column, which of the tile's pixels uses it, and which tap."""
    stride, dilation = window.stride[-1], window.dilation[-1]
    uses = list(product(range(count), range(len(taps))))
    uses.sort(key=lambda use: use[0] * stride + use[1] * dilation)
    return [(taps[tap] * dilation + place * stride, place, tap) for place, tap in uses]
