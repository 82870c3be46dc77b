"""A rough model of a core's registers and caches, as one operation sees them."""

from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod

from ....core.arithmetic import ceil_div, even_block
from ....core.sizes import highest
from ....operations.product import Product
from ...config import Config, KnobValue
from ..microkernels.base import MicroKernel

# Common to the cores of the last decade: two FMAs and two loads a cycle, and this latency.
_PORTS = 2
_FMA_LATENCY = 4
_MEMORY_BYTES_A_CYCLE = 10
_L2_BYTES_A_CYCLE = 22
_CYCLES_BETWEEN_CORES = 4  # For a vector that another core has written or fetches too.
# Rows that are known only at run time need code for every height up to the tile's.
_TALLEST_DYNAMIC_TILE = 8

FIXED_CYCLES = 10_000  # Any call costs this much.
Grid = tuple[int, int, int]  # These count workgroups along the batch, M and N.


@dataclass(frozen=True)
class Costs:
    """These round figures only rank configs. Most are the cycles for one vector from beyond L2."""

    broadcast: float = 0  # Added to a step for each row. A vector of rhs adds more.
    cache_pressure: float = 0.03  # The slowdown when a block of rhs fills L2.
    rhs: float = 4
    rhs_in_place: float = 0
    lhs: float = 0.8
    packed_lhs: float = 4
    result: float = 2.5
    iree_tiling: float = 1.08  # IREE's own tiling takes this many times as long.


# Each pair is without and with prefetching.
_NARROW_VECTORS = Costs(), Costs(rhs=4.5, result=1.5)
# A 512-bit vector costs more to fetch. These were fitted to 24 shapes on an Ice Lake Xeon.
_WIDE = Costs(broadcast=0.2, rhs_in_place=8, packed_lhs=28, iree_tiling=1.5)
_WIDE_VECTORS = (
    replace(_WIDE, cache_pressure=0.01, rhs=8, lhs=24, result=13),
    replace(_WIDE, cache_pressure=0.25, rhs=0.5, lhs=10, result=7),
)


def overlapped(arithmetic: float, memory: float) -> float:
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


