"""Measuring a machine's peak arithmetic and memory bandwidth."""

from dataclasses import dataclass

import numpy as np

from ..backends.registry import backend_of
from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.program import Program
from ..emitters.ceilings import bandwidth_kernel, peak_kernel
from ..executors.session import Session
from ..measure.evaluation import Rounds
from ..measure.measurement import WorkloadResult
from ..operations.cases import Case

KIND = "ceiling"
_ROUNDS, _GPU_REPEATS = 9, 8
_LEAST_BYTES, _MOST_BYTES = 128 << 20, 1 << 30


@dataclass(frozen=True)
class _Halves:
    length: int

    def inputs(self) -> list[Array]:
        return [np.full(self.length, 0.5, np.float32)]

    def weights(self) -> list[int]:
        return []

    def cases(self) -> list[Case]:
        return []


def measure_ceilings(session: Session) -> list[WorkloadResult]:
    """Measure `peak` and `bandwidth`. The `flops` of the second counts bytes."""
    target, runner, results = session.target, session.runner, []
    size = min(max(4 * runner.runtime.last_cache_bytes, _LEAST_BYTES), _MOST_BYTES)
    flags = tuple(backend_of(target).target_flags(target))
    repeats = 1 if runner.runtime.cpus else _GPU_REPEATS
    for name, (mlir, length, work) in (
        ("peak", peak_kernel(target)),
        ("bandwidth", bandwidth_kernel(target, size)),
    ):
        (trial,) = session.build({name: Program(mlir, "main", flags, repeats=repeats)})
        session.evaluate([trial], _Halves(length), Rounds(_ROUNDS), verifies=False)
        if not trial.is_running:
            raise ProfilerError(f"cannot measure the {name}: {trial.reason}")
        result = trial.completing(WorkloadResult(KIND, name, trial.status, flops=work))
        results.append(session.save_workload(result))
    return results
