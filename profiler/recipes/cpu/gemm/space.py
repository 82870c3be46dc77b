"""Configs of the loop nest, and the model that ranks them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from ....core.arithmetic import ceil_div, even_block, round_up
from ....core.elements import BYTES
from ....core.sizes import lowest
from ....core.target import Target
from ....operations.conv import Conv
from ....operations.product import Product
from ...base import Candidate
from ..microkernels.base import MicroKernel
from .machine import FIXED_CYCLES, Grid, Machine
from .workgroup import K_GRANULE

# With fewer tiles the processor's own prefetching keeps up; with more, one slow tile is no loss.
TILES_THAT_PREFETCH = range(3, 65)
_LONGEST_UNROLLED_RUN = 24
_FEW_ROWS = 32


def packs_ahead(operation: Product, micro: MicroKernel) -> bool:
    """Tell whether rhs is read from panels that were made ahead of time.

    Those keep their type, so narrow ones are widened at each use: good only for a few rows.
    """
    is_cheap = operation.input_type == micro.rhs or lowest(operation.size("m")) <= _FEW_ROWS
    return operation.constant_weights and is_cheap


def reads_in_place(operation: Product, micro: MicroKernel, pack: str) -> bool:
    """Tell whether the operands that are left unpacked have a form that the micro-kernel reads."""
    operation = operation.flipped() if operation.is_transposed_vector_product else operation
    has_whole_words = operation.k % micro.depth == 0
    reads_lhs = micro.depth == 1 or (
        has_whole_words and operation.input_type == micro.lhs and not operation.lhs_transposed
    )
    reads_rhs = has_whole_words and not operation.rhs_transposed and operation.n > 1
    return (reads_lhs or pack in ("lhs", "both")) and (reads_rhs or pack in ("rhs", "both"))


@dataclass(frozen=True)
class _Blocking:
    kc: int  # In words.
    nc: int
    mc: int = 0
    packs_lhs: bool = False
    packs_rhs: bool = False
    order: str = ""
    preloads: bool = False


def nest_space(recipe: str, machine: Machine, slices: int, run: int = 0) -> Iterator[Candidate]:
    """List the nest's configs. Given the words in a window's `run`, they read an image in place."""
    micro = machine.micro
    if machine.operation.is_transposed_vector_product and isinstance(machine.rows, int):
        machine = Machine(machine.operation.flipped(), machine.target, micro)
    operation, is_far = machine.operation, machine.operation.bytes > machine.l2
    if slices > ceil_div(machine.k_words, K_GRANULE):
        return
    for mr, nr in machine.register_tiles(2 + (machine.target.vector_registers > 16)):
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        for grid in machine.grids(tiles, panels, slices):
            share = (ceil_div(tiles, grid[1]) * mr, ceil_div(panels, grid[2]) * nr)
            blockings = _blockings(machine, mr, nr, share, slices)
            if run:
                blockings = (_in_whole_runs(each, run, machine.k_words) for each in blockings)
            elif is_far and not packs_ahead(operation, micro):
                blockings = _with_preloading(blockings, machine, share, mr)
            for each in dict.fromkeys(blockings):
                pack = ("", "lhs", "rhs", "both")[each.packs_lhs + 2 * each.packs_rhs]
                # Panels that are made ahead of time cost nothing, and are read in order.
                ignores_panels = packs_ahead(operation, micro) and not each.packs_rhs
                if ignores_panels or not (run or reads_in_place(operation, micro, pack)):
                    continue
                sizes = {"mc": each.mc, "nc": each.nc, "kc": each.kc * micro.depth}
                base = machine.config(recipe, grid, mr=mr, nr=nr, **sizes).split(slices)
                base = base.but(pack=pack, order=each.order, preload=int(each.preloads))
                unrolls = {kr for kr in (1, 4, 8) if kr <= (run or min(each.kc, machine.k_words))}
                unrolls |= {run} if 0 < run <= _LONGEST_UNROLLED_RUN else set()
                # Hardware prefetchers follow only so many rows at once.
                crowding = 1.15 if not each.packs_rhs and tiles <= 2 and each.kc > 8 else 1
                prefetches = (0, 1) if tiles > 1 and is_far else (0,)
                for kr, prefetch in product(sorted(unrolls), prefetches):
                    cycles = _cycles(machine, (mr, nr, kr), each, grid, bool(prefetch))
                    cycles *= 1 + 0.5 * (run % kr) / run if run else 1  # A loop for the rest.
                    cost = machine.with_memory(cycles, prod(grid), slices) * crowding
                    yield Candidate(base.but(kr=kr, prefetch=prefetch), cost)


def strip_height(rows: int, limit: int) -> int:
    """Choose a height up to `limit`. One that divides the rows needs the least code."""
    limit = max(1, min(limit, rows))
    return next((h for h in range(limit, limit // 2, -1) if rows % h == 0), even_block(rows, limit))


def space_by_strips(
    operation: Conv,
    target: Target,
    micro: MicroKernel,
    of_strip: Callable[[Machine], Iterator[Candidate]],
    copy_cycles: float = 0,
) -> Iterator[Candidate]:
    """List a convolution's configs from those of one strip, whose vectors cost `copy_cycles` each.

    Workgroups share strips as far as there are enough, so that none pads what another uses.
    """
    window, threads = operation.geometry, target.threads
    row_bytes = window.padded[1] * window.channels * window.stride[0] * BYTES[micro.lhs]
    one_image = operation.at({"images": 1}).as_matmul()
    l2, rows = target.cache_bytes[1], window.output[0]
    # Each strip reads all the weights again.
    limits = (2 * l2,) if one_image.inputs[1].bytes > l2 // 2 else (l2 // 4, l2 // 16)
    heights = dict.fromkeys(strip_height(rows, limit // row_bytes) for limit in limits)
    for rank, height in enumerate(heights):
        strips = ceil_div(rows, height) * lowest(operation.size("images"))
        even = (n for n in range(1, threads + 1) if strips % n == 0 or strips >= 4 * n)
        gb = max(n for n in even if threads % n == 0)
        own = replace(target, threads=threads // gb)
        machine = Machine(replace(one_image, m=height * window.output[1]), own, micro)
        if window.groups > 1:
            machine.group_width = operation.n // window.groups
        copying = copy_cycles * height * row_bytes / target.vector_bytes
        for each in of_strip(machine):
            config = each.config.but(strip=height * (height < rows), gb=gb * (gb > 1))
            cost = (each.cost + copying - FIXED_CYCLES) * operation.images * rows / height
            yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank) / gb)


def _blockings(
    machine: Machine, mr: int, nr: int, share: tuple[int, int], slices: int
) -> Iterator[_Blocking]:
    """List block sizes for a workgroup that has `share` rows and columns."""
    rows, columns = share
    depth, word = ceil_div(machine.k_words, slices), machine.micro.word_bytes
    lhs_across = machine.operation.lhs_transposed and machine.operation.m > 1
    has_panels = packs_ahead(machine.operation, machine.micro)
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
        if not machine.widens and (has_panels or _stays_in_l1(machine, kc, nr)):
            yield _Blocking(kc, nr, packs_rhs=True)
        # A panel stays in L1 while a block of lhs streams past it from L2.
        if limit <= 2 * half_l1 and rows > mr and columns > nr:
            nc = even_block(columns, max(nr, machine.l3 // 8 // (kc * word)), nr)
            for fraction in (4, 2):
                mc = even_block(rows, max(mr, machine.l2 // fraction // (kc * word)), mr)
                yield _Blocking(kc, nc, mc, packs_lhs=True, packs_rhs=True, order="nm")
    if rows <= 2 * mr:
        # Nothing is reused enough to pack: read a few rows of rhs at a time, from end to end.
        packs_lhs = machine.micro.depth > 1 or (machine.widens and mr > 1)
        widths = {columns, even_block(columns, max(nr, machine.l1 // 2 // (rows * word)), nr)}
        for kc, nc in product((K_GRANULE, 2 * K_GRANULE, 4 * K_GRANULE), sorted(widths)):
            yield _Blocking(min(kc, round_up(depth, K_GRANULE)), nc, mr * packs_lhs, packs_lhs)


def _stays_in_l1(machine: Machine, kc: int, nc: int) -> bool:
    """Tell whether a block of rhs stays in L1 while lhs and the result pass it from L2."""
    is_small = kc * nc * machine.micro.word_bytes <= machine.l1 * 2 // 3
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
    kc = even_block(k // run, max(1, blocking.kc // run)) * run
    mc = blocking.mc if blocking.order else 0
    return replace(blocking, kc=kc, mc=mc, packs_lhs=False, packs_rhs=True)


def _cycles(
    machine: Machine, tile: tuple[int, int, int], blocking: _Blocking, grid: Grid, prefetch: bool
) -> float:
    operation, lanes, word = machine.operation, machine.lanes, machine.micro.word_bytes
    (mr, nr, kr), kc, costs = tile, blocking.kc, machine.costs
    batch, m, n, k = operation.batch, operation.m, operation.n, machine.k_words
    has_panels = packs_ahead(operation, machine.micro)
    tiles, k_blocks = ceil_div(m, mr), ceil_div(k, kc)

    cycles = machine.fma_cycles(mr, nr) * (1 + 0.03 / kr + 0.0008 * kr)
    resident = kc * word * (blocking.mc if blocking.order else blocking.nc)
    # Weights that are fetched ahead crowd the cache too, and what they push out is far away.
    resident += kc * word * min(m, 128) * blocking.preloads
    is_fetched_ahead = has_panels or blocking.preloads
    cycles *= 1 + costs.crowding[is_fetched_ahead] * (resident / machine.l2) ** 2
    if blocking.nc == nr < n and not has_panels and _stays_in_l1(machine, kc, nr):
        cycles *= 1 - 0.015 * nr / lanes
    if blocking.order and kc * nr * word > machine.l1 // 2:
        cycles *= 1.08 if machine.has_wide_vectors else 1.01
    if not blocking.packs_lhs and (operation.lhs_transposed or machine.widens) and m > 1:
        cycles *= 1.25
    if not blocking.packs_rhs and kc > 16:
        cycles *= 1.3 if kc * n * word > machine.l1 else 1.0
    starting = mr * nr / lanes + (20 if kc > 16 else 4)
    cycles += batch * tiles * ceil_div(n, nr) * k_blocks * starting

    def traffic(vectors: float, total_bytes: int, near: float, far: float) -> float:
        return batch * vectors * (near if batch * total_bytes <= machine.l2 // 2 else far)

    if has_panels:
        cycles += 2 * min(kc, k) * (nr if blocking.order else blocking.nc) / lanes
    elif blocking.packs_rhs:
        far = costs.far_rhs[blocking.preloads]
        cycles += grid[1] * traffic(k * ceil_div(n, lanes), k * n * word, 2, far)
    else:
        cycles += traffic(k * ceil_div(n, lanes), k * n * word, 0, costs.far_rhs_in_place)
    lhs_passes = max(ceil_div(n, blocking.nc), grid[2])
    rates = (2.5, costs.far_packed_lhs) if blocking.packs_lhs else (0.1, costs.far_lhs[prefetch])
    cycles += lhs_passes * traffic(m * k / lanes, m * k * word, *rates)
    result_bytes = m * blocking.nc * BYTES[operation.result_type]
    rates = 0.2 * prefetch, costs.far_result[prefetch]
    return cycles + k_blocks * traffic(m * n / lanes, result_bytes, *rates)
