"""The loops of Winograd's convolution: over strips, tiles, points and filters."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np

from ...core.arithmetic import ceil_div, round_up
from ...core.arrays import Array
from ...core.elements import BYTES
from ...emitters.activations import apply, number
from ...emitters.builder import Index
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.vectors import Vectors
from ...emitters.words import CACHE_LINE_BYTES
from ...operations.conv import Conv
from ..config import Dispatch
from .gemm.tiles import Tiles
from .loop_kernel import LoopKernel
from .strips import Strip, each_strip


class WinogradTiles:
    """In f32. A subclass may transform the image in a narrower type, several channels to a word."""

    image_type = "f32"

    def __init__(
        self,
        code: Vectors,
        dispatch: Dispatch[Conv],
        given: Operands,
        matrices: tuple[Array, Array],
    ) -> None:
        """The matrices transform the image and the result."""
        self.code, self.config, self.matrices = code, dispatch.config, matrices
        operation, self.images = dispatch.operation, dispatch.operation.size("images")
        self.window, self.n, (self.tile, self.side) = (
            operation.geometry,
            operation.n,
            matrices[1].shape,
        )
        self.nc, self.word_depth = (
            round_up(self.config["nc"], self.config["nr"]),
            4 // BYTES[self.image_type],
        )
        sizes, grid = (
            (1, *operation.as_matmul().result_shape),
            [self.config["gb"], self.config["gn"]],
        )
        self.kernel = kernel = LoopKernel(code, given, sizes, code.word.element, grid)
        self.down, self.across = (ceil_div(size, self.tile) for size in self.window.output)
        self.height = min(self.config["strip"], self.down)
        self.depth = round_up(self.window.channels, code.lanes * self.word_depth)
        # A cache line more between the points keeps a transform's stores in different sets.
        self.image_stride = (
            round_up(self.height * self.across * self.depth, 64) + 16 * self.word_depth
        )
        self.sum_stride = round_up(self.height * self.across * self.nc, 32) + 16
        self.transformed = kernel.scratch(self.side**2 * self.image_stride, self.image_type)
        self.sums = kernel.scratch(self.side**2 * self.sum_stride)
        self.pixels = kernel.scratch(self.tile**2 * self.nc)

    def emit(self) -> None:
        self.strip = self.new_strip(self.height * self.tile + 2, self.across * self.tile + 2)
        each_strip(
            self.kernel, self.kernel.share, (self.images, self.down, self.height), self._convolve
        )

    def new_strip(self, rows: int, width: int) -> Strip:
        return Strip(self.kernel, self.window, rows, width)

    def step(self, rows: Sequence[Index], columns: Sequence[Index], totals: Values) -> Values:
        """From where each row's word of the image is, and each vector of the filters."""
        code, images = self.code, self.transformed[0]
        right = [code.load(self.kernel.inputs[1], at, code.lanes, code.lanes) for at in columns]
        return code.multiply_tile(lambda row: code.splat(images, rows[row]), right, totals)

    def as_sums(self, value: str) -> str:
        """From what the result's transform gives."""
        return value

    def _convolve(self, image: Index, tile_row: Index, height: int) -> None:
        code, count = self.code, height * self.across
        self.strip.fill(image, tile_row * self.tile, height * self.tile + 2)
        with code.loop("tile", 0, count) as tile:
            self._transform_image(tile, *code.digits(tile, [height, self.across]))
        with code.loop("nc", *self.kernel.share(ceil_div(self.n, self.nc), 1)) as block:
            with code.loop("point", 0, self.side**2) as point:
                self._multiply(block, point, count)
            with code.loop("tile", 0, count) as tile:
                row, column = code.digits(tile, [height, self.across])
                self._transform_back(tile)
                corner = (tile_row + row) * self.tile, column * self.tile
                code.by_size(block, self.n, self.nc, partial(self._finish, image, corner, block))

    def _transform_image(self, tile: Index, row: Index, column: Index) -> None:
        code, strip, channels, lanes = (
            self.code,
            self.strip,
            self.window.channels,
            self.code.lanes * self.word_depth,
        )
        (buffer, start), corner = (
            self.transformed,
            (row * strip.row_length + column * channels) * self.tile,
        )
        # The last vector may run on into the next pixel. The products leave those lanes out.
        with code.loop("channel", 0, self.depth, lanes) as channel:

            def load(y: int, x: int) -> str:
                at = strip.start + corner + channel + y * strip.row_length + x * channels
                return code.load(strip.buffer, at, lanes, lanes)

            for point, value in self._both_ways(self.matrices[0], load):
                at = start + tile * self.depth + channel + point * self.image_stride
                code.store(value, buffer, at, lanes, lanes)

    def _multiply(self, block: Index, point: Index, count: int) -> None:
        code, nr, lanes, depth = self.code, self.config["nr"], self.code.lanes, self.word_depth
        (sums, sum_start), weights = self.sums, self.kernel.inputs[1]
        tiles, kr = Tiles(code, count, self.config["mr"]), self.config["kr"]
        words = ceil_div(self.window.channels, depth)
        with code.loop("panel", 0, self.nc // nr) as panel:
            first = ((block * self.side**2 + point) * (self.nc // nr) + panel) * (words * nr)

            def multiply(number: Index, first_row: Index, height: int) -> None:
                start = self.transformed[1] + point * self.image_stride + first_row * self.depth

                def step(k: Index, totals: Values) -> Values:
                    rows = [start + k * depth + row * self.depth for row in range(height)]
                    return self.step(
                        rows, [(first + k * nr + at) * depth for at in range(0, nr, lanes)], totals
                    )

                def prefetch(k: Index) -> None:
                    """Each register tile fetches a share of a later panel."""
                    share = ceil_div(nr, tiles.most)
                    ahead = first + max(words * nr, 2048) + (number * words + k) * share
                    for offset in range(0, kr * share, CACHE_LINE_BYTES // 4):
                        code.prefetch(weights, (ahead + offset) * depth, level=2)

                zeros = [code.zeros(lanes, code.word.element)] * (height * nr // lanes)
                totals = code.along_k((0, words), kr, zeros, step, prefetch)
                corner = sum_start + point * self.sum_stride + first_row * self.nc + panel * nr
                for total, (row, at) in zip(
                    totals, product(range(height), range(0, nr, lanes)), strict=True
                ):
                    code.store(total, sums, corner + row * self.nc + at, lanes, lanes)

            tiles.each((0, tiles.count), multiply)

    def _transform_back(self, tile: Index) -> None:
        code, lanes, (sums, start), (pixels, to) = (
            self.code,
            self.code.lanes,
            self.sums,
            self.pixels,
        )
        with code.loop("filter", 0, self.nc, lanes) as lane:

            def load(y: int, x: int) -> str:
                at = start + tile * self.nc + lane + (y * self.side + x) * self.sum_stride
                return code.load(sums, at, lanes, lanes)

            for pixel, value in self._both_ways(self.matrices[1], load):
                code.store(self.as_sums(value), pixels, to + lane + pixel * self.nc, lanes, lanes)

    def _finish(self, image: Index, corner: tuple[Index, Index], block: Index, width: int) -> None:
        code, (pixels, start), (height, across) = self.code, self.pixels, self.window.output
        rows, columns = (
            code.minimum(size - at, self.tile) if size % self.tile else self.tile
            for size, at in zip(self.window.output, corner, strict=True)
        )
        with code.loop("y", 0, rows) as y, code.loop("x", 0, columns) as x:
            pixel = (image * height + corner[0] + y) * across + corner[1] + x

            def finish(lane: Index, valid: int) -> None:
                at = start + (y * self.tile + x) * self.nc + lane
                total = code.load(pixels, at, code.lanes, code.lanes)
                self.kernel.finish(0, pixel, block * self.nc + lane, valid, total)

            self.kernel.each_vector(width, finish)

    def _both_ways(
        self, matrix: Array, load: Callable[[int, int], str]
    ) -> Iterator[tuple[int, str]]:
        """Each element of `matrix @ square @ matrix.T`, with its number."""
        side = range(self.side)
        columns = [self.transform(matrix, [load(y, x) for y in side]) for x in side]
        for y, row in enumerate(zip(*columns, strict=True)):
            yield from enumerate(self.transform(matrix, row), y * len(matrix))

    def transform(self, matrix: Array, values: Sequence[str]) -> list[str]:
        """A point and its negative share their even and their odd terms."""
        code, pairs = self.code, range(1, self.side - 1, 2)

        def sum_and_difference(left: str, right: str) -> list[str]:
            return [apply(code, op, left, right) for op in ("arith.addf", "arith.subf")]

        if len(matrix) == self.side:
            signs = np.resize([1, 0], self.side)
            halves = (
                [self._combine(matrix[i] * m, values) for m in (signs, 1 - signs)] for i in pairs
            )
            middle = [value for half in halves for value in sum_and_difference(*half)]
            return [self._combine(matrix[0], values), *middle, self._combine(matrix[-1], values)]
        both = [sum_and_difference(values[i], values[i + 1]) for i in pairs]
        return [
            self._combine(
                row[[0, *pairs, -1]], [values[0], *(each[power % 2] for each in both), values[-1]]
            )
            for power, row in enumerate(matrix)
        ]

    def _combine(self, factors: Array, values: Sequence[str]) -> str:
        code = self.code
        terms = sorted(
            ((f, v) for f, v in zip(factors, values, strict=True) if f),
            key=lambda term: term[0] != 1,
        )
        (factor, total), *rest = terms
        total = total if factor == 1 else apply(code, "arith.mulf", total, number(code, factor))
        for factor, value in rest:
            if abs(factor) == 1:
                total = apply(code, "arith.addf" if factor > 0 else "arith.subf", total, value)
            else:
                total = code.multiply_add(value, number(code, factor), total)
        return total
