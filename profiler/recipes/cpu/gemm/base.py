"""What the CPU's recipes for products have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from ....core.target import Target
from ....emitters.words import Word
from ....operations.product import Product
from ...base import Candidate, Knob
from ...config import Config, Dispatch
from ...products import ProductRecipe, copies_patches
from .machine import Machine

MR = Knob("mr", "the register tile has {} rows", is_required=True)
NR = Knob("nr", "the register tile has {} columns", is_required=True)
KR = Knob(
    "kr", "each turn of the inner loop does {} steps along K", is_required=True, is_minor=True
)
GRID = (
    Knob("gb", "{} workgroups share the batch"),
    Knob("gm", "{} workgroups share the rows"),
    Knob("gn", "{} workgroups share the columns"),
)
# The loop recipes write out every multiplication of an unrolled tile.
_LARGEST_UNROLLED_TILE = 1 << 16


class CpuProductRecipe(ProductRecipe):
    backend = "cpu"

    @abstractmethod
    def matmul_space(self, machine: Machine, slices: int) -> Iterable[Candidate]: ...

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        copying_patches = operation.m * operation.k / 2 if copies_patches(operation) else 0
        for candidate in self.matmul_space(Machine(operation.as_matmul(), target), slices):
            yield Candidate(candidate.config, candidate.cost + copying_patches)

    def worthwhile_slices(self, operation: Product, target: Target) -> Sequence[int]:
        is_deep = (
            operation.k >= max(4 * min(operation.m, operation.n), 1024) and not operation.ranges
        )
        return [target.threads] if target.threads > operation.batch and is_deep else []


def problem_of_unrolling(config: Config) -> str:
    is_too_large = config["mr"] * config["nr"] * config["kr"] > _LARGEST_UNROLLED_TILE
    return "its register tile is too large" if is_too_large else ""


def problem_of_tile(dispatch: Dispatch[Product], target: Target) -> str:
    """For a register tile whose vectors run along N."""
    if dispatch.config["nr"] * Word.of(dispatch.operation.input_type).bytes % target.vector_bytes:
        return "nr must be a whole number of this target's vectors"
    return problem_of_unrolling(dispatch.config)
