"""What `pipelined` and `wgmma` share: tiles of the result, their order, their way out, and cost."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from ...backends.cuda.architectures import (
    ARCHITECTURES,
    MAX_REGISTERS,
    WARP,
    Architecture,
    limit_broken,
)
from ...core.arithmetic import ceil_div
from ...core.target import Target
from ...emitters.builder import Index
from ...emitters.loops import Loops, Values
from ...emitters.ptx import WORD
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Config, Dispatch
from .kernel import LAUNCH_CYCLES, CudaKernel, ExplicitCudaRecipe
from .staging import CHUNK_BYTES, Stager, sides_of
from .tiling import WORKGROUP_KNOBS

TENSOR_CORE_KNOBS = (
    *WORKGROUP_KNOBS,
    Knob(
        "stages",
        "{} tiles of each operand are in shared memory or on their way",
        is_required=True,
        highest=8,
    ),
    Knob(
        "group", "workgroups go down {} rows of tiles before they move right, for L2", is_minor=True
    ),
    SLICES,
)
_STAGED_COLUMNS, _STAGED_PITCH = 32, 40
# Round figures, which only rank configs.
_GLOBAL_LATENCY, _L2_BYTES_A_CYCLE, _MEMORY_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 600, 40, 12, 128


def staging_bytes(threads: int) -> int:
    """For each warp, sixteen rows of sums on their way out."""
    return threads // WARP * 16 * _STAGED_PITCH * 4


class TensorCoreRecipe(ExplicitCudaRecipe):
    knobs: ClassVar[tuple[Knob, ...]] = TENSOR_CORE_KNOBS
    takes_tf32 = True

    @abstractmethod
    def configs(self, operation: Product) -> Iterable[Config]:
        """Those to weigh. The ones that break a rule are dropped."""

    @abstractmethod
    def shared_bytes(self, operation: Product, config: Config) -> int: ...

    @abstractmethod
    def registers(self, operation: Product, config: Config) -> int:
        """An estimate from above."""

    @abstractmethod
    def step_cycles(
        self, operation: Product, config: Config, architecture: Architecture
    ) -> tuple[float, float]:
        """For one tile of K: those of the tensor cores, and the bytes read from shared memory."""

    @abstractmethod
    def problem_of_tiles(self, operation: Product, config: Config) -> str: ...

    def worthwhile_slices(self, operation: Product, target: Target) -> Sequence[int]:
        tiles = operation.batch * ceil_div(operation.m, 128) * ceil_div(operation.n, 128)
        room = 3 * ARCHITECTURES[target.arch].typical_sms
        return [
            count
            for count in (2, 4, 8, 16, 32)
            if count * tiles <= room and operation.k >= 256 * count
        ]

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        matmul = operation.as_matmul()
        for config in self.configs(matmul):
            is_large = matmul.m > 8 * config["wm"] and matmul.n > 8 * config["wn"]
            for rank, group in enumerate((8, 0, 4, 16) if is_large else (0,)):
                own = config.but(group=group).split(slices)
                if (
                    not self.problem(Dispatch(matmul, own), target)
                    and self.registers(matmul, own) <= MAX_REGISTERS
                ):
                    yield Candidate(
                        own,
                        self._cycles(matmul, own, ARCHITECTURES[target.arch]) * (1 + 0.01 * rank),
                    )

    def problem(self, dispatch: Dispatch[Product], target: Target) -> str:
        operation, config = dispatch.operation.as_matmul(), dispatch.config
        if problem := self.problem_of_tiles(operation, config):
            return problem
        threads = self.threads(config)
        for side in sides_of(operation, config):
            row_bytes = side.tile_shape[1]
            if (
                row_bytes < (128 if side.element == "tf32" and not side.is_along_k else 64)
                or row_bytes > CHUNK_BYTES * threads
            ):
                return (
                    "a row of an operand's tile must have at least 64 bytes (128 across "
                    "tf32), and at most 16 for each thread"
                )
        return limit_broken(target.arch, threads, self.shared_bytes(operation, config))

    def _cycles(self, operation: Product, config: Config, architecture: Architecture) -> float:
        sizes = operation.spread_sizes()
        sides, threads = sides_of(operation, config), self.threads(config)
        registers, shared = self.registers(operation, config), self.shared_bytes(operation, config)
        resident = architecture.resident_workgroups(threads, shared, registers) or 1
        operation = operation.at(sizes[-2]) if sizes[1:] else operation
        multiplying, read = self.step_cycles(operation, config, architecture)
        copied = sum(side.tile_bytes * max(1, 8 / side.copy_bytes) for side in sides)
        limits = multiplying, (read + copied) / _SHARED_BYTES_A_CYCLE, copied / _L2_BYTES_A_CYCLE
        step = max(limits) + 0.1 * sum(limits) + 20
        # A workgroup on its own needs a warp for each scheduler, and copies that are far enough
        # ahead.
        alone = (
            max(step * max(1, 4 * WARP / threads), _GLOBAL_LATENCY / (config["stages"] - 1)) + 40
        )
        tiles = (
            operation.batch
            * ceil_div(operation.m, config["wm"])
            * ceil_div(operation.n, config["wn"])
        )
        an_sm = ceil_div(tiles * config.slices, architecture.typical_sms)
        steps, waves = (
            ceil_div(operation.k, config.slices * config["kr"]),
            ceil_div(an_sm, resident),
        )
        storing = config["wm"] * config["wn"] * 4 / _L2_BYTES_A_CYCLE
        cycles = max(an_sm * steps * step, waves * steps * alone) + waves * (
            2 * _GLOBAL_LATENCY + storing
        )
        partial_sums = 8 * config.slices * operation.outputs[0].count * (config.slices > 1)
        memory = (
            (operation.bytes + partial_sums)
            / _MEMORY_BYTES_A_CYCLE
            / min(architecture.typical_sms, 2 * tiles * config.slices)
        )
        return (
            max(cycles, memory)
            + 0.1 * min(cycles, memory)
            + LAUNCH_CYCLES * (1 + (config.slices > 1))
        )


@dataclass(frozen=True)
class Work:
    """One tile of the result, over one slice of K."""

    slice: Index
    batch: Index
    row: Index
    column: Index
    k_start: Index
    k_stop: Index


class Tiling:
    def __init__(self, kernel: CudaKernel, config: Config, threads: int) -> None:
        self.kernel, self.code, self._config = kernel, kernel.code, config
        sides = zip(sides_of(kernel.operation, config), kernel.inputs, strict=False)
        self.lhs, self.rhs = (Stager(self.code, *each, threads) for each in sides)
        self.stage_bytes = self.lhs.side.tile_bytes + self.rhs.side.tile_bytes
        self.steps = ceil_div(ceil_div(kernel.operation.k, kernel.slices), config["kr"])

    def count(self, code: Loops) -> Index:
        kernel, config = self.kernel, self._config
        return (
            code.ceil_divide(kernel.m, config["wm"])
            * kernel.batch
            * (kernel.slices * ceil_div(kernel.n, config["wn"]))
        )

    def work(self, number: Index) -> Work:
        code, kernel, config = self.code, self.kernel, self._config
        down, across = code.ceil_divide(kernel.m, config["wm"]), ceil_div(kernel.n, config["wn"])
        part, batch, tile = code.digits(number, (kernel.slices, kernel.batch, down * across))
        group = config["group"] or 1
        first, tile = code.digits(tile, (0, group * across))
        column, row = code.digits(
            tile, (0, code.minimum(down - first * group, group) if group > 1 else 1)
        )
        part = part if kernel.slices > 1 else 0
        corner = (first * group + row) * config["wm"], column * config["wn"]
        return Work(part, batch, *corner, *kernel.slice_of_k(part, config["kr"]))

    def copy(self, work: Work, step: Index, stage: Index, sides: Sequence[int] = (0, 1)) -> None:
        """Past the slice's end, nothing is read."""
        k = work.k_start + step * self._config["kr"]
        if 0 in sides:
            self.lhs.copy(stage, work.batch, work.row, k, work.k_stop)
        if 1 in sides:
            self.rhs.copy(stage + self.lhs.side.tile_bytes, work.batch, work.column, k, work.k_stop)

    def store(self, work: Work, corner: tuple[Index, Index], sums: Values, staging: Index) -> None:
        """A warp's sixteen rows, four registers for each eight columns. They go through shared
        memory, so that a thread stores columns that lie side by side."""
        code, kernel, width = self.code, self.kernel, self.kernel.width
        staging += code.warp * staging_bytes(WARP)
        place, pair = code.digits(code.lane, (8, 4))
        columns = min(_STAGED_COLUMNS, 2 * len(sums))
        for first in range(0, 2 * len(sums), columns):
            for eighth, half in product(range(columns // 8), (0, 1)):
                start = first // 2 + 4 * eighth + 2 * half
                line = (
                    staging
                    + self.lhs.line_of(half, place) * (4 * _STAGED_PITCH)
                    + 64 * (eighth // 2)
                )
                count = 1 if self.rhs.is_interleaved else 2
                for own in range(0, 2, count):
                    at = line + 4 * self.rhs.line_of(eighth % 2, 2 * pair + own)
                    code.write(
                        code.joined(sums[start + own : start + own + count]), None, at, count, WORD
                    )
            code.warp_barrier()
            with code.loop("pass", 0, 16 * columns // width, WARP) as done:
                row, vector = code.digits(done + code.lane, (16, columns // width))
                totals = code.read(
                    None,
                    staging + 4 * (row * _STAGED_PITCH + vector * width),
                    width,
                    kernel.sum_type,
                )
                column = work.column + corner[1] + first + vector * width
                kernel.finish(
                    (work.slice, work.batch, work.row + corner[0] + row, column), totals, width
                )
            code.warp_barrier()
