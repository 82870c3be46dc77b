"""What every backend provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from ..core.target import Runtime, Target


class Backend(ABC):
    default_suite = "default"
    default_max_configs: int
    """How many configs `generate` keeps for an operation."""

    @abstractmethod
    def arch_name(self, text: str) -> str:
        """The usual spelling of an architecture. Refuses one that is not supported."""

    @abstractmethod
    def target(self, arch: str | None, threads: int | None, index: int) -> Target:
        """The named architecture, or that of this machine's device `index`."""

    @abstractmethod
    def target_flags(self, target: Target) -> list[str]:
        """What iree-compile needs to build anything for the target."""

    def model_flags(self, flags: Sequence[str]) -> list[str]:
        """`flags`, with what they need to work on a whole model."""
        return list(flags)

    def stock_flags(self, target: Target) -> dict[str, list[str]]:
        """IREE's own modes by name, the default first."""
        return {"default": self.target_flags(target)}

    @abstractmethod
    def runtime(self, target: Target, index: int) -> Runtime:
        """How to run on this machine. Refuses a target that it cannot run."""

    def check_elements(self, name: str, elements: Iterable[str]) -> None:  # noqa: B027
        """Refuse an operation whose types the device does not have."""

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

    def repeats(self, flops: int, size_bytes: int) -> int:
        """How often the build that is timed runs each dispatch."""
        return 1

    def review(self, target: Target, facts: Mapping[str, int]) -> tuple[dict[str, int], str]:
        """A compiled kernel's facts with those that follow from them, and any limit it breaks."""
        return dict(facts), ""

    def reason_to_prune(self, facts: Mapping[str, int]) -> str:
        """Why a search need not time a compiled kernel; empty when it should."""
        return ""
