"""Configs of the loop nest, and the model that ranks them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from ....core.arithmetic import ceil_div, even_block, round_up
from ....core.elements import BYTES
from ....core.sizes import Polynomial, Variable, lowest
from ....operations.base import LARGEST_TILE
from ....operations.conv import Conv
from ....operations.matmul import Matmul
from ...base import Candidate
from ..microkernels.base import MicroKernel
from .cost_model import FIXED_CYCLES, CostModel, Grid
from .workgroup import K_GRANULE, TILES_THAT_PREFETCH, packs_ahead, reads_in_place

_LONGEST_UNROLLED_RUN = 24
COPY_CYCLES = 1.5
"""It takes this long to copy one vector into a strip."""


@dataclass(frozen=True)
class _Blocking:
    kc: int  # In words.
    nc: int
    mc: int = 0
    packs_lhs: bool = False
    packs_rhs: bool = False
    order: str = ""
    preloads: bool = False

    @property
    def pack(self) -> str:
        if self.packs_lhs:
            return "both" if self.packs_rhs else "lhs"
        return "rhs" if self.packs_rhs else ""


def nest_space(recipe: str, model: CostModel, slices: int, run: int = 0) -> Iterator[Candidate]:
    """List the nest's configs. Given the words in a window's `run`, they read an image in place."""
    micro = model.micro
    if model.operation.is_transposed_vector_product and isinstance(model.rows, int):
        model = CostModel(model.operation.flipped(), micro)
    operation, is_beyond_l2 = model.operation, model.operation.bytes > model.l2
    if slices > ceil_div(model.k_words, K_GRANULE):
        return
    for mr, nr in model.register_tiles(3 if model.target.vector_registers > 16 else 2):
        tiles, panels = ceil_div(operation.m, mr), ceil_div(operation.n, nr)
        for grid in model.grids(tiles, panels, slices):
            share = (ceil_div(tiles, grid[1]) * mr, ceil_div(panels, grid[2]) * nr)
            blockings = _blockings(model, mr, nr, share, slices)
            if run:
                blockings = (_in_whole_runs(each, run, model.k_words) for each in blockings)
            elif is_beyond_l2 and not packs_ahead(operation, micro):
                blockings = _with_preloading(blockings, model, share, mr)
            for each in dict.fromkeys(blockings):
                # Panels that are made ahead of time cost nothing, and are read in order.
                ignores_panels = packs_ahead(operation, micro) and not each.packs_rhs
                if ignores_panels or not (run or reads_in_place(operation, micro, each.pack)):
                    continue
                sizes = {"mc": each.mc, "nc": each.nc, "kc": each.kc * micro.depth}
                base = model.config(recipe, grid, mr=mr, nr=nr, **sizes).split(slices)
                base = base.but(pack=each.pack, order=each.order, preload=int(each.preloads))
                unrolls = {kr for kr in (1, 4, 8) if kr <= (run or min(each.kc, model.k_words))}
                unrolls |= {run} if 0 < run <= _LONGEST_UNROLLED_RUN else set()
                # Hardware prefetchers follow only so many rows at once.
                streams = 1.15 if not each.packs_rhs and tiles <= 2 and each.kc > 8 else 1
                prefetches = (0, 1) if tiles > 1 and is_beyond_l2 else (0,)
                for kr, prefetch in product(sorted(unrolls), prefetches):
                    cycles = _cycles(model, (mr, nr, kr), each, grid, bool(prefetch))
                    cycles *= 1 + 0.5 * (run % kr) / run if run else 1  # A loop for the rest.
                    cycles = model.shared(cycles, grid, mr, nr)
                    cost = model.with_memory(cycles, prod(grid), slices) * streams
                    yield Candidate(base.but(kr=kr, prefetch=prefetch), cost)


def strip_height(rows: int, limit: int) -> int:
    """Choose a height up to `limit`. One that divides the rows needs the least code."""
    limit = max(1, min(limit, rows))
    return next((h for h in range(limit, limit // 2, -1) if rows % h == 0), even_block(rows, limit))


def with_dynamic_rows(matmul: Matmul) -> Matmul:
    """Make a model choose tiles for rows that are known only at run time, about so many."""
    rows = max(matmul.m, LARGEST_TILE)
    return replace(matmul, m=rows, ranges=(("m", Polynomial.of(Variable("%m", rows - 1, rows))),))


def space_by_strips(
    operation: Conv,
    micro: MicroKernel,
    of_strip: Callable[[CostModel], Iterator[Candidate]],
    copy_cycles: float = 0,
) -> Iterator[Candidate]:
    """List a convolution's configs from those of one strip, whose vectors cost `copy_cycles` each.

    Workgroups share strips as far as there are enough, so that none pads what another uses.
    """
    is_dynamic, top = operation.sliding.is_dynamic, operation
    if is_dynamic:  # It is modelled at the middle of its range.
        sizes = operation.spread_sizes()
        operation = operation.at(sizes[len(sizes) // 2])
    window, target, threads = operation.geometry, micro.target, micro.target.threads
    row_bytes = window.padded[1] * window.channels * window.stride[0] * BYTES[micro.lhs]
    one_image = operation.at({"images": 1}).as_matmul()
    l2, rows = target.cache_bytes[1], window.output[0]
    # Each strip reads all the weights again.
    limits = (2 * l2,) if one_image.inputs[1].bytes > l2 // 2 else (l2 // 4, l2 // 16)
    # A dilated window's strips overlap by this many more rows, which each of them copies.
    overlap = window.span[0] - window.kernel[0]
    wanted = (max(limit // row_bytes, overlap, 1) for limit in limits)
    heights = dict.fromkeys(each if is_dynamic else strip_height(rows, each) for each in wanted)
    for rank, tallest in enumerate(heights):
        height = min(tallest, rows)
        strips = ceil_div(rows, height) * lowest(operation.size("images"))
        even = (n for n in range(1, threads + 1) if strips % n == 0 or strips >= 4 * n)
        gb = max(n for n in even if threads % n == 0)
        strip = replace(one_image, m=height * window.output[1])
        strip = with_dynamic_rows(strip) if is_dynamic else strip
        model = CostModel(strip, micro.on_threads(threads // gb))
        if window.groups > 1:
            model.group_width = operation.n // window.groups
        copying = copy_cycles * (height + overlap) * row_bytes / target.vector_bytes
        for each in of_strip(model):
            config = each.config.but(strip=height if height < rows else 0, gb=gb if gb > 1 else 0)
            if is_dynamic:
                config = config.but(strip=0, area=tallest * window.output[1])
            cost = (each.cost + copying - FIXED_CYCLES) * top.m / (height * window.output[1])
            yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank) / gb)


def _blockings(
    model: CostModel, mr: int, nr: int, share: tuple[int, int], slices: int
) -> Iterator[_Blocking]:
    """List block sizes for a workgroup that has `share` rows and columns."""
    rows, columns = share
    depth, word = ceil_div(model.k_words, slices), model.micro.word_bytes
    lhs_across = model.operation.lhs_transposed and model.operation.m > 1
    has_panels = packs_ahead(model.operation, model.micro)
    half_l1 = model.l1 // 2 // (nr * word)  # The depth at which a panel fills half of it.
    # Panels of 512-bit vectors are so wide that they would leave too shallow a block.
    shallowest = half_l1 if model.has_wide_vectors else half_l1 // 2
    for limit in (shallowest * times for times in (1, 2, 4, 8)):
        kc = even_block(depth, limit, 2 * K_GRANULE)
        # A tile of lhs stays in L1 while a block of rhs streams past it from L2.
        for fraction in (8, 4, 2):
            nc = even_block(columns, max(nr, model.l2 // fraction // (kc * word) // nr * nr), nr)
            # Lines that lie side by side share cache lines, so several tiles are packed at once.
            mc = min(rows, 8 * mr) if lhs_across else mr
            yield _Blocking(kc, nc, mc, packs_lhs=True, packs_rhs=True)
            if not model.widens or columns == nr:
                yield _Blocking(kc, nc, packs_rhs=True)
            if rows <= 4 * mr or kc * model.operation.n * word <= model.l2 // 4:
                yield _Blocking(kc, nc, mc if model.widens else 0, packs_lhs=model.widens)
        # Nothing fetches the first block of weights ahead, so it pays to keep that to one panel.
        if not model.widens and (has_panels or _stays_in_l1(model, kc, nr)):
            yield _Blocking(kc, nr, packs_rhs=True)
        # A panel stays in L1 while a block of lhs streams past it from L2.
        if limit <= 2 * half_l1 and rows > mr and columns > nr:
            nc = even_block(columns, max(nr, model.l3 // 8 // (kc * word)), nr)
            for fraction in (4, 2):
                mc = even_block(rows, max(mr, model.l2 // fraction // (kc * word)), mr)
                yield _Blocking(kc, nc, mc, packs_lhs=True, packs_rhs=True, order="nm")
    if rows <= 2 * mr:
        # Nothing is reused enough to pack: read a few rows of rhs at a time, from end to end.
        packs_lhs = model.micro.depth > 1 or (model.widens and mr > 1)
        widths = {columns, even_block(columns, max(nr, model.l1 // 2 // (rows * word)), nr)}
        for kc, nc in product((K_GRANULE, 2 * K_GRANULE, 4 * K_GRANULE), sorted(widths)):
            kc = min(kc, round_up(depth, K_GRANULE))
            yield _Blocking(kc, nc, mr if packs_lhs else 0, packs_lhs)


def _stays_in_l1(model: CostModel, kc: int, nc: int) -> bool:
    """Tell whether a block of rhs stays in L1 while lhs and the result pass it from L2."""
    is_small = kc * nc * model.micro.word_bytes <= model.l1 * 2 // 3
    return model.has_wide_vectors and is_small and model.operation.bytes <= model.l2


def _with_preloading(
    blockings: Iterator[_Blocking], model: CostModel, share: tuple[int, int], mr: int
) -> Iterator[_Blocking]:
    for each in blockings:
        yield each
        has_a_next = each.kc < model.k_words or each.nc < share[1]
        is_plain = each.packs_rhs and not each.packs_lhs
        if has_a_next and is_plain and ceil_div(share[0], mr) in TILES_THAT_PREFETCH:
            yield replace(each, preloads=True)


def _in_whole_runs(blocking: _Blocking, run: int, k: int) -> _Blocking:
    kc = even_block(k // run, max(1, blocking.kc // run)) * run
    mc = blocking.mc if blocking.order else 0
    return replace(blocking, kc=kc, mc=mc, packs_lhs=False, packs_rhs=True)


def _cycles(
    model: CostModel, tile: tuple[int, int, int], blocking: _Blocking, grid: Grid, prefetch: bool
) -> float:
    operation, lanes, word = model.operation, model.lanes, model.micro.word_bytes
    (mr, nr, kr), kc, costs = tile, blocking.kc, model.prefetched if prefetch else model.costs
    batch, m, n, k = operation.batch, operation.m, operation.n, model.k_words
    has_panels = packs_ahead(operation, model.micro)
    tiles, k_blocks = ceil_div(m, mr), ceil_div(k, kc)

    cycles = model.fma_cycles(mr, nr) * (1 + 0.03 / kr + 0.0008 * kr)
    resident = kc * word * (blocking.mc if blocking.order else blocking.nc)
    if blocking.preloads:  # The next block takes room too.
        resident += kc * word * min(m, 128)
    rhs_costs = model.prefetched if has_panels or blocking.preloads else model.costs
    cycles *= 1 + rhs_costs.cache_pressure * (resident / model.l2) ** 2
    if blocking.nc == nr < n and not has_panels and _stays_in_l1(model, kc, nr):
        cycles *= 1 - 0.015 * nr / lanes
    if blocking.order and kc * nr * word > model.l1 // 2:
        cycles *= 1.08 if model.has_wide_vectors else 1.01
    if not blocking.packs_lhs and (operation.lhs_transposed or model.widens) and m > 1:
        cycles *= 1.25
    if not blocking.packs_rhs and kc > 16:
        cycles *= 1.3 if kc * n * word > model.l1 else 1.0
    starting = mr * nr / lanes + (20 if kc > 16 else 4)
    cycles += batch * tiles * ceil_div(n, nr) * k_blocks * starting

    def traffic(vectors: float, total_bytes: int, in_l2: float, beyond: float) -> float:
        return batch * vectors * (in_l2 if batch * total_bytes <= model.l2 // 2 else beyond)

    if has_panels:
        cycles += 2 * min(kc, k) * (nr if blocking.order else blocking.nc) / lanes
    elif blocking.packs_rhs:
        cycles += grid[1] * traffic(k * ceil_div(n, lanes), k * n * word, 2, rhs_costs.rhs)
    else:
        cycles += traffic(k * ceil_div(n, lanes), k * n * word, 0, costs.rhs_in_place)
    lhs_passes = max(ceil_div(n, blocking.nc), grid[2])
    rates = (2.5, costs.packed_lhs) if blocking.packs_lhs else (0.1, costs.lhs)
    cycles += lhs_passes * traffic(m * k / lanes, m * k * word, *rates)
    # The first block of K finds the result where it was, and the others find their own columns.
    rates, column_bytes = (0.2 if prefetch else 0, costs.result), m * BYTES[operation.result_type]
    first, later = (traffic(m * n / lanes, w * column_bytes, *rates) for w in (n, blocking.nc))
    return cycles + first + (k_blocks - 1) * later
