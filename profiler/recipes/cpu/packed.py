"""The `packed` recipe: panels as wide as the register tile, so the inner loop reads in order."""

from collections.abc import Iterable
from dataclasses import replace

from ...core.arithmetic import ceil_div, round_up
from ...core.target import Target
from ...emitters import linalg
from ...emitters.attributes import MMT4D_PIPELINE, PEELED_PIPELINE, cpu_info, split_reduction
from ...emitters.builder import Function, Tensor
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import Candidate, Knob
from ..config import Config, Dispatch
from .gemm.base import KR
from .gemm.machine import Machine
from .gemm.tiling import TILE_KNOBS, TilingRecipe, tilings, unrollings


class Packed(TilingRecipe):
    name = "packed"
    help = "operands are copied into panels as wide as the register tile, then tiled"
    knobs = (
        *TILE_KNOBS,
        replace(KR, is_required=False),
        Knob("pack", words={"rhs": "only rhs is packed", "both": "both are packed, for mmt4d"}),
    )

    def matmul_space(self, machine: Machine, slices: int) -> Iterable[Candidate]:
        operation = machine.operation
        batch, m, n, k = operation.batch, operation.m, operation.n, operation.k
        for tiling in tilings(machine, slices):
            config = Config.of(self.name, mr=tiling.mr, nr=tiling.nr, mc=tiling.mc, nc=tiling.nc)
            cycles = tiling.cycles
            if not operation.constant_weights:
                vectors = batch * k * round_up(n, tiling.nr) / machine.lanes
                cycles += (2 + machine.costs.far_rhs[0]) * vectors
            # IREE rebuilds a generic op that has a loop of one step, and loses its config.
            if 1 not in (*operation.result_shape[:-1], ceil_div(n, tiling.nr), k):
                for kr in unrollings(machine, slices):
                    only_rhs = config.but(mc=min(tiling.mc, m), kr=kr, pack="rhs").split(slices)
                    yield tiling.candidate(machine, only_rhs, cycles)
            if slices == 1 and min(m, n) > 1:
                copying = batch * m * (k + n / 2)
                yield tiling.candidate(machine, config.but(pack="both"), cycles + copying)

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
    b, nr = "b" * operation.batched, config["nr"]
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
    b, mr, nr = "b" * operation.batched, config["mr"], config["nr"]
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
