"""The `winograd` recipe: a 3×3 convolution of floats in fewer multiplications."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from math import ceil, prod
from statistics import geometric_mean

import numpy as np

from ....core.arithmetic import ceil_div, even_block
from ....core.arrays import Array
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands, converted
from ....operations.conv import Conv
from ...base import Candidate, Knob, Recipe
from ...config import Config, Dispatch
from ...products import in_nhwc
from ..gemm.base import AREA, KR, MR, NR, problem_of_tile
from ..gemm.cost_model import FIXED_CYCLES, CostModel, overlapped
from ..gemm.space import strip_height, with_dynamic_rows
from ..microkernels import micro_kernel
from ..microkernels.base import MicroKernel
from ..sources.conversions import Conversion
from .kernel import WinogradKernel, most_tiles, transformed_filters, winograd_sharing

# Where the polynomials are evaluated, besides 0 and infinity. ±√2 and its inverse keep the
# transforms' entries near 1, which gives a third of the error of the usual ±1 and ±2.
_POINTS = {2: (1.0,), 4: (0.5**0.5, 2**0.5)}
_ERROR_BOUNDS = {2: 4e-6, 4: 2e-5}
# Round figures, which only rank configs: cycles for one vector at one point of a transform, and the
# bytes in a cycle at which transformed filters come from L3 and from memory.
_TRANSFORM_CYCLES, _CACHE_RATE, _MEMORY_RATE = 3.5, 16, 7
_FEWEST_CHANNELS = 8
_STRIP_TILES = (12, 24, 48, 96)


@cache
def transforms(tile: int) -> tuple[Array, Array, Array]:
    """Construct the transforms of the image, the filters and the result, after Toom and Cook."""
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
    Knob("strip", "a strip has {} rows of tiles"),
    AREA,
    Knob("gb", "{} workgroups share the strips"),
    Knob("gn", "{} workgroups share the filters"),
)


def suits_winograd(operation: Conv) -> bool:
    window = operation.sliding.planar.window
    steps = (*window.stride, *window.dilation, *operation.geometry.spread, window.groups)
    fits = window.kernel == (3, 3) and max(steps) == 1 and window.channels >= _FEWEST_CHANNELS
    return fits and operation.constant_weights


def problem_of_strips(dispatch: Dispatch[Conv]) -> str:
    knob = "area" if dispatch.operation.sliding.planar.is_dynamic else "strip"
    return "" if dispatch.config[knob] else f"it lacks {knob}"


class Winograd(Recipe[Conv]):
    name = "winograd"
    help = "Winograd's transforms of tiles of the image, with a product at each of their points"
    backend = "cpu"
    operation_type = Conv
    knobs = (
        Knob("tile", "a tile of the result is {0}×{0} pixels", is_required=True, highest=4),
        *WINOGRAD_KNOBS,
    )
    takes_ranges = reads_layouts = True

    def supports(self, operation: Conv, target: Target) -> bool:
        return operation.input_type == "f32" and suits_winograd(operation)

    def error_bound(self, dispatch: Dispatch[Conv]) -> float:
        return _ERROR_BOUNDS[dispatch.config["tile"]]

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        micro = micro_kernel("f32", target)
        for tile in _POINTS:
            yield from winograd_space(self.name, tile, operation.planar, micro)

    def problem(self, dispatch: Dispatch[Conv], target: Target) -> str:
        if dispatch.config["tile"] not in _POINTS:
            return "tile must be 2 or 4"
        micro = micro_kernel("f32", target)
        return problem_of_strips(dispatch) or problem_of_tile(dispatch.config, micro)

    def reads_parts(self, dispatch: Dispatch[Conv], widths: Sequence[int]) -> bool:
        return True

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, micro = dispatch.operation, micro_kernel("f32", target)
        image, matrix, result = transforms(dispatch.config["tile"])

        def convolve(given: Operands) -> Tensor:
            filters = converted(function.weights, given.rhs, "f32")
            filters = transformed_filters(function.weights, filters, dispatch, matrix, micro)
            given = given.with_tensors(given.lhs, filters)
            kernel = WinogradKernel(micro, dispatch, given, image, result)
            shape = operation.as_matmul().result_shape
            return kernel.convolve(function, Conversion(micro, "f32"), shape)

        return [in_nhwc(function, operation, given, convolve)]


def winograd_space(
    recipe: str, tile: int, operation: Conv, micro: MicroKernel
) -> Iterator[Candidate]:
    window = operation.geometry
    down, across = (ceil_div(size, tile) for size in window.output)
    is_dynamic = operation.sliding.is_dynamic
    heights = (strip_height(down, ceil_div(count, across)) for count in _STRIP_TILES)
    strips = {height * across: {"strip": height} for height in heights}
    if is_dynamic:
        strips = {count: {"area": count * tile**2} for count in _STRIP_TILES}
    sizes = list(map(operation.at, operation.spread_sizes())) if is_dynamic else []
    for count, strip in strips.items():
        matmul = replace(operation.as_matmul(), m=count, k=window.channels, ranges=())
        model = CostModel(with_dynamic_rows(matmul) if is_dynamic else matmul, micro)
        unrollings = (4, 8) if micro.depth == 1 else (2, 1)
        for (mr, nr), width, kr in product(model.register_tiles(2), (32, 64, 128), unrollings):
            nc = even_block(operation.n, max(width, nr), nr)
            config = Config.of(recipe, tile=tile, **strip, mr=mr, nr=nr, kr=kr, nc=nc)
            sharing = winograd_sharing(operation, config, tile, micro.target)
            knobs, time = next(sharing.options())
            # Of two that are about as quick, the one that more threads can share is better.
            time *= 1 + 0.05 * sharing.time(sharing.grid(min(8, sharing.most)))
            if is_dynamic:
                by_pixel = (_cycles_at(each, model, config) / each.m for each in sizes)
                cycles = operation.m * geometric_mean(by_pixel)
            else:
                cycles = _cycles(model, config, count, operation.images * down / strip["strip"])
            yield Candidate(config.but(**knobs), FIXED_CYCLES + cycles * time)


def _cycles_at(operation: Conv, model: CostModel, config: Config) -> float:
    """Model one size of a range, whose strips are as even as they can be."""
    tiles = prod(ceil_div(size, config["tile"]) for size in operation.geometry.output)
    strips = ceil_div(tiles, most_tiles(config, config["tile"]))
    return _cycles(model, config, tiles / strips, operation.images * strips)


def _cycles(model: CostModel, config: Config, tiles: float, strips: float) -> float:
    n, channels = model.operation.n, model.operation.k
    points, mr, nr, nc = (config["tile"] + 2) ** 2, config["mr"], config["nr"], config["nc"]
    register_tiles = ceil(tiles / mr) * ceil_div(n, nr)
    products = points * (model.fma_cycles(mr, nr) * tiles / model.operation.m + 16 * register_tiles)
    products *= 1 + 0.001 * abs(config["kr"] - 4)
    weights = 4 * points * model.k_words * n
    vectors = tiles * (model.k_words + n) / model.lanes
    transforming = _TRANSFORM_CYCLES * points * vectors
    pressure = 1 + 0.06 * min(4 * points * tiles * (channels + nc) / model.l2, 3)
    later = overlapped(products, weights / _CACHE_RATE) if weights > model.l2 // 2 else products
    first = overlapped(products, weights / _MEMORY_RATE)
    total = first + (strips - 1) * later + strips * transforming
    return total * pressure
