"""What the recipes for tensor cores share: their knobs, their space and its costs."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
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
from ...operations.product import Product
from ..base import SLICES, Candidate, Knob
from ..config import Config, Dispatch
from .kernel import LAUNCH_CYCLES, ExplicitCudaRecipe
from .staging import sides_of
from .tiling import WORKGROUP_KNOBS

GROUP = Knob(
    "group", "workgroups go down {} rows of tiles before they move right, for L2", is_minor=True
)
GRID = Knob("grid", "at most {} workgroups take the tiles in turn")
TENSOR_CORE_KNOBS = (
    *WORKGROUP_KNOBS,
    Knob(
        "stages",
        "{} tiles of each operand are in shared memory or on their way",
        is_required=True,
        highest=8,
    ),
    GROUP,
    SLICES,
)
# Round figures, which only rank configs.
_GLOBAL_LATENCY, _L2_BYTES_A_CYCLE, _MEMORY_BYTES_A_CYCLE, _SHARED_BYTES_A_CYCLE = 600, 40, 12, 128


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

    def resident(self, operation: Product, config: Config, architecture: Architecture) -> int:
        """How many workgroups one SM holds at once."""
        shared, registers = self.shared_bytes(operation, config), self.registers(operation, config)
        return architecture.resident_workgroups(self.threads(config), shared, registers)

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
        return limit_broken(target.arch, threads, self.shared_bytes(operation, config))

    def _cycles(self, operation: Product, config: Config, architecture: Architecture) -> float:
        sizes = operation.spread_sizes()
        sides, threads = sides_of(operation, config), self.threads(config)
        resident = self.resident(operation, config, architecture) or 1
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
