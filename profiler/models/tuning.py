"""Tuning a whole model."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.registry import backend_of
from ..core.arrays import Array
from ..core.errors import ProfilerError, error_context
from ..core.program import Status, with_flags
from ..executors.session import Session
from ..generators.sweep import check_fits_memory
from ..measure.measurement import WorkloadResult
from ..measure.verdict import Verdict, allowance_for
from ..measure.verify import widened
from ..operations.base import Operation
from ..results.tuned_json import TunedEntry, parse_entry
from ..search.search import Observer, SearchOptions
from .applying import apply_plan, model_flags
from .bindings import element_of, ops_of_functions, parse_file
from .budget import FirstLook, pooled, spend, survey
from .contest import TUNED, Contest
from .matching.sites import Site, find_sites
from .model import Model, file_program, lower, simplified, write_text
from .plan import best_plan
from .result import ModelOp, ModelResult
from .samples import RELATIVE_ERROR

_COPIED_BYTES_A_SECOND = 50e6
_SECONDS_TO_BORROW = 1.0
"""To try a search's winner on an operation that has another epilogue."""


@dataclass(frozen=True)
class Listener:
    """Is told how far a model's tuning is."""

    step: Callable[[str], None] = lambda text: None
    survey: Callable[[Sequence[ModelOp]], None] = lambda ops: None
    search: Observer = lambda progress: None


@dataclass(frozen=True)
class TunedModel:
    result: ModelResult
    module: Path
    mlir: Path
    entries: list[TunedEntry]


