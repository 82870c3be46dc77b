"""Where a model's time goes, by dispatch."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import prod
from typing import Any

from ..core.arrays import Array
from ..core.child import ChildError
from ..core.errors import ProfilerError
from ..core.target import Runtime
from ..measure.dispatch_times import dispatch_times
from ..measure.kernel import Kernel
from ..operations.base import Operation
from ..recipes.config import Config
from ..runtime.description import DescribedDispatch

_SECONDS = 1.5
# Past this its operands are in a cache, and memory is not its ceiling.
_MOST_OF_BANDWIDTH = 1.1


@dataclass(frozen=True)
class DispatchProfile:
    """All the runs of one dispatch in one call of the model."""

    name: str
    count: int
    total_ms: float
    share: float
    operation: str | None = None
    config: Config | None = None
    nodes: tuple[str, ...] = ()
    gflops: float | None = None
    gigabytes_a_second: float | None = None
    """Of its operands and results, each counted once."""
    ceiling_share: float | None = None
    """Of the machine's f32 peak or of its memory bandwidth, whichever it is nearer to."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "config": self.config and self.config.to_dict()}


@dataclass(frozen=True)
class ModelProfile:
    """The dispatches, the longest first, and then a row for the rest. They add up to the whole."""

    runtime_ms: float
    dispatches: tuple[DispatchProfile, ...]
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Of the dimensions that are ranges."""
    notes: tuple[str, ...] = ()

    @property
    def named_share(self) -> float:
        """Of the time, in operations that are known by name."""
        return sum(each.share for each in self.dispatches if each.operation)

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "dispatches": [each.to_dict() for each in self.dispatches]}


REST = "(between dispatches)"


def profile_of(
    kernel: Kernel,
    arrays: Sequence[Array],
    runtime: Runtime,
    known: Mapping[str, DescribedDispatch],
    sizes: Mapping[str, int],
    ceilings: Mapping[str, float],
    seconds: float = _SECONDS,
) -> ModelProfile:
    try:
        times = dispatch_times(kernel, arrays, runtime, seconds)
    except ChildError as error:
        raise ProfilerError(f"it cannot be profiled on these inputs: {error}") from None
    # Threads run some dispatches side by side, so their times may add up to more than the whole.
    busy = sum(total for _, total in times.dispatches.values())
    scale, rows = times.seconds / max(busy, times.seconds), []
    for name, (count, total) in times.dispatches.items():
        own, total = known.get(name, DescribedDispatch()), max(total * scale, 1e-12)
        config = Config.from_dict(own.config) if own.config else None
        row = DispatchProfile(
            name, count, total * 1e3, total / times.seconds, own.operation, config, tuple(own.nodes)
        )
        if operation := _operation_at(own, sizes):
            rates = {
                "peak": operation.flops * count / total / 1e9,
                "bandwidth": operation.bytes * count / total / 1e9,
            }
            shares = {key: rates[key] / limit for key, limit in ceilings.items()}
            if shares.get("bandwidth", 0) > _MOST_OF_BANDWIDTH:
                del shares["bandwidth"]
            row = replace(
                row,
                gflops=rates["peak"],
                gigabytes_a_second=rates["bandwidth"],
                ceiling_share=max(shares.values(), default=None),
            )
        rows.append(row)
    rest = max(0.0, times.seconds - busy)
    rows = [
        *sorted(rows, key=lambda row: -row.total_ms),
        DispatchProfile(REST, 1, rest * 1e3, rest / times.seconds),
    ]
    notes = () if times.dispatches else (f"the {runtime.driver} driver gave no times by dispatch",)
    return ModelProfile(times.seconds * 1e3, tuple(rows), sizes, notes)


def _operation_at(dispatch: DescribedDispatch, sizes: Mapping[str, int]) -> Operation | None:
    """Return the dispatch's operation at these sizes, or None if any of its sizes is unknown."""
    operation = Operation.parse(dispatch.operation) if dispatch.operation else None
    if not operation or len(dispatch.sizes) < len(operation.ranges):
        return None
    own = {
        field: sum(factor * prod(sizes[name] for name in names) for factor, names in terms)
        for field, terms in dispatch.sizes.items()
    }
    return operation.at(own)
