"""The `tiled` and `packed` recipes, which steer IREE's own tiling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from ...core.arithmetic import ceil_div, even_block, round_up
from ...core.target import Target
from ...emitters import linalg
from ...emitters.attributes import MMT4D_PIPELINE, PEELED_PIPELINE, cpu_info, split_reduction
from ...emitters.builder import Function, Tensor
from ...emitters.spec import SpecRule
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Config, Dispatch
from ..products import LinalgRecipe, spec_rule_for
from .gemm.base import KR, MR, NR, CpuProductRecipe
from .gemm.cost_model import CostModel

_TILE_KNOBS = (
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

    def candidate(self, model: CostModel, config: Config, cycles: float) -> Candidate:
        operation = model.operation
        workgroups = ceil_div(operation.m, self.mc) * ceil_div(operation.n, self.nc)
        vectors = operation.batch * operation.m * operation.n / model.lanes
        writing = model.costs.result if operation.outputs[0].bytes > model.l2 // 2 else 0
        # IREE may give an epilogue, or the crop of padded panels, a pass of its own.
        cycles += vectors * (3 + 2 * writing if operation.tail else writing)
        cycles *= 1.15 if operation.constant_weights else 1
        cost = model.with_memory(cycles, operation.batch * workgroups, config.slices)
        return Candidate(config, cost)


def _tilings(model: CostModel, slices: int) -> Iterator[Tiling]:
    operation, word = model.operation, model.micro.word_bytes
    m, n, depth = operation.m, operation.n, ceil_div(operation.k, slices)
    if ceil_div(operation.k, depth) != slices:  # IREE takes a slice's length, not their number.
        return
    # IREE's vectorizer makes scalar code of widths that are not powers of two.
    for mr, nr in [tile for tile in model.register_tiles(6) if tile[1].bit_count() == 1][:1]:
        a_thread = ceil_div(m, model.target.threads)
        heights = {even_block(m, a_thread, mr), even_block(m, 16 * mr, mr)}
        widths = {even_block(n, max(nr, model.l2 // part // (depth * word)), nr) for part in (2, 8)}
        for mc, nc in product(sorted(heights), sorted(widths)):
            cycles = model.fma_cycles(mr, nr) * (1.8 if model.widens else model.costs.iree_tiling)
            cycles += operation.batch * m * operation.k / model.lanes * ceil_div(n, nc)
            yield Tiling(mr, nr, mc, nc, cycles)


def _unrollings(model: CostModel, slices: int) -> list[int]:
    return sorted({1, min(4, ceil_div(model.operation.k, slices))})


class Tiled(TilingRecipe):
    name = "tiled"
    help = "the op as it is written, with tile sizes attached"
    knobs = (*_TILE_KNOBS, KR)

    def matmul_space(self, model: CostModel, slices: int) -> Iterable[Candidate]:
        operation = model.operation
        m, n, depth = operation.m, operation.n, ceil_div(operation.k, slices)
        is_in_l2 = depth * n * model.micro.word_bytes <= model.l2
        is_in_l2 &= not operation.rhs_transposed
        for tiling, kr in product(_tilings(model, slices), _unrollings(model, slices)):
            sizes = {"nr": min(tiling.nr, n), "mc": min(tiling.mc, m), "nc": min(tiling.nc, n)}
            config = Config.of(self.name, mr=tiling.mr, kr=kr, **sizes).split(slices)
            cycles = tiling.cycles * (1.1 if is_in_l2 else 1.8)
            # IREE is slow where a row of the tile ends in a part of a vector.
            is_ragged = sizes["nr"] > model.lanes and sizes["nr"] % model.lanes
            yield tiling.candidate(model, config, cycles * (3 if is_ragged else 1))

    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor:
        operation, config = dispatch.operation, dispatch.config
        info = _tiles(function, config, operation.result_dims + "k")
        split = split_reduction(function, operation.k, config.slices)
        return operation.named_op(function, lhs, rhs, [info, *split])

    def spec_rule(self, dispatch: Dispatch[Product]) -> SpecRule | None:
        return spec_rule_for(dispatch, partial(_tiles, Function(""), dispatch.config))


def _tiles(function: Function, config: Config, loops: str) -> str:
    return cpu_info(
        function,
        loops,
        PEELED_PIPELINE,
        distribution={"b": 1, "m": config["mc"], "n": config["nc"]},
        vector_common_parallel={"b": 1, "m": config["mr"], "n": config["nr"]},
        vector_reduction={"k": config["kr"]},
    )


class Packed(TilingRecipe):
    name = "packed"
    help = "operands are copied into panels as wide as the register tile, then tiled"
    knobs = (
        *_TILE_KNOBS,
        replace(KR, is_required=False),
        Knob("pack", words={"rhs": "only rhs is packed", "both": "both are packed, for mmt4d"}),
    )

    def matmul_space(self, model: CostModel, slices: int) -> Iterable[Candidate]:
        operation = model.operation
        batch, m, n, k = operation.batch, operation.m, operation.n, operation.k
        for tiling in _tilings(model, slices):
            config = Config.of(self.name, mr=tiling.mr, nr=tiling.nr, mc=tiling.mc, nc=tiling.nc)
            cycles = tiling.cycles
            if not operation.constant_weights:
                vectors = batch * k * round_up(n, tiling.nr) / model.lanes
                cycles += (2 + model.costs.rhs) * vectors
            # IREE rebuilds a generic op that has a loop of one step, and loses its config.
            if 1 not in (*operation.result_shape[:-1], ceil_div(n, tiling.nr), k):
                for kr in _unrollings(model, slices):
                    only_rhs = config.but(mc=min(tiling.mc, m), kr=kr, pack="rhs").split(slices)
                    yield tiling.candidate(model, only_rhs, cycles)
            if slices == 1 and min(m, n) > 1:
                copying = batch * m * (k + n / 2)
                yield tiling.candidate(model, config.but(pack="both"), cycles + copying)

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        is_split_mmt4d = dispatch.config.word("pack") == "both" and dispatch.config.slices > 1
        return "it cannot split K with both operands packed" if is_split_mmt4d else ""

    def flags(self, config: Config, target: Target) -> list[str]:
        flags = super().flags(config, target)
        if config.word("pack") == "both":
            # Or mmt4d goes to a library routine, which is scalar for tiles that it doesn't know.
            flags.append("--iree-llvmcpu-enable-ukernels=none")
        return flags

    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor:
        form = _pack_both if dispatch.config.word("pack") == "both" else _pack_rhs
        return form(function, dispatch, lhs, rhs)


def _pack_rhs(function: Function, dispatch: Dispatch[Matmul], lhs: Tensor, rhs: Tensor) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    lhs_dims, rhs_dims, _ = operation.operand_dims
    b, nr = "b" if operation.batched else "", config["nr"]
    panels = linalg.pack(function.weights, rhs, rhs_dims, b + "nk", {"n": nr})
    shape = (*operation.result_shape[:-1], ceil_div(operation.n, nr), nr)
    loops = b + "pmlk"  # panel, row, lane, depth
    info = cpu_info(
        function,
        loops,
        PEELED_PIPELINE,
        distribution={"b": 1, "p": ceil_div(config["nc"], nr), "m": config["mc"]},
        vector_common_parallel={"b": 1, "p": 1, "m": config["mr"], "l": nr},
        vector_reduction={"k": config["kr"]},
    )
    product = linalg.contraction(
        function,
        loops,
        (lhs_dims, b + "pkl", b + "mpl"),
        (lhs, panels, function.zeros(shape, operation.result_type)),
        [info, *split_reduction(function, operation.k, config.slices)],
    )
    return linalg.crop(function, linalg.merge_last_dims(function, product), operation.result_shape)


def _pack_both(function: Function, dispatch: Dispatch[Matmul], lhs: Tensor, rhs: Tensor) -> Tensor:
    operation, config = dispatch.operation, dispatch.config
    lhs_dims, rhs_dims, _ = operation.operand_dims
    b, mr, nr = "b" if operation.batched else "", config["mr"], config["nr"]
    rows = linalg.pack(function, lhs, lhs_dims, b + "mk", {"m": mr, "k": 1})
    columns = linalg.pack(function.weights, rhs, rhs_dims, b + "nk", {"n": nr, "k": 1})
    out = function.zeros((*rows.shape[:-3], columns.shape[-4], mr, nr), operation.result_type)
    info = _mmt4d_annotation(function, b, config)
    op = "linalg.batch_mmt4d" if operation.batched else "linalg.mmt4d"
    product = linalg.named(function, op, rows, columns, out, [info])
    return linalg.unpack(function, product, operation.result_shape)


def _mmt4d_annotation(function: Function, batch: str, config: Config) -> str:
    mr, nr = config["mr"], config["nr"]
    return cpu_info(
        function,
        batch + "MNKmnk",
        MMT4D_PIPELINE,
        distribution={"b": 1, "M": ceil_div(config["mc"], mr), "N": ceil_div(config["nc"], nr)},
        vector_common_parallel={"b": 1, "M": 1, "N": 1, "m": mr, "n": nr},
        vector_reduction={"K": 1, "k": 1},
    )
