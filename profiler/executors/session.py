"""The compiler, the worker and the store that one command measures with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..core.target import Runtime
from ..measure.evaluation import Evaluator
from ..measure.measurement import WorkloadResult
from ..measure.timer import method_name
from ..measure.trial import Trial, measurement_of
from ..recipes.config import DEFAULT_CONFIG, Dispatch
from ..results.store import Phase, Record, Run, Setting, Store
from ..toolchain.compiler import Compiler


def setting_of(compiler: Compiler, runtime: Runtime, cold: bool) -> Setting:
    # One build runs on many models of processor, whose times must stay apart.
    target = replace(compiler.target, model=runtime.device_name)
    installation = compiler.installation
    return Setting(target, installation.version, installation.identity, method_name(cold))


def default_among(trials: Sequence[Trial[Dispatch]]) -> Trial[Dispatch] | None:
    return next((trial for trial in trials if trial.label.config == DEFAULT_CONFIG), None)


def tuned_and_stock(
    trials: Sequence[Trial[Dispatch]],
) -> tuple[list[Trial[Dispatch]], list[Trial[Dispatch]]]:
    """Split trials into tuned and stock ones, with IREE's default first, as `judge` needs."""
    stock = [trial for trial in trials if trial.label.config.is_stock]
    stock.sort(key=lambda trial: trial.label.config != DEFAULT_CONFIG)
    return [trial for trial in trials if trial not in stock], stock


@dataclass(frozen=True)
class Session(Evaluator):
    store: Store
    run: Run

    def for_models(self) -> "Session":
        return replace(self, compiler=self.compiler.for_models())

    def save_workload(self, result: WorkloadResult) -> WorkloadResult:
        self.store.add_workload(self.run, result)
        return result

    def save(
        self,
        phase: Phase,
        trials: Sequence[Trial[Dispatch]],
        winner: Trial[Dispatch] | None = None,
        library: Trial[str] | None = None,
    ) -> list[Record]:
        """Store trials that were timed in the same rounds."""
        default = default_among(trials)
        is_timed = library and library.is_running and library.timing.samples
        notes = {f"{library.label}_seconds": library.timing.seconds} if library and is_timed else {}
        return [
            self.store.add(
                self.run,
                Phase.WINNER if trial is winner else phase,
                measurement_of(trial, default),
                trial.program,
                **notes,
            )
            for trial in trials
        ]
