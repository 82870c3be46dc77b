"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..core.config import Config, Dispatch
from ..core.operation import Operation
from ..core.target import Runtime, Target


@dataclass(frozen=True)
class Candidate:
    config: Config
    cost: float
    """A model's guess at the time, in its own units. It ranks, and is never shown as a time."""


class Backend(ABC):
    default_suite = "default"
    default_max_configs: int
    """How many configs `generate` keeps for an operation."""
    minor_knobs: tuple[str, ...] = ()
    """Those that matter too little to spend a Manifest's few places on."""

    @abstractmethod
    def arch_name(self, text: str) -> str:
        """The usual spelling of an architecture. Refuses one that is not supported."""

    @abstractmethod
    def target(self, arch: str | None, threads: int | None, index: int) -> Target:
        """The named architecture, or that of this machine's device `index`."""

    @abstractmethod
    def target_flags(self, target: Target) -> list[str]:
        """What iree-compile needs to build anything for the target."""

    def flags(self, target: Target, dispatch: Dispatch) -> list[str]:
        """What it needs to build the dispatch."""
        return self.target_flags(target)

    def holds_under(self, target: Target, dispatch: Dispatch, flags: Sequence[str]) -> bool:
        """Whether a config gives the code that was timed when a model is built with `flags`."""
        return set(self.flags(target, dispatch)) <= set(flags)

    def model_flags(self, flags: Sequence[str]) -> list[str]:
        """`flags`, with what they need to work on a whole model."""
        return list(flags)

    def stock_flags(self, target: Target) -> dict[str, list[str]]:
        """IREE's own modes by name, the default first."""
        return {"default": self.target_flags(target)}

    @abstractmethod
    def runtime(self, target: Target, index: int) -> Runtime:
        """How to run on this machine. Refuses a target that it cannot run."""

    @abstractmethod
    def space(self, operation: Operation, target: Target, slices: int) -> Iterable[Candidate]:
        """Every valid config that cuts K into `slices`."""

    def worthwhile_slices(self, operation: Operation, target: Target) -> Sequence[int]:
        """Slice counts that a search should try although the operation does not ask to split."""
        return ()

    def stock_configs(self, target: Target) -> list[Config]:
        return [Config.of("stock", mode=mode) for mode in self.stock_flags(target)]

    def check_stored(self, target: Target) -> None:
        """Raise `ValueError` for a target from a file that is none of ours."""
        texts = (target.arch, target.model, *target.features)
        if (
            not all(type(text) is str for text in texts)
            or self.arch_name(target.arch) != target.arch
        ):
            raise ValueError(target)

    def check_compilable(self, target: Target) -> None:  # noqa: B027
        """Refuse a target that this machine's compiler would get wrong."""

    def repeats(self, operation: Operation) -> int:
        """How often the build that is timed runs each dispatch."""
        return 1

    def review(self, target: Target, facts: Mapping[str, int]) -> tuple[dict[str, int], str]:
        """A compiled kernel's facts with those that follow from them, and any limit it breaks."""
        return dict(facts), ""

    def reason_to_prune(self, facts: Mapping[str, int]) -> str:
        """Why a search need not time a compiled kernel; empty when it should."""
        return ""
