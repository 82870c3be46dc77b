"""The `wgmma` recipe, for Hopper: each warpgroup multiplies 64 rows straight from shared memory.

One tile's instructions run while the next tiles are copied. With a persistent grid, the first
copies for a workgroup's next tile of the result overlap the epilogue of its last.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

from ...backends.cuda.architectures import ARCHITECTURES, HOPPER_ONLY, Architecture
from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.loops import Loops, Values
from ...emitters.ptx import WORD, Ptx, registers
from ...operations.product import Product
from ..base import Knob
from ..config import Config
from .kernel import CudaKernel
from .staging import STEP_BYTES, Side, sides_of
from .tensor_cores import TENSOR_CORE_KNOBS, TensorCoreRecipe, Tiling, Work, staging_bytes
from .tiling import covering

_DEPTH, _GROUP_ROWS, _GROUP_THREADS = 64, 64, 128
_SWIZZLE_BYTES = 1024
# A descriptor's fields: the 128-byte swizzle, the bytes from eight rows to the next eight, and
# those from one panel to the next. Addresses and distances count 16 bytes.
_LAYOUT = 1 << 62 | _SWIZZLE_BYTES // 16 << 32
_ALONG_K, _ACROSS_K = _LAYOUT | 1 << 16, _LAYOUT | _DEPTH * 128 // 16 << 16


class Wgmma(TensorCoreRecipe):
    name = "wgmma"
    help = "explicit code: cp.async stages that Hopper's warpgroups multiply from shared memory"
    knobs = (*TENSOR_CORE_KNOBS, Knob("grid", "at most {} workgroups take the tiles in turn"))
    hardware_classes = ("tensorcore", "wgmma")

    def supports(self, operation: Product, target: Target) -> bool:
        is_half = operation.input_type in ("f16", "bf16")
        return HOPPER_ONLY in target.features and is_half and super().supports(operation, target)

    def threads(self, config: Config) -> int:
        return config["wm"] // _GROUP_ROWS * _GROUP_THREADS

    def configs(self, operation: Product) -> Iterable[Config]:
        sms = ARCHITECTURES["sm_90"].typical_sms
        rows, columns = covering(operation.m, (64, 128, 256)), covering(operation.n, (64, 128, 256))
        for wm, wn, stages in product(rows, columns, (4, 3, 5, 6)):
            config = Config.of(self.name, wm=wm, wn=wn, kr=_DEPTH, stages=stages)
            resident = ARCHITECTURES["sm_90"].resident_workgroups(
                self.threads(config),
                self.shared_bytes(operation, config),
                self.registers(operation, config),
            )
            if (
                resident
                and operation.batch * ceil_div(operation.m, wm) * ceil_div(operation.n, wn)
                > resident * sms
            ):
                yield config.but(grid=resident * sms)
            if resident:
                yield config

    def problem_of_tiles(self, operation: Product, config: Config) -> str:
        if not {config["wm"], config["wn"]} <= {64, 128, 256} or config["kr"] != _DEPTH:
            return f"wm and wn must be 64, 128 or 256, and kr {_DEPTH}"
        if config["wm"] * config["wn"] > 128 * 256:
            return "its sums do not fit in an SM's registers"
        return "it needs at least 3 stages" if config["stages"] < 3 else ""

    def shared_bytes(self, operation: Product, config: Config) -> int:
        stage = sum(side.tile_bytes for side in sides_of(operation, config))
        return config["stages"] * stage + staging_bytes(self.threads(config)) + _SWIZZLE_BYTES

    def registers(self, operation: Product, config: Config) -> int:
        copies = sum(side.tile_bytes / side.copy_bytes for side in sides_of(operation, config))
        return int(config["wn"] // 2 + 48 + 3 * copies / self.threads(config))

    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        """It is about half as fast again as mma.sync, and one of its stages is never ahead."""
        read = config["wm"] // _GROUP_ROWS * (_GROUP_ROWS + config["wn"]) * _DEPTH * 2
        multiplying = config["wm"] * config["wn"] * _DEPTH / (1.5 * architecture.mma_rate)
        return multiplying * (1.15 if config["stages"] == 3 else 1), read / 1.5

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        code, stages, wn = kernel.code, config["stages"], config["wn"]
        tiling, ahead = Tiling(kernel, config, self.threads(config)), stages - 2
        shared = code.shared(
            self.shared_bytes(kernel.operation, config) - _SWIZZLE_BYTES, _SWIZZLE_BYTES
        )
        group, count = code.divide(code.thread, _GROUP_THREADS), tiling.count(code)

        def stage(tile: Index) -> Index:
            return shared + code.remainder(tile, stages) * tiling.stage_bytes

        def start(number: Index) -> None:
            with code.loop("stage", 0, ahead) as tile:
                tiling.copy(tiling.work(number), tile, stage(tile))
                code.commit_copies()

        def one_tile(work: Work, tile: Index, sums: Values) -> Values:
            code.wait_for_copies(ahead - 1)
            code.asm("fence.proxy.async.shared::cta;")
            code.barrier()  # Past it, every warpgroup is done with the tile before the last.
            # The sums pass through the fence, so that nothing writes them after it.
            sums = code.asm("wgmma.fence.sync.aligned;", len(sums), sums, tied=len(sums))
            tiles = (
                stage(tile) + group * (_GROUP_ROWS * _DEPTH * 2),
                stage(tile) + tiling.lhs.side.tile_bytes,
            )
            for step in range(_DEPTH // 16):
                sums = _multiply(code, (tiling.lhs.side, tiling.rhs.side), tiles, step, sums)
            code.asm("wgmma.commit_group.sync.aligned;")
            tiling.copy(work, tile + ahead, stage(tile + ahead))
            code.commit_copies()
            code.asm("wgmma.wait_group.sync.aligned 1;")
            return sums

        def one_result(number: Index) -> None:
            work, zeros = tiling.work(number), [code.index(0)] * (wn // 2)
            sums = code.carry("tile", (0, tiling.steps, 1), zeros, WORD, partial(one_tile, work))
            # The sums pass through the wait, so that nothing reads them before it.
            sums = code.asm("wgmma.wait_group.sync.aligned 0;", len(sums), sums, tied=len(sums))
            code.wait_for_copies(0)
            if config["grid"]:
                code.barrier()
                with code.when(number + config["grid"], count):
                    start(number + config["grid"])
            tiling.store(work, (code.warp * 16, 0), sums, shared + stages * tiling.stage_bytes)

        start(code.block)
        if not config["grid"]:
            one_result(code.block)
            return tiling.count
        with code.loop("turn", code.block, count, config["grid"]) as number:
            one_result(number)
        return lambda counting: counting.minimum(tiling.count(counting), config["grid"])


def _multiply(
    code: Ptx, sides: tuple[Side, Side], tiles: tuple[Index, Index], step: int, sums: Values
) -> Values:
    descriptors = []
    for side, tile in zip(sides, tiles, strict=True):
        at = code.divide(tile, 16) + step * (STEP_BYTES if side.is_along_k else 16 * 128) // 16
        address = code.value("wide", f"arith.extui {code.index(at)} : i32 to i64")
        layout = code.constant("layout", f"{_ALONG_K if side.is_along_k else _ACROSS_K} : i64")
        descriptors.append(code.value("descriptor", f"arith.ori {address}, {layout} : i64"))
    count, element = len(sums), sides[0].element
    transposes = ", ".join(str(int(not side.is_along_k)) for side in sides)
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{element}.{element} "
        f"{registers(0, count)}, ${2 * count}, ${2 * count + 1}, 1, 1, 1, {transposes};"
    )
    return code.asm(text, count, sums, descriptors, tied=count)
