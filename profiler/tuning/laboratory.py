"""The compiler, the worker and the store that one command measures with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from ..core.config import DEFAULT_CONFIG, Dispatch
from ..core.files import Workspace, locked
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
        return locked(self.compiler.cache.folder, exclusive=True)

    def calibrate(self, entrant: Entrant, timeout: float | None) -> None:
        if entrant.is_running:
            calibrate(self.runner, entrant.lane, timeout)

    def race(
        self,
        entrants: Sequence[Entrant],
        rounds: int,
        max_rounds: int = 0,
        deadline: float = 0.0,
        *,
        beside: Sequence[Lane] = (),
        on_round: Callable[[], None] = lambda: None,
    ) -> None:
        lanes = [*(entrant.lane for entrant in entrants if entrant.is_running), *beside]
        race(
            self.runner, lanes, rounds, max_rounds=max_rounds, deadline=deadline, on_round=on_round
        )

    def save_workload(self, result: WorkloadResult) -> WorkloadResult:
        self.store.add_workload(self.run, result)
        return result

    def save(
        self, phase: Phase, entrants: Sequence[Entrant], winner: Entrant | None = None
    ) -> list[Record]:
        """Store entrants that were timed in the same rounds."""
        default = default_among(entrants)
        return [
            self.store.add(
                self.run,
                Phase.WINNER if entrant is winner else phase,
                entrant.measurement(default),
                entrant.program,
            )
            for entrant in entrants
        ]


@contextmanager
def open_laboratory(
    workspace: Workspace,
    compiler: Compiler,
    runtime: Runtime,
    command: str,
    *,
    cold: bool = False,
    tags: Mapping[str, str] | None = None,
) -> Iterator[Laboratory]:
    with Store(workspace.store) as store, Runner(runtime, cold=cold) as runner:
        run = store.begin_run(setting_of(compiler, runtime, cold), command, tags)
        yield Laboratory(compiler, runner, store, run)
