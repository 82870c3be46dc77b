"""Configs of the loop nest, and the model that ranks them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from ....core.arithmetic import ceil_div, even_block, round_up
from ....core.elements import BYTES
from ....emitters.words import K_GRANULE
from ...base import Candidate
from ...config import Config
from .machine import Grid, Machine, grid_knobs
from .packing import packs_ahead, reads_in_place
from .prefetching import TILES_THAT_PREFETCH

_LONGEST_UNROLLED_RUN = 24


@dataclass(frozen=True)
class _Blocking:
    kc: int
    """In words."""
    nc: int
    mc: int = 0
    packs_lhs: bool = False
    packs_rhs: bool = False
    order: str = ""
    preloads: bool = False


def nest_space(recipe: str, machine: Machine, slices: int, run: int = 0) -> Iterator[Candidate]:
    """With the `run` of a convolution's window, those that read its image where it lies."""
    if machine.operation.is_transposed_vector_product and isinstance(machine.rows, int):
        machine = Machine(machine.operation.flipped(), machine.target)
    operation = machine.operation
    if slices > ceil_div(machine.k_words, K_GRANULE):
        return
    for mr, nr in machine.register_tiles(2 + (machine.target.vector_registers > 16)):
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        for grid in machine.grids(tiles, panels, slices):
            share = (ceil_div(tiles, grid[1]) * mr, ceil_div(panels, grid[2]) * nr)
            blockings = _blockings(machine, mr, nr, share, slices)
            if run:
                blockings = (
                    _in_whole_runs(blocking, run, machine.k_words) for blocking in blockings
                )
            elif operation.bytes > machine.l2 and not packs_ahead(operation):
                blockings = _with_preloading(blockings, machine, share, mr)
            for blocking in dict.fromkeys(blockings):
                pack = ("", "lhs", "rhs", "both")[blocking.packs_lhs + 2 * blocking.packs_rhs]
                # Panels that are made ahead of time cost nothing, and are read in order.
                ignores_panels = packs_ahead(operation) and not blocking.packs_rhs
                if ignores_panels or not (run or reads_in_place(operation, pack)):
                    continue
                longest = run or min(blocking.kc, machine.k_words)
                unrolls = {kr for kr in (1, 4, 8) if kr <= longest}
                unrolls |= {run} if 0 < run <= _LONGEST_UNROLLED_RUN else set()
                prefetches = (0, 1) if tiles > 1 and operation.bytes > machine.l2 else (0,)
                for kr, prefetch in product(sorted(unrolls), prefetches):
                    config = Config.of(
                        recipe,
                        mr=mr,
                        nr=nr,
                        kr=kr,
                        mc=blocking.mc,
                        nc=blocking.nc,
                        kc=blocking.kc * machine.word.depth,
                        pack=pack,
                        order=blocking.order,
                        prefetch=prefetch,
                        preload=int(blocking.preloads),
                        **grid_knobs(grid),
                    ).split(slices)
                    cycles = _cycles(machine, (mr, nr, kr), blocking, grid, bool(prefetch))
                    cycles *= 1 + 0.5 * (run % kr) / run if run else 1  # A loop for the rest.
                    workgroups = grid[0] * grid[1] * grid[2]
                    cost = machine.with_memory(cycles, workgroups, slices)
                    # Hardware prefetchers follow only so many rows at once.
                    too_many_streams = not blocking.packs_rhs and tiles <= 2 and blocking.kc > 8
                    yield Candidate(config, cost * (1.15 if too_many_streams else 1))


