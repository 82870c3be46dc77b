"""Compiling kernels, checking them against PyTorch eager, and timing both."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

from ...backends.registry import backend_of
from ...core.child import ChildError
from ...core.errors import ProfilerError
from ...core.files import temporary_folder
from ...core.program import Program, Status, with_flags
from ...executors.local import Executor, RunOptions
from ...executors.session import Session
from ...measure.evaluation import Rounds
from ...measure.kernel import Kernel, Rival
from ...measure.measurement import WorkloadResult
from ...measure.runner import KernelError
from ...measure.trial import Trial
from ...models.measuring.job import Job as ModelJob
from ...models.measuring.job import Listener, Stopwatch
from ...models.model import Model
from ...models.pipeline import tune_model
from ...models.rewriting.packaging import Packaging
from ...search.search import SearchOptions
from ...toolchain.cache import Build
from .conversion import Converter
from .kernel_list import Listed
from .pipeline import Pipelines, is_built_in, read_pipeline
from .spec import Converted, KernelSpec, Limits, Request
from .workload import Eager, KernelWorkload, TorchCompiled

_AT_ONCE_A_JOB = 4


@dataclass(frozen=True)
class Job:
    spec: KernelSpec
    listed: Listed
    limits: Limits | None
    output_shape: tuple[int, ...] | None = None
    """If the user gave this shape, a result of another shape is an error."""


@dataclass(frozen=True)
class KernelOptions:
    pipelines: Pipelines | None
    """Without pipelines, kernels are compiled with no optimisation flags."""
    flags: Sequence[str]
    validate: bool
    benchmark: bool
    warm_ups: int
    runs: int
    tune: SearchOptions | None
    torch_compile: bool
    convert_seconds: float
    convert_bytes: int | None
    listener: Listener
    on_ir: Callable[[str], None] | None
    """This is called with the IR after every pass."""


def run_kernels(
    jobs: Sequence[Job], executor: Executor, run_options: RunOptions, options: KernelOptions
) -> Generator[WorkloadResult, None, None]:
    with (
        executor.session(run_options) as session,
        Converter(executor.compiler, options.convert_seconds, options.convert_bytes) as converter,
    ):
        session.runner.prepare()
        yield from _KernelRunner(session, converter, options).run(jobs)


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
class _KernelRunner:
    session: Session
    converter: Converter
    options: KernelOptions

    def run(self, jobs: Sequence[Job]) -> Iterator[WorkloadResult]:
        """Compile a few kernels at a time and then run them, so that compiling never slows a
        run."""
        step = 1 if self.options.on_ir else _AT_ONCE_A_JOB * self.session.compiler.jobs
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
                yield self.session.save_workload(result)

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
        target = self.session.target
        flags = [
            *backend_of(target).target_flags(target),
            *(read_pipeline(pipeline) if pipeline else ()),
        ]
        flags = backend_of(target).model_flags(flags)
        return Program(converted.mlir, "main", with_flags(flags, self.options.flags))

    def _build(self, programs: list[Program]) -> list[Build]:
        compiler = self.session.compiler.for_models()
        if not self.options.on_ir:
            return compiler.build(programs, alone=True)
        with temporary_folder() as folder:
            log = Path(folder, "ir.log")
            compiler.options = replace(compiler.options, ir_log=lambda _: log)
            builds = compiler.build(programs)
            self.options.on_ir(log.read_text() if log.exists() else "")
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
        session, options = self.session, self.options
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
        return _Ready(Kernel(session.compiler.cache.path(build), "main"), build.seconds, how)

    def _backend_options(self) -> dict[str, Any]:
        session, tune = self.session, self.options.tune
        target, runtime = session.target, session.runner.runtime
        place = {"threads": target.threads, "cpu_arch": target.arch}
        return {
            **(
                place
                if target.backend == "cpu"
                else {"device": f"{target.backend}:{runtime.index}"}
            ),
            **({"tune": True, "budget": tune.budget} if tune else {}),
            "generated_dir": str(session.store.path.parents[1]),
            "flags": list(self.options.flags),
        }

    def _tuned(self, job: Job, search: SearchOptions) -> _Ready:
        stopwatch, options = Stopwatch(), self.options
        with temporary_folder() as folder:
            try:
                model = self.converter.call(_frozen, job.spec, Path(folder, "kernel.mlirbc"))
                packaging = Packaging(options.flags)
                own = ModelJob(
                    model, folder, search, stopwatch, packaging, listener=options.listener
                )
                tuned = tune_model(self.session, own)
            except (ChildError, ProfilerError) as error:
                raise _FailureError(Status.COMPILE_FAILED, error) from None
        return _Ready(tuned.kernel, None, tuned.result.winner)

    def _measured(
        self, result: WorkloadResult, job: Job, converted: Converted, rival: Rival
    ) -> WorkloadResult:
        session, runner, options = self.session, self.session.runner, self.options
        own, eager = Trial.of("kernel", rival), Trial.of("eager", Eager())
        runner.use(KernelWorkload(job.spec, self._is_frozen))
        if options.validate:
            session.verify([own], self._patience)
        else:
            runner.sample(rival, 1, warm_up=False, timeout=self._patience)
        if own.status == Status.WRONG and converted.draws_random_numbers:
            own.explanation = "it draws random numbers, so it cannot match"
        if not own.is_running or not options.benchmark:
            return own.completing(result)
        with session.exclusive():
            for trial in (own, eager) if options.warm_ups else ():
                limit = runner.timeout * options.warm_ups
                runner.sample(trial.rival, options.warm_ups, warm_up=False, timeout=limit)
            session.race([own, eager], Rounds(options.runs), with_drift_probe=True)
        if not (gain := own.speedup_over(eager)):
            raise _FailureError(Status.RUN_FAILED, own.reason or f"eager: {eager.reason}")
        notes = {**result.notes, "eager_seconds": eager.timing.seconds, "speedup": gain.ratio}
        return own.completing(replace(result, notes=notes))

    @property
    def _patience(self) -> float:
        """Under torch.compile, a first call compiles and tunes."""
        options = self.options
        compiling = 600 + 4 * (options.tune.budget if options.tune else 0)
        return self.session.runner.timeout + (compiling if options.torch_compile else 0)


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
