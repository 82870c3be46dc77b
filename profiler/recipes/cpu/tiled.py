"""The `tiled` recipe: the op as the user wrote it, with tile sizes attached."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters.attributes import PEELED_PIPELINE, cpu_info, split_reduction
from ...emitters.builder import Function, Tensor
from ...emitters.spec import SpecRule
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import Candidate
from ..config import Config, Dispatch
from ..products import spec_rule_for
from .gemm.base import KR
from .gemm.machine import Machine
from .gemm.tiling import TILE_KNOBS, TilingRecipe, tilings, unrollings


class Tiled(TilingRecipe):
    name = "tiled"
    help = "the op as it is written, with tile sizes attached"
    knobs = (*TILE_KNOBS, KR)

    def matmul_space(self, machine: Machine, slices: int) -> Iterable[Candidate]:
        operation = machine.operation
        m, n, depth = operation.m, operation.n, ceil_div(operation.k, slices)
        is_near = depth * n * machine.micro.word_bytes <= machine.l2
        is_near &= not operation.rhs_transposed
        for tiling, kr in product(tilings(machine, slices), unrollings(machine, slices)):
            sizes = {"nr": min(tiling.nr, n), "mc": min(tiling.mc, m), "nc": min(tiling.nc, n)}
            config = Config.of(self.name, mr=tiling.mr, kr=kr, **sizes).split(slices)
            yield tiling.candidate(machine, config, tiling.cycles * (1.1 if is_near else 1.8))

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
