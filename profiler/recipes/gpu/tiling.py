"""What the recipes that steer IREE's own GPU pipelines share.

Tiles count elements: `wm` × `wn` for a workgroup, and `kr` of K in each step. The workgroup's
tile is shared out among owners, which are threads or warps.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from ...core.arithmetic import ceil_div, round_up
from ...core.target import Target
from ...emitters import linalg
from ...emitters.attributes import split_reduction
from ...emitters.builder import Function, Tensor
from ...operations.matmul import Matmul
from ...operations.product import Product
from ..base import Knob
from ..config import Config, Dispatch
from ..products import LinalgRecipe

WORKGROUP_KNOBS = (
    Knob("wm", "a workgroup computes {} rows", is_required=True),
    Knob("wn", "a workgroup computes {} columns", is_required=True),
    Knob("kr", "each turn of the inner loop does {} steps along K", is_required=True),
)
THREAD_KNOBS = (
    Knob("tm", "a thread computes {} rows", is_required=True),
    Knob("tn", "a thread computes {} columns", is_required=True),
)


class GpuTilingRecipe(LinalgRecipe):
    owner_knobs: ClassVar[tuple[str, str]] = ("tm", "tn")
    owner_threads: ClassVar[int] = 1

    @abstractmethod
    def info(self, function: Function, operation: Product, config: Config) -> str:
        """The `compilation_info`."""

    @abstractmethod
    def pads_tiles(self, config: Config) -> bool:
        """Whether the pipeline pads ragged tiles as it loads them, or needs padded operands."""

    def owner_tile(self, config: Config) -> tuple[int, int]:
        return config[self.owner_knobs[0]], config[self.owner_knobs[1]]

    def threads(self, config: Config) -> int:
        """The workgroup size that the tiles need."""
        rows, columns = self.owner_tile(config)
        return (config["wm"] // rows) * (config["wn"] // columns) * self.owner_threads

    def remarks(self, config: Config) -> list[str]:
        return [f"so a workgroup has {self.threads(config)} threads"]

    def product(
        self,
        function: Function,
        dispatch: Dispatch[Matmul],
        target: Target,
        lhs: Tensor,
        rhs: Tensor,
    ) -> Tensor:
        operation, config = dispatch.operation, dispatch.config
        padded = operation
        if config.slices > 1 or not self.pads_tiles(config):
            padded = replace(padded, k=slice_length(dispatch) * config.slices)
        if not self.pads_tiles(config):
            m, n = round_up(operation.m, config["wm"]), round_up(operation.n, config["wn"])
            padded = replace(padded, m=m, n=n)
        lhs = linalg.resized(function, lhs, padded.lhs_shape)
        rhs = linalg.resized(function.weights, rhs, padded.rhs_shape)
        split = split_reduction(function, padded.k, config.slices)
        product = padded.named_op(function, lhs, rhs, [self.info(function, padded, config), *split])
        if padded.result_shape != operation.result_shape:
            product = linalg.keep_apart(function, product)
        return linalg.resized(function, product, operation.result_shape)


def slice_length(dispatch: Dispatch[Product]) -> int:
    """How much of K each slice has, once K is padded so that all have whole steps."""
    config = dispatch.config
    return round_up(ceil_div(dispatch.operation.k, config.slices), config["kr"])


def is_ragged(operation: Product, config: Config, slices: int = 1) -> bool:
    steps = config["kr"] * slices
    return bool(operation.m % config["wm"] or operation.n % config["wn"] or operation.k % steps)


def covering(size: int, choices: Sequence[int]) -> list[int]:
    """The choices up to the first that covers `size`; a larger one would add only padding."""
    return [choice for choice in choices if choice == choices[0] or choice < 2 * size]
