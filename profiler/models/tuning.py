"""Tuning a whole model."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backends.registry import backend_of
from ..core.errors import ProfilerError
from ..core.measurement import Status, WorkloadResult
from ..core.operation import Operation
from ..generators.sweep import check_fits_memory
from ..measure.arrays import Array
from ..measure.verify import widened
from ..tuning.laboratory import Laboratory
from ..tuning.search import Observer, SearchOptions
from ..tuning.tuned_file import parse_entry
from .applying import apply_plan, model_flags, with_flags
from .bindings import element_of, ops_of_functions, parse_file
from .budget import FirstLook, pooled, spend, survey
from .contest import TUNED, Contest
from .model import Model, blaming, file_program, lower, simplified, write_text
from .plan import best_plan
from .result import ModelOp, ModelResult
from .samples import RELATIVE_ERROR
from .sites import Site, find_sites

_COPIED_BYTES_A_SECOND = 50e6
_SECONDS_TO_BORROW = 1.0
"""To try a search's winner on an operation that has another tail."""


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
    entries: list[dict[str, Any]]


@dataclass
class ModelTuner:
    laboratory: Laboratory
    options: SearchOptions
    folder: Path
    """For files that last as long as the result."""
    listener: Listener = field(default_factory=Listener)
    started: float = field(default_factory=time.monotonic)
    flags: Sequence[str] = ()
    """More for every build of the whole model."""

    def tune(self, model: Model, inputs: Sequence[Array]) -> TunedModel:
        laboratory, target = self.laboratory, self.laboratory.target
        deadline, compiler = self.started + self.options.budget, laboratory.compiler.for_models()
        source = lower(model, self.folder, compiler)
        module, contest = simplified(source), Contest(laboratory, compiler, inputs)
        self.listener.step("Compiling IREE's stock modes")
        stock = backend_of(target).stock_flags(target)
        program = file_program(source, ())
        contest.enter(
            {
                m: replace(program, flags=with_flags(model_flags(module, target, f), self.flags))
                for m, f in stock.items()
            }
        )
        with blaming(model.name):
            contest.take_reference(relative_error(module))
            _check_informative(contest.expected)
        sites = [
            _within_memory(site, laboratory.runner.runtime.memory_bytes)
            for site in find_sites(module)
        ]
        self.listener.step("Timing the model's operations")
        counts = Counter(site.readings[0].operation for site in sites if site.readings)
        looks = survey(laboratory, dict.fromkeys(counts))
        surveyed = _shares(counts, looks, contest.untuned_seconds)
        self.listener.survey(sorted(surveyed.values(), key=lambda op: -(op.share or 0)))
        entries = self._search(counts, looks, deadline - contest.seconds_to_finish)
        ops = self._apply(module, sites, entries, contest, surveyed)
        del module, sites
        self.listener.step("Checking and racing the builds")
        with blaming(model.name):
            winner = contest.finish(deadline - 3 - source.stat().st_size / _COPIED_BYTES_A_SECOND)
        result, chosen = self._result(model, contest, winner, ops), contest.contenders[winner]
        if winner != TUNED:
            write_text(parse_file(source), self._mlir)
        return TunedModel(result, compiler.cache.path(chosen.build), self._mlir, entries)

    @property
    def _mlir(self) -> Path:
        return self.folder / "tuned_model.mlir"

    def _search(
        self, counts: Mapping[Operation, int], looks: Mapping[Operation, FirstLook], deadline: float
    ) -> list[dict[str, Any]]:
        weights = pooled({op: count * looks[op].best_seconds for op, count in counts.items()})
        deadline -= _SECONDS_TO_BORROW * (len(counts) - len(weights))
        searches = list(
            spend(self.laboratory, weights, self.options, deadline, self.listener.search)
        )
        found = {tuned.result.operation: tuned.entry for tuned in searches}
        winners = {replace(each.result.operation, tail=()): each.result.config for each in searches}
        loans = {op: winners.get(replace(op, tail=())) for op in counts if op not in found}
        looks = {**looks, **survey(self.laboratory, {op: c for op, c in loans.items() if c})}
        return list(filter(None, (found.get(op) or looks[op].entry for op in counts)))

    def _apply(
        self,
        module: Any,
        sites: Sequence[Site],
        entries: Sequence[Mapping[str, Any]],
        contest: Contest,
        surveyed: Mapping[Operation, ModelOp],
    ) -> list[ModelOp]:
        target, parsed = self.laboratory.target, [parse_entry(entry) for entry in entries]
        plan = best_plan(sites, parsed, target, "no config of it works")
        self.listener.step("Compiling the tuned model")
        plan = replace(plan, flags=with_flags(plan.flags, self.flags))
        rewritten = apply_plan(module, plan, target, self._mlir, with_row_kernels=True)
        if rewritten.program.evidence:
            contest.enter({TUNED: rewritten.program})
        tuned = contest.contenders.get(TUNED)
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
        self, model: Model, contest: Contest, winner: str, ops: list[ModelOp]
    ) -> ModelResult:
        contenders, stock = contest.contenders, contest.best_stock
        assert stock
        problems = {n: c.problem or c.lane.error for n, c in contenders.items() if not c.is_running}
        result = ModelResult(
            target=self.laboratory.target,
            winner=winner,
            runtime_ms=contenders[winner].lane.seconds * 1e3,
            best_stock=stock,
            speedup_vs_default=contest.speedup(winner, "default"),
            speedup_vs_stock=contest.speedup(winner, stock),
            ops=tuple(ops),
            problems=problems,
            compile_flags=contenders[winner].program.flags,
            seconds=time.monotonic() - self.started,
            budget=self.options.budget,
        )
        raced = {name: c.lane.seconds for name, c in contenders.items() if c.lane.samples}
        notes = {"winner": winner, "builds": raced, "ops": [op.to_dict() for op in ops]}
        chosen = contenders[winner]
        stored = WorkloadResult(
            "model", Path(model.name).name, Status.VERIFIED, "", tuple(chosen.lane.samples),
            chosen.build.seconds, notes=notes,
        )  # fmt: skip
        self.laboratory.save_workload(stored)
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
        for reading in site.readings[:1]:
            check_fits_memory(reading.operation, memory)
    except ProfilerError:
        return replace(site, readings=(), reason="it is too large to verify on this machine")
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
