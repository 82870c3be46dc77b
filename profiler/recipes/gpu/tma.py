"""The `tma` recipe, for Hopper: one warp asks for tiles, and warpgroups multiply them.

The producer warp and the consumers meet only at mbarriers, so the next tile of the result is being
loaded while the last one is stored. The workgroups of a cluster take tiles that lie one below the
other, and each loads a share of their common rhs for all.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

from ...backends.cuda.architectures import ARCHITECTURES, WARP, Architecture
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.bulk_copies import ROW_ALIGNMENT
from ...emitters.loops import Loops
from ...operations.product import Product
from ...runtime.cuda import TENSOR_MAPS
from ..base import SLICES, Knob
from ..config import Config
from .kernel import CudaKernel
from .staging import PANEL_BYTES, sides_of
from .tensor_cores import GRID, GROUP, TensorCoreRecipe
from .tiling import WORKGROUP_KNOBS, covering
from .tma_kernel import SharedLayout, TmaKernel, cluster_size, consumer_warps
from .warpgroups import SWIZZLE_BYTES, WARPGROUP_ROWS

_HOPPER = ARCHITECTURES["sm_90"]
_MOST_STAGES = 16
_TILE_ROWS = (64, 128, 192, 256)
_TILE_COLUMNS = range(16, 257, 16)
_SPARE_REGISTERS = 32


class Tma(TensorCoreRecipe):
    name = "tma"
    help = "explicit code: a producer warp's bulk copies feed Hopper's warpgroups"
    knobs = (
        *WORKGROUP_KNOBS,
        Knob(
            "stages",
            "{} tiles of each operand fit in shared memory",
            is_required=True,
            highest=_MOST_STAGES,
        ),
        replace(GRID, is_required=True, highest=4096),
        Knob("cluster", "{} workgroups share each tile of rhs", highest=2),
        GROUP,
        SLICES,
    )
    hardware_classes = ("tensorcore", "wgmma")

    def supports(self, operation: Product, target: Target) -> bool:
        if TENSOR_MAPS not in target.features or not super().supports(operation, target):
            return False
        matmul = operation.as_matmul()
        if matmul.input_type not in ("f16", "bf16", "i8"):
            return False
        # wgmma transposes only 16-bit elements.
        if matmul.input_type == "i8" and matmul.layout != "tn":
            return False
        return all(side.copy_bytes == ROW_ALIGNMENT for side in sides_of(matmul, Config(self.name)))

    def threads(self, config: Config) -> int:
        return consumer_warps(config) * WARP + WARP

    def configs(self, operation: Product) -> Iterable[Config]:
        rows = covering(operation.m, _TILE_ROWS)
        narrowest = 32 if operation.rhs_transposed else 64
        columns = covering(operation.n, [each for each in _TILE_COLUMNS if each >= narrowest])
        depths = covering(
            operation.k, [n * PANEL_BYTES // BYTES[operation.input_type] for n in (1, 2)]
        )
        for wm, wn, kr, resident, cluster in product(rows, columns, depths, (1, 2), (0, 2)):
            config = Config.of(self.name, wm=wm, wn=wn, kr=kr, cluster=cluster)
            fitting = [
                stages
                for stages in range(3, _MOST_STAGES + 1)
                if self.resident(operation, config.but(stages=stages), _HOPPER) >= resident
            ]
            if fitting and (not cluster or operation.m > wm):
                yield config.but(stages=fitting[-1], grid=resident * _HOPPER.typical_sms)

    def problem_of_tiles(self, operation: Product, config: Config) -> str:
        if config["wm"] not in _TILE_ROWS or config["wn"] not in _TILE_COLUMNS:
            return "wm must be a multiple of 64 and wn of 16, and both at most 256"
        if config["kr"] * BYTES[operation.input_type] not in (PANEL_BYTES, 2 * PANEL_BYTES):
            return "kr must be 128 or 256 bytes"
        if config["grid"] % cluster_size(config):
            return "the grid must be a whole number of clusters"
        if not _HOPPER.resident_workgroups(
            self.threads(config), 0, self.registers(operation, config)
        ):
            return "its accumulators do not fit in an SM's registers"
        return "it needs at least 2 stages" if config["stages"] < 2 else ""

    def shared_bytes(self, operation: Product, config: Config) -> int:
        return SharedLayout(operation, config).size + SWIZZLE_BYTES

    def registers(self, operation: Product, config: Config) -> int:
        return config["wn"] // 2 + _SPARE_REGISTERS

    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        depth = config["kr"] * BYTES[operation.input_type]
        read = config["wm"] // WARPGROUP_ROWS * (WARPGROUP_ROWS + config["wn"]) * depth
        # wgmma has twice the rates of mma.sync, which takes two bytes of K in each multiply-add.
        multiplying = config["wm"] * config["wn"] * depth / (4 * architecture.mma_rate)
        return multiplying, read / 2

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        writer = TmaKernel(kernel, config)
        writer.write()
        return writer.workgroups
