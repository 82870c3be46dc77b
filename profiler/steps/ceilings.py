"""Measuring a machine's peak arithmetic and memory bandwidth."""

from dataclasses import dataclass

import numpy as np

from ..backends.registry import backend_of
from ..core.errors import ProfilerError
from ..core.measurement import Status, WorkloadResult
from ..core.program import Program
from ..emitters.ceilings import bandwidth_kernel, peak_kernel
from ..measure.arrays import Array
from ..measure.kernel import Kernel
from ..measure.timer import Lane
from ..measure.verify import Case
from ..toolchain.compiler import for_timing
from ..tuning.laboratory import Laboratory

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


def measure_ceilings(laboratory: Laboratory) -> list[WorkloadResult]:
    """`peak` and `bandwidth`. The `flops` of the second counts bytes."""
    target, runner, results = laboratory.target, laboratory.runner, []
    size = min(max(4 * runner.runtime.last_cache_bytes, _LEAST_BYTES), _MOST_BYTES)
    flags, repeats = (
        tuple(backend_of(target).target_flags(target)),
        1 if runner.runtime.cpus else _GPU_REPEATS,
    )
    for name, (mlir, length, work) in (
        ("peak", peak_kernel(target)),
        ("bandwidth", bandwidth_kernel(target, size)),
    ):
        (build,) = laboratory.compiler.build(
            [for_timing(Program(mlir, "main", flags, repeats=repeats))]
        )
        lane = Lane(
            Kernel(laboratory.compiler.cache.path(build), "main", repeats), error=build.reason
        )
        runner.use(_Halves(length))
        with laboratory.quiet():
            laboratory.race([], _ROUNDS, beside=[lane])
        if lane.error:
            raise ProfilerError(f"cannot measure the {name}: {lane.error}")
        result = WorkloadResult(KIND, name, Status.UNVERIFIED, "", tuple(lane.samples), flops=work)
        results.append(laboratory.save_workload(result))
    return results
