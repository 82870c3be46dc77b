"""The `tma` recipe, for Hopper: one warp asks for tiles, and warpgroups multiply them.

The producer warp and the consumers meet only at mbarriers, so the next tile of the result is being
loaded while the last one is stored. The workgroups of a cluster take tiles that lie one below the
other, and each loads a share of their common rhs for all.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

from ...backends.cuda.architectures import ARCHITECTURES, WARP, Architecture
from ...core.arithmetic import round_up
from ...core.elements import BYTES
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.bulk_copies import MAP_BYTES, MBARRIER_BYTES, ROW_ALIGNMENT, Mbarriers, TensorMap
from ...emitters.loops import Loops, Values
from ...emitters.ptx import WORD
from ...emitters.vectors import Buffer
from ...operations.product import Product
from ...runtime.cuda import TENSOR_MAPS
from ..base import SLICES, Knob
from ..config import Config
from .kernel import CudaKernel
from .staging import PANEL_BYTES, Side, sides_of
from .stores import BOX_BYTES, BulkStore, StagedStore, staging_bytes
from .tensor_cores import GRID, GROUP, TensorCoreRecipe
from .tile_order import TileOrder, Work
from .tiling import WORKGROUP_KNOBS, covering
from .warpgroups import (
    SWIZZLE_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    completed,
    multiply_tiles,
    wait_for_previous_stage,
)

_HOPPER = ARCHITECTURES["sm_90"]
_MOST_STAGES = 16
_MAPS_BYTES = 3 * MAP_BYTES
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
        return _consumer_warps(config) * WARP + WARP

    def configs(self, operation: Product) -> Iterable[Config]:
        rows = covering(operation.m, (64, 128, 192, 256))
        columns = covering(operation.n, range(32 if operation.rhs_transposed else 64, 257, 16))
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
        if config["wm"] not in (64, 128, 192, 256) or config["wn"] not in range(16, 257, 16):
            return "wm must be a multiple of 64 and wn of 16, and both at most 256"
        if config["kr"] * BYTES[operation.input_type] not in (PANEL_BYTES, 2 * PANEL_BYTES):
            return "kr must be 128 or 256 bytes"
        if config["grid"] % _cluster(config):
            return "the grid must be a whole number of clusters"
        if not _HOPPER.resident_workgroups(
            self.threads(config), 0, self.registers(operation, config)
        ):
            return "its accumulators do not fit in an SM's registers"
        return "it needs at least 2 stages" if config["stages"] < 2 else ""

    def shared_bytes(self, operation: Product, config: Config) -> int:
        stage = sum(side.tile_bytes for side in _sides(operation, config)) + 2 * MBARRIER_BYTES
        return config["stages"] * stage + _outgoing_bytes(config) + _MAPS_BYTES + SWIZZLE_BYTES

    def registers(self, operation: Product, config: Config) -> int:
        return config["wn"] // 2 + _SPARE_REGISTERS

    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        depth = config["kr"] * BYTES[operation.input_type]
        read = config["wm"] // WARPGROUP_ROWS * (WARPGROUP_ROWS + config["wn"]) * depth
        return config["wm"] * config["wn"] * depth / (4 * architecture.mma_rate), read / 2

    def write(self, kernel: CudaKernel, config: Config) -> Callable[[Loops], Index]:
        size = self.shared_bytes(kernel.operation, config) - SWIZZLE_BYTES
        writer = _Writer(kernel, config, kernel.code.shared(size, SWIZZLE_BYTES))
        writer.write()
        return writer.workgroups


def _cluster(config: Config) -> int:
    return config["cluster"] or 1


def _consumer_warps(config: Config) -> int:
    return config["wm"] // WARPGROUP_ROWS * WARPGROUP_THREADS // WARP


def _outgoing_bytes(config: Config) -> int:
    """Each warp has two boxes of the result on their way out, or else stages its accumulators."""
    return _consumer_warps(config) * max(2 * BOX_BYTES, staging_bytes(WARP))


def _sides(operation: Product, config: Config) -> tuple[Side, Side]:
    """An rhs that lies across K is loaded in whole panels."""
    lhs, rhs = sides_of(operation, config)
    if not rhs.is_along_k:
        rhs = replace(rhs, tile_lines=round_up(rhs.tile_lines, PANEL_BYTES // BYTES[rhs.element]))
    return lhs, rhs


class _Loader:
    """Loads one operand's tiles. Each of `sharers` workgroups loads some of the rows for all."""

    def __init__(
        self, kernel: CudaKernel, side: Side, buffer: Buffer, address: str, sharers: int
    ) -> None:
        self._side, self._sharers = side, sharers
        rows, row_bytes = side.tile_shape
        self._panel_bytes, self._panels = rows * PANEL_BYTES, row_bytes // PANEL_BYTES
        if side.is_along_k and sharers == 1 and isinstance(side.extent, int):
            rows = min(rows, side.extent)  # What the other rows give is never stored.
        height, width = (side.extent, side.k) if side.is_along_k else (side.k, side.extent)
        box = rows // sharers, PANEL_BYTES // BYTES[side.element]
        self.map = TensorMap(kernel.code, address, buffer, (kernel.batch, height, width), box)
        self.arriving_bytes = self.map.box_bytes * sharers * self._panels

    def load(
        self, to: Index, place: tuple[Index, Index, Index], rank: Index, mbarrier: str
    ) -> None:
        batch, line, k = place
        row, column = (line, k) if self._side.is_along_k else (k, line)
        rows, columns = self.map.box
        for panel in range(self._panels):
            start = to + panel * self._panel_bytes + rank * self.map.box_bytes
            corner = batch, row + rank * rows, column + panel * columns
            self.map.load(start, corner, mbarrier, self._sharers)


