"""Tuning a whole model."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from ..core.arrays import Array
from ..core.errors import ProfilerError, error_context
from ..core.program import Status
from ..core.sizes import value_at, variables_of
from ..executors.session import Session
from ..generators.configs import first_guesses
from ..measure.kernel import Kernel
from ..measure.measurement import WorkloadResult, best_ceilings
from ..measure.trial import Trial
from ..measure.verdict import Verdict, allowance_for
from ..operations.base import Operation
from ..results.tuned_json import TunedEntry
from ..runtime.description import DescribedDispatch
from ..search.search import Observer, SearchOptions
from .budget import FirstLook, pooled, shares_of, spend, survey, with_times
from .builds import ModelBuilds, Packaging, Rewritten
from .checking import checked
from .contest import DEFAULT, TUNED, Contest
from .delivery.tuned import TunedModel, described_dispatches
from .matching.match import Match
from .matching.sites import Fit, find_sites
from .model import MAIN, Model, refusal
from .plan import NO_RECIPE, Configs, best_plan, for_a_model
from .profiling import ModelProfile, profile_of
from .references import (
    WrongModelError,
    check_informative,
    expecting,
    first_difference,
    workloads_for,
)
from .result import ModelOp, ModelResult
from .signature import point_label, ranges_of, timed_points
from .sources import Source

_DRAFT = "draft"
_WRITTEN_BYTES_A_SECOND = 25e6
"""Weights are written out as text, read back, and copied twice more."""
# IREE's other modes are left out if each would take longer to build than this, and than this
# share of the budget, while the draft is already so many times faster than the default.
_LONG_BUILD_SECONDS, _LONG_BUILD_SHARE, _FAR_AHEAD = 8, 0.05, 1.5
_SECONDS_A_GUESS, _SURVEY_SHARE, _MOST_GUESSES = 0.3, 0.45, 8


@dataclass(frozen=True)
class Listener:
    """Is told how far a model's tuning is."""

    step: Callable[[str], None] = lambda text: None
    survey: Callable[[Sequence[ModelOp]], None] = lambda ops: None
    search: Observer = lambda progress: None


