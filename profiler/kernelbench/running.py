"""Compiling kernels, checking them against PyTorch eager, and timing both."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from ..backends.registry import backend_of
from ..core.child import ChildError
from ..core.errors import ProfilerError
from ..core.measurement import Status, WorkloadResult
from ..core.program import Program
from ..measure.kernel import Kernel, Rival
from ..measure.runner import KernelError
from ..measure.statistics import speedup
from ..measure.timer import Lane
from ..models.applying import with_flags
from ..models.model import Model
from ..models.tuning import Listener, ModelTuner
from ..toolchain.cache import Build
from ..tuning.laboratory import Laboratory
from ..tuning.search import SearchOptions
from .conversion import Converted, Converter, Request
from .kernel_list import Listed
from .pipeline import Pipelines, is_built_in, read_pipeline
from .spec import KernelSpec, Limits
from .workload import Eager, KernelWorkload, TorchCompiled

_AT_ONCE_A_JOB = 4


@dataclass(frozen=True)
class Job:
    spec: KernelSpec
    listed: Listed
    limits: Limits | None
    output_shape: tuple[int, ...] | None = None
    """That the user insists on."""


@dataclass(frozen=True)
class RunOptions:
    pipelines: Pipelines | None
    """None for no optimisation."""
    flags: Sequence[str]
    validate: bool
    benchmark: bool
    warm_ups: int
    runs: int
    tune: SearchOptions | None
    torch_compile: bool


@dataclass(frozen=True)
class _Ready:
    rival: Rival
    compile_seconds: float | None
    how: str


class _FailureError(Exception):
    def __init__(self, status: Status, reason: object) -> None:
        super().__init__(reason)
        self.status = status


@dataclass
class KernelRunner:
    laboratory: Laboratory
    converter: Converter
    options: RunOptions
    listener: Listener
    on_ir: Callable[[str], None] | None = None
    """Gets the IR after every pass."""

    def run(self, jobs: Sequence[Job]) -> Iterator[WorkloadResult]:
        """A few are prepared together, and nothing is prepared while one runs."""
        step = 1 if self.on_ir else _AT_ONCE_A_JOB * self.laboratory.compiler.jobs
        for start in range(0, len(jobs), step):
            group = jobs[start : start + step]
            requests = [Request(job.spec, job.limits, True, self._is_frozen) for job in group]
            converted = list(self.converter.convert(requests))
            programs = {
                index: self._program(each, self._pipeline(job, each))
                for index, (job, each) in enumerate(zip(group, converted, strict=True))
                if isinstance(each, Converted) and not self._is_frozen
            }
            builds = dict(zip(programs, self._build(list(programs.values())), strict=True))
            for index, job in enumerate(group):
                result = self._result(job, converted[index], builds.get(index))
                yield self.laboratory.save_workload(result)

    @property
    def _is_frozen(self) -> bool:
        return bool(self.options.tune) or self.options.torch_compile

    def _pipeline(self, job: Job, converted: Converted) -> Path | None:
        kernel_class, pipelines = (
            job.listed.kernel_class or converted.kernel_class,
            self.options.pipelines,
        )
        return pipelines.find(kernel_class, job.spec.dtype) if pipelines else None

    def _program(self, converted: Converted, pipeline: Path | None) -> Program:
        target = self.laboratory.target
        flags = [
            *backend_of(target).target_flags(target),
            *(read_pipeline(pipeline) if pipeline else ()),
        ]
        flags = backend_of(target).model_flags(flags)
        return Program(converted.mlir, "main", with_flags(flags, self.options.flags))

    def _build(self, programs: list[Program]) -> list[Build]:
        compiler = self.laboratory.compiler.for_models()
        if not self.on_ir:
            return compiler.build(programs, alone=True)
        with tempfile.TemporaryDirectory(prefix="dispatch-profiler-") as folder:
            log = Path(folder, "ir.log")
            compiler.options = replace(compiler.options, ir_log=lambda _: log)
            builds = compiler.build(programs)
            self.on_ir(log.read_text() if log.exists() else "")
        return builds

    def _result(self, job: Job, converted: Converted | str, build: Build | None) -> WorkloadResult:
        notes: dict[str, Any] = {"dtype": job.spec.dtype, "warning": job.listed.warning}
        result = WorkloadResult("kernelbench", job.spec.name, Status.UNVERIFIED, notes=notes)
        if isinstance(converted, str):
            return replace(
                result, status=Status.COMPILE_FAILED, reason=f"not converted: {converted}"
            )
        notes["inputs"] = ",".join(map(_crossed, converted.input_shapes))
        notes["scaled"] = bool(converted.sizes)
        job = replace(job, spec=replace(job.spec, sizes=converted.sizes))
        result = replace(result, flops=job.listed.flops or converted.flops)
        try:
            _check_shape(job, converted, notes)
            ready = self._ready(job, converted, build)
            notes["pipeline"] = ready.how
            result = replace(result, compile_seconds=ready.compile_seconds)
            return self._measured(result, job, converted, ready.rival)
        except _FailureError as failure:
            return replace(result, status=failure.status, reason=str(failure))
        except (KernelError, ProfilerError) as error:
            return replace(result, status=Status.RUN_FAILED, reason=str(error))

    def _ready(self, job: Job, converted: Converted, build: Build | None) -> _Ready:
        laboratory, options = self.laboratory, self.options
        if options.torch_compile:
            return _Ready(TorchCompiled(self._backend_options()), None, "torch.compile")
        if options.tune:
            return self._tuned(job, options.tune)
        assert build
        pipeline = self._pipeline(job, converted)
        if build.failure and pipeline and is_built_in(pipeline):
            # The built-in pipelines are only our choice, so their failure is not the kernel's.
            pipeline, (build,) = None, self._build([self._program(converted, None)])
        if build.failure:
            raise _FailureError(build.failure, build.reason)
        how = (
            f"{pipeline.parent.name}/{pipeline.stem}".removeprefix("pipelines/")
            if pipeline
            else "none"
        )
        return _Ready(Kernel(laboratory.compiler.cache.path(build), "main"), build.seconds, how)

    def _backend_options(self) -> dict[str, Any]:
        laboratory, tune = self.laboratory, self.options.tune
        target, runtime = laboratory.target, laboratory.runner.runtime
        place = {"threads": target.threads, "cpu_arch": target.arch}
        return {
            **(
                place
                if target.backend == "cpu"
                else {"device": f"{target.backend}:{runtime.index}"}
            ),
            **({"tune": True, "budget": tune.budget} if tune else {}),
            "generated_dir": str(laboratory.store.path.parents[1]),
            "flags": list(self.options.flags),
        }

    def _tuned(self, job: Job, options: SearchOptions) -> _Ready:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="dispatch-profiler-") as folder:
            try:
                model = self.converter.call(_frozen, job.spec, Path(folder, "kernel.mlirbc"))
                tuner = ModelTuner(
                    self.laboratory,
                    options,
                    Path(folder),
                    self.listener,
                    started,
                    self.options.flags,
                )
                tuned = tuner.tune(model, model.examples)
            except (ChildError, ProfilerError) as error:
                raise _FailureError(Status.COMPILE_FAILED, error) from None
        return _Ready(Kernel(tuned.module, "main"), None, tuned.result.winner)

    def _measured(
        self, result: WorkloadResult, job: Job, converted: Converted, rival: Rival
    ) -> WorkloadResult:
        runner, options = self.laboratory.runner, self.options
        runner.use(KernelWorkload(job.spec, self._is_frozen))
        if not options.validate:
            runner.sample(rival, 1, warm_up=False, timeout=self._patience)
        elif problem := runner.verify(rival, self._patience):
            cause = (
                "it draws random numbers, so it cannot match"
                if converted.draws_random_numbers
                else ""
            )
            raise _FailureError(Status.WRONG, cause or problem)
        result = replace(result, status=Status.VERIFIED if options.validate else Status.UNVERIFIED)
        if not options.benchmark:
            return result
        own, eager = lanes = Lane(rival), Lane(Eager())
        with self.laboratory.quiet():
            for lane in lanes * bool(options.warm_ups):
                limit = runner.timeout * options.warm_ups
                runner.sample(lane.rival, options.warm_ups, warm_up=False, timeout=limit)
            self.laboratory.race([], options.runs, beside=lanes, with_yardstick=True)
        if own.error or eager.error:
            raise _FailureError(Status.RUN_FAILED, own.error or f"eager: {eager.error}")
        ratio = speedup(own.samples, eager.samples).ratio
        notes = {**result.notes, "eager_seconds": eager.seconds, "speedup": ratio}
        return replace(
            result, samples=tuple(own.samples), yardstick=tuple(own.yardstick), notes=notes
        )

    @property
    def _patience(self) -> float:
        """Under torch.compile, a first call compiles and tunes."""
        options = self.options
        compiling = 600 + 4 * (options.tune.budget if options.tune else 0)
        return self.laboratory.runner.timeout + compiling * options.torch_compile


def _crossed(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _check_shape(job: Job, converted: Converted, notes: dict[str, Any]) -> None:
    wanted = job.output_shape or job.listed.output_shape
    actual = converted.output_shapes[0] if converted.output_shapes else ()
    if wanted is None or wanted == actual or prod(wanted) == prod(actual) == 1:
        return
    remark = f"its result is {_crossed(actual)}, not {_crossed(wanted)}"
    if job.output_shape:
        raise _FailureError(Status.WRONG, remark)
    notes["warning"] = "; ".join(filter(None, [notes["warning"], f"{remark} as listed"]))


def _frozen(spec: KernelSpec, path: Path) -> Model:
    from .in_torch.tracing import frozen

    return frozen(spec, path)