@dataclass
class ModelTuner:
    session: Session
    options: SearchOptions
    folder: Path
    """For files that last as long as the result."""
    listener: Listener = field(default_factory=Listener)
    started: float = field(default_factory=time.monotonic)
    flags: Sequence[str] = ()
    """More for every build of the whole model."""

    def tune(self, model: Model, inputs: Sequence[Array]) -> TunedModel:
        session, target = self.session, self.session.target
        deadline, compiler = self.started + self.options.budget, session.compiler.for_models()
        source = lower(model, self.folder, compiler)
        module, contest = simplified(source), Contest(session.for_models(), inputs)
        self.listener.step("Compiling IREE's stock modes")
        stock = backend_of(target).stock_flags(target)
        program = file_program(source, ())
        contest.enter(
            {
                m: replace(program, flags=with_flags(model_flags(module, target, f), self.flags))
                for m, f in stock.items()
            }
        )
        with error_context(model.name):
            contest.take_reference(relative_error(module))
            _check_informative(contest.expected)
        sites = [
            _within_memory(site, session.runner.runtime.memory_bytes) for site in find_sites(module)
        ]
        self.listener.step("Timing the model's operations")
        counts = Counter(site.matches[0].operation for site in sites if site.matches)
        looks = survey(session, dict.fromkeys(counts))
        surveyed = _shares(counts, looks, contest.untuned_seconds)
        self.listener.survey(sorted(surveyed.values(), key=lambda op: -(op.share or 0)))
        entries = self._search(counts, looks, deadline - contest.seconds_to_finish)
        ops = self._apply(module, sites, entries, contest, surveyed)
        del module, sites
        self.listener.step("Checking and racing the builds")
        with error_context(model.name):
            deadline -= 3 + source.stat().st_size / _COPIED_BYTES_A_SECOND
            verdict = contest.finish(deadline, allowance_for(self.options.budget))
        result, chosen = self._result(model, contest, verdict, ops), verdict.winner
        if chosen.label != TUNED:
            write_text(parse_file(source), self._mlir)
        return TunedModel(result, compiler.cache.path(chosen.build), self._mlir, entries)

    @property
    def _mlir(self) -> Path:
        return self.folder / "tuned_model.mlir"

    def _search(
        self, counts: Mapping[Operation, int], looks: Mapping[Operation, FirstLook], deadline: float
    ) -> list[TunedEntry]:
        weights = pooled({op: count * looks[op].best_seconds for op, count in counts.items()})
        deadline -= _SECONDS_TO_BORROW * (len(counts) - len(weights))
        searches = list(spend(self.session, weights, self.options, deadline, self.listener.search))
        found = {tuned.result.operation: tuned.entry for tuned in searches}
        winners = {
            each.result.operation.without_epilogue(): each.result.config for each in searches
        }
        loans = {op: winners.get(op.without_epilogue()) for op in counts if op not in found}
        looks = {**looks, **survey(self.session, {op: c for op, c in loans.items() if c})}
        return list(filter(None, (found.get(op) or looks[op].entry for op in counts)))

    def _apply(
        self,
        module: Any,
        sites: Sequence[Site],
        entries: Sequence[TunedEntry],
        contest: Contest,
        surveyed: Mapping[Operation, ModelOp],
    ) -> list[ModelOp]:
        target, parsed = self.session.target, [parse_entry(entry) for entry in entries]
        plan = best_plan(sites, parsed, target, "no config of it works")
        self.listener.step("Compiling the tuned model")
        plan = replace(plan, flags=with_flags(plan.flags, self.flags))
        rewritten = apply_plan(module, plan, target, self._mlir)
        if rewritten.program.evidence:
            contest.enter({TUNED: rewritten.program})
        tuned = contest.trials.get(TUNED)
        by_name = {op.name: op for op in surveyed.values()}
        times = {(e.operation.name, o.config): o.runtime_ms for e in parsed for o in e.options}
        ops = []
        build = tuned.build if tuned and not tuned.build.failure else None
        for op in rewritten.outcomes(build.missing if build else rewritten.program.evidence):
            if op.config and op.config.is_stock:
                op = replace(op, applied=False, reason="nothing beat IREE's own choice")
            if before := by_name.get(op.name):
                share = (before.share or 0) * op.count / before.count
                after = times.get((op.name, op.config)) if op.config else None
                op = replace(op, share=share, default_ms=before.default_ms, runtime_ms=after)
            ops.append(op)
        return sorted(ops, key=lambda op: -(op.share or 0))

    def _result(
        self, model: Model, contest: Contest, verdict: Verdict[str], ops: list[ModelOp]
    ) -> ModelResult:
        trials, chosen, stock = contest.trials, verdict.winner, verdict.best_stock
        assert stock
        raced = {name: t.timing.seconds for name, t in trials.items() if t.timing.samples}
        result = ModelResult(
            target=self.session.target,
            winner=chosen.label,
            runtime_ms=chosen.timing.seconds * 1e3,
            best_stock=stock.label,
            speedup_vs_default=chosen.speedup_over(trials["default"]),
            speedup_vs_stock=chosen.speedup_over(stock),
            ops=tuple(ops),
            problems={name: trial.reason for name, trial in trials.items() if not trial.is_running},
            compile_flags=chosen.program.flags,
            seconds=time.monotonic() - self.started,
            budget=self.options.budget,
            builds_ms={name: seconds * 1e3 for name, seconds in raced.items()},
            is_conclusive=verdict.is_conclusive,
            tuned_vs_stock=verdict.tuned_vs_stock,
        )
        notes = {"winner": chosen.label, "builds": raced, "ops": [op.to_dict() for op in ops]}
        stored = WorkloadResult(
            "model", Path(model.name).name, Status.VERIFIED, "", tuple(chosen.timing.samples),
            chosen.build.seconds, notes=notes,
        )  # fmt: skip
        self.session.save_workload(stored)
        return result


def _shares(
    counts: Mapping[Operation, int], looks: Mapping[Operation, FirstLook], model_seconds: float
) -> dict[Operation, ModelOp]:
    seconds = {operation: look.default_seconds for operation, look in looks.items()}
    # On their own, ops may add up to more than the model takes.
    whole = max(model_seconds, sum(seconds[op] * count for op, count in counts.items()))
    return {
        op: ModelOp(op.name, count, None, False, "", seconds[op] * count / whole, seconds[op] * 1e3)
        for op, count in counts.items()
    }


def _within_memory(site: Site, memory: int) -> Site:
    try:
        for match in site.matches[:1]:
            check_fits_memory(match.operation, memory)
    except ProfilerError:
        return replace(site, matches=(), reason="it is too large to verify on this machine")
    return site


def relative_error(module: Any) -> float:
    ops = ops_of_functions(module)
    elements = {element_of(r) for op in ops if op.name.startswith("linalg.") for r in op.results}
    return max((RELATIVE_ERROR.get(element, 0) for element in elements), default=0)


def _check_informative(outputs: Sequence[Array]) -> None:
    if not any(np.isfinite(widened(output)).any() for output in outputs):
        raise ProfilerError(
            "on the sample inputs it gives no finite number, so nothing could be checked. "
            "Give it valid ones with --inputs."
        )
