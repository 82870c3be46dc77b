"""The final race: the best configs and stock modes, built as they will be exported."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.config import DEFAULT_CONFIG, Config
from ..measure.kernel import Numpy
from ..measure.statistics import MIN_ROUNDS, Speedup, speedup
from ..measure.timer import Lane
from .entrant import Entrant
from .laboratory import Laboratory, default_among
from .store import Phase, Record
from .trials import Trials

_FINALISTS = 2
_MAX_ROUNDS = 40
# A stock mode this close to the best one may be the best one.
_STOCK_MARGIN = 1.2


@dataclass(frozen=True)
class Outcome:
    winner: Record
    best_stock: Config | None
    vs_default: Speedup | None
    vs_stock: Speedup | None
    vs_numpy: Speedup | None
    numpy_seconds: float | None


def finalists(trials: Trials) -> list[Config]:
    stock = trials.ranked(stock=True)
    close = [c for c in stock if trials.score(c) <= _STOCK_MARGIN * trials.score(stock[0])]
    default = [DEFAULT_CONFIG] if DEFAULT_CONFIG in stock else []
    return list(dict.fromkeys([*trials.ranked(stock=False)[:_FINALISTS], *close, *default]))


def final_race(laboratory: Laboratory, trials: Trials, deadline: float) -> Outcome | None:
    """None when no config works."""
    while entrants := trials.entrants(finalists(trials), alone=True):
        for entrant in entrants:
            entrant.verify(laboratory.runner)
        numpy = Lane(Numpy())
        if all(entrant.is_running for entrant in entrants):
            with laboratory.quiet():
                laboratory.race(
                    entrants, MIN_ROUNDS, _MAX_ROUNDS, deadline, beside=[numpy], with_yardstick=True
                )
        failed = [entrant for entrant in entrants if not entrant.is_running]
        if not failed:
            return _judge(laboratory, entrants, numpy)
        for entrant in failed:
            trials.disqualify(entrant)
    return None


def _fastest(entrants: Sequence[Entrant], beside: Entrant | None = None) -> Entrant | None:
    """By ratios to `beside`, since medians of ratios to another might rank them otherwise."""
    return max(
        entrants,
        key=lambda each: speedup(each.lane.samples, (beside or entrants[0]).lane.samples).ratio,
        default=None,
    )


def _judge(laboratory: Laboratory, entrants: Sequence[Entrant], numpy: Lane) -> Outcome:
    modes = [entrant for entrant in entrants if entrant.dispatch.config.is_stock]
    tuned = _fastest([entrant for entrant in entrants if entrant not in modes])
    default, stock, winner = default_among(entrants), _fastest(modes, tuned), tuned
    if stock and not (tuned and speedup(tuned.lane.samples, stock.lane.samples).is_faster):
        winner = stock = _fastest(modes, default)
    assert winner
    records = laboratory.save(Phase.FINAL, entrants, winner, numpy)

    def against(lane: Lane | None) -> Speedup | None:
        return speedup(winner.lane.samples, lane.samples) if lane and not lane.error else None

    return Outcome(
        records[entrants.index(winner)],
        stock.dispatch.config if stock else None,
        against(default.lane if default else None),
        against(stock.lane if stock else None),
        against(numpy),
        None if numpy.error else numpy.seconds,
    )
