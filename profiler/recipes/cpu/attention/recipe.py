"""The `flash` recipe: attention that never writes its scores out.

Tiles of queries take packed blocks of keys, with a running softmax. A few queries do not repay the
packing, so each of them reads the keys where they lie instead.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from ....core.arithmetic import ceil_div, even_block, round_up
from ....core.sizes import lowest
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands
from ....operations.attention import Attention
from ...base import Candidate, Knob, Recipe
from ...config import Config, Dispatch
from ..gemm.base import KR, MR, NR, problem_of_unrolling
from ..microkernels import MICRO, micro_kernel, worth_trying
from ..microkernels.base import MicroKernel
from .kernel import AttentionKernel, attention_sharing
from .tiles import QueryTiles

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
        MICRO,
    )
    takes_ranges = reads_layouts = True

    def space(self, operation: Attention, target: Target, slices: int) -> Iterable[Candidate]:
        lanes, few = target.vector_bytes // 4, 2 if lowest(operation.size("queries")) <= 2 else 0
        micros = worth_trying(operation.element, target)
        micros = [each for each in micros if operation.depth % each.depth == 0]
        for micro, vectors, limit, kr in product(micros, (1, 2, 3, 4), (64, 128, 256, 512), (4, 8)):
            most = min(8, (target.vector_registers - vectors - micro.spare_registers) // vectors)
            mr, nr = even_block(operation.queries, most), vectors * lanes
            kc = even_block(operation.keys, limit, nr)
            config = Config.of(self.name, mr=mr, nr=nr, kr=kr, kc=kc, few=few, micro=micro.knob)
            knobs, time = next(attention_sharing(Dispatch(operation, config), target).options())
            yield Candidate(config.but(**knobs), _cycles(operation, micro, config) * time)

    def problem(self, dispatch: Dispatch[Attention], target: Target) -> str:
        config = dispatch.config
        if config["nr"] * 4 % target.vector_bytes or config["kc"] % config["nr"]:
            return "nr must be a whole number of this target's vectors, and kc a multiple of nr"
        micro = micro_kernel(dispatch.operation.element, target, config)
        if dispatch.operation.depth % micro.depth:
            return f"{micro.name} needs a depth that is a multiple of {micro.depth}"
        return problem_of_unrolling(config)

    def emit(
        self, function: Function, dispatch: Dispatch[Attention], target: Target, given: Operands
    ) -> list[Tensor]:
        micro = micro_kernel(dispatch.operation.element, target, dispatch.config)
        kernel = AttentionKernel(micro, dispatch, given)
        few, many = kernel.one_query_at_a_time, lambda: QueryTiles(kernel).emit()
        kernel.code.up_to(kernel.queries, dispatch.config["few"], few, many)
        return kernel.call(function, dispatch.operation.outputs[0].shape)


def _cycles(operation: Attention, micro: MicroKernel, config: Config) -> float:
    mr, nr, kc, lanes = config["mr"], config["nr"], config["kc"], micro.code.lanes

    def products(width: int, depth: int) -> float:
        vectors = [ceil_div(min(nr, width - first), lanes) for first in range(0, width, nr)]
        # Loads of 512 bits get in the way long before they are the limit.
        load, fma = 0.2 if lanes > 8 else 0, 0.5 / micro.rate
        steps = (max(mr * v * fma, (mr + v) * 0.6, 4.4) + load * (mr + v) for v in vectors)
        return depth / micro.depth * sum(steps) + sum(mr * v + 15 for v in vectors)

    keys = round_up(operation.keys, nr)
    blocks = ceil_div(keys, kc)
    tile = products(keys, operation.depth)
    tile += blocks * products(operation.value_depth, ceil_div(keys, blocks))
    tile += mr * (keys / lanes * _SCORE_CYCLES + blocks * _ROW_CYCLES)
    resident = 4 * kc * (operation.depth + operation.value_depth)
    l1, l2, _ = micro.target.cache_bytes
    pressure = (1.02 if resident > l1 else 1) + 0.3 * (resident / l2) ** 2
    return ceil_div(operation.queries, mr) * tile * pressure * (1 + 0.001 * abs(config["kr"] - 8))
