"""The loops of Winograd's convolution.

for each strip of tiles of the result:
    transform each tile's window of the image
    for each block of nc filters:
        for each point of the transform: multiply tiles × channels by channels × filters
        transform each tile back, and apply the epilogue
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from ....core.arithmetic import ceil_div, round_up
from ....core.arrays import Array
from ....core.sizes import Shape, Size, ceil_divided, highest, lowest, quotient, ranged
from ....core.target import Target
from ....emitters import linalg
from ....emitters.builder import Function, Index, Tensor
from ....emitters.epilogue import Operands, converted
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ....operations.conv import Conv
from ...config import Config, Dispatch
from ...products import with_planes_stacked
from ..gemm.tiles import Tiles
from ..loop_kernel import LoopKernel
from ..microkernels.base import MicroKernel
from ..sharing import Axis, Sharing
from ..sources.conversions import Conversion
from ..sources.strips import Strip, each_even_strip, each_strip


def transformed_filters(
    weights: Function, filters: Tensor, dispatch: Dispatch[Conv], matrix: Array, micro: MicroKernel
) -> Tensor:
    """Transform the filters, and lay them out as [block, point, panel, word, filter]."""
    operation, depth = dispatch.operation, micro.depth
    channels, n = operation.planar.geometry.channels, operation.n
    filters = with_planes_stacked(weights, operation, filters)
    table = weights.table(np.kron(matrix, matrix).tolist(), "f32")
    taps, count = linalg.reshape(weights, filters, (9, channels * n)), table.shape[0]
    zeros = weights.zeros((count, channels * n), "f32")
    points = linalg.named(weights, "linalg.matmul", table, taps, zeros, ())
    points = linalg.reshape(weights, converted(weights, points, micro.rhs), (count, channels, n))
    nr = dispatch.config["nr"]
    nc = round_up(dispatch.config["nc"], nr)
    points = linalg.surround(weights, points, [0] * 3, [0, -channels % depth, -n % nc])
    shape = (count, ceil_div(channels, depth), depth, ceil_div(n, nc), nc // nr, nr)
    return linalg.transpose(weights, linalg.reshape(weights, points, shape), (3, 0, 4, 1, 5, 2))


def most_tiles(config: Config, tile: int) -> int:
    """Count the tiles of a strip, where the image's size is a range."""
    return ceil_div(config["area"], tile**2)


def winograd_sharing(operation: Conv, config: Config, tile: int, target: Target) -> Sharing:
    """Workgroups that share the filters each transform the image."""
    sliding = operation.sliding.planar
    down, across = (ceil_divided(size, tile) for size in sliding.output)
    if sliding.is_dynamic:
        counts = (end(down) * end(across) for end in (lowest, highest))
        low, high = (ceil_div(count, most_tiles(config, tile)) for count in counts)
        strips = sliding.images * ranged("%strips", low, high)
    else:
        strips = sliding.images * ceil_divided(down, config["strip"])
    filters = Axis("gn", operation.n, round_up(config["nc"], config["nr"]), 12 / operation.n)
    return Sharing(target, operation.flops / 4, Axis("gb", strips), filters)