def _blockings(
    machine: Machine, mr: int, nr: int, share: tuple[int, int], slices: int
) -> Iterator[_Blocking]:
    """Block sizes for a workgroup that has `share` rows and columns."""
    rows, columns = share
    depth, word = ceil_div(machine.k_words, slices), machine.word.bytes
    lhs_across = machine.operation.lhs_transposed and machine.operation.m > 1
    half_l1 = machine.l1 // 2 // (nr * word)  # The depth at which a panel fills half of it.
    # Panels of 512-bit vectors are so wide that they would leave too shallow a block.
    shallowest = half_l1 if machine.has_wide_vectors else half_l1 // 2
    for limit in (shallowest * times for times in (1, 2, 4, 8)):
        kc = even_block(depth, limit, 2 * K_GRANULE)
        # A tile of lhs stays in L1 while a block of rhs streams past it from L2.
        for fraction in (8, 4, 2):
            nc = even_block(columns, max(nr, machine.l2 // fraction // (kc * word) // nr * nr), nr)
            # Lines that lie side by side share cache lines, so several tiles are packed at once.
            mc = min(rows, 8 * mr) if lhs_across else mr
            yield _Blocking(kc, nc, mc, packs_lhs=True, packs_rhs=True)
            if not machine.widens or columns == nr:
                yield _Blocking(kc, nc, packs_rhs=True)
            if rows <= 4 * mr or kc * machine.operation.n * word <= machine.l2 // 4:
                yield _Blocking(kc, nc, mc if machine.widens else 0, packs_lhs=machine.widens)
        # Nothing fetches the first block of weights ahead, so it pays to keep that to one panel.
        if not machine.widens and (packs_ahead(machine.operation) or _stays_in_l1(machine, kc, nr)):
            yield _Blocking(kc, nr, packs_rhs=True)
        # A panel stays in L1 while a block of lhs streams past it from L2.
        if limit <= 2 * half_l1 and rows > mr and columns > nr:
            nc = even_block(columns, max(nr, machine.l3 // 8 // (kc * word)), nr)
            for fraction in (4, 2):
                mc = even_block(rows, max(mr, machine.l2 // fraction // (kc * word)), mr)
                yield _Blocking(kc, nc, mc, packs_lhs=True, packs_rhs=True, order="nm")
    if rows <= 2 * mr:
        # Nothing is reused enough to pack: read a few rows of rhs at a time, from end to end.
        packs_lhs = machine.word.depth > 1 or (machine.widens and mr > 1)
        widths = {columns, even_block(columns, max(nr, machine.l1 // 2 // (rows * word)), nr)}
        for kc, nc in product((K_GRANULE, 2 * K_GRANULE, 4 * K_GRANULE), sorted(widths)):
            yield _Blocking(
                min(kc, round_up(depth, K_GRANULE)), nc, mr if packs_lhs else 0, packs_lhs
            )


def _stays_in_l1(machine: Machine, kc: int, nc: int) -> bool:
    """Whether a block of rhs does, while lhs and the result pass it from L2."""
    is_small = kc * nc * machine.word.bytes <= machine.l1 * 2 // 3
    return machine.has_wide_vectors and is_small and machine.operation.bytes <= machine.l2


def _with_preloading(
    blockings: Iterator[_Blocking], machine: Machine, share: tuple[int, int], mr: int
) -> Iterator[_Blocking]:
    for each in blockings:
        yield each
        has_a_next = each.kc < machine.k_words or each.nc < share[1]
        is_plain = each.packs_rhs and not each.packs_lhs
        if has_a_next and is_plain and ceil_div(share[0], mr) in TILES_THAT_PREFETCH:
            yield replace(each, preloads=True)


def _in_whole_runs(blocking: _Blocking, run: int, k: int) -> _Blocking:
    """An image is read where it lies."""
    kc = even_block(k // run, max(1, blocking.kc // run)) * run
    mc = blocking.mc if blocking.order else 0
    return replace(blocking, kc=kc, mc=mc, packs_lhs=False, packs_rhs=True)


def _cycles(
    machine: Machine, tile: tuple[int, int, int], blocking: _Blocking, grid: Grid, prefetch: bool
) -> float:
    operation, lanes, word = machine.operation, machine.lanes, machine.word.bytes
    (mr, nr, kr), kc, costs = tile, blocking.kc, machine.costs
    batch, m, n, k = operation.batch, operation.m, operation.n, machine.k_words
    tiles, k_blocks = ceil_div(m, mr), ceil_div(k, kc)

    cycles = machine.fma_cycles(mr, nr) * (1 + 0.03 / kr + 0.0008 * kr)
    resident = kc * word * (blocking.mc if blocking.order else blocking.nc)
    # Weights that are fetched ahead crowd the cache too, and what they push out is far away.
    resident += kc * word * min(m, 128) * blocking.preloads
    is_fetched_ahead = packs_ahead(operation) or blocking.preloads
    cycles *= 1 + costs.crowding[is_fetched_ahead] * (resident / machine.l2) ** 2
    if blocking.nc == nr < n and not packs_ahead(operation) and _stays_in_l1(machine, kc, nr):
        cycles *= 1 - 0.015 * nr / lanes
    if blocking.order and kc * nr * word > machine.l1 // 2:
        cycles *= 1.08 if machine.has_wide_vectors else 1.01
    if not blocking.packs_lhs and (operation.lhs_transposed or machine.widens) and m > 1:
        cycles *= 1.25
    if not blocking.packs_rhs and kc > 16:
        cycles *= 1.3 if kc * n * word > machine.l1 else 1.0
    cycles += (
        batch * tiles * ceil_div(n, nr) * k_blocks * (mr * nr / lanes + (20 if kc > 16 else 4))
    )

    def traffic(vectors: float, total_bytes: int, near: float, far: float) -> float:
        return batch * vectors * (near if batch * total_bytes <= machine.l2 // 2 else far)

    if packs_ahead(operation):
        cycles += 2 * min(kc, k) * (nr if blocking.order else blocking.nc) / lanes
    elif blocking.packs_rhs:
        cycles += grid[1] * traffic(
            k * ceil_div(n, lanes), k * n * word, 2, costs.far_rhs[blocking.preloads]
        )
    else:
        cycles += traffic(k * ceil_div(n, lanes), k * n * word, 0, costs.far_rhs_in_place)
    lhs_passes = max(ceil_div(n, blocking.nc), grid[2])
    lhs_rates = (
        (2.5, costs.far_packed_lhs) if blocking.packs_lhs else (0.1, costs.far_lhs[prefetch])
    )
    cycles += lhs_passes * traffic(m * k / lanes, m * k * word, *lhs_rates)
    result_bytes = m * blocking.nc * BYTES[operation.result_type]
    result_rates = 0.2 * prefetch, costs.far_result[prefetch]
    return cycles + k_blocks * traffic(m * n / lanes, result_bytes, *result_rates)
