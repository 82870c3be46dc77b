"""The compiler, the worker and the store that one command measures with."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..core.config import DEFAULT_CONFIG, Dispatch
from ..core.measurement import WorkloadResult
from ..core.program import Program
from ..core.target import Runtime, Target
from ..measure.runner import Runner
from ..measure.timer import Lane, calibrate, method_name, race
from ..toolchain.compiler import Compiler
from .entrant import Entrant, enter
from .store import Phase, Record, Run, Setting, Store


def setting_of(compiler: Compiler, runtime: Runtime, cold: bool) -> Setting:
    # One build runs on many models of processor, whose times must stay apart.
    target, installation = (
        replace(compiler.target, model=runtime.device_name),
        compiler.installation,
    )
    return Setting(target, installation.version, installation.identity, method_name(cold))


def default_among(entrants: Sequence[Entrant]) -> Entrant | None:
    return next((e for e in entrants if e.dispatch.config == DEFAULT_CONFIG), None)


@dataclass(frozen=True)
class Laboratory:
    compiler: Compiler
    runner: Runner
    store: Store
    run: Run

    @property
    def target(self) -> Target:
        return self.compiler.target

    def enter(self, programs: Mapping[Dispatch, Program], *, alone: bool = False) -> list[Entrant]:
        return enter(self.compiler, programs, alone=alone, cold=self.runner.cold)

    def quiet(self) -> AbstractContextManager[None]:
        """While this is held, no other run in the same folder compiles or times."""
        return self.compiler.lock(exclusive=True)

    def calibrate(self, lane: Lane, timeout: float | None = None) -> None:
        if not lane.call_seconds:
            self.runner.perform(partial(calibrate, timeout=timeout), [lane])

    def race(
        self,
        entrants: Sequence[Entrant],
        rounds: int,
        max_rounds: int = 0,
        deadline: float = 0.0,
        *,
        beside: Sequence[Lane] = (),
        with_yardstick: bool = False,
        on_round: Callable[[], None] | None = None,
    ) -> None:
        lanes = [*(entrant.lane for entrant in entrants if entrant.is_running), *beside]
        limits: dict[str, Any] = {
            "rounds": rounds,
            "max_rounds": max_rounds,
            "seconds": deadline - time.monotonic(),
        }
        self.runner.perform(partial(race, **limits, with_yardstick=with_yardstick), lanes, on_round)

    def save_workload(self, result: WorkloadResult) -> WorkloadResult:
        self.store.add_workload(self.run, result)
        return result

    def save(
        self,
        phase: Phase,
        entrants: Sequence[Entrant],
        winner: Entrant | None = None,
        numpy: Lane | None = None,
    ) -> list[Record]:
        """Store entrants that were timed in the same rounds."""
        default = default_among(entrants)
        return [
            self.store.add(
                self.run,
                Phase.WINNER if entrant is winner else phase,
                entrant.measurement(default),
                entrant.program,
                numpy_seconds=numpy.seconds
                if numpy and numpy.samples and not numpy.error
                else None,
            )
            for entrant in entrants
        ]
