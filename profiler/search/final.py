"""The final race: the best configs and stock modes, built as they will be exported."""

from dataclasses import dataclass

from ..executors.session import Session, default_among, tuned_and_stock
from ..measure.evaluation import Rounds
from ..measure.kernel import Numpy
from ..measure.statistics import MIN_ROUNDS, Speedup
from ..measure.trial import Trial
from ..measure.verdict import Verdict, decide
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..results.store import Phase, Record
from .standings import Standings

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
    tuned_vs_stock: Speedup | None
    numpy_seconds: float | None
    is_conclusive: bool


def finalists(standings: Standings) -> list[Config]:
    stock = standings.ranked(stock=True)
    close = [c for c in stock if standings.score(c) <= _STOCK_MARGIN * standings.score(stock[0])]
    default = [DEFAULT_CONFIG] if DEFAULT_CONFIG in stock else []
    return list(dict.fromkeys([*standings.ranked(stock=False)[:_FINALISTS], *close, *default]))


def final_race(
    session: Session, standings: Standings, deadline: float, allowance: float
) -> Outcome | None:
    """None when no config works. A finalist that fails gives its place to the next."""
    while trials := standings.trials(finalists(standings), alone=True):
        session.verify(trials)
        beside, verdict = library_rivals(session, trials[0].label.operation), None
        if all(trial.is_running for trial in trials):
            rounds = Rounds(MIN_ROUNDS, _MAX_ROUNDS, deadline)
            with session.exclusive():
                verdict = decide(session, *tuned_and_stock(trials), rounds, allowance, beside)
        failed = [trial for trial in trials if not trial.is_running]
        if verdict and not failed:
            return _outcome(session, trials, verdict, next(iter(beside), None))
        for trial in failed:
            standings.disqualify(trial)
    return None


def library_rivals(session: Session, operation: Operation) -> list[Trial[str]]:
    """What a user would call without IREE: numpy on a CPU."""
    is_comparable = session.runner.runtime.cpus and not operation.ranges
    return [Trial.of("numpy", Numpy())] if is_comparable else []


def _outcome(
    session: Session,
    trials: list[Trial[Dispatch]],
    verdict: Verdict[Dispatch],
    numpy: Trial[str] | None,
) -> Outcome:
    winner, stock = verdict.winner, verdict.best_stock
    records = session.save(Phase.FINAL, trials, winner, numpy)
    return Outcome(
        records[trials.index(winner)],
        stock.label.config if stock else None,
        winner.speedup_over(default_among(trials)),
        winner.speedup_over(stock),
        winner.speedup_over(numpy),
        verdict.tuned_vs_stock,
        numpy.timing.seconds if numpy and numpy.is_running else None,
        verdict.is_conclusive,
    )
