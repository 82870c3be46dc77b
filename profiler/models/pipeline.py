"""The stages of a model, in order. Whatever builds a model goes through these functions.

import ─► match ─► plan ─► rewrite ─► compile ─► check ─► race ─► deliver
                    ▲                                       │
                    └──────────────── search ◄──────────────┘
"""

from ..core.errors import ProfilerError, error_context
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from ..measure.evaluation import Evaluator
from .checking.pieces import checked
from .delivery.tuned import TunedModel, deliver, deliver_unchecked
from .matching.sites import find_sites
from .measuring.baseline import enter_baselines
from .measuring.contest import TUNED, Contest
from .measuring.job import Job
from .measuring.search import search
from .model import refusal
from .planning.configs import Configs, for_a_model, stored_winners
from .planning.planner import Planner
from .rewriting.builds import ModelBuilds, Rewritten


def build_model(job: Job, executor: Executor, run_options: RunOptions) -> TunedModel:
    """Tune a model, or with a budget of 0 build it from stored winners and the cost model."""
    if job.options.budget:
        (tuned,) = executor.each(run_options, tune_model, [job])
        return tuned
    if job.source:
        job.source.close()
    compiler = executor.compiler.for_models()
    builds = ModelBuilds(job.model, job.folder, compiler, job.packaging)
    job.listener.step("Compiling the model")
    stored = stored_winners(executor.workspace.store, executor.setting_for_lookup(run_options).key)
    configs = Configs(builds.target, list(map(for_a_model, stored)), guesses=True)
    ours = rewritten(builds, Planner.of(configs))
    (build,) = compiler.build([ours.program])
    if build.failure:
        raise ProfilerError(f"{job.model.name}: {refusal(job.model, build.reason)}")
    return deliver_unchecked(job, compiler, ours, build)


def tune_model(session: Session, job: Job) -> TunedModel:
    contest = Contest(session, job)
    builds, step = contest.builds, job.listener.step
    with error_context(job.model.name):
        step("Compiling IREE's default, and a draft")
        draft = rewritten(builds, contest.planner(), is_final=False)
        profile = enter_baselines(contest, draft)
    findings = search(session, job, draft.plan, profile, contest.seconds_to_finish)
    step("Checking each replacement")
    ours = rewritten(builds, contest.planner(findings.entries), checker=session)
    step("Compiling the tuned model")
    if ours.program.evidence:
        contest.enter({TUNED: ours.program})
    step("Checking and racing the builds")
    with error_context(job.model.name):
        contest.check()
        return deliver(contest, contest.race(), ours, findings)


def rewritten(
    builds: ModelBuilds,
    planner: Planner,
    *,
    checker: Evaluator | None = None,
    is_final: bool = True,
) -> Rewritten:
    """Match, plan and rewrite. With a `checker`, a replacement that is wrong is left out."""
    graph = builds.graph()
    sites = [site for site in find_sites(graph, planner.fit) if planner.selects(site)]
    plan = planner.plan(sites)
    if checker:
        plan = checked(checker, graph, sites, plan)
    return builds.rewritten(graph, sites, plan, is_final=is_final)
