"""The `pipelined` recipe: `cp.async` stages, `ldmatrix` and `mma.sync`.

While a warp multiplies one step of K, it reads the next step's fragments, and the copies of
the following tiles are on their way. There is one barrier for each tile.
"""

from collections.abc import Callable, Iterable
from itertools import chain, product

from ...backends.cuda.architectures import WARP, Architecture
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.loops import Loops, Values
from ...emitters.ptx import TENSOR_CORE_TYPES, WORD, Ptx
from ...operations.product import Product
from ..base import Knob
from ..config import Config
from .kernel import CudaKernel
from .staging import STEP_BYTES, TileStager, problem_of_copies, sides_of
from .stores import StagedStore, staging_bytes
from .tensor_cores import TENSOR_CORE_KNOBS, TensorCoreRecipe
from .tile_order import TileOrder
from .tiling import covering

_WARP_TILES = ((64, 64), (64, 32), (32, 64), (32, 32), (16, 32), (16, 16))


class Pipelined(TensorCoreRecipe):
    name = "pipelined"
    help = "explicit code: cp.async stages in swizzled shared memory, ldmatrix and mma.sync"
    knobs = (
        *TENSOR_CORE_KNOBS,
        Knob("sm", "a warp computes {} rows", is_required=True, highest=128),
        Knob("sn", "a warp computes {} columns", is_required=True, highest=128),
    )
    hardware_classes = ("tensorcore", "mmasync")

    def supports(self, operation: Product, target: Target) -> bool:
        return operation.input_type in TENSOR_CORE_TYPES and super().supports(operation, target)

    def threads(self, config: Config) -> int:
        return (config["wm"] // config["sm"]) * (config["wn"] // config["sn"]) * WARP

    def configs(self, operation: Product) -> Iterable[Config]:
        rows = covering(
            operation.m, (64, 128, 256) if operation.lhs_transposed else (16, 32, 64, 128, 256)
        )
        columns, size = covering(operation.n, (64, 128, 256)), BYTES[operation.input_type]
        depths = covering(operation.k, [count // size for count in (64, 128, 256)])
        for wm, wn, (sm, sn), kr, stages in product(
            rows, columns, _WARP_TILES, depths, (3, 4, 5, 6)
        ):
            if (wm // sm) * (wn // sn) in (4, 8):
                yield Config.of(self.name, wm=wm, wn=wn, sm=sm, sn=sn, kr=kr, stages=stages)

    def problem_of_tiles(self, operation: Product, config: Config) -> str:
        if any(config[knob].bit_count() > 1 for knob in ("wm", "wn", "sm", "sn", "kr")):
            return "its tile sizes must be powers of two"
        if not (16 <= config["sm"] <= config["wm"] and 16 <= config["sn"] <= config["wn"]):
            return "a warp's tile must be at least 16x16, and fit in the workgroup's"
        if config["kr"] * BYTES[operation.input_type] < 2 * STEP_BYTES:
            return "kr must be at least 64 bytes"
        if config["stages"] < 2:
            return "it needs at least 2 stages"
        return problem_of_copies(operation, config, self.threads(config))

    def shared_bytes(self, operation: Product, config: Config) -> int:
        stage = sum(side.tile_bytes for side in sides_of(operation, config))
        return max(config["stages"] * stage, staging_bytes(self.threads(config)))

    def registers(self, operation: Product, config: Config) -> int:
        sm, sn, threads = config["sm"], config["sn"], self.threads(config)
        copying = sum(
            side.tile_bytes / threads / side.copy_bytes * (1 if side.copy_bytes >= 4 else 2)
            for side in sides_of(operation, config)
        )
        extra = 16 * (BYTES[operation.input_type] != 2 and operation.layout != "tn")
        return int(sm * sn // WARP + (sm + sn) // 2 + 40 + copying + extra)

    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        depth = config["kr"] * BYTES[operation.input_type]
        read = self.threads(config) // WARP * (config["sm"] + config["sn"]) * depth
        return config["wm"] * config["wn"] * depth / 2 / architecture.mma_rate, read

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        code, stages, sm, sn = kernel.code, config["stages"], config["sm"], config["sn"]
        order, stager = TileOrder(kernel, config), TileStager(kernel, config, self.threads(config))
        element = kernel.operation.input_type
        shared = code.shared(self.shared_bytes(kernel.operation, config))
        work = order.work(code.block)
        down, across = code.digits(code.warp, (config["wm"] // sm, config["wn"] // sn))
        steps = config["kr"] * BYTES[element] // STEP_BYTES

        def stage(tile: Index) -> Index:
            return shared + code.remainder(tile, stages) * stager.stage_bytes

        def fragments(start: Index, step: int) -> Values:
            rhs = start + stager.lhs.side.tile_bytes
            left = (stager.lhs.fragments(start, down * sm, line, step) for line in range(0, sm, 16))
            right = (
                stager.rhs.fragments(rhs, across * sn, line, step) for line in range(0, sn, 16)
            )
            return list(chain(*left, *right))

        def wait_for_next_tile() -> None:
            code.wait_for_copies(stages - 2)
            code.barrier()

        def one_tile(tile: Index, carried: Values) -> Values:
            accumulators, ready = carried[: sm * sn // WARP], carried[sm * sn // WARP :]
            start, following, free = (stage(tile + ahead) for ahead in (0, 1, stages - 1))
            for step in range(steps):
                if step == steps - 1:
                    wait_for_next_tile()
                current = ready
                ready = fragments(following, 0) if step == steps - 1 else fragments(start, step + 1)
                # The tile before this one was last read in front of the last barrier.
                stager.copy(
                    work, tile + stages - 1, free, [s for s in (0, 1) if min(s, steps - 2) == step]
                )
                if step == steps - 2:
                    code.commit_copies()
                accumulators = _multiply(
                    code, element, current[: sm // 4], current[sm // 4 :], accumulators
                )
            return accumulators + ready

        with code.loop("stage", 0, stages - 1) as tile:
            stager.copy(work, tile, stage(tile))
            code.commit_copies()
        wait_for_next_tile()
        first = [code.index(0)] * (sm * sn // WARP) + fragments(shared, 0)
        accumulators = code.carry("tile", (0, order.steps, 1), first, WORD, one_tile)
        code.wait_for_copies(0)
        code.barrier()
        store = StagedStore(kernel, stager.sides, shared)
        for part, row in enumerate(range(0, sm, 16)):
            store.store(
                work, (down * sm + row, across * sn), accumulators[part * sn // 2 :][: sn // 2]
            )
        return order.count


def _multiply(code: Ptx, element: str, left: Values, right: Values, accumulators: Values) -> Values:
    """Back and forth, so that each instruction shares an operand with the one before it."""
    accumulators, rows, columns = list(accumulators), len(left) // 4, len(right) // 2
    for column in range(columns):
        own = right[column // 2 * 4 :][column % 2 : 4 : 2]
        for row in range(rows)[:: -1 if column % 2 else 1]:
            at = 4 * (row * columns + column)
            accumulators[at : at + 4] = code.mma(
                element, left[4 * row : 4 * row + 4], own, accumulators[at : at + 4]
            )
    return accumulators