class _Writer:
    def __init__(self, kernel: CudaKernel, config: Config, shared: Index) -> None:
        code = kernel.code
        self._kernel, self._code, self._config = kernel, code, config
        self._cluster = kernel.cluster = _cluster(config)
        self._order = TileOrder(kernel, config.but(wm=config["wm"] * self._cluster))
        self._sides = _sides(kernel.operation, config)
        self._shared = shared
        self._stage_bytes = sum(side.tile_bytes for side in self._sides)
        stages = config["stages"]
        outgoing = shared + stages * self._stage_bytes
        self._drafts = outgoing + _outgoing_bytes(config)
        self._full = Mbarriers(code, self._drafts + _MAPS_BYTES, stages)
        self._empty = Mbarriers(code, self._full.start + stages * MBARRIER_BYTES, stages)
        self._first_tile, self._rank = code.digits(code.block, (0, self._cluster))
        self._warp = code.uniform(code.warp)

        scratch = kernel.scratch(config["grid"] * _MAPS_BYTES, MAP_BYTES)
        lhs_map, rhs_map, result_map = (
            code.advanced(scratch, code.block * _MAPS_BYTES + number * MAP_BYTES)
            for number in range(3)
        )
        self._lhs = _Loader(kernel, self._sides[0], kernel.inputs[0], lhs_map, 1)
        self._rhs = _Loader(kernel, self._sides[1], kernel.inputs[1], rhs_map, self._cluster)
        self._maps = [self._lhs.map, self._rhs.map]
        self._store: StagedStore | BulkStore = StagedStore(kernel, self._sides, outgoing)
        if BulkStore.is_possible(kernel):
            self._store = BulkStore(kernel, config["wn"], outgoing, result_map)
            self._maps.append(self._store.map)

    def workgroups(self, code: Loops) -> Index:
        return code.minimum(self._order.count(code) * self._cluster, self._config["grid"])

    def write(self) -> None:
        code = self._code
        for number, tensor_map in enumerate(self._maps):
            with code.when_equal(self._warp, number):
                tensor_map.publish(self._drafts + number * MAP_BYTES)
        with code.when_equal(code.thread, len(self._maps) * WARP):
            self._full.initialize(1)
            self._empty.initialize(_consumer_warps(self._config) * self._cluster)
            code.asm("fence.mbarrier_init.release.cluster;")
        (code.cluster_barrier if self._cluster > 1 else code.barrier)()
        code.branch(self._warp, _consumer_warps(self._config), self._consume, self._produce)
        if self._cluster > 1:  # The others may still arrive at this one's mbarriers.
            code.cluster_barrier()

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Work, Index]]:
        """Gives each tile of this workgroup, and how many stages were used before it."""
        code, order = self._code, self._order
        clusters = self._config["grid"] // self._cluster
        with code.loop("number", self._first_tile, order.count(code), clusters) as number:
            work = order.work(number)
            work = replace(work, row=work.row + self._rank * self._config["wm"])
            yield work, code.divide(number, clusters) * order.steps

    def _stage(self, use: Index) -> Index:
        return self._shared + self._code.remainder(use, self._config["stages"]) * self._stage_bytes

    def _produce(self) -> None:
        code, lhs, rhs = self._code, self._lhs, self._rhs
        with code.when(code.lane, 1):
            lhs.map.acquire()
            rhs.map.acquire()
            with self._each_tile() as (work, used), code.loop("step", 0, self._order.steps) as step:
                use, k = used + step, work.k_start + step * self._config["kr"]
                # One lap on has the parity of one lap back.
                self._empty.wait(use + self._config["stages"])
                self._full.expect(use, lhs.arriving_bytes + rhs.arriving_bytes)
                stage, full = self._stage(use), self._full.address(use)
                lhs.load(stage, (work.batch, work.row, k), 0, full)
                rhs.load(
                    stage + self._sides[0].tile_bytes,
                    (work.batch, work.column, k),
                    self._rank,
                    full,
                )

    def _release(self, use: Index) -> None:
        with self._code.when(self._code.lane, self._cluster):
            self._empty.arrive(use, self._code.lane if self._cluster > 1 else None)

    def _consume(self) -> None:
        code, steps = self._code, self._order.steps
        warpgroup = code.divide(self._warp, WARPGROUP_THREADS // WARP)
        with self._store.opened(), self._each_tile() as (work, used):

            def one_step(step: Index, accumulators: Values) -> Values:
                use = used + step
                self._full.wait(use)
                accumulators = multiply_tiles(
                    code, self._sides, self._stage(use), warpgroup, accumulators
                )
                wait_for_previous_stage(code)
                with code.when(0, step):
                    self._release(use - 1)
                return accumulators

            zeros = [code.index(0)] * (self._config["wn"] // 2)
            accumulators = completed(code, code.carry("step", (0, steps, 1), zeros, WORD, one_step))
            self._release(used + steps - 1)
            self._store.store(work, (self._warp * 16, 0), accumulators)
