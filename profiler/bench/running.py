"""Compiling, checking and timing benchmarks. One that fails costs the others nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..backends.registry import backend_of
from ..core.child import ChildError
from ..core.errors import ProfilerError
from ..core.filters import matches
from ..core.helper import Helper
from ..core.measurement import Status, WorkloadResult
from ..core.program import Program
from ..measure.kernel import Kernel
from ..measure.runner import KernelError
from ..measure.timer import Lane
from ..models.applying import with_flags
from ..tuning.laboratory import Laboratory
from .discovery import BenchmarkFile
from .loading import Prepared, functions_in, prepare

_STARTING_SECONDS = 30


@dataclass(frozen=True)
class Bench:
    laboratory: Laboratory
    runs: int
    timeout: float
    """For a benchmark's own Python code."""

    def run(
        self, files: Sequence[BenchmarkFile], patterns: Sequence[str]
    ) -> Iterator[WorkloadResult]:
        for file in files:
            with Helper("benchmark") as helper:
                for result in self._run_file(helper, file, patterns):
                    yield self.laboratory.save_workload(result)

    def _run_file(
        self, helper: Helper, file: BenchmarkFile, patterns: Sequence[str]
    ) -> Iterator[WorkloadResult]:
        def is_wanted(name: str) -> bool:
            return not patterns or any(matches(each.lower(), name.lower()) for each in patterns)

        try:
            functions = helper.call(self.timeout + _STARTING_SECONDS, functions_in, file.path)
        except (ChildError, ProfilerError) as error:
            yield WorkloadResult(
                "bench", file.label, Status.RUN_FAILED, f"cannot be imported: {error}"
            )
            return
        for function in filter(file.selects, functions):
            result = WorkloadResult("bench", f"{file.label}:{function}", Status.RUN_FAILED)
            if not is_wanted(result.name):
                continue
            try:
                # After a crash the helper is new, and importing is not to count against the limit.
                helper.call(self.timeout + _STARTING_SECONDS, functions_in, file.path)
                result = self._measured(
                    result, helper.call(self.timeout, prepare, file.path, function)
                )
            except (ChildError, ProfilerError) as error:
                result = replace(result, reason=str(error))
            yield result

    def _measured(self, result: WorkloadResult, prepared: Prepared) -> WorkloadResult:
        laboratory, runner = self.laboratory, self.laboratory.runner
        flags = with_flags(
            backend_of(laboratory.target).target_flags(laboratory.target), prepared.flags
        )
        (build,) = laboratory.compiler.build([Program(prepared.mlir, prepared.function, flags)])
        if build.failure:
            return replace(result, status=Status.COMPILE_FAILED, reason=build.reason)
        seconds = prepared.pass_seconds + build.seconds
        result = replace(result, compile_seconds=seconds, flops=prepared.flops)
        lane, status = (
            Lane(Kernel(laboratory.compiler.cache.path(build), prepared.function)),
            Status.UNVERIFIED,
        )
        runner.use(prepared.workload)
        if prepared.workload.expected:
            try:
                if problem := runner.verify(lane.rival):
                    return replace(result, status=Status.WRONG, reason=problem)
            except KernelError as error:
                return replace(result, reason=str(error))
            status = Status.VERIFIED
        with laboratory.quiet():
            laboratory.race([], self.runs, beside=[lane], with_yardstick=True)
        if lane.error:
            return replace(result, reason=lane.error)
        return replace(
            result, status=status, samples=tuple(lane.samples), yardstick=tuple(lane.yardstick)
        )
