"""The deliver stage: the build that is handed over, and the result that describes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import nan
from pathlib import Path

from ...core.program import Program, Status
from ...measure.kernel import Kernel
from ...measure.measurement import WorkloadResult
from ...measure.trial import Trial
from ...measure.verdict import Verdict
from ...results.tuned_json import TunedEntry
from ...runtime.description import DescribedDispatch
from ...toolchain.cache import Build
from ...toolchain.compiler import Compiler
from ..checking.references import WrongModelError
from ..measuring.contest import TUNED, Contest
from ..measuring.job import Job
from ..measuring.profiling import described_dispatches, profile_in
from ..measuring.search import Findings
from ..model import MAIN
from ..result import ModelResult
from ..rewriting.builds import DEFAULT, Rewritten


@dataclass(frozen=True)
class TunedModel:
    result: ModelResult
    kernel: Kernel
    program: Program
    dispatches: Mapping[str, DescribedDispatch]
    entries: Sequence[TunedEntry] = ()


def deliver_unchecked(job: Job, compiler: Compiler, ours: Rewritten, build: Build) -> TunedModel:
    program = ours.program
    result = ModelResult(
        target=compiler.target,
        winner=TUNED,
        runtime_ms=nan,
        best_stock=DEFAULT,
        speedup_vs_default=None,
        speedup_vs_stock=None,
        ops=tuple(ours.outcomes(build)),
        problems={},
        compile_flags=program.flags,
        seconds=job.stopwatch.seconds,
        budget=0,
        notes=("nothing was run, so the build is neither verified nor timed",),
    )
    kernel = Kernel(compiler.cache.path(build), MAIN, parameters=program.parameters)
    return TunedModel(result, kernel, program, described_dispatches(job.model, build, ours))


def deliver(
    contest: Contest, verdict: Verdict[str], ours: Rewritten, findings: Findings
) -> TunedModel:
    job, trials, winner, stock = contest.job, contest.trials, verdict.winner, verdict.best_stock
    final = winner if winner.label == TUNED else _packaged(contest, winner.label)
    ops = ours.outcomes(trials[TUNED].build if TUNED in trials else None)
    result = ModelResult(
        target=contest.session.target,
        winner=winner.label,
        runtime_ms=winner.timing.seconds * 1e3,
        best_stock=stock.label if stock else "",
        speedup_vs_default=winner.speedup_over(trials.get(DEFAULT)),
        speedup_vs_stock=winner.speedup_over(stock),
        ops=tuple(findings.with_times(ops)),
        problems={name: trial.reason for name, trial in trials.items() if not trial.is_running},
        compile_flags=winner.program.flags,
        budget=job.options.budget,
        builds_ms={name: t.timing.seconds * 1e3 for name, t in trials.items() if t.timing.samples},
        is_conclusive=verdict.is_conclusive,
        tuned_vs_stock=verdict.tuned_vs_stock,
        reference=contest.reference or "IREE's untuned build",
        sizes_ms=contest.times_by_size(),
        profile=profile_in(contest, final, ours),
        notes=tuple(contest.notes),
        seconds=job.stopwatch.seconds,
    )
    _store(contest, result, winner)
    dispatches = described_dispatches(job.model, final.build, ours)
    return TunedModel(result, final.kernel, final.program, dispatches, findings.entries)


def _packaged(contest: Contest, mode: str) -> Trial[str]:
    """A stock mode is raced with its weights as they came, so it is built again to be delivered."""
    (trial,) = contest.session.build({mode: contest.builds.stock(is_final=True)[mode]})
    if not contest.is_right(trial):
        raise WrongModelError(f"its {mode} build failed: {trial.reason}")
    return trial


def _store(contest: Contest, result: ModelResult, winner: Trial[str]) -> None:
    notes = {
        "winner": winner.label,
        "builds": {name: ms / 1e3 for name, ms in result.builds_ms.items()},
        "ops": [op.to_dict() for op in result.ops],
        "profile": result.profile and result.profile.to_dict(),
        "sizes_ms": result.sizes_ms,
    }
    name, samples = Path(contest.job.model.name).name, tuple(winner.timing.samples)
    contest.session.save_workload(
        WorkloadResult(
            "model", name, Status.VERIFIED, "", samples, winner.build.seconds, notes=notes
        )
    )
