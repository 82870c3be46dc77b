"""How a kernel's work is shared among workgroups, for whatever thread count it is loaded with.

With the threads that it was built for, it has its config's grid. With any other count it has a
workgroup for each thread, in the grid that finishes soonest. A split K keeps its grid.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from ...core.arithmetic import ceil_div
from ...core.sizes import Size, highest, lowest
from ...core.target import Target
from ...emitters.builder import Block, Index
from ...emitters.executable import by_threads
from ...emitters.loops import Loops
from ..config import Config

# Below this many multiply-adds, waking other threads costs more than they save.
_WORK_OF_A_WORKGROUP = 100_000
_MOST_THREADS = 64


@dataclass(frozen=True)
class Axis:
    """Workgroups share `size` in pieces of `step`. A config's `knob` says how many there are."""

    knob: str
    size: Size
    step: int = 1
    repeated: float = 0
    """Each workgroup along this axis does this share of the work again, such as packing."""


class Sharing:
    def __init__(self, target: Target, work: float, *axes: Axis) -> None:
        """`work` counts multiply-adds, or what takes as long."""
        self.threads, self.axes = target.threads, axes
        pieces = prod(ceil_div(highest(axis.size), axis.step) for axis in axes)
        self.most = max(1, min(_MOST_THREADS, pieces, int(work // _WORK_OF_A_WORKGROUP)))

    def time(self, grid: Sequence[int]) -> float:
        """Model the busiest workgroup's share of the work, as a mean over both ends of a range."""
        total = 0.0
        for end in (lowest, highest):
            pieces = [ceil_div(end(axis.size), axis.step) for axis in self.axes]
            shares = [ceil_div(own, count) / own for own, count in zip(pieces, grid, strict=True)]
            again = (axis.repeated / share for axis, share in zip(self.axes, shares, strict=True))
            total += prod(shares) * (1 + sum(again))
        return total / 2 / (1 + sum(axis.repeated for axis in self.axes))

    def grid(self, count: int) -> tuple[int, ...]:
        is_cut = [highest(axis.size) > axis.step for axis in self.axes]
        return min(_factorings(count, is_cut), key=self.time)

    def options(self) -> Iterator[tuple[dict[str, int], float]]:
        """Yield the knobs of the grids that are worth trying, each with its time."""
        for grid in map(self.grid, dict.fromkeys([min(self.threads, self.most), 1])):
            counts = zip(self.axes, grid, strict=True)
            yield {axis.knob: count for axis, count in counts if count > 1}, self.time(grid)

    def emit_grid(self, code: Loops, config: Config) -> list[Index]:
        """Look the grid up by the number of workgroups that were dispatched."""
        own = self._configured(config)
        counts = range(1, self.most + 1) if config.slices == 1 else ()
        grids = [*(own if count == prod(own) else self.grid(count) for count in counts), own]
        if len(set(grids)) == 1:
            return list(own)
        place = code.minimum(code.workgroup_count(), len(grids)) - 1
        return [code.look_up(column, place) for column in zip(*grids, strict=True)]

    def emit_count(self, config: Config, code: Block) -> Index:
        return by_threads(code, self.threads, self.own_count(config), self.most)

    def own_count(self, config: Config) -> int:
        return prod(self._configured(config))

    def _configured(self, config: Config) -> tuple[int, ...]:
        return tuple(config[axis.knob] or 1 for axis in self.axes)


def _factorings(count: int, is_cut: Sequence[bool]) -> list[tuple[int, ...]]:
    """List the grids of `count` workgroups that have several only along the axes that are cut."""
    if not is_cut:
        return [()] if count == 1 else []
    firsts = (first for first in range(count if is_cut[0] else 1, 0, -1) if count % first == 0)
    return [(first, *rest) for first in firsts for rest in _factorings(count // first, is_cut[1:])]
