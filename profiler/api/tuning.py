"""Searching for the best config of each operation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from ..core.files import StrPath, check_writable, write_atomically
from ..executors.local import RunOptions
from ..generators.filters import Filter
from ..generators.problems import Shapes
from ..results.store import Setting
from ..results.tuned_json import tuned_json
from ..search.result import TuneResult
from ..search.search import SearchOptions
from ..search.tuned import Tuned
from ..workflows.tune import tune_problems
from .arguments import Operations, executor_options, named_operations

if TYPE_CHECKING:
    import pandas as pd


class TuneResults(Sequence[TuneResult]):
    """There is a result for each operation, in the order they were given."""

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
        """Return a row for each operation. Each speed-up has `_low` and `_high` columns beside
        it."""
        import pandas as pd

        return pd.DataFrame(map(_row, self))

    def export(self, path: StrPath) -> None:
        """Write the winners as tuned JSON."""
        entries = [tuned.entry for tuned in self._tuned if tuned.entry]
        check_writable(Path(path))
        write_atomically(Path(path), tuned_json(self._setting, entries))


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
    operations: Operations = (),
    *,
    suite: StrPath | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    budget: float = 30.0,
    use_whole_budget: bool = False,
    typical: Sequence[int] = (),
    strategy: str = "default",
    seed: int = 0,
    cold: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> TuneResults:
    """Find the fastest config of each operation, as `dispatch-profiler tune` does.

    `budget` is seconds for each operation. Bad input raises `ProfilerError`.
    """
    options, run_options = (
        SearchOptions(budget, strategy, seed, uses_whole_budget=use_whole_budget),
        RunOptions("tune", cold),
    )
    shapes = Shapes(None if suite is None else str(suite), operations=named_operations(operations))
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    with executor_options(generated_dir, jobs, scheduler, **flags).open() as executor:
        searches = tune_problems(shapes, Filter(), executor, run_options, options, typical=typical)
        return TuneResults(executor.setting_for_lookup(run_options), searches)
