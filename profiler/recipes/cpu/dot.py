"""The `dot` recipe: vectors run along K, for products with very few rows or columns."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div, even_block
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import Candidate
from ..config import Dispatch
from ..products import LinalgRecipe
from .gemm.base import GRID, KR, MR, NR, CpuProductRecipe, problem_of_unrolling
from .gemm.cost_model import CostModel
from .gemm.workgroup import BATCH, COLUMNS, ROWS, Workgroup
from .microkernels import micro_kernel


class Dot(CpuProductRecipe, LinalgRecipe):
    name = "dot"
    help = "explicit loops with vectors along K, for a few rows or columns"
    knobs = (MR, NR, KR, *GRID)

    def matmul_space(self, model: CostModel, slices: int) -> Iterable[Candidate]:
        return _space(model)

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        return problem_of_unrolling(dispatch.config)

    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor:
        operation, config = dispatch.operation, dispatch.config
        if operation.lhs_transposed and operation.m > 1:
            lhs = linalg.swap_last_dims(function, lhs)
        if not operation.rhs_transposed and operation.n > 1:
            rhs = linalg.swap_last_dims(function.weights, rhs)
        micro = micro_kernel(operation.input_type, target)
        along_k = Dispatch(replace(operation, layout="tn"), config)
        workgroup = Workgroup(micro, along_k, Operands((lhs, rhs)))
        code, m, n, mr, nr = micro.code, operation.m, operation.n, config["mr"], config["nr"]
        tiles = "tile", *workgroup.share(ceil_div(m, mr), ROWS)
        panels = "panel", *workgroup.share(workgroup.panels, COLUMNS)
        # The longer side goes outside, so that the large operand is read once.
        outer, inner = (tiles, panels) if m >= n else (panels, tiles)
        batches = code.loop("batch", *workgroup.share(workgroup.batch, BATCH))
        with batches as batch, code.loop(*outer) as i, code.loop(*inner) as j:
            tile, panel = (i, j) if m >= n else (j, i)

            def multiply(height: int, width: int) -> None:
                rows = [tile * mr + row for row in range(height)]
                _multiply(workgroup, batch, rows, [panel * nr + column for column in range(width)])

            code.by_size(tile, m, mr, lambda h: code.by_size(panel, n, nr, partial(multiply, h)))
        return workgroup.product(function, operation.result_shape)


def _multiply(workgroup: Workgroup, batch: Index, rows: list[Index], columns: list[Index]) -> None:
    """Store the dot products of some rows with some columns."""
    code, micro, unroll = workgroup.code, workgroup.micro, workgroup.config["kr"]
    lhs, rhs = workgroup.lhs.in_batch(batch), workgroup.rhs.in_batch(batch)
    count, width = len(rows) * len(columns), code.lanes * micro.depth

    def step(k: Index, sums: Values, valid: int = width) -> Values:
        left = [micro.words(lhs.at(row, k), valid) for row in rows]
        return micro.update(left, [micro.words(rhs.at(each, k), valid) for each in columns], sums)

    def unrolled(k: Index, sums: Values) -> Values:
        # Each step has accumulators of its own, which hides the latency of the additions.
        parts = [step(k + i * width, sums[i * count : (i + 1) * count]) for i in range(unroll)]
        return [total for part in parts for total in part]

    stride = unroll * width
    whole = lhs.k // stride * stride
    sums = [code.zeros()] * (count * unroll)
    parts = code.carry("k", (0, whole, stride), sums, code.register, unrolled)
    sums = parts[:count]
    for index, part in enumerate(parts[count:]):
        sums[index % count] = code.add(sums[index % count], part)
    for k in range(whole, lhs.k, width):
        sums = step(k, sums, min(width, lhs.k - k))
    for total, (row, column) in zip(sums, product(rows, columns), strict=True):
        value = code.convert(code.sum_lanes(total), code.lane_type, workgroup.element)
        code.store(value, workgroup.result + workgroup.result_offset(batch, row, column), 1)


def _space(model: CostModel) -> Iterator[Candidate]:
    operation, lanes = model.operation, model.lanes
    m, n = operation.m, operation.n
    if min(m, n) > lanes or operation.k < lanes:
        return
    # An operand that does not run along K is transposed first.
    moves_rhs = not operation.rhs_transposed and n > 1 and not operation.constant_weights
    moved = (m if operation.lhs_transposed and m > 1 else 0) + (n if moves_rhs else 0)
    if moved > 4 * lanes:
        return
    short = even_block(min(m, n), 4)
    for long, kr in product(sorted({min(size, max(m, n)) for size in (2, 3, 4, 6, 8)}), (1, 2, 4)):
        sums = short * long * kr
        fits = sums + min(short, long) + 1 <= model.target.vector_registers
        if not fits or (kr > 1 and kr * lanes > model.k_words):
            continue
        mr, nr = (long, short) if m >= n else (short, long)
        tiles, panels = ceil_div(m, mr), ceil_div(n, nr)
        step = max(sums / 2, kr * (mr + nr) / 2, 4) * (1 + 0.5 / long)
        cycles = tiles * panels * (model.k_words / lanes / kr * step + 4 * mr * nr + 20)
        cycles = operation.batch * (cycles + 2 * moved * operation.k)
        for grid in model.grids(tiles, panels, 1):
            config = model.config(Dot.name, grid, mr=mr, nr=nr, kr=kr)
            yield Candidate(config, model.with_memory(cycles, prod(grid), 1))
