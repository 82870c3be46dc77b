"""Tuning from Python."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from .backends.registry import resolve_target, runtime_for
from .core.files import StrPath, Workspace, write_atomically
from .core.filters import Filter
from .core.operation import Operation
from .generators.problems import Shapes
from .steps.tune import Tuned, select_problems, tune_problems
from .toolchain.compiler import CompileOptions, Compiler
from .tuning.export import tuned_json
from .tuning.laboratory import setting_of
from .tuning.result import TuneResult
from .tuning.search import SearchOptions
from .tuning.store import Setting

if TYPE_CHECKING:
    import pandas as pd


class TuneResults(Sequence[TuneResult]):
    """One result for each operation, in the order they were given."""

    def __init__(self, setting: Setting, tuned: Iterable[Tuned]) -> None:
        self._setting, self._tuned = setting, list(tuned)

    @overload
    def __getitem__(self, index: int) -> TuneResult: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[TuneResult]: ...
    def __getitem__(self, index: int | slice) -> TuneResult | Sequence[TuneResult]:
        return [tuned.result for tuned in self._tuned][index]

    def __len__(self) -> int:
        return len(self._tuned)

    def __repr__(self) -> str:
        return f"TuneResults({list(self)!r})"

    def to_dataframe(self) -> "pd.DataFrame":
        """A row for each operation. Each speed-up has `_low` and `_high` columns beside it."""
        import pandas as pd

        return pd.DataFrame(map(_row, self))

    def export(self, path: StrPath) -> None:
        """Write the winners as tuned JSON."""
        setting, entries = self._setting, [tuned.entry for tuned in self._tuned if tuned.entry]
        text = tuned_json(setting.target, setting.iree_version, setting.method, entries)
        write_atomically(Path(path), text)


def _row(result: TuneResult) -> dict[str, object]:
    row: dict[str, object] = {
        "operation": result.operation.name,
        "config": result.config and result.config.name,
    }
    for name in ("runtime_ms", "gflops", "numpy_ms", "beats_stock", "trials", "seconds"):
        row[name] = getattr(result, name)
    for name in ("speedup_vs_default", "speedup_vs_stock", "speedup_vs_numpy"):
        for suffix, part in (("", "ratio"), ("_low", "low"), ("_high", "high")):
            row[name + suffix] = getattr(getattr(result, name), part, None)
    return row


def tune(
    operations: str | Operation | Iterable[str | Operation] = (),
    *,
    suite: StrPath | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    budget: float = 30.0,
    strategy: str = "default",
    seed: int = 0,
    cold: bool = False,
    jobs: int | None = None,
    generated_dir: StrPath = ".",
) -> TuneResults:
    """Find the fastest config of each operation, as `dispatch-profiler tune` does.

    `budget` is seconds for each operation. Bad input raises `ProfilerError`.
    """
    given = [operations] if isinstance(operations, str | Operation) else operations
    named = [Operation.parse(each) if isinstance(each, str) else each for each in given]
    options = SearchOptions(budget, strategy, seed)
    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    shapes = Shapes(suite=None if suite is None else str(suite), operations=named)
    problems = select_problems(shapes, target, Filter())
    workspace, runtime = Workspace.under(generated_dir), runtime_for(target, device)
    compiler = Compiler(workspace.cache, target, CompileOptions(jobs))
    tuned = tune_problems(problems, workspace, compiler, options, runtime=runtime, cold=cold)
    return TuneResults(setting_of(compiler, runtime, cold), tuned)
