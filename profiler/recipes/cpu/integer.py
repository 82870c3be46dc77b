"""The `integer` recipe, for quantised matmuls and convolutions.

A register tile takes all of K at once, so its sums never leave the registers before the epilogue.
With instructions that multiply bytes, the zero points are taken out of the sums afterwards:

    Σ (a - za)(w - zw) = Σ a w - za Σ w - zw (Σ a - K za)

With those that multiply 16-bit integers, `a - za` is what lhs is widened to.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div, even_block
from ...core.target import Target
from ...emitters.builder import Function, Tensor
from ...emitters.bytes import byte_instructions
from ...emitters.epilogue import Operands
from ...operations.conv import Conv
from ...operations.quantized import QuantizedProduct
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .gemm.base import GRID, KR, MR, NR, problem_of_tile
from .gemm.machine import Machine, grid_knobs
from .gemm.streaming import AHEAD
from .gemm.windows import space_by_strips
from .integer_kernel import IntegerKernel, sliding_window_of
from .strips import STRIP

_LONGEST_UNROLLED_RUN = 12
_EPILOGUE_CYCLES = 5


class Integer(Recipe[QuantizedProduct]):
    name = "integer"
    help = "explicit loops on the target's dot products of integers, whose sums are exact"
    backend = "cpu"
    operation_type = QuantizedProduct
    knobs = (
        MR,
        NR,
        KR,
        Knob("nc", "a block has {} columns", is_required=True),
        AHEAD,
        STRIP,
        *GRID,
    )
    takes_ranges = reads_layouts = True

    def supports(self, operation: QuantizedProduct, target: Target) -> bool:
        window = operation.product.window
        return (
            not window
            or window.groups == 1
            or operation.product.n // window.groups % (target.vector_bytes // 4) == 0
        )

    def space(
        self, operation: QuantizedProduct, target: Target, slices: int
    ) -> Iterable[Candidate]:
        product, depth = operation.product, byte_instructions(target).depth
        if not (window := sliding_window_of(product)):
            return _space(Machine(product.as_matmul(), target), ceil_div(product.k, depth), depth)
        assert isinstance(product, Conv)
        row_bytes = window.padded[1] * window.channels * window.stride[0] * 4 // depth
        run_words = ceil_div(window.run, depth)
        return space_by_strips(
            product, target, row_bytes, lambda machine, _: _space(machine, run_words, depth)
        )

    def problem(self, dispatch: Dispatch[QuantizedProduct], target: Target) -> str:
        product = dispatch.operation.product
        if (
            product.window
            and product.window.groups > 1
            and product.n // product.window.groups % dispatch.config["nr"]
        ):
            return "nr must divide the filters of a group"
        return problem_of_tile(Dispatch(product, dispatch.config), target)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[QuantizedProduct],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        return [IntegerKernel(function, dispatch, target, given).call()]


def _space(machine: Machine, run_words: int, depth: int) -> Iterator[Candidate]:
    operation = machine.operation
    unrollings = [kr for kr in (2, 4, 1) if kr <= run_words]
    unrollings = [run_words] * (run_words <= _LONGEST_UNROLLED_RUN) + unrollings
    for mr, nr in machine.register_tiles(3):
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        cycles = machine.fma_cycles(mr, nr) * 2 / depth
        cycles += (
            operation.batch * tiles * panels * (20 + _EPILOGUE_CYCLES * mr * nr / machine.lanes)
        )
        for grid in machine.grids(tiles, panels, 1):
            columns = ceil_div(panels, grid[2]) * nr
            widths = (
                even_block(columns, max(nr, machine.l2 // part // operation.k), nr)
                for part in (2, 4, 16)
            )
            choices = product(
                dict.fromkeys(widths),
                dict.fromkeys(unrollings),
                (0, 1024) if tiles > 8 else (1024, 0),
            )
            for rank, (nc, kr, ahead) in enumerate(choices):
                config = Config.of(
                    Integer.name, mr=mr, nr=nr, kr=kr, nc=nc, ahead=ahead, **grid_knobs(grid)
                )
                yield Candidate(
                    config, machine.with_memory(cycles * (1 + 0.002 * rank), prod(grid), 1)
                )
