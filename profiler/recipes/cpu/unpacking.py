"""The `unpacking` recipe, for weights that are quantised in blocks."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div, even_block
from ...core.elements import BITS, bytes_of
from ...core.sizes import highest, largest, lowest
from ...core.target import Target
from ...emitters import linalg
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import EpilogueWriter, Fused, Operands, converted, mapped
from ...operations.block_matmul import BlockMatmul
from ...operations.matmul import Matmul
from ..base import Candidate, Knob, Recipe
from ..config import Dispatch
from .gemm.base import AHEAD, GRID, MR, NC, NR, problem_of_tile
from .gemm.cost_model import FIXED_CYCLES, CostModel
from .gemm.nest import Sink, emit_nest
from .gemm.workgroup import Workgroup
from .microkernels import micro_kernel
from .microkernels.base import NIBBLES
from .sources.block_rows import BlockRows, PreparedRows
from .sources.blocks import GatedSink, WeightBlocks

# Rows that are prepared in the kernel stay in the cache, in strips of so many.
_STRIP = 128


class Unpacking(Recipe[BlockMatmul]):
    name = "unpacking"
    help = "explicit loops that unpack each block of weights in registers"
    backend = "cpu"
    operation_type = BlockMatmul
    knobs = (
        MR,
        NR,
        NC,
        AHEAD,
        Knob("strip", "the rows are taken in strips of {}"),
        Knob("streams", "a single row reads {} panels at once", highest=16, is_minor=True),
        *GRID[1:],
    )
    takes_ranges = True

    def space(self, operation: BlockMatmul, target: Target, slices: int) -> Iterable[Candidate]:
        rows, n, k = operation.size("m"), operation.n, operation.k
        model = CostModel(_as_matmul(operation), micro_kernel("f32", target))
        m, registers, sides = model.operation.m, target.vector_registers, len(operation.sides)
        column_bytes = bytes_of(k, operation.weight_type)
        column_bytes = sides * (column_bytes + bytes_of(operation.blocks, operation.scale_type))
        steps, unpacking = (k / 4, 1.5) if operation.factor_type == "i8" else (k / 2, 3)
        is_prepared = operation.norm or operation.rounds_lhs
        strip = _STRIP if is_prepared and highest(rows) > _STRIP else 0
        for vectors, height in product((1, 2, 3, 4), (2, 3, 4, 5, 6, 8)):
            mr = even_block(rows, height) if isinstance(rows, int) else min(height, highest(rows))
            nr, tiles, vectors = vectors * model.lanes, ceil_div(m, mr), vectors * sides
            if vectors * (mr + 2) + 3 > registers or nr - model.lanes >= n:
                continue
            panels = ceil_div(n, nr)
            # Four vector ops in a cycle, and two broadcasts.
            step = max(vectors * (2.5 * m / tiles + unpacking) / 4, m / tiles / 1.5) + 0.3
            cycles = tiles * panels * steps * step + n * column_bytes / 10
            aheads = (1024, 2048, 0) if lowest(rows) <= 8 * mr else (0, 1024)
            counts = {max(registers // share // vectors, 1) for share in (4, 8)}
            streams = sorted(counts, reverse=True) if lowest(rows) == 1 else [0]
            for grid in model.grids(ceil_div(lowest(rows), mr), panels, 1):
                columns = ceil_div(panels, grid[2]) * nr
                nc = even_block(columns, max(nr, model.l2 // 2 // column_bytes), nr)
                rounds = ceil_div(prod(grid), target.threads)
                cost = cycles * rounds * columns / (panels * nr) / grid[1] + 500 * prod(grid)
                for rank, (ahead, count) in enumerate(product(aheads, streams)):
                    knobs = {"mr": mr, "nr": nr, "nc": nc, "ahead": ahead, "streams": count}
                    config = model.config(self.name, grid, **knobs, strip=strip)
                    yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank))

    def problem(self, dispatch: Dispatch[BlockMatmul], target: Target) -> str:
        config = dispatch.config.but(kr=dispatch.operation.block)
        return problem_of_tile(config, micro_kernel("f32", target))

    def emit(
        self, function: Function, dispatch: Dispatch[BlockMatmul], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, nr, constants = dispatch.operation, dispatch.config["nr"], function.weights
        named = dict(zip((each.name for each in operation.inputs), given.tensors, strict=True))
        shift = {"i4": 8, "i8": -128}.get(operation.weight_type, 0)
        for name in (each.name for each in operation.inputs if each.is_constant):
            tiles = {"n": nr}
            if name.endswith("weights"):
                named[name], tiles["k"] = converted(constants, named[name], "i8", shift), 4
                if BITS[operation.weight_type] == 4:
                    named[name] = _two_to_a_byte(constants, named[name])
            named[name] = linalg.pack(constants, named[name], "nk", "nk", tiles)
        micro = micro_kernel("f32" if operation.factor_type == "f32" else NIBBLES, target)
        matmul = Dispatch(_as_matmul(operation), dispatch.config.but(kr=operation.block))
        workgroup = Workgroup(micro, matmul, given.with_tensors(*named.values()))
        workgroup.pools_scratch = True
        source = PreparedRows if operation.norm or operation.rounds_lhs else BlockRows
        rows = source(workgroup, operation, dict(zip(named, workgroup.inputs, strict=True)))
        blocks, sink = WeightBlocks(rows), (GatedSink if operation.is_gated else Sink)(workgroup)
        few, nest = min(dispatch.config["streams"], 1), partial(emit_nest, rows, blocks, sink)
        workgroup.code.up_to(workgroup.m, few, blocks.emit_one_row, nest)
        return [workgroup.product(function, operation.result_shape)]


def _as_matmul(operation: BlockMatmul) -> Matmul:
    return Matmul.sized("matmul", m=operation.size("m"), n=operation.n, k=operation.k)


def _two_to_a_byte(function: Function, weights: Tensor) -> Tensor:
    n, k = largest(weights.shape)
    words = linalg.reshape(function, weights, (n * k // 8, 8))
    low, high = (linalg.crop(function, words, (n * k // 8, 4), (0, start)) for start in (0, 4))
    writer = EpilogueWriter([Fused("", "i8")], "i8")
    writer.do("arith.addi", 0, writer.do("arith.muli", 1, writer.number(16)))
    return linalg.reshape(function, mapped(function, low, writer.epilogue, high), (n, k // 2))
