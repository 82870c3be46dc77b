"""The `winograd` recipe: a 3×3 convolution in fewer multiplications.

for each strip of tiles of the result:
    transform each tile's window of the image
    for each block of nc filters:
        for each point of the transform: multiply tiles × channels by channels × filters
        transform each tile back, and apply the epilogue
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np

from ...core.arithmetic import ceil_div, even_block, round_up
from ...core.arrays import Array
from ...core.sizes import lowest
from ...core.target import Target
from ...emitters import linalg
from ...emitters.activations import apply, number
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.vectors import Vectors
from ...emitters.words import CACHE_LINE_BYTES
from ...operations.conv import Conv
from ...operations.matmul import Matmul
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from ..products import in_nhwc
from .gemm.base import KR, MR, NR, problem_of_tile
from .gemm.machine import FIXED_CYCLES, Machine
from .gemm.tiles import Tiles
from .loop_kernel import LoopKernel, if_several
from .strips import Strip, each_strip, strip_height

# Where the polynomials are evaluated, besides 0 and infinity. ±√2 and its inverse keep the
# transforms' entries near 1, which gives a third of the error of the usual ±1 and ±2.
_POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}
_ERROR_BOUNDS = {2: 4e-6, 4: 2e-5}
# Fitted on a Zen 3: cycles for one vector at one point of a transform, and the bytes in a cycle
# at which transformed filters come from the last cache and from memory.
_TRANSFORM_CYCLES, _CACHE_RATE, _MEMORY_RATE = 3.5, 16, 7
_FEWEST_CHANNELS = 8


@cache
def transforms(tile: int) -> tuple[Array, Array, Array]:
    """Those of the image, of the filters and of the result, by Toom and Cook's construction."""
    points = [0.0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))]

    def evaluations(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    image = np.linalg.inv(evaluations(tile + 2)).T.round(14)
    # Each row is scaled to end in 1, which saves a multiplication, and the filters make up for it.
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in image])[:, None]
    return (image / scales).round(12), evaluations(3) * scales, evaluations(tile).T


class Winograd(Recipe[Conv]):
    name = "winograd"
    help = "Winograd's transforms of tiles of the image, with a product at each of their points"
    backend = "cpu"
    operation_type = Conv
    knobs = (
        Knob("tile", "a tile of the result is {0}×{0} pixels", is_required=True, highest=4),
        MR,
        NR,
        KR,
        Knob("nc", "a block has {} filters", is_required=True),
        Knob("strip", "a strip has {} rows of tiles", is_required=True),
        Knob("gb", "{} workgroups share the strips"),
        Knob("gn", "{} workgroups share the filters"),
    )
    takes_ranges = True

    def supports(self, operation: Conv, target: Target) -> bool:
        window = operation.geometry
        steps = (*window.stride, *window.dilation, *window.spread, window.groups)
        is_f32 = {each.element for each in operation.inputs} == {"f32"}
        fits = window.kernel == (3, 3) and max(steps) == 1 and window.channels >= _FEWEST_CHANNELS
        return is_f32 and fits and operation.constant_weights

    def error_bound(self, dispatch: Dispatch[Conv]) -> float:
        return _ERROR_BOUNDS[dispatch.config["tile"]]

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        window, n, threads = operation.geometry, operation.n, target.threads
        for tile in _POINTS:
            down, across = (ceil_div(size, tile) for size in window.output)
            limits = (ceil_div(count, across) for count in (12, 24, 48, 96))
            for strip in dict.fromkeys(strip_height(down, limit) for limit in limits):
                matmul = Matmul("matmul", strip * across, n, window.channels)
                machine = Machine(matmul, replace(target, threads=1))
                strips = ceil_div(down, strip) * lowest(operation.size("images"))
                shares_strips = strips % threads == 0 or strips >= 4 * threads
                grid = {"gb" if shares_strips else "gn": if_several(threads)}
                for (mr, nr), width, kr in product(
                    machine.register_tiles(2), (32, 64, 128), (4, 8)
                ):
                    sizes = {"mr": mr, "nr": nr, "kr": kr, "nc": even_block(n, max(width, nr), nr)}
                    config = Config.of(self.name, tile=tile, strip=strip, **sizes, **grid)
                    yield Candidate(config, _cycles(operation, machine, config))

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        if dispatch.config["tile"] not in _POINTS:
            return "tile must be 2 or 4"
        return problem_of_tile(dispatch, target)

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config

        def convolve(given: Operands) -> Tensor:
            filters = _transformed(function.weights, given.rhs, operation, config)
            tiles = _Tiles(dispatch, target, replace(given, tensors=(given.lhs, filters)))
            shape = operation.as_matmul().result_shape
            return tiles.kernel.call(function, shape, (config["mr"], config["nr"], config["kr"]))

        return [in_nhwc(function, operation, given, convolve)]


def _cycles(operation: Conv, machine: Machine, config: Config) -> float:
    window, n, tiles = operation.geometry, operation.n, machine.operation.m
    points, mr, nr, nc = (config["tile"] + 2) ** 2, config["mr"], config["nr"], config["nc"]
    strips = operation.images * ceil_div(window.output[0], config["tile"]) / config["strip"]
    register_tiles = ceil_div(tiles, mr) * ceil_div(n, nr)
    products = (
        points
        * (machine.fma_cycles(mr, nr) + 16 * register_tiles)
        * (1 + 0.001 * abs(config["kr"] - 4))
    )
    weights = 4 * points * window.channels * n
    share = 1 / (config["gn"] or 1)
    transforming = (
        _TRANSFORM_CYCLES * points * tiles * (window.channels + n * share) / machine.lanes
    )
    crowding = 1 + 0.06 * min(4 * points * tiles * (window.channels + nc) / machine.l2, 3)

    def with_weights(rate: float) -> float:
        return max(products, weights / rate) + 0.3 * min(products, weights / rate)

    later = with_weights(_CACHE_RATE) if weights > machine.l2 // 2 else products
    total = (with_weights(_MEMORY_RATE) + (strips - 1) * later) * share + strips * transforming
    return FIXED_CYCLES + total * crowding / (config["gb"] or 1)


