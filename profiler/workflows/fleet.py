"""Building one model for each of several CPUs, as `--cpu-arch=A,B,C` asks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from ..backends.registry import BACKENDS
from ..core.errors import ProfilerError
from ..core.target import Target
from ..executors.local import Executor, RunOptions
from ..executors.options import ExecutorOptions
from ..models.delivery.tuned import TunedModel
from ..models.measuring.job import Job, Stopwatch
from ..models.pipeline import build_model
from ..models.planning.known import Known
from ..models.result import ModelResult
from ..results.store import Setting
from ..search.search import SearchOptions

_LEAST_BUDGET_SECONDS = 1.0


@dataclass(frozen=True)
class Member:
    """A member of a fleet is one target."""

    executor: Executor
    setting: Setting
    is_measured: bool
    known: Known = field(default_factory=Known)


@contextmanager
def open_fleet(
    options: ExecutorOptions, run_options: RunOptions, measures: bool, target: Target | None = None
) -> Iterator[list[Member]]:
    """Open `target`, or else each that the flags name. To be measured, one has to run here."""
    given = options.target_flags.get("cpu_arch")
    names = [given]
    if given and "," in given:
        names = list(dict.fromkeys(map(BACKENDS["cpu"].arch_name, given.split(","))))
        if options.scheduler:
            raise ProfilerError("a fleet is not built on a cluster. Drop --scheduler.")
    members, refusals = [], []
    with ExitStack() as stack:
        for name in names:
            own = replace(options, target_flags={**options.target_flags, "cpu_arch": name})
            executor = stack.enter_context(own.open(target))
            try:
                setting = executor.setting(run_options) if measures else None
            except ProfilerError as error:
                refusals.append(error)
                setting = None
            looked_up = setting or executor.setting_for_lookup(run_options)
            members.append(Member(executor, looked_up, setting is not None))
        if len(refusals) == len(members):
            raise refusals[0]
        yield members


def build_fleet(job: Job, members: Sequence[Member], run_options: RunOptions) -> list[TunedModel]:
    """Build those that cannot be measured first, and share the rest of the budget evenly."""
    if len(members) == 1:
        return [build_model(replace(job, known=members[0].known), members[0].executor, run_options)]
    # Weights are named for their content, so one file holds once what the builds have in common.
    packaging, built = replace(job.packaging, keeps_weights_outside=True), dict[int, TunedModel]()
    for place, member in sorted(enumerate(members), key=lambda pair: pair[1].is_measured):
        job.listener.step(f"Building for {member.executor.target.arch}")
        share = max(job.seconds_left / (len(members) - len(built)), _LEAST_BUDGET_SECONDS)
        options = job.options and replace(job.options, budget=share)
        own = replace(
            job,
            folder=job.folder / f"build{place}",
            options=options if member.is_measured else SearchOptions(0),
            known=member.known,
            stopwatch=Stopwatch(),
            packaging=packaging,
        )
        own.folder.mkdir()
        built[place] = build_model(own, member.executor, run_options)
    return [built[place] for place in range(len(members))]


def fleet_result(results: Sequence[ModelResult]) -> ModelResult:
    """Return the first measured build's result, with a note on each other build."""
    shown = next((each for each in results if each.checks), results[0])
    notes = [f"these results are for {shown.target.arch}"] if len(results) > 1 else []
    for each in results:
        if each is shown:
            continue
        outcome = "was not run, so it is neither verified nor timed"
        if each.checks:
            outcome = f"({each.winner}) takes {each.runtime_ms:.4f} ms and matches {each.reference}"
        notes.append(f"the {each.target.arch} build {outcome}")
        notes += [
            f"for {each.target.arch}, the {name} build is left out: {why.rstrip('.')}"
            for name, why in each.problems.items()
        ]
    return replace(shown, notes=(*shown.notes, *notes))
