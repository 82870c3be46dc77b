"""The knobs and checks that the CPU's recipes for products have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

from ....core.target import Target
from ....operations.product import Product
from ...base import Candidate, Knob
from ...config import Config
from ...products import ProductRecipe, copies_patches
from ..microkernels import MICRO, worth_trying
from ..microkernels.base import MicroKernel
from .cost_model import CostModel

MR = Knob("mr", "the register tile has {} rows", is_required=True)
NR = Knob("nr", "the register tile has {} columns", is_required=True)
KR = Knob("kr", "the loop over K is unrolled {} times", is_required=True, is_minor=True)
NC = Knob("nc", "a block has {} columns", is_required=True)
AHEAD = Knob("ahead", "each panel of weights is prefetched {} bytes ahead", is_minor=True)
STRIP = Knob("strip", "the image is taken in strips of {} rows of the result")
AREA = Knob("area", "where its size is a range, the image is taken in strips of about {} pixels")
GRID = (
    Knob("gb", "{} workgroups share the batch"),
    Knob("gm", "{} workgroups share the rows"),
    Knob("gn", "{} workgroups share the columns"),
)
_PACKINGS = {
    "lhs": "lhs is packed, and rhs read where it lies",
    "rhs": "rhs is packed, and lhs read where it lies",
    "both": "both operands are packed",
}
NEST_KNOBS = (
    *(MR, NR, KR),
    Knob("mc", "a block has {} rows"),
    NC,
    Knob("kc", "a block is {} deep along K", is_required=True),
    Knob("pack", words=_PACKINGS),
    Knob("order", words={"nm": "a panel of rhs stays in the nearest cache while the rows pass it"}),
    Knob("prefetch", "lhs and the result are fetched a tile ahead", highest=1, is_minor=True),
    Knob("preload", "rhs is fetched a block ahead of its packing", highest=1, is_minor=True),
    *GRID,
    MICRO,
)
# The loop recipes write out every multiplication of an unrolled tile.
_LARGEST_UNROLLED_TILE = 1 << 16


class CpuProductRecipe(ProductRecipe):
    backend = "cpu"

    @abstractmethod
    def matmul_space(self, model: CostModel, slices: int) -> Iterable[Candidate]: ...

    def space(self, operation: Product, target: Target, slices: int) -> Iterable[Candidate]:
        copying_patches = operation.m * operation.k / 2 if copies_patches(operation) else 0
        copying_patches *= 8 if operation.ranges else 1  # IREE's copy of a dynamic size is slow.
        micros = worth_trying(operation.input_type, target)
        for micro in micros if MICRO in self.knobs else micros[:1]:
            model = CostModel(operation.as_matmul(), micro)
            # Other recipes for a convolution give the cost of a range at its top.
            scale = operation.m / model.operation.m
            for each in self.matmul_space(model, slices):
                yield Candidate(each.config, each.cost * scale + copying_patches)

    def worthwhile_slices(self, operation: Product, target: Target) -> Sequence[int]:
        is_deep = operation.k >= max(4 * min(operation.m, operation.n), 1024)
        has_idle_threads = target.threads > operation.batch
        return [target.threads] if is_deep and has_idle_threads and not operation.ranges else []


def problem_of_unrolling(config: Config) -> str:
    is_too_large = config["mr"] * config["nr"] * config["kr"] > _LARGEST_UNROLLED_TILE
    return "its register tile is too large" if is_too_large else ""


def problem_of_tile(config: Config, micro: MicroKernel, product: Product | None = None) -> str:
    """Check a register tile whose vectors run along N."""
    if product and product.groups > 1 and product.n // product.groups % config["nr"]:
        return "nr must divide the filters of a group"
    if config["nr"] % micro.code.lanes:
        return "nr must be a whole number of this target's vectors"
    return problem_of_unrolling(config)
