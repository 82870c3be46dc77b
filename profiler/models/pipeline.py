"""The stages of a model, in order. Whatever builds a model goes through these functions.

import ─► match ─► plan ─► check pieces ─► rewrite ─► compile ─► check model ─► race ─► deliver
            ▲                                                        │
            └─── narrow (if asked), then search (with a budget) ◄────┘
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from ..core.errors import ProfilerError, error_context
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from .checking.pieces import PieceChecker
from .delivery.tuned import TunedModel, deliver, deliver_unchecked
from .matching.sites import find_sites
from .measuring.contest import TUNED, Contest
from .measuring.job import Job
from .measuring.modes import with_best_mode
from .measuring.precision.bench import Edit
from .measuring.precision.stage import PrecisionStage, unmeasured_plan
from .measuring.profiling import profile_in
from .measuring.readings import with_best_readings
from .measuring.search import Findings, search
from .measuring.stock import check_builds
from .measuring.unstable import rebuilt_with_witness
from .model import refusal
from .narrowing.edits import narrow
from .narrowing.groups import groups_in
from .planning.planner import Planner
from .planning.precision import PrecisionPlan
from .rewriting.builds import ModelBuilds, Rewritten


def build_model(job: Job, executor: Executor, run_options: RunOptions) -> TunedModel:
    """Tune a model, or with a budget of 0 only build it."""
    if job.narrows and executor.target.backend != "cpu":
        raise ProfilerError("--precision is for CPUs. Drop it, or use --device=cpu.")
    if job.runs_anything:
        (tuned,) = executor.each(run_options, tune_model, [job])
        return tuned
    if job.source:
        job.source.close()
    compiler = executor.compiler.for_models()
    builds = ModelBuilds(job.model, job.folder, compiler, job.packaging)
    job.listener.step("Compiling the model")
    precision = None
    if job.narrows:
        graph = builds.graph()
        precision = unmeasured_plan(job, groups_in(graph), builds.target)
    ours = rewritten(builds, job.known.planner(builds.target), precision=precision)
    (build,) = compiler.build([ours.program])
    if build.failure:
        raise ProfilerError(f"{job.model.name}: {refusal(job.model, build.reason)}")
    return deliver_unchecked(job, compiler, ours, build)


def tune_model(session: Session, job: Job) -> TunedModel:
    """Build, check and race a model. If the job has a budget, search for better configs too."""
    contest = Contest(session, job)
    checker, findings = PieceChecker(contest.session), Findings()
    with error_context(job.model.name):
        with ThreadPoolExecutor(1) as pool:
            source_run = pool.submit(contest.checker.run_source)
            if contest.is_large:
                job.listener.step("Running the source")
                source_run.result()
            job.listener.step("Checking each replacement")
            ours = rewritten(contest.builds, contest.planner(), checker)
            job.listener.step("Compiling the model")
            contest.enter_tuned(ours.program)
            source_run.result()
        job.listener.step("Checking the model")
        if contest.checker.reference:
            contest.checker.check(contest.running())
            rewrite = partial(rewritten, planner=contest.planner(), checker=checker)
            ours = rebuilt_with_witness(contest, rewrite) or ours
        check_builds(contest)
        if contest.tuned and not contest.checker.cuts:
            ours = with_best_mode(
                contest,
                ours,
                lambda name: rewritten(contest.builds, contest.planner(), checker, name),
            )
        stage = None
        if job.narrows and contest.tuned:
            stage = PrecisionStage(
                contest,
                ours,
                partial(rewritten, contest.builds, contest.planner(), checker, "narrowed"),
                partial(_for_bench, contest),
            )
            ours = stage.run()
        elif job.narrows:
            contest.notes.append("nothing is narrowed, since the model has no build of ours")
        if job.search and contest.checker.cuts:
            contest.notes.append("nothing is searched, since other kernels give other outputs")
        elif job.search and contest.tuned:
            ours, findings = _searched(contest, checker, ours)
        job.listener.step("Racing")
        return deliver(contest, ours, findings, stage)


def rewritten(
    builds: ModelBuilds,
    planner: Planner,
    checker: PieceChecker | None = None,
    name: str = "tuned_model",
    precision: PrecisionPlan | None = None,
) -> Rewritten:
    """Match, plan and rewrite. With a `checker`, a replacement that is wrong is left out."""
    graph = narrow(precision, builds.graph()) if precision else builds.graph()
    sites = [site for site in find_sites(graph, planner.fit) if planner.selects(site)]
    plan = replace(planner.plan(sites), precision=precision)
    if checker:
        plan = checker.checked(graph, sites, plan)
    return builds.rewritten(graph, sites, plan, name)


def _for_bench(contest: Contest, edit: Edit, name: str) -> Rewritten:
    """Rewrite an edited model that is measured and never delivered."""
    graph, planner = edit(contest.builds.graph()), contest.planner()
    sites = find_sites(graph, planner.fit)
    return contest.builds.rewritten(graph, sites, planner.plan(sites), name, is_final=False)


def _searched(
    contest: Contest, checker: PieceChecker, draft: Rewritten
) -> tuple[Rewritten, Findings]:
    """Search, and take the new plan unless its build is wrong or is slower in the model."""
    precision = draft.plan.precision

    def rebuild(read_otherwise: frozenset[str]) -> Rewritten:
        planner, name = contest.planner((), read_otherwise), f"otherwise{len(read_otherwise)}"
        return rewritten(contest.builds, planner, checker, name, precision)

    draft = with_best_readings(contest, draft, rebuild)
    profile = profile_in(contest, contest.trials[TUNED], draft)
    findings = search(contest, draft.plan, profile)
    if not findings.changes(draft.plan):
        return draft, findings
    contest.job.listener.step("Building the model with the winners")
    planner = contest.planner(findings.entries, draft.plan.read_otherwise)
    ours = rewritten(contest.builds, planner, checker, "searched", precision)
    if contest.challenge(ours.program):
        return ours, findings
    return draft, replace(findings, entries=())