def _transformed(weights: Function, filters: Tensor, operation: Conv, config: Config) -> Tensor:
    """As [block of filters, point, panel, channel, filter], the order in which they are read."""
    matrix, channels, n = transforms(config["tile"])[1], operation.geometry.channels, operation.n
    table = weights.table(np.kron(matrix, matrix).tolist(), "f32")
    taps = linalg.reshape(weights, filters, (9, channels * n))
    out = weights.zeros((table.shape[0], channels * n), "f32")
    points = linalg.named(weights, "linalg.matmul", table, taps, out, ())
    points = linalg.reshape(weights, points, (table.shape[0], channels, n))
    nr, nc = config["nr"], round_up(config["nc"], config["nr"])
    points = linalg.surround(weights, points, [0] * 3, [0, 0, -n % nc])
    points = linalg.reshape(
        weights, points, (table.shape[0], channels, ceil_div(n, nc), nc // nr, nr)
    )
    return linalg.transpose(weights, points, (2, 0, 3, 1, 4))


class _Tiles:
    def __init__(self, dispatch: Dispatch[Conv], target: Target, given: Operands) -> None:
        operation, self.config = dispatch.operation, dispatch.config
        self.window, self.n, self.code = (
            operation.geometry,
            operation.n,
            Vectors("f32", target.vector_bytes),
        )
        self.tile, self.side = self.config["tile"], self.config["tile"] + 2
        self.nc = round_up(self.config["nc"], self.config["nr"])
        sizes, grid = (
            (1, *operation.as_matmul().result_shape),
            [self.config["gb"], self.config["gn"]],
        )
        self.kernel = kernel = LoopKernel(self.code, given, sizes, "f32", grid)
        down, self.across = (ceil_div(size, self.tile) for size in self.window.output)
        height = min(self.config["strip"], down)
        self.strip = Strip(kernel, self.window, height * self.tile + 2, self.across * self.tile + 2)
        self.depth = round_up(self.window.channels, self.code.lanes)
        # A cache line more between the points keeps a transform's stores in different sets.
        self.image_stride = round_up(height * self.across * self.depth, 32) + 16
        self.sum_stride = round_up(height * self.across * self.nc, 32) + 16
        self.transformed = kernel.scratch(self.side**2 * self.image_stride)
        self.sums = kernel.scratch(self.side**2 * self.sum_stride)
        self.pixels = kernel.scratch(self.tile**2 * self.nc)
        each_strip(kernel, kernel.share, (operation.size("images"), down, height), self._convolve)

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
        code, strip, channels, lanes = self.code, self.strip, self.window.channels, self.code.lanes
        (buffer, start), corner = (
            self.transformed,
            (row * strip.row_length + column * channels) * self.tile,
        )
        # The last vector may run on into the next pixel. The products leave those lanes out.
        with code.loop("channel", 0, self.depth, lanes) as channel:

            def load(y: int, x: int) -> str:
                at = strip.start + corner + channel + y * strip.row_length + x * channels
                return code.load(strip.buffer, at, lanes, lanes)

            for point, value in self._both_ways(transforms(self.tile)[0], load):
                at = start + tile * self.depth + channel + point * self.image_stride
                code.store(value, buffer, at, lanes, lanes)

    def _multiply(self, block: Index, point: Index, count: int) -> None:
        code, nr, channels, lanes = (
            self.code,
            self.config["nr"],
            self.window.channels,
            self.code.lanes,
        )
        (images, image_start), (sums, sum_start), weights = (
            self.transformed,
            self.sums,
            self.kernel.inputs[1],
        )
        tiles, kr = Tiles(code, count, self.config["mr"]), self.config["kr"]
        with code.loop("panel", 0, self.nc // nr) as panel:
            first = ((block * self.side**2 + point) * (self.nc // nr) + panel) * (channels * nr)

            def multiply(number: Index, first_row: Index, height: int) -> None:
                rows = image_start + point * self.image_stride + first_row * self.depth

                def step(k: Index, totals: Values) -> Values:
                    right = [
                        code.load(weights, first + k * nr + at, lanes, lanes)
                        for at in range(0, nr, lanes)
                    ]
                    return code.multiply_tile(
                        lambda row: code.splat(images, rows + k + row * self.depth), right, totals
                    )

                def prefetch(k: Index) -> None:
                    """Each register tile fetches a share of a later panel."""
                    share = ceil_div(nr, tiles.most)
                    ahead = first + max(channels * nr, 2048) + (number * channels + k) * share
                    for offset in range(0, kr * share, CACHE_LINE_BYTES // 4):
                        code.prefetch(weights, ahead + offset, level=2)

                zeros = [code.zeros(lanes, "f32")] * (height * nr // lanes)
                totals = code.along_k((0, channels), kr, zeros, step, prefetch)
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

            for pixel, value in self._both_ways(transforms(self.tile)[2], load):
                code.store(value, pixels, to + lane + pixel * self.nc, lanes, lanes)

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
        columns = [self._transform(matrix, [load(y, x) for y in side]) for x in side]
        for y, row in enumerate(zip(*columns, strict=True)):
            yield from enumerate(self._transform(matrix, row), y * len(matrix))

    def _transform(self, matrix: Array, values: Sequence[str]) -> list[str]:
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
