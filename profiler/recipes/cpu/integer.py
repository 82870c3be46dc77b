"""The `integer` recipe, for quantised matmuls and convolutions.

A register tile takes all of K at once, so its accumulators stay in registers until the epilogue.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div, even_block
from ...core.elements import middle_of
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands, converted
from ...operations.conv import Conv
from ...operations.product import Product
from ...operations.quantized import QuantizedProduct
from ..base import Candidate, Recipe
from ..config import Dispatch
from ..products import copies_patches
from .gemm.base import AHEAD, AREA, GRID, KR, MR, NC, NR, STRIP, problem_of_tile
from .gemm.cost_model import CostModel
from .gemm.nest import LhsSource, emit_nest
from .gemm.space import space_by_strips
from .gemm.workgroup import Workgroup
from .microkernels import MICRO, micro_kernel, worth_trying
from .microkernels.base import QUANTIZED
from .sinks.zero_points import ZeroPoints
from .sources.conversions import QuantizedConversion
from .sources.matrix import ConvertedRows, MatrixRows
from .sources.panels import StreamedPanels
from .sources.windows import Windows

_LONGEST_UNROLLED_RUN = 12
_EPILOGUE_CYCLES = 5


class Integer(Recipe[QuantizedProduct]):
    name = "integer"
    help = "explicit loops on the target's dot products of integers, whose sums are exact"
    backend = "cpu"
    operation_type = QuantizedProduct
    knobs = (MR, NR, KR, NC, AHEAD, STRIP, AREA, *GRID, MICRO)
    takes_ranges = reads_layouts = True

    def supports(self, operation: QuantizedProduct, target: Target) -> bool:
        plain = operation.product
        return plain.groups == 1 or plain.n // plain.groups % (target.vector_bytes // 4) == 0

    def space(
        self, operation: QuantizedProduct, target: Target, slices: int
    ) -> Iterable[Candidate]:
        plain = operation.product
        for micro in worth_trying(QUANTIZED, target):
            if conv := _sliding(plain):
                yield from space_by_strips(conv, micro, partial(_space, conv.geometry.run))
            else:
                yield from _space(plain.k, CostModel(plain.as_matmul(), micro))

    def problem(self, dispatch: Dispatch[QuantizedProduct], target: Target) -> str:
        micro = micro_kernel(QUANTIZED, target, dispatch.config)
        return problem_of_tile(dispatch.config, micro, dispatch.operation.product)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[QuantizedProduct],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        operation, config, constants = dispatch.operation, dispatch.config, function.weights
        plain, micro = operation.product, micro_kernel(QUANTIZED, target, config)
        conv, batch = _sliding(plain), plain.size("batch")
        run = conv.geometry.run if conv else plain.k
        lhs, lhs_zero, rhs, rhs_zero = operation.split(given.tensors)
        if given.layouts and not conv:
            lhs = linalg.laid_out(function, lhs, given.layouts[0], plain.lhs_shape)
            given = replace(given, layouts={})
        rhs = linalg.reshape(constants, rhs, (batch, plain.k // run, run, plain.n))
        rhs = converted(constants, rhs, "i8", -middle_of(operation.rhs_type))
        tiles = {"n": config["nr"], "k": micro.depth}
        panels = linalg.pack(constants, rhs, "brkn", "bnrk", tiles)
        column_sums = None
        if micro.rhs == "i8":  # In 16 bits, the zero point is taken from lhs as it is widened.
            rhs = linalg.reshape(constants, rhs, (batch, plain.k, plain.n))
            rhs = converted(constants, rhs, "i32")
            column_sums = linalg.reduce(constants, rhs, 1, "arith.addi")
        given = given.with_tensors(lhs, panels, column_sums, lhs_zero, rhs_zero)
        workgroup = Workgroup(micro, Dispatch(plain, config), given, conv)
        conversion = QuantizedConversion(micro, operation.lhs_type, workgroup.bound(lhs_zero))
        source: LhsSource = MatrixRows(workgroup)
        if conv:
            source = Windows(workgroup, conv, conversion)
        elif conversion.is_needed or run % micro.depth:
            source = ConvertedRows(workgroup, conversion)
        sums = workgroup.inputs[2] if column_sums else None
        sink = ZeroPoints(source, operation, sums, conversion.zero, workgroup.bound(rhs_zero))
        emit_nest(source, StreamedPanels(workgroup), sink)
        return [workgroup.product(function, plain.result_shape)]


def _sliding(plain: Product) -> Conv | None:
    """Return a convolution, unless its windows are just the rows of its image."""
    if isinstance(plain, Conv) and (copies_patches(plain) or plain.groups > 1):
        return plain
    return None


def _space(run: int, model: CostModel) -> Iterator[Candidate]:
    operation, run_words = model.operation, ceil_div(run, model.micro.depth)
    unrollings = [kr for kr in (2, 4, 1) if kr <= run_words]
    if run_words <= _LONGEST_UNROLLED_RUN:
        unrollings = list(dict.fromkeys([run_words, *unrollings]))
    for mr, nr in model.register_tiles(3):
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        finishing = 20 + _EPILOGUE_CYCLES * mr * nr / model.lanes
        cycles = model.fma_cycles(mr, nr) + operation.batch * tiles * panels * finishing
        for grid in model.grids(tiles, panels, 1):
            limits = (max(nr, model.l2 // part // operation.k) for part in (2, 4, 16))
            widths = (even_block(ceil_div(panels, grid[2]) * nr, limit, nr) for limit in limits)
            aheads = (0, 1024) if tiles > 8 else (1024, 0)
            choices = product(dict.fromkeys(widths), unrollings, aheads)
            for rank, (nc, kr, ahead) in enumerate(choices):
                config = model.config(Integer.name, grid, mr=mr, nr=nr, kr=kr, nc=nc, ahead=ahead)
                cost = model.with_memory(cycles * (1 + 0.002 * rank), prod(grid), 1)
                yield Candidate(config, cost)
