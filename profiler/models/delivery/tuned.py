"""The deliver stage: the build that is handed over, and the result that describes it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from math import isfinite, nan
from pathlib import Path

from ...core.program import Program, Status
from ...measure.kernel import Kernel
from ...measure.measurement import WorkloadResult
from ...measure.trial import Trial
from ...operations.base import Operation
from ...operations.cases import Case
from ...recipes.config import Dispatch
from ...recipes.programs import program_for
from ...results.store import as_exported
from ...results.tuned_json import TunedEntry, parse_entry
from ...runtime.description import DescribedDispatch
from ...toolchain.cache import Build
from ...toolchain.compiler import Compiler
from ..checking.references import WrongModelError
from ..measuring.baseline import race_baseline
from ..measuring.contest import TUNED, Contest
from ..measuring.job import Job
from ..measuring.precision.account import unmeasured_account
from ..measuring.precision.hint import hint_for
from ..measuring.precision.stage import PrecisionStage
from ..measuring.profiling import described_dispatches, profile_in
from ..measuring.search import Findings, shares_of
from ..model import MAIN
from ..narrowing.plans import remarks_on
from ..planning.plan import Plan
from ..planning.precision import AUTO, PrecisionPlan
from ..result import NOTHING_RUN, ModelChecks, ModelOp, ModelProfile, ModelResult
from ..rewriting.builds import DEFAULT, Rewritten


@dataclass(frozen=True)
class TunedModel:
    result: ModelResult
    kernel: Kernel
    program: Program
    dispatches: Mapping[str, DescribedDispatch]
    entries: Sequence[TunedEntry]
    plan: Plan

    @property
    def precision(self) -> PrecisionPlan | None:
        """A stock mode that won is exact, whatever the plan says."""
        return self.plan.precision if self.result.winner == TUNED else None


def deliver_unchecked(job: Job, compiler: Compiler, ours: Rewritten, build: Build) -> TunedModel:
    program, plan = ours.program, ours.plan.precision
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
        notes=(NOTHING_RUN, *(remarks_on(plan, compiler.target) if plan else ())),
        precision=unmeasured_account(plan) if plan else None,
    )
    kernel = Kernel(compiler.cache.path(build), MAIN, parameters=program.parameters)
    dispatches = described_dispatches(job.model, build, ours)
    entries = job.known.worth_keeping(ours.plan, compiler.target)
    return TunedModel(result, kernel, program, dispatches, entries, ours.plan)


def deliver(
    contest: Contest, ours: Rewritten, findings: Findings, stage: PrecisionStage | None = None
) -> TunedModel:
    job, trials, verdict = contest.job, contest.trials, contest.race()
    # A precision that the user named is delivered even if an exact stock mode is faster.
    is_named = ours.plan.precision and job.precision.mode != AUTO and contest.tuned
    delivered = job.earlier.winner if job.earlier else TUNED if is_named else ""
    winner, stock = trials.get(delivered, verdict.winner), verdict.best_stock
    final = winner if winner.label == TUNED else _packaged(contest, winner.label)
    sizes_ms = contest.times_by_size()
    baseline, timings = race_baseline(contest, final) if job.races_baseline else ("", [])
    if timings and timings[0].sizes:
        sizes_ms.setdefault(winner.label, {each.sizes: each.runtime_ms for each in timings})
    profile = contest.profiles.get(final.kernel) or profile_in(contest, final, ours)
    entries = job.known.updated(findings.entries).worth_keeping(ours.plan, contest.session.target)
    ops = ours.outcomes(trials[TUNED].build if TUNED in trials else None)
    checks = _checks(contest, final, ours.plan)
    result = ModelResult(
        target=contest.session.target,
        winner=winner.label,
        runtime_ms=winner.timing.seconds * 1e3,
        best_stock=stock.label if stock else "",
        speedup_vs_default=winner.speedup_over(trials.get(DEFAULT)),
        speedup_vs_stock=winner.speedup_over(stock),
        ops=tuple(_with_times(ops, ours.plan, profile, entries, findings)),
        problems={name: trial.reason for name, trial in trials.items() if not trial.is_running},
        compile_flags=winner.program.flags,
        budget=job.budget,
        builds_ms={name: t.timing.seconds * 1e3 for name, t in trials.items() if t.timing.samples},
        is_conclusive=verdict.is_conclusive,
        tuned_vs_stock=verdict.tuned_vs_stock,
        reference=checks.reference,
        sizes_ms=sizes_ms,
        profile=profile,
        notes=tuple(contest.notes),
        seconds=job.stopwatch.seconds,
        baseline=baseline,
        timings=tuple(timings),
        checks=checks,
    )
    if stage:
        result = replace(result, precision=stage.account(ours, final, profile))
    elif profile and not job.precision.mode:
        result = replace(result, hint=hint_for(ours.plan, profile, contest.session.target))
    _store(contest, result, winner)
    if contest.tuned:
        entries = _with_plan(entries, result)
    dispatches = described_dispatches(job.model, final.build, ours)
    return TunedModel(result, final.kernel, final.program, dispatches, entries, ours.plan)


def _checks(contest: Contest, final: Trial[str], plan: Plan) -> ModelChecks:
    replaced = [part for part in plan.parts if part.is_replaced and final.label == TUNED]
    return ModelChecks(
        reference=contest.checker.reference or "IREE's untuned build",
        samples=tuple(
            case.label for each in contest.checker.workloads.values() for case in each.checks
        ),
        error=contest.checker.largest_error(final),
        tolerance=max(map(_tolerance, contest.checker.workloads[MAIN].checks))
        if plan.precision
        else max(case.relative for case in contest.checker.workloads[MAIN].checks),
        replacements=sum(not part.unchecked for part in replaced),
        unchecked={part.name: part.unchecked for part in replaced if part.unchecked},
        cuts=tuple(contest.checker.cuts),
    )


def _tolerance(case: Case) -> float:
    return max(filter(isfinite, case.spread), default=case.relative)


def _with_times(
    ops: Sequence[ModelOp],
    plan: Plan,
    profile: ModelProfile | None,
    entries: Sequence[TunedEntry],
    findings: Findings,
) -> list[ModelOp]:
    """Add each op's share of the model's time, and the times that it had on its own."""
    operations = [part.operation for part in plan.parts if part.operation]
    shares = {op.name: share for op, share in shares_of(operations, profile).items()}
    counts = Counter(each.name for each in operations)
    parsed = (parse_entry(entry) for entry in entries if not entry.is_share_of_model)
    times = {(e.operation.name, o.config): o.runtime_ms for e in parsed for o in e.options}
    timed = []
    for op in ops:
        if op.config and op.config.is_stock:
            op = replace(op, applied=False, reason="nothing beat IREE's own choice")
        if op.name in shares:
            op = replace(
                op,
                share=shares[op.name] * op.count / counts[op.name],
                default_ms=findings.default_ms.get(op.name),
                runtime_ms=times.get((op.name, op.config)) if op.config else None,
            )
        timed.append(op)
    return sorted(timed, key=lambda op: -(op.share or 0))


def _with_plan(entries: Sequence[TunedEntry], result: ModelResult) -> list[TunedEntry]:
    """Add an entry for each op that was checked and not searched, so that the plan is whole."""
    by_name = {entry.operation: entry for entry in entries}
    searched = {entry.operation for entry in entries if not entry.is_share_of_model}
    whole_ms = result.profile.runtime_ms if result.profile else result.runtime_ms
    for op in reversed(result.ops):
        if op.applied and op.config and op.share and op.name not in searched:
            dispatch = Dispatch(Operation.parse(op.name), op.config)
            program = as_exported(program_for(dispatch, result.target))
            by_name[op.name] = TunedEntry(
                operation=op.name,
                config=op.config.to_dict(),
                verified=True,
                runtime_ms=op.share * whole_ms / op.count,
                is_share_of_model=True,
                function=program.function,
                mlir=program.mlir,
                compile_flags=list(program.flags),
            )
    return list(by_name.values())


def _packaged(contest: Contest, mode: str) -> Trial[str]:
    """A stock mode is raced with its weights as they came, so it is built again to be delivered."""
    (trial,) = contest.session.build({mode: contest.builds.stock(is_final=True)[mode]})
    if not contest.checker.is_right(trial):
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
    measured = contest.job.earlier or result  # A later race has no samples and no baseline.
    if measured.precision:
        gain = measured.speedup_vs_baseline
        notes["precision"] = asdict(measured.precision)
        notes["peers"] = {measured.baseline: gain.ratio} if gain else {}
    name, samples = Path(contest.job.model.name).name, tuple(winner.timing.samples)
    contest.session.save_workload(
        WorkloadResult(
            "model", name, Status.VERIFIED, "", samples, winner.build.seconds, notes=notes
        )
    )
