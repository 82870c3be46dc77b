"""The `gemv` recipe: a few rows, whose time is that of reading rhs once.

A warp's lanes read 16 bytes each: all along K where rhs lies that way, and else eight across and
four along. Their accumulators are added by shuffles, and slices of K fill the GPU.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd
from typing import Self

from ...backends.cuda.architectures import ARCHITECTURES, WARP
from ...core.arithmetic import ceil_div
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.loops import Loops, Values
from ...emitters.ptx import Ptx
from ...emitters.vectors import Buffer, vector_type
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Config, Dispatch
from .kernel import LAUNCH_CYCLES, CudaKernel, ExplicitCudaRecipe, aligned_count

MOST_ROWS = 16
_MOST_SUMS, _LANES_ACROSS = 128, 8
# Round figures, which only rank configs.
_MEMORY_BYTES_A_CYCLE, _LATENCY = 12, 600


class Gemv(ExplicitCudaRecipe):
    name = "gemv"
    help = "explicit code for a few rows: wide loads of rhs, which is read once"
    knobs = (
        Knob("warps", "a workgroup has {} warps", is_required=True, highest=16),
        Knob("loads", "a thread has {} loads of rhs on their way", is_required=True, highest=16),
        Knob("tn", "a warp takes {} columns of an rhs that lies along K", highest=8),
        SLICES,
    )
    takes_narrow_weights = True

    def supports(self, operation: Product, target: Target) -> bool:
        is_float = operation.input_type in ("f32", "f16", "bf16")
        return is_float and operation.m <= MOST_ROWS and super().supports(operation, target)

    def threads(self, config: Config) -> int:
        return config["warps"] * WARP

    def worthwhile_slices(self, operation: Product, target: Target) -> Sequence[int]:
        return [count for count in (2, 4, 8, 16, 32) if operation.k >= 128 * count]

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        matmul, architecture = operation.as_matmul(), ARCHITECTURES[target.arch]
        for warps, loads, tn in product(
            (4, 8), (8, 4, 2), (1, 2, 4) if matmul.rhs_transposed else (0,)
        ):
            config = Config.of(self.name, warps=warps, loads=loads, tn=tn).split(slices)
            shape = _Shape.of(matmul, config)
            held = matmul.m * shape.columns + loads * (
                4 * (tn or 1) + matmul.m * max(1, shape.depth // 2)
            )
            if held > 170:
                continue
            all_warps = matmul.batch * slices * ceil_div(matmul.n, shape.warp_columns)
            resident = warps * architecture.resident_workgroups(warps * WARP, 0, held + 40)
            on_their_way = (
                min(all_warps, resident * architecture.typical_sms) * WARP * 16 * loads * (tn or 1)
            )
            rate = min(_MEMORY_BYTES_A_CYCLE * architecture.typical_sms, on_their_way / _LATENCY)
            partial_sums = 8 * slices * matmul.outputs[0].count * (slices > 1)
            working = (
                matmul.flops
                * (0.5 + 1.5 / shape.columns)
                / architecture.simt_rate
                / architecture.typical_sms
            )
            cycles = max((matmul.bytes + partial_sums) / rate, working) + 0.1 * working
            yield Candidate(config, cycles + LAUNCH_CYCLES * (1 + (slices > 1)))

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        matmul = dispatch.operation.as_matmul()
        too_many = matmul.m * _Shape.of(matmul, dispatch.config).columns > _MOST_SUMS
        return "its accumulators do not fit in the registers" if too_many else ""

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        code, operation, (lhs, rhs, *_) = kernel.code, kernel.operation, kernel.inputs
        shape, m, n, k = _Shape.of(operation, config), operation.m, operation.n, operation.k
        across = ceil_div(n, shape.warp_columns * config["warps"])
        part, batch, tile = code.digits(code.block, (kernel.slices, kernel.batch, across))
        deep, beside = code.digits(code.lane, (shape.lanes_deep, WARP // shape.lanes_deep))
        column = (tile * config["warps"] + code.warp) * shape.warp_columns + beside * shape.columns
        stride, kind = shape.lanes_deep * shape.depth, vector_type(shape.columns, "f32")
        start, stop = kernel.slice_of_k(part, stride)

        def floats(
            buffer: Buffer, limits: list[tuple[Index, Index]], at: Index, count: int
        ) -> Values:
            loaded = code.read_if(code.all_below(limits), buffer, at, count)
            loaded = code.convert(loaded, buffer.element, "f32", count)
            return [code.element(loaded, place, count, "f32") for place in range(count)]

        def weights(at_k: Index) -> Values:
            """A vector of columns for each of a thread's steps along K."""
            matrix = batch * (n * k)
            if not operation.rhs_transposed:
                return [
                    code.joined(
                        floats(
                            rhs,
                            [(at_k, stop), (column, n)],
                            matrix + at_k * n + column,
                            shape.columns,
                        ),
                        "f32",
                    )
                ]
            lines = [
                floats(
                    rhs,
                    [(at_k, stop), (column + c, n)],
                    matrix + (column + c) * k + at_k,
                    shape.depth,
                )
                for c in range(shape.columns)
            ]
            return [code.joined(each, "f32") for each in zip(*lines, strict=True)]

        def factors(row: int, at_k: Index) -> Values:
            own, limits = code.minimum(row, kernel.m - 1), [(at_k, stop)]
            matrix = batch * kernel.m * k
            if not operation.lhs_transposed:
                return floats(lhs, limits, matrix + own * k + at_k, shape.depth)
            return [
                floats(lhs, limits, matrix + (at_k + i) * kernel.m + own, 1)[0]
                for i in range(shape.depth)
            ]

        def one_turn(first: Index, sums: Values) -> Values:
            places, sums = (
                [first + deep * shape.depth + load * stride for load in range(config["loads"])],
                list(sums),
            )
            for (at_k, vectors), row in product(
                [(each, weights(each)) for each in places], range(m)
            ):
                for factor, vector in zip(factors(row, at_k), vectors, strict=True):
                    sums[row] = code.value(
                        "sum",
                        f"vector.fma {code.spread(factor, shape.columns, 'f32')}, {vector}, "
                        f"{sums[row]} : {kind}",
                    )
            return sums

        bounds = (start, stop, stride * config["loads"])
        sums = code.carry("k", bounds, [code.zeros(shape.columns, "f32")] * m, kind, one_turn)
        totals = [
            [
                _over_lanes(code, code.element(each, c, shape.columns, "f32"), shape)
                for c in range(shape.columns)
            ]
            for each in sums
        ]
        width = gcd(kernel.width, shape.columns)
        # Each lane along K has all the totals, and finishes some of the rows.
        for first, c in product(range(0, m, shape.lanes_deep), range(0, shape.columns, width)):
            own = code.joined(totals[first][c : c + width], "f32")
            for row in range(first + 1, min(m, first + shape.lanes_deep)):
                other = code.joined(totals[row][c : c + width], "f32")
                own = code.if_so(
                    code.is_less(deep, row - first), own, other, vector_type(width, "f32")
                )
            kernel.finish((part, batch, first + deep, column + c), own, width)
        return lambda _: kernel.batch * (kernel.slices * across)


@dataclass(frozen=True)
class _Shape:
    """What one thread reads at once, and how many lanes lie along K."""

    columns: int
    depth: int
    lanes_deep: int

    @classmethod
    def of(cls, operation: Product, config: Config) -> Self:
        size = BYTES[operation.rhs_type]
        if operation.rhs_transposed:
            return cls(config["tn"] or 1, aligned_count(operation.k, size), WARP)
        return cls(aligned_count(operation.n, size), 1, WARP // _LANES_ACROSS)

    @property
    def warp_columns(self) -> int:
        return WARP // self.lanes_deep * self.columns


def _over_lanes(code: Ptx, total: str, shape: _Shape) -> str:
    apart = WARP // 2
    while apart >= WARP // shape.lanes_deep:
        word = code.value("r", f"arith.bitcast {total} : f32 to i32")
        (other,) = code.asm(f"shfl.sync.bfly.b32 $0, $1, {apart}, 31, -1;", 1, [word])
        other = code.value("s", f"arith.bitcast {other} : i32 to f32")
        total, apart = code.value("sum", f"arith.addf {total}, {other} : f32"), apart // 2
    return total
