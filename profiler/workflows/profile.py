"""Verifying and timing the dispatches of a Manifest."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from ..core.errors import ProfilerError
from ..core.files import Workspace
from ..core.program import Status
from ..executors.local import Executor, RunOptions
from ..executors.session import Session, default_among, tuned_and_stock
from ..generators.sweep import check_fits_memory
from ..manifest import Manifest
from ..measure.evaluation import Rounds
from ..measure.measurement import Measurement
from ..measure.trial import Trial
from ..measure.verdict import Verdict, allowance_for, decide
from ..measure.verify import OperationWorkload
from ..operations.base import Operation
from ..recipes.config import DEFAULT_CONFIG, Dispatch
from ..results.store import Phase, Record
from ..results.tuned_json import TunedEntry
from ..results.winners import best_entry
from ..search.final import library_rivals
from .commands import save_commands
from .compile import CompileResult, compile_manifest
from .sources import read_source

_DRIFT = 0.15
_FINALISTS = 3
_REPETITIONS = 7
# What timing is of the work on an operation, for the progress bar.
_TIMING_SHARE = 0.7


@dataclass(frozen=True)
class ProfileOptions:
    verify: bool = True
    time: bool = True
    repetitions: int | None = None
    """If no number of repetitions is given, an undecided final race goes on."""
    launches: int | None = None
    save_commands: bool = False

    def __post_init__(self) -> None:
        if any(count is not None and count < 1 for count in (self.repetitions, self.launches)):
            raise ProfilerError("the repetitions and the batch size must be 1 or more.")


@dataclass(frozen=True)
class Profiled:
    operation: Operation
    measurements: list[Measurement]
    """The winner comes first, then the others from the fastest, and failures last."""
    entry: TunedEntry | None
    verdict: Verdict[Dispatch] | None

    @property
    def contradicted(self) -> list[Measurement]:
        """List those whose speed-up, from paired rounds, is not what the medians' ratio says."""
        seconds = {each.dispatch.config: each.seconds for each in self.measurements}
        default = seconds.get(DEFAULT_CONFIG)
        found = []
        for each in self.measurements:
            if not (default and each.seconds and each.speedup):
                continue
            stated, shown = round(each.speedup, 2), round(default / each.seconds, 2)
            if (stated - 1) * (shown - 1) < 0 or abs(
                each.speedup * each.seconds / default - 1
            ) > _DRIFT:
                found.append(each)
        return found

    @property
    def failed(self) -> bool:
        """A config that IREE refuses is only reported, as long as another works."""
        statuses = {measurement.status for measurement in self.measurements}
        misbehaved = statuses & {Status.WRONG, Status.RUN_FAILED}
        return bool(misbehaved) or all(status.failed for status in statuses)


def profile_manifest(
    manifest: Manifest,
    executor: Executor,
    run_options: RunOptions,
    options: ProfileOptions,
    on_compiling: Callable[[Iterator[CompileResult]], object] = list,
    advance: Callable[[float], None] = lambda dispatches: None,
) -> Generator[Profiled, None, None]:
    """Compile what is missing, and return a generator that profiles each operation. `on_compiling`
    must exhaust the iterator that it gets."""
    workspace, compiler, groups = executor.workspace, executor.compiler, manifest.by_operation()
    for operation in groups:
        check_fits_memory(operation, executor.runtime.memory_bytes)
    on_compiling(compile_manifest(manifest, workspace, compiler))
    compiler.options = replace(compiler.options, force=False)
    if options.save_commands:
        save_commands(manifest, workspace, executor.runtime)

    def work(session: Session, dispatches: list[Dispatch]) -> Profiled:
        return Profiler(workspace, session, options, advance).profile(dispatches)

    return executor.each(run_options, work, groups.values())


@dataclass
class Profiler:
    workspace: Workspace
    session: Session
    options: ProfileOptions
    advance: Callable[[float], None] = lambda dispatches: None

    def profile(self, dispatches: Sequence[Dispatch]) -> Profiled:
        """Verify and time the dispatches of one operation."""
        session, operation, verdict = self.session, dispatches[0].operation, None
        session.runner.use(OperationWorkload(operation))
        trials = session.build(read_source(self.workspace, session.target, dispatches))
        with session.exclusive():
            records = self._sweep(trials)
            if self.options.time:
                verdict, final = self._final(trials)
                records += final
        records = sorted({r.measurement.dispatch: r for r in records}.values(), key=_rank)
        measurements = [record.measurement for record in records]
        return Profiled(operation, measurements, best_entry(session.store, records), verdict)

    @property
    def _rounds(self) -> Rounds:
        return Rounds(self.options.repetitions or _REPETITIONS)

    def _sweep(self, trials: list[Trial[Dispatch]]) -> list[Record]:
        session, options, records = self.session, self.options, []
        timing_share = _TIMING_SHARE if options.time else 0
        for trial in trials:
            trial.timing.launches = options.launches or 0
            session.verify([trial] if options.verify else [])
            if not trial.is_running or not options.time:
                records += session.save(Phase.SWEEP, [trial])
            self.advance(1 - timing_share)
        if options.time:
            running = [trial for trial in trials if trial.is_running]
            on_round = partial(self.advance, timing_share * len(trials) / self._rounds.least)
            session.race(running, self._rounds, with_drift_probe=True, on_round=on_round)
            records += session.save(Phase.SWEEP, running)
        return records

    def _final(
        self, trials: Sequence[Trial[Dispatch]]
    ) -> tuple[Verdict[Dispatch] | None, list[Record]]:
        """Race the best again, since the samples that picked them flatter them."""
        session, count = self.session, _FINALISTS
        ranked = sorted((t for t in trials if t.is_running), key=lambda t: t.timing.seconds)
        stock = [trial for trial in ranked if trial.label.config.is_stock]
        baselines = [*stock[:1], *filter(None, [default_among(stock)])]
        allowance = 0 if self.options.repetitions else allowance_for(0)
        while True:
            chosen = dict.fromkeys([*ranked[:count], *baselines])
            finalists, others = [t.reset() for t in chosen], [t for t in ranked if t not in chosen]
            library = library_rivals(session, ranked[0].label.operation) if ranked else []
            verdict = decide(session, *tuned_and_stock(finalists), self._rounds, allowance, library)
            best = verdict.winner.timing.seconds if verdict else inf
            # If the machine slowed down, an older time would top the table: that one runs too.
            if not others or best <= others[0].timing.seconds:
                winner = verdict.winner if verdict else None
                return verdict, session.save(Phase.FINAL, finalists, winner, *library)
            count += sum(trial.timing.seconds < best for trial in others)


def _rank(record: Record) -> tuple[bool, bool, float]:
    measurement = record.measurement
    return measurement.status.failed, record.phase != Phase.WINNER, measurement.seconds or 0