class WinogradKernel(LoopKernel):
    def __init__(
        self, micro: MicroKernel, dispatch: Dispatch[Conv], given: Operands, *matrices: Array
    ) -> None:
        """The matrices transform the image and the result."""
        operation, config = dispatch.operation, dispatch.config
        sizes = (1, *operation.as_matmul().result_shape)
        sharing = winograd_sharing(operation, config, len(matrices[1]), micro.target)
        super().__init__(micro.code, config, sharing, given, sizes, micro.accumulator)
        self.micro, self.matrices = micro, matrices
        self.source, self.sliding, self.n = operation.sliding, operation.sliding.planar, operation.n
        self.window = self.sliding.window
        self.tile, self.side = matrices[1].shape
        self.nc = round_up(config["nc"], config["nr"])
        self.down, self.across = (ceil_divided(size, self.tile) for size in self.sliding.output)
        self.height = min(config["strip"], highest(self.down))
        is_dynamic = self.sliding.is_dynamic
        self.most = (
            most_tiles(config, self.tile) if is_dynamic else self.height * highest(self.across)
        )
        self.depth = round_up(self.window.channels, self.code.lanes * micro.depth)
        # A cache line more between the points keeps a transform's stores in different sets.
        self.image_stride = round_up(self.most * self.depth, 64) + 16 * micro.depth
        self.sum_stride = round_up(self.most * self.nc, 32) + 16
        self.transformed = self.scratch(self.side**2 * self.image_stride, micro.lhs)
        self.sums = self.scratch(self.side**2 * self.sum_stride)
        self.pixels = self.scratch(self.tile**2 * self.nc)

    def convolve(self, function: Function, conversion: Conversion, shape: Shape) -> Tensor:
        images, is_dynamic = self.sliding.images, self.sliding.is_dynamic
        rows, across = (1, self.most) if is_dynamic else (self.height, highest(self.across))
        height, width = rows * self.tile + 2, across * self.tile + 2
        strip = Strip(self, self.source, conversion, height * width, width)
        if is_dynamic:
            sizes = images, self.down * self.across, self.most
            each_even_strip(self, 0, sizes, partial(self._run_of_tiles, strip))
        else:
            each_strip(self, 0, (images, highest(self.down), rows), partial(self._strip, strip))
        return self.call(function, shape)[0]

    def rescaled(self, value: str) -> str:
        """Undo any factor that the transforms leave in the result."""
        return value

    def _strip(self, strip: Strip, image: Index, tile_row: Index, height: int) -> None:
        code, count = self.code, height * self.across
        strip.fill(image, tile_row * self.tile, height * self.tile + 2)
        with code.loop("tile", 0, count) as tile:
            self._transform_window(strip, tile, *code.digits(tile, [height, self.across]))
        self._from_points(image, tile_row, 0, count)

    def _run_of_tiles(self, strip: Strip, image: Index, first: Index, count: Index) -> None:
        """Take tiles in the order of reading, so that a strip's room does not follow the width."""
        code, tile = self.code, self.tile
        top, skipped = code.digits(first, [self.down, self.across])
        with code.loop("line", 0, code.divide(skipped + count - 1, self.across) + 1) as line:
            before = line * self.across - skipped
            left, stop = code.maximum(-before, 0), code.minimum(count - before, self.across)
            strip.fill(image, (top + line) * tile, tile + 2, left * tile, (stop - left) * tile + 2)
            with code.loop("tile", left, stop) as column:
                self._transform_window(strip, before + column, 0, column - left)
        self._from_points(image, top, skipped, code.bounded(count, 1, self.most))

    def _from_points(self, image: Index, top: Index, skipped: Index, count: Size) -> None:
        """Multiply and finish `count` tiles, which start `skipped` into the row of tiles `top`."""
        code = self.code
        with code.loop("nc", *self.share(ceil_div(self.n, self.nc), 1)) as block:
            tiles, panels = Tiles(code, count, self.config["mr"]), self.nc // self.config["nr"]
            with code.loop("point", 0, self.side**2) as point, code.loop("panel", 0, panels) as at:
                multiply = partial(self._multiply, (block, point, at), tiles.max_count)
                tiles.each((0, tiles.count), multiply)
            with code.loop("tile", 0, count) as tile:
                row, column = code.digits(skipped + tile, [self.down, self.across])
                self._transform_back(tile)
                corner = (top + row) * self.tile, column * self.tile
                code.by_size(block, self.n, self.nc, partial(self._finish, image, corner, block))

    def _transform_window(self, strip: Strip, tile: Index, row: Index, column: Index) -> None:
        code, channels, lanes = self.code, self.window.channels, self.code.lanes * self.micro.depth
        corner = strip.buffer + (row * strip.row_length + column * channels) * self.tile
        # The last vector may run on into the next pixel. The products leave those lanes out.
        with code.loop("channel", 0, self.depth, lanes) as at:

            def load(y: int, x: int) -> str:
                return code.load(corner + at + y * strip.row_length + x * channels, lanes=lanes)

            to = self.transformed + tile * self.depth + at
            for point, value in self._transform_2d(self.transform_image, load):
                code.store(value, to + point * self.image_stride, lanes=lanes)

    def _multiply(
        self, place: Sequence[Index], tiles: int, number: Index, first_row: Index, height: int
    ) -> None:
        code, micro, nr, kr = self.code, self.micro, self.config["nr"], self.config["kr"]
        words, lanes = ceil_div(self.window.channels, micro.depth), range(0, nr, code.lanes)
        block, point, panel = place
        panels_before = (block * self.side**2 + point) * (self.nc // nr) + panel
        filters = self.inputs[1] + panels_before * (words * nr * micro.depth)
        image = self.transformed + point * self.image_stride + first_row * self.depth

        def lhs(k: Index) -> list[Buffer]:
            return [image + row * self.depth + k * micro.depth for row in range(height)]

        def rhs(k: Index) -> Values:
            return [micro.words(filters + (k * nr + lane) * micro.depth) for lane in lanes]

        def prefetch(k: Index) -> None:
            """Each register tile fetches a share of a later panel."""
            share = ceil_div(nr, tiles)
            ahead = max(words * nr, 2048) + (number * words + k) * share
            code.prefetch(filters + ahead * micro.depth, level=2, count=kr * share * micro.depth)

        zeros = [code.zeros()] * (height * len(lanes))
        totals = micro.accumulate((0, words), lhs, rhs, zeros, kr, prefetch)
        corner = self.sums + point * self.sum_stride + first_row * self.nc + panel * nr
        for total, (row, lane) in zip(totals, product(range(height), lanes), strict=True):
            code.store(total, corner + row * self.nc + lane)

    def _transform_back(self, tile: Index) -> None:
        code, sums = self.code, self.sums + tile * self.nc
        with code.loop("filter", 0, self.nc, code.lanes) as lane:

            def load(y: int, x: int) -> str:
                return code.load(sums + lane + (y * self.side + x) * self.sum_stride)

            for pixel, value in self._transform_2d(self.transform_result, load):
                code.store(self.rescaled(value), self.pixels + lane + pixel * self.nc)

    def _finish(self, image: Index, corner: tuple[Index, Index], block: Index, width: int) -> None:
        code, (height, across) = self.code, self.sliding.output
        rows, columns = (
            code.minimum(size - at, self.tile) if quotient(size, self.tile) is None else self.tile
            for size, at in zip(self.sliding.output, corner, strict=True)
        )
        with code.loop("y", 0, rows) as y, code.loop("x", 0, columns) as x:
            pixel = (image * height + corner[0] + y) * across + corner[1] + x

            def finish(lane: Index, valid: int) -> None:
                total = code.load(self.pixels + (y * self.tile + x) * self.nc + lane)
                self.finish(0, pixel, block * self.nc + lane, valid, total)

            code.each_vector(width, finish)

    def _transform_2d(
        self, transform: Callable[[Sequence[str]], list[str]], load: Callable[[int, int], str]
    ) -> Iterator[tuple[int, str]]:
        """Transform a square's columns and then its rows, and yield each element by number."""
        columns = [transform([load(y, x) for y in range(self.side)]) for x in range(self.side)]
        return enumerate(each for row in zip(*columns, strict=True) for each in transform(row))

    def transform_image(self, values: Sequence[str]) -> list[str]:
        """The rows for a point and its negative share their even and their odd terms."""
        matrix, masks = self.matrices[0], [np.resize(each, self.side) for each in ([1, 0], [0, 1])]
        halves = ([self._combine(row * mask, values) for mask in masks] for row in matrix[1:-1:2])
        middle = [value for half in halves for value in self._sum_and_difference(*half)]
        return [self._combine(matrix[0], values), *middle, self._combine(matrix[-1], values)]

    def transform_result(self, values: Sequence[str]) -> list[str]:
        """Even rows take the sum of the values at a point and its negative, odd ones their
        difference."""
        pairs = range(1, self.side - 1, 2)
        both = [self._sum_and_difference(values[i], values[i + 1]) for i in pairs]
        terms = [[values[0], *(each[parity] for each in both), values[-1]] for parity in (0, 1)]
        rows = self.matrices[1][:, [0, *pairs, -1]]
        return [self._combine(row, terms[number % 2]) for number, row in enumerate(rows)]

    def _sum_and_difference(self, left: str, right: str) -> list[str]:
        return [self.code.op(op, left, right) for op in ("arith.addf", "arith.subf")]

    def _combine(self, factors: Array, values: Sequence[str]) -> str:
        code, terms = self.code, [term for term in zip(factors, values, strict=True) if term[0]]
        (factor, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else code.op("arith.mulf", total, code.repeated(factor))
        for factor, value in rest:
            if abs(factor) == 1:
                total = code.op("arith.addf" if factor > 0 else "arith.subf", total, value)
            else:
                total = code.multiply_add(value, code.repeated(factor), total)
        return total