@dataclass
class ModelTuner:
    session: Session
    options: SearchOptions
    folder: Path
    """For files that last as long as the result."""
    listener: Listener = field(default_factory=Listener)
    started: float = field(default_factory=time.monotonic)
    packaging: Packaging = field(default_factory=Packaging)
    typical: Sequence[Mapping[str, int]] = ()
    notes: list[str] = field(default_factory=list)
    _build_seconds: float = field(default=0, init=False)
    """The longest that a build of the whole model has taken."""

    def tune(
        self, model: Model, samples: Mapping[str, Array], source: Source | None = None
    ) -> TunedModel:
        """Without a source, IREE's default build says what is right."""
        whole, deadline = self.session.for_models(), self.started + self.options.budget
        packaging = replace(self.packaging, can_read_files=whole.runner.is_local)
        builds = ModelBuilds(model, self.folder, whole.compiler, packaging)
        with error_context(model.name):
            contest = Contest(whole, workloads_for(builds, samples, self.typical))
            self.listener.step("Compiling IREE's default, and a draft")
            graph, guesses = builds.graph(), Configs(whole.target, (), guesses=True)
            sites = find_sites(graph, partial(self._rating, guesses))
            draft = builds.rewritten(graph, best_plan(sites, guesses, NO_RECIPE), is_final=False)
            del graph, sites
            reference, weights = self._open(contest, builds, draft, source)
        counts = Counter(each.operation.canonical() for each in draft.placed if each.operation)
        self.listener.survey(
            [
                ModelOp(op.name, counts[op], None, False, share=share)
                for op, share in weights.items()
            ]
        )
        self._set_typical(draft, model)
        closing_seconds = 2 + builds.weight_bytes / _WRITTEN_BYTES_A_SECOND / 4
        reserve = (
            1.5 * self._build_seconds
            + 0.3 * len(counts)
            + builds.weight_bytes / _WRITTEN_BYTES_A_SECOND
        )
        looks, entries = self._search(
            counts, weights, deadline - reserve - contest.seconds_to_race - closing_seconds
        )
        rewritten = self._apply(builds, entries, contest)
        self.listener.step("Checking and racing the builds")
        with error_context(model.name):
            verdict = contest.finish(deadline - closing_seconds, allowance_for(self.options.budget))
            chosen = self._deliverable(builds, contest, verdict.winner)
        tuned = contest.trials.get(TUNED)
        missing = (
            tuned.build.missing if tuned and not tuned.build.failure else rewritten.program.evidence
        )
        ops = with_times(rewritten.outcomes(missing), counts, weights, looks, entries)
        dispatches = described_dispatches(model, chosen.build, rewritten.placed)
        result = replace(self._result(contest, verdict, ops), reference=reference)
        result = replace(
            result,
            sizes_ms=self._by_size(contest, model),
            profile=self._profile(contest, model, chosen.kernel, dispatches),
        )
        self._store(model, result, verdict.winner)
        return TunedModel(result, chosen.kernel, chosen.program, dispatches, entries)

    def _rating(self, configs: Configs, match: Match) -> Fit:
        fits_memory = match.operation.verification_bytes <= self.session.runner.runtime.memory_bytes
        return configs.rating(match) if fits_memory else Fit.NONE

    def _open(
        self, contest: Contest, builds: ModelBuilds, draft: Rewritten, source: Source | None
    ) -> tuple[str, dict[Operation, float]]:
        """Check the stock builds. Returns what against, and each operation's share of the draft."""
        model, stock = builds.model, builds.stock()
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._run_source, source, contest)
            contest.enter(
                {
                    DEFAULT: stock.pop(DEFAULT),
                    **({_DRAFT: draft.program} if draft.program.evidence else {}),
                }
            )
            reference = running.result()
        drafted = contest.trials.pop(_DRAFT, None)
        unchecked = [name for name in contest.workloads if name != MAIN or not reference]
        contest.take_reference(unchecked)
        contest.check()
        default, profile = contest.trials[DEFAULT], None
        if drafted and drafted.is_running:
            profile = self._profile(
                contest,
                model,
                drafted.kernel,
                described_dispatches(model, drafted.build, draft.placed),
                0.5,
            )
        is_slow = default.build.seconds > max(
            _LONG_BUILD_SECONDS, _LONG_BUILD_SHARE * self.options.budget
        )
        if default.is_running and is_slow and drafted and self._is_far_ahead(drafted, default):
            self.notes += [
                f"IREE's modes {' and '.join(stock)} were not built, to save time"
            ] * bool(stock)
        elif stock:
            self.listener.step("Compiling IREE's other modes")
            contest.enter(stock)
            contest.take_reference(() if default.is_running else unchecked)
            contest.check()
        # What IREE cannot build, or gets wrong, may lie in the ops that we replace.
        if not contest.running() and not (reference and drafted and contest.is_right(drafted)):
            raise self._failure(contest, model, source, reference)
        self._build_seconds = max(
            each.build.seconds for each in (drafted, *contest.running()) if each
        )
        check_informative(contest.workloads[MAIN])
        self.notes += [
            f"{name} is kept, and neither tuned nor checked: its inputs are not all tensors "
            "of known sizes"
            for name, own in model.others.items()
            if own is None
        ]
        return reference or "IREE's untuned build", shares_of(draft, profile)

    def _is_far_ahead(self, draft: Trial[str], default: Trial[str]) -> bool:
        self.session.calibrate(draft)
        return (
            draft.is_running
            and _FAR_AHEAD * draft.timing.call_seconds < default.timing.call_seconds
        )

    def _run_source(self, source: Source | None, contest: Contest) -> str:
        workload = contest.workloads[MAIN]
        try:
            reference = source and source.reference([case.inputs for case in workload.checks])
        except ProfilerError as error:
            self.notes.append(
                f"it is not checked against its source, since {str(error).rstrip('.')}"
            )
            return ""
        finally:
            if source:
                source.close()
        if reference:
            contest.workloads[MAIN] = expecting(workload, reference)
        return reference.runtime if reference else ""

    def _failure(
        self, contest: Contest, model: Model, source: Source | None, reference: str
    ) -> ProfilerError:
        trials = list(contest.trials.values())
        wrong = next((trial for trial in trials if trial.status == Status.WRONG), None)
        if wrong and source and reference:
            self.listener.step("Looking for the first node that differs")
            case = next(
                c
                for c in contest.workloads[MAIN].checks
                if f"on {c.label}," in wrong.reason or c is contest.workloads[MAIN].checks[-1]
            )
            node = first_difference(
                source, model, case, self.session.for_models(), self.folder / "nodes"
            )
            return WrongModelError(
                f"IREE does not give {reference}'s values, so no model was written: "
                f"{wrong.reason}.{node}"
            )
        if trials[0].build.failure:
            return ProfilerError(refusal(model, trials[0].reason))
        return ProfilerError(
            f"it fails on the sample inputs: {trials[0].reason}. Give it valid ones with --inputs."
        )

    def _set_typical(self, draft: Rewritten, model: Model) -> None:
        points = timed_points(model.inputs, self.typical) if self.typical else []
        typical = {
            op.canonical(): [
                {name: value_at(size, point) for name, size in op.ranges} for point in points
            ]
            for op in (each.operation for each in draft.placed)
            if op
            and op.ranges
            and points
            and set(variables_of(size for _, size in op.ranges)) <= set(points[0])
        }
        self.options = replace(self.options, typical=typical)

    def _search(
        self, counts: Mapping[Operation, int], weights: Mapping[Operation, float], deadline: float
    ) -> tuple[dict[Operation, FirstLook], list[TunedEntry]]:
        session, options = self.session, self.options
        self.listener.step("Timing the model's operations")
        spare = max(
            0, _SURVEY_SHARE * (deadline - session.clock()) / _SECONDS_A_GUESS - 2 * len(counts)
        )
        guesses = {
            op: first_guesses(
                op, session.target, min(_MOST_GUESSES, 1 + round(spare * weights[op]))
            )
            for op in counts
        }
        looks = survey(session, guesses, options)
        shared = pooled({op: weights[op] for op in counts if guesses[op]})
        searches = list(
            spend(
                session,
                shared,
                options,
                deadline - 0.5 * (len(counts) - len(shared)),
                self.listener.search,
            )
        )
        found = {tuned.result.operation: tuned.entry for tuned in searches}
        winners = {
            each.result.operation.without_epilogue(): each.result.config for each in searches
        }
        loans = {op: winners.get(op.without_epilogue()) for op in counts if op not in found}
        looks |= survey(
            session, {op: [c] for op, c in loans.items() if c and not c.is_stock}, options
        )
        return looks, list(filter(None, (found.get(op) or looks[op].entry for op in counts)))

    def _apply(
        self, builds: ModelBuilds, entries: Sequence[TunedEntry], contest: Contest
    ) -> Rewritten:
        self.listener.step("Checking each replacement")
        graph, configs = (
            builds.graph(),
            Configs(builds.target, list(map(for_a_model, entries)), guesses=True),
        )
        plan = best_plan(find_sites(graph, partial(self._rating, configs)), configs, NO_RECIPE)
        plan = checked(self.session, graph, plan)
        self.listener.step("Compiling the tuned model")
        rewritten = builds.rewritten(graph, plan, is_final=True)
        del graph, plan
        if rewritten.program.evidence:
            contest.enter({TUNED: rewritten.program})
        return rewritten

    def _deliverable(self, builds: ModelBuilds, contest: Contest, winner: Trial[str]) -> Trial[str]:
        """A stock build was raced with its weights as they came, and not as they are delivered."""
        if winner.label == TUNED:
            return winner
        final = Contest(self.session.for_models(), contest.workloads)
        final.enter({winner.label: builds.stock(is_final=True)[winner.label]})
        final.check()
        if not final.running():
            raise WrongModelError(
                f"its {winner.label} build failed: {final.trials[winner.label].reason}"
            )
        return final.running()[0]

    def _profile(
        self,
        contest: Contest,
        model: Model,
        kernel: Kernel,
        known: Mapping[str, DescribedDispatch],
        seconds: float = 1.0,
    ) -> ModelProfile | None:
        runner, points = self.session.runner, timed_points(model.inputs, self.typical)
        if not runner.is_local or not runner.runtime.cpus:
            return None
        sizes = {name: points[-1][each] for name, each in ranges_of(model.inputs).items()}
        known = {
            name: each
            for name, each in known.items()
            if all(set(n) <= set(sizes) for t in each.sizes.values() for _, n in t)
        }
        ceilings = best_ceilings(self.session.store.workloads(self.session.run.setting))
        seconds = min(seconds, self.options.budget / 100)
        with suppress(ProfilerError), self.session.exclusive():
            return profile_of(
                kernel,
                contest.workloads[MAIN].timed[-1],
                runner.runtime,
                known,
                sizes,
                ceilings,
                seconds,
            )
        return None

    def _by_size(self, contest: Contest, model: Model) -> dict[str, dict[str, float]]:
        runner, points, found = self.session.runner, timed_points(model.inputs, self.typical), {}
        runner.use(contest.workloads[MAIN])
        for trial in contest.running() if points[0] and runner.is_local else ():
            if trial.timing.samples:
                runner.sample(trial.kernel, 1, warm_up=True)
                pairs = zip(points, runner.size_seconds(), strict=True)
                found[trial.label] = {
                    point_label(model.inputs, p): seconds * 1e3 for p, seconds in pairs
                }
        return found

    def _result(self, contest: Contest, verdict: Verdict[str], ops: list[ModelOp]) -> ModelResult:
        trials, chosen, stock = contest.trials, verdict.winner, verdict.best_stock
        return ModelResult(
            target=self.session.target,
            winner=chosen.label,
            runtime_ms=chosen.timing.seconds * 1e3,
            best_stock=stock.label if stock else "",
            speedup_vs_default=chosen.speedup_over(trials[DEFAULT]),
            speedup_vs_stock=chosen.speedup_over(stock),
            ops=tuple(ops),
            problems={name: trial.reason for name, trial in trials.items() if not trial.is_running},
            compile_flags=chosen.program.flags,
            seconds=time.monotonic() - self.started,
            budget=self.options.budget,
            builds_ms={
                name: t.timing.seconds * 1e3 for name, t in trials.items() if t.timing.samples
            },
            is_conclusive=verdict.is_conclusive,
            tuned_vs_stock=verdict.tuned_vs_stock,
            notes=tuple(self.notes),
        )

    def _store(self, model: Model, result: ModelResult, chosen: Trial[str]) -> None:
        notes = {
            "winner": chosen.label,
            "builds": {name: ms / 1e3 for name, ms in result.builds_ms.items()},
            "ops": [op.to_dict() for op in result.ops],
            "profile": result.profile and result.profile.to_dict(),
            "sizes_ms": result.sizes_ms,
        }
        name, samples = Path(model.name).name, tuple(chosen.timing.samples)
        self.session.save_workload(
            WorkloadResult(
                "model", name, Status.VERIFIED, "", samples, chosen.build.seconds, notes=notes
            )
        )
