"""The `winograd` recipe: a 3×3 convolution in fewer multiplications.

for each strip of tiles of the result:
    transform each tile's window of the image
    for each block of nc filters:
        for each point of the transform: multiply tiles × channels by channels × filters
        transform each tile back, and apply the epilogue
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from ...core.arithmetic import ceil_div, even_block, round_up
from ...core.arrays import Array
from ...core.elements import BYTES
from ...core.sizes import lowest
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, converted
from ...emitters.vectors import Vectors
from ...operations.conv import Conv
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from ..products import in_nhwc
from .gemm.base import KR, MR, NR, problem_of_tile
from .gemm.machine import FIXED_CYCLES, Machine
from .loop_kernel import if_several
from .strips import strip_height
from .winograd_tiles import WinogradTiles

# Where the polynomials are evaluated, besides 0 and infinity. ±√2 and its inverse keep the
# transforms' entries near 1, which gives a third of the error of the usual ±1 and ±2.
_POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}
_ERROR_BOUNDS = {2: 4e-6, 4: 2e-5}
# Round figures, which only rank configs: cycles for one vector at one point of a transform, and the
# bytes in a cycle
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


WINOGRAD_KNOBS = (
    MR,
    NR,
    KR,
    Knob("nc", "a block has {} filters", is_required=True),
    Knob("strip", "a strip has {} rows of tiles", is_required=True),
    Knob("gb", "{} workgroups share the strips"),
    Knob("gn", "{} workgroups share the filters"),
)


def suits_winograd(operation: Conv) -> bool:
    window = operation.geometry
    steps = (*window.stride, *window.dilation, *window.spread, window.groups)
    fits = window.kernel == (3, 3) and max(steps) == 1 and window.channels >= _FEWEST_CHANNELS
    return fits and operation.constant_weights


class Winograd(Recipe[Conv]):
    name = "winograd"
    help = "Winograd's transforms of tiles of the image, with a product at each of their points"
    backend = "cpu"
    operation_type = Conv
    knobs = (
        Knob("tile", "a tile of the result is {0}×{0} pixels", is_required=True, highest=4),
        *WINOGRAD_KNOBS,
    )
    takes_ranges = True

    def supports(self, operation: Conv, target: Target) -> bool:
        return {each.element for each in operation.inputs} == {"f32"} and suits_winograd(operation)

    def error_bound(self, dispatch: Dispatch[Conv]) -> float:
        return _ERROR_BOUNDS[dispatch.config["tile"]]

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        for tile in _POINTS:
            yield from winograd_space(Config.of(self.name, tile=tile), operation, target)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        if dispatch.config["tile"] not in _POINTS:
            return "tile must be 2 or 4"
        return problem_of_tile(dispatch, target)

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config

        def convolve(given: Operands) -> Tensor:
            image, matrix, result = transforms(config["tile"])
            filters = transformed_filters(function.weights, given.rhs, operation, config, matrix)
            own = replace(given, tensors=(given.lhs, filters))
            tiles = WinogradTiles(
                Vectors("f32", target.vector_bytes), dispatch, own, (image, result)
            )
            tiles.emit()
            shape = operation.as_matmul().result_shape
            return tiles.kernel.call(function, shape, (config["mr"], config["nr"], config["kr"]))

        return [in_nhwc(function, operation, given, convolve)]


def winograd_space(base: Config, operation: Conv, target: Target) -> Iterator[Candidate]:
    """`base` has the recipe and the tile."""
    window, n, threads = operation.geometry, operation.n, target.threads
    down, across = (ceil_div(size, base["tile"]) for size in window.output)
    limits = (ceil_div(count, across) for count in (12, 24, 48, 96))
    for strip in dict.fromkeys(strip_height(down, limit) for limit in limits):
        matmul = replace(operation.as_matmul(), m=strip * across, k=window.channels, ranges=())
        machine = Machine(matmul, replace(target, threads=1))
        strips = ceil_div(down, strip) * lowest(operation.size("images"))
        shares_strips = strips % threads == 0 or strips >= 4 * threads
        grid = {"gb" if shares_strips else "gn": if_several(threads)}
        for (mr, nr), width, kr in product(
            machine.register_tiles(2), (32, 64, 128), (4, 8) if machine.word.depth == 1 else (2, 1)
        ):
            config = base.but(
                strip=strip, mr=mr, nr=nr, kr=kr, nc=even_block(n, max(width, nr), nr), **grid
            )
            yield Candidate(config, _cycles(operation, machine, config))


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
    weights = 4 * points * machine.k_words * n
    share = 1 / (config["gn"] or 1)
    transforming = (
        _TRANSFORM_CYCLES * points * tiles * (machine.k_words + n * share) / machine.lanes
    )
    crowding = 1 + 0.06 * min(4 * points * tiles * (window.channels + nc) / machine.l2, 3)

    def with_weights(rate: float) -> float:
        return max(products, weights / rate) + 0.3 * min(products, weights / rate)

    later = with_weights(_CACHE_RATE) if weights > machine.l2 // 2 else products
    total = (with_weights(_MEMORY_RATE) + (strips - 1) * later) * share + strips * transforming
    return FIXED_CYCLES + total * crowding / (config["gb"] or 1)


def transformed_filters(
    weights: Function,
    filters: Tensor,
    operation: Conv,
    config: Config,
    matrix: Array,
    element: str = "f32",
) -> Tensor:
    """As [block of filters, point, panel, word of channels, filter], the order in which they are
    read."""
    channels, n, depth = operation.geometry.channels, operation.n, 4 // BYTES[element]
    table = weights.table(np.kron(matrix, matrix).tolist(), "f32")
    taps, count = linalg.reshape(weights, filters, (9, channels * n)), table.shape[0]
    points = linalg.named(
        weights, "linalg.matmul", table, taps, weights.zeros((count, channels * n), "f32"), ()
    )
    points = linalg.reshape(weights, converted(weights, points, element), (count, channels, n))
    nr, nc = config["nr"], round_up(config["nc"], config["nr"])
    points = linalg.surround(weights, points, [0] * 3, [0, -channels % depth, -n % nc])
    shape = (count, ceil_div(channels, depth), depth, ceil_div(n, nc), nc // nr, nr)
    return linalg.transpose(weights, linalg.reshape(weights, points, shape), (3, 0, 4, 1, 5, 2))
