"""Configs of the `tiled`, `packed` and `dot` recipes."""

from collections.abc import Iterator
from itertools import product

from ...core.arithmetic import ceil_div, even_block, round_up
from ...core.config import Config
from ..base import Candidate
from .machine import Machine, grid_knobs


def linalg_space(machine: Machine, slices: int) -> Iterator[Candidate]:
    operation, word = machine.operation, machine.word.bytes
    m, n, threads = operation.m, operation.n, machine.target.threads
    depth = ceil_div(operation.k, slices)
    if ceil_div(operation.k, depth) != slices:  # IREE takes a slice's length, not their number.
        return
    split = {"slices": slices} if slices > 1 else {}
    # IREE's vectorizer makes scalar code of widths that are not powers of two.
    for mr, nr in [tile for tile in machine.register_tiles(6) if tile[1].bit_count() == 1][:1]:
        # IREE rebuilds a generic op that has a loop of one step, and loses its config.
        has_unit_loop = 1 in (*operation.result_shape[:-1], ceil_div(n, nr), operation.k)
        heights = {even_block(m, ceil_div(m, threads), mr), even_block(m, 16 * mr, mr)}
        widths = {
            even_block(n, max(nr, machine.l2 // part // (depth * word)), nr) for part in (2, 8)
        }
        for mc, nc in product(sorted(heights), sorted(widths)):
            cycles = machine.fma_cycles(mr, nr) * (1.8 if machine.widens else 1.08)
            cycles += operation.batch * m * operation.k / machine.lanes * ceil_div(n, nc)
            copy_rhs = 6 * operation.batch * operation.k * round_up(n, nr) / machine.lanes
            copy_rhs *= not operation.constant_weights
            copy_all = copy_rhs + operation.batch * m * (operation.k + n / 2)
            is_near = depth * n * word <= machine.l2 and not operation.rhs_transposed
            tiles = {"mr": mr, "nr": nr, "mc": mc, "nc": nc, **split}
            clipped = {**tiles, "nr": min(nr, n), "mc": min(mc, m), "nc": min(nc, n)}
            forms = []
            for kr in sorted({1, min(4, depth)}):
                forms.append(
                    (Config.of("tiled", **clipped, kr=kr), cycles * (1.1 if is_near else 1.8))
                )
                if not has_unit_loop:
                    config = Config.of("packed", **{**tiles, "mc": min(mc, m)}, kr=kr, pack="rhs")
                    forms.append((config, cycles + copy_rhs))
            if not split and min(m, n) > 1:
                forms.append((Config.of("packed", **tiles, pack="both"), cycles + copy_all))
            workgroups = operation.batch * ceil_div(m, mc) * ceil_div(n, nc)
            for config, total in forms:
                yield Candidate(config, machine.with_memory(total, workgroups, slices))


def dot_space(machine: Machine, slices: int) -> Iterator[Candidate]:
    operation, lanes = machine.operation, machine.lanes
    m, n = operation.m, operation.n
    if slices > 1 or min(m, n) > lanes or operation.k < lanes:
        return
    # An operand that does not run along K is transposed first.
    moves_rhs = not operation.rhs_transposed and n > 1 and not operation.constant_weights
    moved = (operation.lhs_transposed and m > 1) * m + moves_rhs * n
    if moved > 4 * lanes:
        return
    short = even_block(min(m, n), 4)
    for long, kr in product(sorted({min(size, max(m, n)) for size in (2, 3, 4, 6, 8)}), (1, 2, 4)):
        sums = short * long * kr
        fits = sums + min(short, long) + 1 <= machine.target.vector_registers
        if not fits or (kr > 1 and kr * lanes > machine.k_words):
            continue
        mr, nr = (long, short) if m >= n else (short, long)
        tiles, panels = ceil_div(m, mr), ceil_div(n, nr)
        step = max(sums / 2, kr * (mr + nr) / 2, 4) * (1 + 0.5 / long)
        cycles = tiles * panels * (machine.k_words / lanes / kr * step + 4 * mr * nr + 20)
        cycles = operation.batch * (cycles + 2 * moved * operation.k)
        for grid in machine.grids(tiles, panels, 1):
            config = Config.of("dot", mr=mr, nr=nr, kr=kr, **grid_knobs(grid))
            yield Candidate(config, machine.with_memory(cycles, grid[0] * grid[1] * grid[2], 1))
