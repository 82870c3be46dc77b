"""Spending a model's budget on its operations, where the time is."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..backends.registry import program_for
from ..core.config import DEFAULT_CONFIG, Dispatch
from ..core.operation import Operation
from ..generators.sweep import Problem
from ..measure.reference import OperationWorkload
from ..steps.tune import Tuned, described
from ..tuning.laboratory import Laboratory
from ..tuning.search import Observer, Search, SearchOptions

# Less than this is gone before the baselines and one batch of candidates have run.
_SHORTEST_SEARCH = 4.0
# A stored search is continued only if it can get this many times the time that it had.
_WORTH_CONTINUING = 2.0


def default_seconds(laboratory: Laboratory, operations: list[Operation]) -> dict[Operation, float]:
    """A rough time of each under IREE's default, on its own. 0 where that does not work."""
    dispatches = [Dispatch(operation, DEFAULT_CONFIG) for operation in operations]
    entrants = laboratory.enter({d: program_for(d, laboratory.target) for d in dispatches})
    with laboratory.quiet():
        for entrant in entrants:
            laboratory.runner.use(OperationWorkload(entrant.dispatch.operation))
            laboratory.calibrate(entrant, None)
    return {entrant.dispatch.operation: entrant.lane.launch_seconds for entrant in entrants}


def spend(
    laboratory: Laboratory,
    weights: Mapping[Operation, float],
    options: SearchOptions,
    deadline: float,
    observer: Observer,
) -> Iterator[Tuned]:
    """The heaviest is always tuned, and the lightest are passed over when time is short."""
    waiting = sorted(weights, key=lambda operation: -weights[operation])
    is_first = True
    while waiting:
        operation, left = waiting[0], deadline - time.monotonic()
        # Each that can be afforded gets the shortest search, and the rest goes by weight.
        afforded = waiting[: max(1, int(left / _SHORTEST_SEARCH))]
        spare = left - _SHORTEST_SEARCH * len(afforded)
        share = weights[operation] / sum(weights[each] for each in afforded)
        budget = max(_SHORTEST_SEARCH + spare * share, 0.1)
        search = Search(laboratory, Problem(operation), replace(options, budget=budget), observer)
        has_time = is_first or left >= _SHORTEST_SEARCH / 2
        result = search.stored(budget / _WORTH_CONTINUING if has_time else 0)
        if result or has_time:
            yield described(laboratory, result or search.run())
        waiting, is_first = waiting[1:], False
