"""Compiling, checking and timing benchmarks. One that fails costs the others nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...backends.registry import backend_of
from ...core.child import ChildError
from ...core.errors import ProfilerError
from ...core.helper import Helper
from ...core.program import Program, Status, with_flags
from ...executors.session import Session
from ...generators.filters import matches
from ...measure.evaluation import Rounds
from ...measure.measurement import WorkloadResult
from .discovery import BenchmarkFile
from .loading import Prepared, functions_in, prepare

_STARTING_SECONDS = 30


@dataclass(frozen=True)
class Bench:
    session: Session
    runs: int
    timeout: float
    """This limits a benchmark's own Python code."""

    def run(
        self, files: Sequence[BenchmarkFile], patterns: Sequence[str]
    ) -> Iterator[WorkloadResult]:
        for file in files:
            with Helper("benchmark") as helper:
                for result in self._run_file(helper, file, patterns):
                    yield self.session.save_workload(result)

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
        session = self.session
        flags = with_flags(backend_of(session.target).target_flags(session.target), prepared.flags)
        (trial,) = session.build({result.name: Program(prepared.mlir, prepared.function, flags)})
        if not trial.is_running:
            return trial.completing(result)
        seconds, workload = prepared.pass_seconds + trial.build.seconds, prepared.workload
        rounds, verifies = Rounds(self.runs), bool(workload.checks)
        session.evaluate([trial], workload, rounds, verifies=verifies, with_drift_probe=True)
        return trial.completing(replace(result, compile_seconds=seconds, flops=prepared.flops))
