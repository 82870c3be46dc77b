"""Tuning and annotating from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from .core.errors import require_extra
from .core.files import StrPath, Workspace, write_atomically
from .core.filters import Filter
from .core.operation import Operation
from .facilities import open_facility
from .generators.problems import Shapes
from .measure.arrays import Array
from .models.result import Annotation, ModelResult
from .steps.tune import Tuned, tune_problems
from .toolchain.compiler import CompileOptions
from .toolchain.installation import require_bindings
from .tuning.export import tuned_json
from .tuning.facility import Visit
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
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> TuneResults:
    """Find the fastest config of each operation, as `dispatch-profiler tune` does.

    `budget` is seconds for each operation. Bad input raises `ProfilerError`.
    """
    given = [operations] if isinstance(operations, str | Operation) else operations
    named = [Operation.parse(each) if isinstance(each, str) else each for each in given]
    options = SearchOptions(budget, strategy, seed)
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    shapes, visit = (
        Shapes(suite=None if suite is None else str(suite), operations=named),
        Visit("tune", cold),
    )
    with open_facility(
        scheduler, Workspace.under(generated_dir), flags, CompileOptions(jobs)
    ) as facility:
        return TuneResults(
            facility.setting(visit), tune_problems(shapes, Filter(), facility, visit, options)
        )


def tune_model(
    model: Any,
    example_inputs: Sequence[Any] = (),
    *,
    output_dir: StrPath = "tuned_model",
    dims: Mapping[str, int] | None = None,
    inputs: StrPath | Mapping[str, Array] | None = None,
    function: str | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    budget: float = 240.0,
    strategy: str = "default",
    seed: int = 0,
    cold: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> ModelResult:
    """Tune a whole model into `output_dir`, as `dispatch-profiler tune-model` does.

    `model` is a path, a `torch.export` program, or a `torch.nn.Module` with `example_inputs`.
    """
    require_bindings()
    from .models.jobs import tune_model_job
    from .models.samples import read_npz
    from .models.tuning import Listener

    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(Path(inputs))
    source, workspace = _model_source(model, example_inputs), Workspace.under(generated_dir)
    if inputs is None and isinstance(source, Path):
        inputs = {str(place): array for place, array in enumerate(example_inputs)}
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    with open_facility(scheduler, workspace, flags, CompileOptions(jobs)) as facility:
        return tune_model_job(
            source,
            Path(output_dir),
            dims=dims or {},
            samples={name: np.asarray(array) for name, array in (inputs or {}).items()},
            function=function,
            options=SearchOptions(budget, strategy, seed),
            facility=facility,
            visit=Visit("tune-model", cold),
            listener=Listener(),
        )


def annotate(
    model: Any,
    configs: StrPath | Mapping[str, Any],
    *,
    search_op: str = "all",
    output: StrPath | None = None,
    dims: Mapping[str, int] | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
) -> Annotation:
    """Apply tuned configs to a model, as `dispatch-profiler annotate` does.

    `model` is a path, MLIR text or a `torch.export` program. `configs` is a path, JSON text or
    what that parses to. Without `output`, nothing is written and the result holds the MLIR.
    """
    require_bindings()
    from .models.annotate import parse_configs, parse_search_op
    from .models.jobs import annotate_job
    from .tuning.tuned_file import parse_json, read_json

    if isinstance(configs, Mapping):
        name, data = "the configs", dict(configs)
    elif _is_text(configs):
        name, data = "the configs", parse_json(str(configs), "the configs")
    else:
        name, data = str(configs), read_json(Path(configs))
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    return annotate_job(
        model if _is_text(model) else _model_source(model, ()),
        parse_configs(name, data, flags),
        None if output is None else Path(output),
        search_op=parse_search_op(search_op),
        dims=dims or {},
        options=CompileOptions(),
    )


def _is_text(given: object) -> bool:
    """MLIR and JSON have braces, and a string that has some is a path only if that exists."""
    return isinstance(given, str) and "{" in given and not os.path.exists(given)


def _model_source(model: Any, example_inputs: Sequence[Any]) -> Any:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    require_extra("torch", "torch")
    from .models.importers.torch_program import exported

    is_single = hasattr(example_inputs, "shape")
    return exported(model, [example_inputs] if is_single else list(example_inputs))
