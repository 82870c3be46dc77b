"""The `wgmma` recipe, for Hopper: each warpgroup multiplies 64 rows straight from shared memory.

One tile's instructions run while the next tiles are copied. With a persistent grid, the first
copies for a workgroup's next tile of the result overlap the epilogue of its last.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

from ...backends.cuda.architectures import ARCHITECTURES, Architecture
from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.loops import Loops, Values
from ...emitters.ptx import WORD
from ...operations.product import Product
from ...runtime.cuda import HOPPER_ONLY
from ..config import Config
from .kernel import CudaKernel
from .staging import TileStager, sides_of
from .stores import WARP_ROWS, StagedStore, staging_bytes
from .tensor_cores import GRID, TENSOR_CORE_KNOBS, TensorCoreRecipe
from .tile_order import TileOrder, Work
from .tiling import covering
from .warpgroups import (
    SWIZZLE_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    multiply_tiles,
    wait_for_accumulators,
    wait_for_previous_stage,
)

_DEPTH = 64


class Wgmma(TensorCoreRecipe):
    name = "wgmma"
    help = "explicit code: cp.async stages that Hopper's warpgroups multiply from shared memory"
    knobs = (*TENSOR_CORE_KNOBS, GRID)
    hardware_classes = ("tensorcore", "wgmma")

    def supports(self, operation: Product, target: Target) -> bool:
        is_half = operation.input_type in ("f16", "bf16")
        return HOPPER_ONLY in target.features and is_half and super().supports(operation, target)

    def threads(self, config: Config) -> int:
        return config["wm"] // WARPGROUP_ROWS * WARPGROUP_THREADS

    def configs(self, operation: Product) -> Iterable[Config]:
        sms = ARCHITECTURES["sm_90"].typical_sms
        rows, columns = covering(operation.m, (64, 128, 256)), covering(operation.n, (64, 128, 256))
        for wm, wn, stages in product(rows, columns, (4, 3, 5, 6)):
            config = Config.of(self.name, wm=wm, wn=wn, kr=_DEPTH, stages=stages)
            resident = self.resident(operation, config, ARCHITECTURES["sm_90"])
            tiles = operation.batch * ceil_div(operation.m, wm) * ceil_div(operation.n, wn)
            if 0 < resident * sms < tiles:
                yield config.but(grid=resident * sms)
            if resident:
                yield config

    def problem_of_tiles(self, operation: Product, config: Config) -> str:
        if not {config["wm"], config["wn"]} <= {64, 128, 256} or config["kr"] != _DEPTH:
            return f"wm and wn must be 64, 128 or 256, and kr {_DEPTH}"
        if config["wm"] * config["wn"] > 128 * 256:
            return "its accumulators do not fit in an SM's registers"
        return "it needs at least 3 stages" if config["stages"] < 3 else ""

    def shared_bytes(self, operation: Product, config: Config) -> int:
        stage = sum(side.tile_bytes for side in sides_of(operation, config))
        return config["stages"] * stage + staging_bytes(self.threads(config)) + SWIZZLE_BYTES

    def registers(self, operation: Product, config: Config) -> int:
        copies = sum(side.tile_bytes / side.copy_bytes for side in sides_of(operation, config))
        return int(config["wn"] // 2 + 48 + 3 * copies / self.threads(config))

    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        """It is about half as fast again as mma.sync, and one of its stages is never ahead."""
        read = config["wm"] // WARPGROUP_ROWS * (WARPGROUP_ROWS + config["wn"]) * _DEPTH * 2
        multiplying = config["wm"] * config["wn"] * _DEPTH / (1.5 * architecture.mma_rate)
        return multiplying * (1.15 if config["stages"] == 3 else 1), read / 1.5

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        code, stages, grid = kernel.code, config["stages"], config["grid"]
        order, stager = TileOrder(kernel, config), TileStager(kernel, config, self.threads(config))
        ahead = stages - 2
        size = self.shared_bytes(kernel.operation, config) - SWIZZLE_BYTES
        shared = code.shared(size, SWIZZLE_BYTES)
        store = StagedStore(kernel, stager.sides, shared + stages * stager.stage_bytes)
        warpgroup, count = code.divide(code.thread, WARPGROUP_THREADS), order.count(code)

        def stage(step: Index) -> Index:
            return shared + code.remainder(step, stages) * stager.stage_bytes

        def start(number: Index) -> None:
            with code.loop("stage", 0, ahead) as step:
                stager.copy(order.work(number), step, stage(step))
                code.commit_copies()

        def one_step(work: Work, step: Index, accumulators: Values) -> Values:
            code.wait_for_copies(ahead - 1)
            code.asm("fence.proxy.async.shared::cta;")
            code.barrier()  # Past it, every warpgroup is done with the stage before the last.
            accumulators = multiply_tiles(code, stager.sides, stage(step), warpgroup, accumulators)
            stager.copy(work, step + ahead, stage(step + ahead))
            code.commit_copies()
            wait_for_previous_stage(code)
            return accumulators

        def one_tile(number: Index) -> None:
            work, zeros = order.work(number), [code.index(0)] * (config["wn"] // 2)
            pending = code.carry("step", (0, order.steps, 1), zeros, WORD, partial(one_step, work))
            accumulators = wait_for_accumulators(code, pending)
            code.wait_for_copies(0)
            if grid:
                code.barrier()
                with code.when(number + grid, count):
                    start(number + grid)
            store.store(work, (code.warp * WARP_ROWS, 0), accumulators)

        start(code.block)
        if not grid:
            one_tile(code.block)
            return order.count
        with code.loop("turn", code.block, count, grid) as number:
            one_tile(number)
        return lambda counting: counting.minimum(order.count(counting), grid)
