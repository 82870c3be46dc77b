"""The final race: the best configs and stock modes, built as they will be exported."""

from dataclasses import dataclass
from math import inf

from ..backends.registry import backend_of
from ..executors.session import Session, default_among, tuned_and_stock
from ..measure.cublas import CuBlas, can_race_cublas
from ..measure.evaluation import Rounds
from ..measure.kernel import Numpy
from ..measure.statistics import MIN_ROUNDS, Speedup
from ..measure.timing import SAMPLE_SECONDS
from ..measure.trial import Trial
from ..measure.verdict import Verdict, decide
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Config, Dispatch
from ..results.store import Phase, Record
from .standings import FAR_BEHIND, Standings

_FINALISTS = 2
_MAX_ROUNDS = 40
# A stock mode this close to the best one may be the best one.
_STOCK_MARGIN = 1.2
# When the rounds do not fit, few will do against stock modes that are far behind.
_FEW_ROUNDS = 2


@dataclass(frozen=True)
class Outcome:
    winner: Record
    best_stock: Config | None
    vs_default: Speedup | None
    vs_stock: Speedup | None
    vs_library: Speedup | None
    tuned_vs_stock: Speedup | None
    library: str
    """The library is `numpy` or `cublas`."""
    library_seconds: float | None
    is_conclusive: bool


def finalists(standings: Standings) -> list[Config]:
    stock = standings.ranked(stock=True)
    close = [c for c in stock if standings.score(c) <= _STOCK_MARGIN * standings.score(stock[0])]
    default = [DEFAULT_CONFIG] if DEFAULT_CONFIG in stock else []
    return list(dict.fromkeys([*standings.ranked(stock=False)[:_FINALISTS], *close, *default]))


def seconds_to_race(standings: Standings, libraries: int) -> float:
    """Estimate the least time that a full race needs, counting a library as the fastest config."""
    scores = [standings.score(config) for config in finalists(standings)]
    scores += scores[:libraries]
    return (MIN_ROUNDS + 2) * sum(score + min(score, 0.05) + SAMPLE_SECONDS for score in scores)


def final_race(
    session: Session, standings: Standings, deadline: float, allowance: float
) -> Outcome | None:
    """Race the finalists, replacing any that fails with the next best. Return None if all fail."""
    while configs := finalists(standings):
        stock = [each for each in configs if each.is_stock]
        is_brief = (
            session.clock() + seconds_to_race(standings, 1) > deadline
            and bool(stock)
            and all(map(standings.is_far_behind, stock))
        )
        trials = standings.trials([configs[0], *stock] if is_brief else configs, alone=True)
        with session.exclusive():
            session.verify(trials[:1] if is_brief and standings.is_short_of_time else trials)
        beside, verdict = library_rivals(session, trials[0].label.operation), None
        if all(trial.is_running for trial in trials):
            few = 1 if standings.is_short_of_time else _FEW_ROUNDS
            rounds = Rounds(few if is_brief else MIN_ROUNDS, _MAX_ROUNDS, deadline)
            with session.exclusive():
                verdict = decide(
                    session,
                    *tuned_and_stock(trials),
                    rounds,
                    allowance,
                    beside,
                    FAR_BEHIND if is_brief else inf,
                )
                session.verify([verdict.winner] if verdict else ())
        failed = [trial for trial in trials if not trial.is_running]
        if verdict and not failed:
            return _outcome(session, trials, verdict, next(iter(beside), None))
        for trial in failed:
            standings.disqualify(trial)
    return None


def library_rivals(session: Session, operation: Operation) -> list[Trial[str]]:
    """List what a user would call without IREE: numpy on a CPU, or cuBLAS through PyTorch."""
    runner = session.runner
    if runner.runtime.driver == "cuda" and can_race_cublas(operation):
        repeats = (
            1
            if runner.cold
            else backend_of(session.target).repeats(operation.flops, operation.bytes)
        )
        return [Trial.of("cublas", CuBlas(runner.runtime.index, repeats))]
    return [Trial.of("numpy", Numpy())] if runner.runtime.cpus and not operation.ranges else []


def _outcome(
    session: Session,
    trials: list[Trial[Dispatch]],
    verdict: Verdict[Dispatch],
    library: Trial[str] | None,
) -> Outcome:
    winner, stock = verdict.winner, verdict.best_stock
    records = session.save(Phase.FINAL, trials, winner, library)
    return Outcome(
        records[trials.index(winner)],
        stock.label.config if stock else None,
        winner.speedup_over(default_among(trials)),
        winner.speedup_over(stock),
        winner.speedup_over(library),
        verdict.tuned_vs_stock,
        library.label if library else "numpy",
        library.timing.seconds if library and library.is_running else None,
        verdict.is_conclusive,
    )
