"""The code of the `tma` recipe: a producer warp, and warpgroups that consume its stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...backends.cuda.architectures import WARP
from ...core.arithmetic import round_up
from ...core.elements import BYTES
from ...emitters.builder import Index
from ...emitters.bulk_copies import MAP_BYTES, MBARRIER_BYTES, Mbarriers, TensorMap
from ...emitters.loops import Loops, Values
from ...emitters.ptx import WORD
from ...emitters.vectors import Buffer
from ...operations.product import Product
from ..config import Config
from .kernel import CudaKernel
from .staging import PANEL_BYTES, Side, sides_of
from .stores import BOX_BYTES, WARP_ROWS, BulkStore, StagedStore, staging_bytes
from .tile_order import TileOrder, Work
from .warpgroups import (
    SWIZZLE_BYTES,
    WARPGROUP_ROWS,
    WARPGROUP_THREADS,
    multiply_tiles,
    wait_for_accumulators,
    wait_for_previous_stage,
)

_MAPS_BYTES = 3 * MAP_BYTES


def cluster_size(config: Config) -> int:
    return config["cluster"] or 1


def consumer_warps(config: Config) -> int:
    return config["wm"] // WARPGROUP_ROWS * WARPGROUP_THREADS // WARP


class SharedLayout:
    """The offsets of what lies in shared memory. The stages come first."""

    def __init__(self, operation: Product, config: Config) -> None:
        stages = config["stages"]
        self.stage_bytes = sum(side.tile_bytes for side in _sides(operation, config))
        self.epilogue = stages * self.stage_bytes
        epilogue_bytes_a_warp = max(2 * BOX_BYTES, staging_bytes(WARP))  # For either kind of store.
        self.tensor_maps = self.epilogue + consumer_warps(config) * epilogue_bytes_a_warp
        self.full_barriers = self.tensor_maps + _MAPS_BYTES
        self.empty_barriers = self.full_barriers + stages * MBARRIER_BYTES
        self.size = self.empty_barriers + stages * MBARRIER_BYTES


def _sides(operation: Product, config: Config) -> tuple[Side, Side]:
    """An N-major rhs is loaded in whole panels, so its tile may be wider than the result's."""
    lhs, rhs = sides_of(operation, config)
    if not rhs.is_along_k:
        rhs = replace(rhs, tile_lines=round_up(rhs.tile_lines, PANEL_BYTES // BYTES[rhs.element]))
    return lhs, rhs


class _Loader:
    """Loads one operand's tiles. With multicast, each workgroup loads some rows for all."""

    def __init__(
        self, kernel: CudaKernel, side: Side, buffer: Buffer, address: str, multicast_count: int
    ) -> None:
        self._side, self._multicast_count = side, multicast_count
        rows, row_bytes = side.tile_shape
        self._panel_bytes, self._panels = rows * PANEL_BYTES, row_bytes // PANEL_BYTES
        if side.is_along_k and multicast_count == 1 and isinstance(side.extent, int):
            # The rest of the tile is stale, and feeds only results that are never stored.
            rows = min(rows, side.extent)
        height, width = (side.extent, side.k) if side.is_along_k else (side.k, side.extent)
        box = rows // multicast_count, PANEL_BYTES // BYTES[side.element]
        self.map = TensorMap(kernel.code, address, buffer, (kernel.batch, height, width), box)
        self.arriving_bytes = self.map.box_bytes * multicast_count * self._panels

    def load(
        self, to: Index, place: tuple[Index, Index, Index], rank: Index, mbarrier: str
    ) -> None:
        batch, line, k = place
        row, column = (line, k) if self._side.is_along_k else (k, line)
        rows, columns = self.map.box
        for panel in range(self._panels):
            start = to + panel * self._panel_bytes + rank * self.map.box_bytes
            corner = batch, row + rank * rows, column + panel * columns
            self.map.load(start, corner, mbarrier, self._multicast_count)


class TmaKernel:
    def __init__(self, kernel: CudaKernel, config: Config) -> None:
        code = kernel.code
        self._kernel, self._code, self._config = kernel, code, config
        self._cluster = kernel.cluster = cluster_size(config)
        self._order = TileOrder(kernel, config.but(wm=config["wm"] * self._cluster))
        self._sides = _sides(kernel.operation, config)
        layout, stages = SharedLayout(kernel.operation, config), config["stages"]
        self._shared = shared = code.shared(layout.size, SWIZZLE_BYTES)
        self._stage_bytes = layout.stage_bytes
        outgoing = shared + layout.epilogue
        self._shared_maps = shared + layout.tensor_maps
        self._full = Mbarriers(code, shared + layout.full_barriers, stages)
        self._empty = Mbarriers(code, shared + layout.empty_barriers, stages)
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
                tensor_map.publish(self._shared_maps + number * MAP_BYTES)
        with code.when_equal(code.thread, len(self._maps) * WARP):
            self._full.initialize(1)
            self._empty.initialize(consumer_warps(self._config) * self._cluster)
            code.asm("fence.mbarrier_init.release.cluster;")
        (code.cluster_barrier if self._cluster > 1 else code.barrier)()
        code.branch(self._warp, consumer_warps(self._config), self._consume, self._produce)
        if self._cluster > 1:  # The others may still arrive at this one's mbarriers.
            code.cluster_barrier()

    @contextmanager
    def _each_tile(self) -> Iterator[tuple[Work, Index]]:
        """Yield each tile of this workgroup, and how many stages were used before it."""
        code, order = self._code, self._order
        clusters = self._config["grid"] // self._cluster
        with code.loop("number", self._first_tile, order.count(code), clusters) as number:
            work = order.work(number)
            work = replace(work, row=work.row + self._rank * self._config["wm"])
            yield work, code.divide(number, clusters) * order.steps

    def _stage(self, use: Index) -> Index:
        return self._shared + self._code.remainder(use, self._config["stages"]) * self._stage_bytes

    def _produce(self) -> None:
        """Slices of K are whole steps and TMA gives zeros past K, so `k_stop` is not needed."""
        code, lhs, rhs = self._code, self._lhs, self._rhs
        with code.first_lane():
            lhs.map.acquire()
            rhs.map.acquire()
            with self._each_tile() as (work, used), code.loop("step", 0, self._order.steps) as step:
                use, k = used + step, work.k_start + step * self._config["kr"]
                # The consumers must have released the stage's previous use, `use - stages`.
                # Adding `stages` gives the same parity, and is never negative.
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
            pending = code.carry("step", (0, steps, 1), zeros, WORD, one_step)
            accumulators = wait_for_accumulators(code, pending)
            self._release(used + steps - 1)
            self._store.store(work, (self._warp * WARP_ROWS, 0), accumulators)