class CostModel:
    def __init__(self, operation: Product, micro: MicroKernel, most_rows: int = 0) -> None:
        """A dynamic M is modelled at the second largest of its timed sizes, or at `most_rows` if
        that is smaller."""
        self.rows, self.dynamic_operation = operation.size("m"), operation
        self.target = target = micro.target
        if len(sizes := operation.spread_sizes()) > 1:
            operation = operation.at(sizes[-2])
            operation = replace(operation, m=min(operation.m, most_rows or operation.m))
        self.operation = operation
        self.micro, self.lanes = micro, micro.code.lanes
        self.l1, self.l2, self.l3 = target.cache_bytes
        self.k_words = ceil_div(operation.k, micro.depth)
        self.widens = operation.input_type != micro.lhs
        self.group_width = 0  # If it is not 0, a tile's width has to divide it.
        self.image_width = 0  # Likewise for a tile's height.
        self.has_wide_vectors = target.vector_bytes > 32
        self.costs, self.prefetched = _WIDE_VECTORS if self.has_wide_vectors else _NARROW_VECTORS

    def register_tiles(self, count: int) -> list[tuple[int, int]]:
        """List the best (rows, columns) whose accumulators and operands fit in registers."""
        operation, registers, tiles = self.operation, self.target.vector_registers, set()
        for vectors in (1, 2, 3, 4, 6, 8):
            vectors = min(vectors, ceil_div(operation.n, self.lanes))
            if self.group_width % (vectors * self.lanes):
                continue
            rows = min(14, (registers - vectors - self.micro.spare_registers) // vectors)
            # More accumulators gain nothing, and their rows need more pointers than there are.
            rows = min(rows, max(14, registers * 3 // 4) // vectors)
            if self.image_width:
                heights = [each for each in range(2, rows + 1) if self.image_width % each == 0]
                tiles |= {(each, vectors * self.lanes) for each in heights[-1:]}
            elif isinstance(self.rows, int) and rows:
                tiles.add((even_block(operation.m, rows), vectors * self.lanes))
            elif rows:
                rows = min(rows, _TALLEST_DYNAMIC_TILE, highest(self.rows))
                tiles.add((rows, vectors * self.lanes))

        def merit(tile: tuple[int, int]) -> tuple[float, int, int]:
            return self.fma_cycles(*tile), tile[1] // self.lanes + tile[0], tile[1]

        return sorted(tiles, key=merit)[:count]

    def fma_cycles(self, mr: int, nr: int) -> float:
        """Estimate the whole operation's inner loops, with every operand in a cache."""
        operation = self.operation
        tiles = ceil_div(operation.m, mr)
        height = operation.m / tiles
        # Each tile reads its panel from L2, which wide vectors can outrun.
        fetch = self.target.vector_bytes / _L2_BYTES_A_CYCLE if tiles > 2 else 0

        def step(width: int) -> float:
            vectors = ceil_div(width, self.lanes)
            fmas, loads = height * vectors / self.micro.rate, height + vectors
            # Loads that nearly fill their ports get in the way before they are the limit.
            limits = fmas / _PORTS, loads / _PORTS * 1.2, _FMA_LATENCY * 1.1, vectors * fetch
            return max(limits) + self.costs.broadcast * (height + 2.5 * vectors) if width else 0

        panels, rest = divmod(operation.n, nr)
        return operation.batch * tiles * self.k_words * (panels * step(nr) + step(rest))

    def with_memory(self, cycles: float, workgroups: int, slices: int) -> float:
        """Share `cycles` among the threads, and add what any config pays."""
        operation, threads = self.operation, self.target.threads
        rounds = ceil_div(workgroups * slices, threads)
        cycles *= rounds / (workgroups * slices)
        if slices > 1:
            cycles += 3000 + slices * operation.batch * operation.m * operation.n / 2
        streaming = operation.bytes / _MEMORY_BYTES_A_CYCLE / threads
        return overlapped(cycles, streaming) + 500 * rounds + FIXED_CYCLES

    def shared(self, cycles: float, grid: Grid, mr: int, nr: int) -> float:
        """Add the wait for the largest share, and the activations that pass between cores."""
        operation, (_, gm, gn) = self.operation, grid
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        ends = [min(part * panels // gn * nr, operation.n) for part in range(gn + 1)]
        widest = max(stop - start for start, stop in pairwise(ends))
        largest = ceil_div(tiles, gm) * gm / tiles * widest * gn / operation.n
        cycles *= 1 + (largest - 1) / ceil_div(prod(grid), self.target.threads)
        # Rows are shared out alike by the kernels on either side, and columns are not.
        vectors = operation.batch * operation.m * (self.k_words + operation.n / gn) / self.lanes
        weights = operation.batch * self.k_words * operation.n / self.lanes
        return cycles + _CYCLES_BETWEEN_CORES * ((gn - 1) * vectors + (gm - 1) * weights / 2)

    def grids(self, tiles: int, panels: int, slices: int) -> list[Grid]:
        """List ways to share work out: one piece a thread, or several to absorb a late start."""
        threads = ceil_div(self.target.threads, slices)
        if threads == 1:
            return [(1, 1, 1)]
        grids: dict[Grid, None] = {}
        for pieces in (threads, 4 * threads):
            gb = min(self.operation.batch, pieces)
            rest = ceil_div(pieces, gb)
            square = max(d for d in range(1, rest + 1) if rest % d == 0 and d * d <= rest)
            for gm in (1, rest, *([square, rest // square] if threads >= 4 else [])):
                grids[gb, min(gm, tiles), min(rest // gm, panels)] = None
        busy = [grid for grid in grids if grid[0] * grid[1] * grid[2] >= threads]
        return busy or list(grids)

    def config(self, recipe: str, grid: Grid, **knobs: KnobValue) -> Config:
        workgroups = {knob: n for knob, n in zip(("gb", "gm", "gn"), grid, strict=True) if n > 1}
        return Config.of(recipe, **knobs, **workgroups, micro=self.micro.knob)
