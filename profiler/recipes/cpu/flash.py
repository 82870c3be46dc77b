"""The `flash` recipe: attention that never writes its scores out.

    for each key head, for each block of kc keys:
        pack those keys into panels of nr, and their values
        for each head of the group, for each tile of mr queries:
            score the block, and rescale the running sums by its softmax
            add the weighted values to the result
    divide each row by its sum

A few queries do not repay the packing, so each of them reads the keys where they lie instead.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from ...core.arithmetic import ceil_div, even_block, round_up
from ...core.sizes import highest, lowest
from ...core.target import Target
from ...emitters.builder import Function, Tensor
from ...emitters.epilogue import Operands
from ...operations.attention import Attention
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .flash_kernel import Heads
from .gemm.base import KR, MR, NR, problem_of_unrolling
from .loop_kernel import workgroup_counts

# Round figures, which only rank configs: the cycles of softmax for a vector of scores, and for a
# row of a block.
_SCORE_CYCLES, _ROW_CYCLES = 8, 50


class Flash(Recipe[Attention]):
    name = "flash"
    help = "explicit loops over blocks of keys, with a running softmax"
    backend = "cpu"
    operation_type = Attention
    knobs = (
        replace(MR, help="the register tile has {} queries"),
        replace(NR, help="and {} keys, or values' columns"),
        KR,
        Knob("kc", "a block has {} keys", is_required=True),
        Knob("few", "up to {} queries read the keys in place, one query at a time"),
        Knob("gb", "{} workgroups share the key heads"),
        Knob("gm", "{} workgroups share the queries"),
    )
    takes_ranges = reads_layouts = True

    def space(self, operation: Attention, target: Target, slices: int) -> Iterable[Candidate]:
        lanes, queries, threads = (
            target.vector_bytes // 4,
            operation.size("queries"),
            target.threads,
        )
        heads = lowest(operation.size("batch")) * operation.key_heads
        shares_heads = heads % threads == 0 or heads >= 4 * threads or lowest(queries) < 16
        is_worth_sharing = workgroup_counts(target, operation.flops / 2, threads)[0] > 1
        grid = {"gb" if shares_heads else "gm": threads if is_worth_sharing else 0}
        few = 2 if lowest(queries) <= 2 else 0
        for vectors, limit, kr in product((1, 2, 3, 4), (64, 128, 256, 512), (4, 8)):
            most = min(8, (target.vector_registers - vectors - 1) // vectors)
            mr, nr = even_block(operation.queries, most), vectors * lanes
            kc = even_block(operation.keys, limit, nr)
            config = Config.of(self.name, mr=mr, nr=nr, kr=kr, kc=kc, few=few, **grid)
            yield Candidate(config, _cycles(operation, target, config))

    def problem(self, dispatch: Dispatch[Attention], target: Target) -> str:
        config = dispatch.config
        if config["nr"] * 4 % target.vector_bytes or config["kc"] % config["nr"]:
            return "nr must be a whole number of this target's vectors, and kc a multiple of nr"
        return problem_of_unrolling(config)

    def emit(
        self, function: Function, dispatch: Dispatch[Attention], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, config = dispatch.operation, dispatch.config
        heads, queries, few = (
            Heads(dispatch, target, given),
            operation.size("queries"),
            config["few"],
        )
        if highest(queries) <= few:
            heads.one_query_at_a_time()
        elif lowest(queries) > few:
            heads.in_tiles()
        else:
            heads.code.branch(queries, few + 1, heads.one_query_at_a_time, heads.in_tiles)
        tile = config["mr"], config["nr"], config["kr"]
        return [heads.kernel.call(function, operation.outputs[0].shape, tile)]


def _cycles(operation: Attention, target: Target, config: Config) -> float:
    mr, nr, kc, lanes = config["mr"], config["nr"], config["kc"], target.vector_bytes // 4

    def products(width: int, depth: int) -> float:
        widths = [nr] * (width // nr) + [width % nr] * bool(width % nr)
        vectors = [ceil_div(each, lanes) for each in widths]
        # Loads of 512 bits get in the way long before they are the limit.
        steps = (
            max(mr * v / 2, (mr + v) * 0.6, 4.4) + 0.2 * (mr + v) * (lanes > 8) for v in vectors
        )
        return depth * sum(steps) + sum(mr * v + 15 for v in vectors)

    keys = round_up(operation.keys, nr)
    blocks = ceil_div(keys, kc)
    tile = products(keys, operation.depth) + blocks * products(
        operation.value_depth, ceil_div(keys, blocks)
    )
    tile += mr * (keys / lanes * _SCORE_CYCLES + blocks * _ROW_CYCLES)
    held = 4 * kc * (operation.depth + operation.value_depth)
    crowding = 1 + 0.02 * (held > target.cache_bytes[0]) + 0.3 * (held / target.cache_bytes[1]) ** 2
    return ceil_div(operation.queries, mr) * tile * crowding * (1 + 0.001 * abs(config["kr"] - 8))
