"""The `window_dot` recipe: `dot` for a convolution, reading each window where it lies.

A model's last layer often has one to three filters, which would leave most of a vector empty.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import prod

from ...core.arithmetic import ceil_div
from ...core.sizes import Size
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Range, Values
from ...operations.conv import Conv
from ..base import Candidate, Knob, Recipe
from ..config import Dispatch
from ..products import copies_patches, in_nhwc, with_planes_stacked
from .gemm.base import AREA, GRID, STRIP
from .gemm.cost_model import CostModel
from .gemm.nest import LoopState
from .gemm.space import COPY_CYCLES, space_by_strips
from .gemm.tiles import Tiles
from .gemm.workgroup import ROWS, Matrix, Workgroup
from .microkernels import micro_kernel
from .microkernels.base import Rows
from .sources.conversions import Conversion
from .sources.windows import Windows

_TALLEST_TILE = 8
# Round figures, which only rank configs: the cycles to add up one accumulator's lanes, to begin a
# run, and to find a pixel's window and store its result.
_REDUCING_CYCLES, _RUN_CYCLES, _PIXEL_CYCLES = 2, 4, 8


class WindowDot(Recipe[Conv]):
    name = "window_dot"
    help = "explicit loops with vectors along each window of the image, for a few filters"
    backend = "cpu"
    operation_type = Conv
    knobs = (
        Knob("mr", "the register tile has {} pixels", is_required=True, highest=16),
        STRIP,
        AREA,
        *GRID[:2],
    )
    takes_ranges = reads_layouts = True

    def supports(self, operation: Conv, target: Target) -> bool:
        is_f32 = operation.input_type == operation.rhs_type == operation.result_type == "f32"
        is_simple = operation.is_plain and not operation.geometry.is_spread
        has_few_filters = 2 * operation.n <= target.vector_bytes // 4
        return is_f32 and is_simple and has_few_filters and copies_patches(operation)

    def space(self, operation: Conv, target: Target, slices: int) -> Iterable[Candidate]:
        plain, micro = operation.planar, micro_kernel("f32", target)
        copying = COPY_CYCLES if plain.geometry.is_padded else 0
        return space_by_strips(plain, micro, partial(_tiles, plain.geometry.run), copying)

    def reads_parts(self, dispatch: Dispatch[Conv], widths: Sequence[int]) -> bool:
        return True

    def emit(
        self, function: Function, dispatch: Dispatch[Conv], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, micro = dispatch.operation, micro_kernel("f32", target)
        matmul = Dispatch(operation.as_matmul(), dispatch.config.but(nr=operation.n))

        def convolve(given: Operands) -> Tensor:
            filters = with_planes_stacked(function.weights, operation, given.rhs)
            given = given.with_tensors(given.lhs, linalg.swap_last_dims(function.weights, filters))
            workgroup = Workgroup(micro, matmul, given, operation.planar)
            windows = Windows(workgroup, operation, Conversion(micro, "f32"))
            windows.each_strip(partial(_multiply_strip, windows))
            return workgroup.product(function, matmul.operation.result_shape)

        return [in_nhwc(function, operation, given, convolve)]


def _tiles(run: int, model: CostModel) -> Iterator[Candidate]:
    m, n, runs = model.operation.m, model.operation.n, model.k_words // run
    most = min((model.target.vector_registers - n - 1) // n, _TALLEST_TILE, m)
    for mr in sorted({most, ceil_div(most, 2)}):
        tiles, step = ceil_div(m, mr), max(mr * n / 2, 0.6 * (mr + n), 4)
        tile = runs * (ceil_div(run, model.lanes) * step + _RUN_CYCLES)
        cycles = tiles * (tile + mr * (n * _REDUCING_CYCLES + _PIXEL_CYCLES))
        for grid in model.grids(tiles, 1, 1):
            config = model.config(WindowDot.name, grid, mr=mr)
            yield Candidate(config, model.with_memory(cycles, prod(grid), 1))


def _multiply_strip(
    windows: Windows, strip: Matrix, batch: Index, origin: Index, count: Size
) -> None:
    workgroup, rows = windows.workgroup, Tiles(windows.code, count, windows.mr)
    own = workgroup.share(rows.count, ROWS)
    state = LoopState(strip, batch, origin, rows, (0, workgroup.k_words), (0, 1), own)
    windows.each_row_tile(state, partial(_multiply_tile, windows))


def _multiply_tile(windows: Windows, tile: LoopState) -> None:
    workgroup, code, micro = windows.workgroup, windows.code, windows.micro
    n, lanes, rest = workgroup.n, code.lanes, workgroup.run % code.lanes

    def sweep(run: Range, pixels: Rows, totals: Values) -> Values:
        def step(k: Index, totals: Values, valid: int = lanes) -> Values:
            starts = (workgroup.inputs[1] + column * workgroup.k_words for column in range(n))
            filters = [code.load(start + k, valid) for start in starts]
            return micro.update([code.load(each, valid) for each in pixels(k)], filters, totals)

        totals = code.carry("k", (run[0], run[1] - rest, lanes), totals, code.register, step)
        return step(run[1] - rest, totals, rest) if rest else totals

    totals = windows.over_k(tile, sweep, [code.zeros()] * (tile.height * n))
    totals = [*totals, *[code.zeros()] * (-len(totals) % lanes)]
    starts = range(0, len(totals), lanes)
    sums = [code.reduced_each(totals[start : start + lanes], code.add) for start in starts]
    spilled, finish = workgroup.spill(sums, "f32"), workgroup.finisher(0, 0, n)
    with code.loop("pixel", 0, tile.height) as pixel:
        finish(tile.origin + tile.first_row + pixel, code.load(spilled + pixel * n, n))
