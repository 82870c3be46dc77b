"""The `masked` recipe: register tiles whose edges are found at run time."""

from collections.abc import Iterable
from itertools import product

from ...core.arithmetic import round_up
from ...core.sizes import highest
from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.vectors import Vectors
from ...operations.free_matmul import FreeMatmul
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

# A panel of so many rows of rhs stays in the first or second cache.
_DEPTH = 256
_MOST_ROWS, _MOST_VECTORS = 8, 4


class Masked(Recipe[FreeMatmul]):
    name = "masked"
    help = "register tiles over panels of rhs, with masks at the edges"
    backend = "cpu"
    operation_type = FreeMatmul
    knobs = (
        Knob("mr", "a register tile has {} rows", is_required=True, highest=_MOST_ROWS),
        Knob("nr", "a register tile has {} columns", is_required=True, highest=64),
        Knob("gb", "{} workgroups share the batch"),
        Knob("gm", "{} workgroups share the rows"),
    )
    takes_ranges = True

    def space(self, operation: FreeMatmul, target: Target, slices: int) -> Iterable[Candidate]:
        lanes, grids = target.vector_bytes // 4, list(_sharing(operation, target).options())
        # Where the columns are a range, a hundred or so is typical.
        columns = operation.n if isinstance(operation.size("n"), int) else min(operation.n, 90)
        heights = range(1, min(operation.m, _MOST_ROWS) + 1)
        for rows, vectors in product(heights, range(1, _MOST_VECTORS + 1)):
            if (rows + 1) * vectors >= target.vector_registers:
                continue
            steps = max(rows * vectors, 8) + (rows + vectors) / 2
            cost = steps / (rows * vectors) * round_up(columns, vectors * lanes) / columns
            for grid, time in grids:
                config = Config.of(self.name, mr=rows, nr=vectors * lanes, **grid)
                yield Candidate(config, operation.flops * cost * time)

    def problem(self, dispatch: Dispatch[FreeMatmul], target: Target) -> str:
        lanes = target.vector_bytes // 4
        return f"nr must be a multiple of {lanes}" if dispatch.config["nr"] % lanes else ""

    def emit(
        self, function: Function, dispatch: Dispatch[FreeMatmul], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, code = dispatch.operation, Vectors("f32", target.vector_bytes, target.features)
        shape, sharing = operation.outputs[0].shape, _sharing(operation, target)
        kernel = LoopKernel(code, dispatch.config, sharing, given, shape, "f32")
        _emit_loops(kernel, operation)
        return kernel.call(function, shape)


def _sharing(operation: FreeMatmul, target: Target) -> Sharing:
    axes = Axis("gb", operation.size("batch")), Axis("gm", operation.size("m"), _MOST_ROWS, 0.01)
    return Sharing(target, operation.flops / 2, *axes)


def _emit_loops(kernel: LoopKernel, operation: FreeMatmul) -> None:
    """A tile's rows past the end repeat the last one, so they store the same values again."""
    code, (lhs, rhs), height, width = (
        kernel.code,
        kernel.inputs,
        kernel.config["mr"],
        kernel.config["nr"],
    )
    batch, m, n, k = map(operation.size, ("batch", "m", "n", "k"))
    panel, lanes = kernel.scratch(min(highest(k), _DEPTH) * width), range(0, width, code.lanes)
    first_row, end = kernel.share(m, 1)

    def tile(rows: list[Index]) -> None:
        def add_term(at: Index, sums: Values) -> Values:
            loaded = [code.load(panel + (at - depths[0]) * width + lane) for lane in lanes]
            factors = [code.broadcast(lhs + row * k + at) for row in rows]
            terms = zip(product(factors, loaded), sums, strict=True)
            return [code.multiply_add(*pair, total) for pair, total in terms]

        def totals() -> Values:
            earlier = (code.operand(to, "f32", code.lanes, mask) for to, mask in places)
            return list(map(code.add, sums, earlier))

        zeros = [code.zeros()] * (height * len(lanes))
        sums = code.carry("k", (*depths, 1), zeros, code.register, add_term)
        places = [
            (kernel.result + row * n + column + lane, masks[lane])
            for row, lane in product(rows, lanes)
        ]
        finished = code.choose((0, depths[0]), code.register, totals, sums)
        for total, (to, mask) in zip(finished, places, strict=True):
            code.store_where(mask, total, to)

    with (
        code.loop("item", *kernel.share(batch, 0)) as item,
        code.loop("column", 0, n, width) as column,
        code.blocks("depth", 0, k, _DEPTH) as depths,
    ):
        masks = {lane: code.first_lanes(n - column - lane) for lane in lanes}
        with code.loop("k", *depths) as at:
            for lane, mask in masks.items():
                source = rhs + (item * k + at) * n + column + lane
                to = panel + (at - depths[0]) * width + lane
                code.store(code.operand(source, "f32", code.lanes, mask), to)
        with code.loop("row", first_row, end, height) as top:
            tile([item * m + code.minimum(top + row, end - 1) for row in range(height)])
