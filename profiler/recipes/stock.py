"""The `stock` recipe: the operation as a user would write it, in one of IREE's own modes."""

from collections.abc import Iterable

from ..backends.registry import backend_of
from ..core.target import Target
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from ..operations.base import Operation
from .base import Candidate, Knob, Recipe
from .config import Config, Dispatch


class Stock(Recipe[Operation]):
    name = "stock"
    help = "no annotation, so IREE chooses"
    backend = ""
    operation_type = Operation
    knobs = (
        Knob(
            "mode",
            words={
                "default": "with its default flags",
                "o3": "with --iree-opt-level=O3",
                "data_tiling": "with --iree-opt-data-tiling, which packs both operands",
            },
            is_required=True,
        ),
    )
    takes_ranges = True
    hardware_classes = ("default", "default")

    def space(self, operation: Operation, target: Target, slices: int) -> Iterable[Candidate]:
        """The modes are baselines that always run, and no part of a search."""
        return ()

    def emit(
        self, function: Function, dispatch: Dispatch, target: Target, given: Operands
    ) -> list[Tensor]:
        return dispatch.operation.in_linalg(function, given)

    def problem(self, dispatch: Dispatch, target: Target) -> str:
        modes = backend_of(target).stock_flags(target)
        is_known = dispatch.config.word("mode") in modes
        return "" if is_known else f"{target.backend} has only the mode {', '.join(modes)}"

    def flags(self, config: Config, target: Target) -> list[str]:
        return backend_of(target).stock_flags(target)[config.word("mode")]

    def holds_in(self, config: Config, stock_mode: str) -> bool:
        return config.word("mode") == stock_mode


def stock_config(mode: str) -> Config:
    return Config.of(Stock.name, mode=mode)


def stock_configs(target: Target) -> list[Config]:
    """List IREE's own modes, the default first."""
    return [stock_config(mode) for mode in backend_of(target).stock_flags(target)]
