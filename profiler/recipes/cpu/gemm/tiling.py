"""What the recipes that steer IREE's own tiling share."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from ....core.arithmetic import ceil_div, even_block
from ...base import SLICES, Candidate, Knob
from ...config import Config
from ...products import LinalgRecipe
from .base import MR, NR, CpuProductRecipe
from .machine import Machine

TILE_KNOBS = (
    MR,
    NR,
    Knob("mc", "a workgroup has {} rows", is_required=True),
    Knob("nc", "a workgroup has {} columns", is_required=True),
    SLICES,
)


class TilingRecipe(CpuProductRecipe, LinalgRecipe):
    def holds_in(self, config: Config, stock_mode: str) -> bool:
        """O3 rebuilds linalg ops and loses their configs. Data tiling skips an op that has one."""
        return stock_mode != "o3"


@dataclass(frozen=True)
class Tiling:
    """`cycles` counts the arithmetic alone, on operands that are in a cache."""

    mr: int
    nr: int
    mc: int
    nc: int
    cycles: float

    def candidate(self, machine: Machine, config: Config, cycles: float) -> Candidate:
        operation = machine.operation
        workgroups = ceil_div(operation.m, self.mc) * ceil_div(operation.n, self.nc)
        vectors = operation.batch * operation.m * operation.n / machine.lanes
        is_far = operation.outputs[0].bytes > machine.l2 // 2
        writing = machine.costs.far_result[0] * is_far
        # IREE may give an epilogue, or the crop of padded panels, a pass of its own.
        cycles += vectors * (writing + (3 + writing) * bool(operation.tail))
        cycles *= 1.15 if operation.constant_weights else 1
        cost = machine.with_memory(cycles, operation.batch * workgroups, config.slices)
        return Candidate(config, cost)


def tilings(machine: Machine, slices: int) -> Iterator[Tiling]:
    operation, word = machine.operation, machine.micro.word_bytes
    m, n, depth = operation.m, operation.n, ceil_div(operation.k, slices)
    if ceil_div(operation.k, depth) != slices:  # IREE takes a slice's length, not their number.
        return
    # IREE's vectorizer makes scalar code of widths that are not powers of two.
    for mr, nr in [tile for tile in machine.register_tiles(6) if tile[1].bit_count() == 1][:1]:
        a_thread = ceil_div(m, machine.target.threads)
        heights = {even_block(m, a_thread, mr), even_block(m, 16 * mr, mr)}
        widths = {
            even_block(n, max(nr, machine.l2 // part // (depth * word)), nr) for part in (2, 8)
        }
        for mc, nc in product(sorted(heights), sorted(widths)):
            cycles = machine.fma_cycles(mr, nr) * (1.8 if machine.widens else machine.costs.tiling)
            cycles += operation.batch * m * operation.k / machine.lanes * ceil_div(n, nc)
            yield Tiling(mr, nr, mc, nc, cycles)


def unrollings(machine: Machine, slices: int) -> list[int]:
    return sorted({1, min(4, ceil_div(machine.operation.k, slices))})
