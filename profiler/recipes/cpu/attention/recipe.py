"""The `flash` recipes: attention that never writes its scores out.

Tiles of queries take blocks of keys, with a running softmax. A few queries would not fill a tile,
so they have a form of their own.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from math import lcm

from ....core.arithmetic import ceil_div, even_block, round_up
from ....core.sizes import Shape, count_of, lowest
from ....core.target import Target
from ....emitters.builder import Function, Tensor
from ....emitters.epilogue import Operands
from ....operations.attention import Attention
from ....operations.cached_attention import CachedAttention
from ...base import Candidate, Knob, Recipe
from ...config import Config, Dispatch
from ..gemm.base import KR, MR, NR, problem_of_unrolling
from ..microkernels import MICRO, micro_kernel, worth_trying
from ..microkernels.base import MicroKernel
from .cached import CachedKernel
from .few import FewQueries, count_of_partials
from .kernel import KEY, VALUE, AttentionKernel, attention_sharing
from .tiles import QueryTiles
from .transposed import TransposedTiles

# Round figures, which only rank configs: the cycles of softmax for a vector of scores, and for a
# row of a block.
_SCORE_CYCLES, _ROW_CYCLES = 8, 50
# Below this many keys, a second dispatch costs more than even shares save.
_KEYS_WORTH_SPLITTING = 512
_COMMON_KNOBS = (
    KR,
    Knob("kc", "a block has {} keys", is_required=True),
    Knob("few", "up to {} queries read the keys in place, one query at a time"),
    Knob(
        "split", "workgroups share a few queries' keys, and their sums are then joined", highest=1
    ),
    Knob("gb", "{} workgroups share the key heads"),
    Knob("gm", "{} workgroups share the queries"),
    MICRO,
)


class _AttentionRecipe(Recipe[Attention]):
    backend = "cpu"
    operation_type = Attention
    takes_ranges = reads_layouts = True

    @abstractmethod
    def tile_of(self, dispatch: Dispatch[Attention]) -> int:
        """Count the queries of a tile."""

    @abstractmethod
    def emit_tiles(self, kernel: AttentionKernel) -> None: ...

    def shared(
        self, operation: Attention, target: Target, config: Config, cycles: float
    ) -> Iterator[Candidate]:
        """Add the knobs for a few queries and for threads."""
        few = 2 if lowest(operation.size("queries")) <= 2 else 0
        is_uneven = lowest(operation.size("batch")) * operation.key_heads % target.threads
        split = few and is_uneven and operation.keys >= _KEYS_WORTH_SPLITTING
        config = config.but(few=few, split=int(split or isinstance(operation, CachedAttention)))
        dispatch = Dispatch(operation, config)
        knobs, time = next(attention_sharing(dispatch, target, self.tile_of(dispatch)).options())
        yield Candidate(config.but(**knobs), cycles * time)

    def emit(
        self, function: Function, dispatch: Dispatch[Attention], target: Target, given: Operands
    ) -> list[Tensor]:
        """With `split`, a first dispatch appends to any caches, and attends to slices of the keys
        if the queries are few."""
        operation, config, few = dispatch.operation, dispatch.config, dispatch.config["few"]
        sharing = attention_sharing(dispatch, target, self.tile_of(dispatch))
        kind = CachedKernel if isinstance(operation, CachedAttention) else AttentionKernel

        def kernel_of(given: Operands, shape: Shape) -> AttentionKernel:
            micro = micro_kernel(operation.element, target, config)
            return kind(micro, dispatch, sharing, given, count_of(shape))

        caches: list[Tensor] = []
        if config["split"]:
            shape: Shape = (count_of_partials(operation, few or 1, target.vector_bytes // 4),)
            first = kernel_of(given, shape)
            first.code.up_to(first.queries, few, FewQueries(first).emit_slices, first.append_all)
            partials, *caches = first.call(function, shape)
            tensors = [*given.tensors, partials]
            tensors[KEY : VALUE + 1] = caches or tensors[KEY : VALUE + 1]
            given = given.with_tensors(*tensors)
        shape = operation.outputs[0].shape
        kernel = kernel_of(given, shape)
        form = FewQueries(kernel)
        finish = form.emit_join if config["split"] else form.emit_whole
        kernel.code.up_to(kernel.queries, few, finish, lambda: self.emit_tiles(kernel))
        return [*kernel.call(function, shape), *caches]


class Flash(_AttentionRecipe):
    name = "flash"
    help = "explicit loops over packed blocks of keys, with a running softmax"
    knobs = (
        replace(MR, help="the register tile has {} queries"),
        replace(NR, help="and {} keys, or values' columns"),
        *_COMMON_KNOBS,
    )

    def supports(self, operation: Attention, target: Target) -> bool:
        return not isinstance(operation, CachedAttention)

    def space(self, operation: Attention, target: Target, slices: int) -> Iterable[Candidate]:
        lanes, micros = target.vector_bytes // 4, _micro_kernels(operation, target)
        for micro, vectors, limit, kr in product(micros, (1, 2, 3, 4), (64, 128, 256, 512), (4, 8)):
            most = min(8, (target.vector_registers - vectors - micro.spare_registers) // vectors)
            mr, nr = even_block(operation.queries, most), vectors * lanes
            kc = even_block(operation.keys, limit, nr)
            config = Config.of(self.name, mr=mr, nr=nr, kr=kr, kc=kc, micro=micro.knob)
            yield from self.shared(operation, target, config, _cycles(operation, micro, config))

    def problem(self, dispatch: Dispatch[Attention], target: Target) -> str:
        config = dispatch.config
        if config["nr"] * 4 % target.vector_bytes or config["kc"] % config["nr"]:
            return "nr must be a whole number of this target's vectors, and kc a multiple of nr"
        return _problem_of_words(dispatch, target)

    def tile_of(self, dispatch: Dispatch[Attention]) -> int:
        return dispatch.config["mr"]

    def emit_tiles(self, kernel: AttentionKernel) -> None:
        QueryTiles(kernel).emit()


class FlashTransposed(_AttentionRecipe):
    name = "flash_transposed"
    help = "explicit loops with a query in each lane, and a running softmax"
    knobs = (
        replace(MR, help="the register tile has {} keys, or values' columns"),
        replace(NR, help="and {} queries, of any heads of a group"),
        *_COMMON_KNOBS,
    )

    def supports(self, operation: Attention, target: Target) -> bool:
        return not operation.has_mask

    def space(self, operation: Attention, target: Target, slices: int) -> Iterable[Candidate]:
        micros = _micro_kernels(operation, target)
        for micro, vectors, limit, kr in product(micros, (1, 2, 3, 4), (64, 128, 256), (4, 8)):
            most = min(8, (target.vector_registers - vectors - micro.spare_registers) // vectors)
            mr, nr = even_block(operation.value_depth, most), vectors * micro.code.lanes
            kc = even_block(operation.keys, limit, lcm(mr, micro.depth))
            config = Config.of(self.name, mr=mr, nr=nr, kr=kr, kc=kc, micro=micro.knob)
            cycles = _transposed_cycles(operation, micro, config)
            yield from self.shared(operation, target, config, cycles)

    def problem(self, dispatch: Dispatch[Attention], target: Target) -> str:
        if dispatch.config["nr"] * 4 % target.vector_bytes:
            return "nr must be a whole number of this target's vectors"
        if isinstance(dispatch.operation, CachedAttention) and not dispatch.config["split"]:
            return "it needs split, whose first dispatch appends to the caches"
        return _problem_of_words(dispatch, target)

    def tile_of(self, dispatch: Dispatch[Attention]) -> int:
        return ceil_div(dispatch.config["nr"], dispatch.operation.group)

    def emit_tiles(self, kernel: AttentionKernel) -> None:
        TransposedTiles(kernel).emit()


def _micro_kernels(operation: Attention, target: Target) -> list[MicroKernel]:
    micros = worth_trying(operation.element, target)
    return [each for each in micros if operation.depth % each.depth == 0]


def _problem_of_words(dispatch: Dispatch[Attention], target: Target) -> str:
    micro = micro_kernel(dispatch.operation.element, target, dispatch.config)
    if dispatch.operation.depth % micro.depth or dispatch.config["kc"] % micro.depth:
        return f"{micro.name} needs a depth and a kc that are multiples of {micro.depth}"
    return problem_of_unrolling(dispatch.config)


def _products(micro: MicroKernel, mr: int, nr: int, width: int, depth: int) -> float:
    """Model the cycles for `mr` rows of `width` columns, in tiles of `nr`."""
    lanes = micro.code.lanes
    vectors = [ceil_div(min(nr, width - first), lanes) for first in range(0, width, nr)]
    # Loads of 512 bits get in the way long before they are the limit.
    load, fma = 0.2 if lanes > 8 else 0, 0.5 / micro.rate
    steps = (max(mr * v * fma, (mr + v) * 0.6, 4.4) + load * (mr + v) for v in vectors)
    return depth / micro.depth * sum(steps) + sum(mr * v + 15 for v in vectors)


def _cycles(operation: Attention, micro: MicroKernel, config: Config) -> float:
    mr, nr, kc, lanes = config["mr"], config["nr"], config["kc"], micro.code.lanes
    keys = round_up(operation.keys, nr)
    blocks = ceil_div(keys, kc)
    tile = _products(micro, mr, nr, keys, operation.depth)
    tile += blocks * _products(micro, mr, nr, operation.value_depth, ceil_div(keys, blocks))
    tile += mr * (keys / lanes * _SCORE_CYCLES + blocks * _ROW_CYCLES)
    resident = 4 * kc * (operation.depth + operation.value_depth)
    l1, l2, _ = micro.target.cache_bytes
    pressure = (1.02 if resident > l1 else 1) + 0.3 * (resident / l2) ** 2
    return ceil_div(operation.queries, mr) * tile * pressure * (1 + 0.001 * abs(config["kr"] - 8))


def _transposed_cycles(operation: Attention, micro: MicroKernel, config: Config) -> float:
    """Model one head of a group, as `_cycles` does."""
    mr, nr, kc, keys = config["mr"], config["nr"], config["kc"], operation.keys
    rows, depths = operation.queries * operation.group, operation.depth + operation.value_depth
    vectors, blocks = ceil_div(rows, micro.code.lanes), ceil_div(keys, kc)
    cycles = ceil_div(keys, mr) * _products(micro, mr, nr, rows, operation.depth)
    values = _products(micro, mr, nr, rows, ceil_div(keys, blocks))
    cycles += blocks * ceil_div(operation.value_depth, mr) * values
    cycles += vectors * (keys * _SCORE_CYCLES + 4 * depths)
    cycles += vectors * kc if operation.is_causal else 0  # The last block is masked.
    pressure = 1.005 if 4 * nr * (kc + operation.depth) > micro.target.cache_bytes[0] else 1
    return cycles / operation.group * pressure * (1 + 0.001 * abs(config["kr"] - 4))
