"""`generate`, `compile` and `profile`: a fixed list of configs for each operation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from ..backends.registry import resolve_target
from ..core.errors import ProfilerError
from ..core.files import StrPath, check_writable, write_atomically
from ..executors.local import RunOptions
from ..generators.filters import Filter, Names
from ..generators.problems import Shapes
from ..manifest import Manifest
from ..measure.measurement import Measurement
from ..operations.base import Operation
from ..results.store import Setting
from ..results.tuned_json import tuned_json
from ..workflows.compile import CompileResult, compile_manifest, open_manifest
from ..workflows.generate import build_manifest, write
from ..workflows.profile import Profiled, ProfileOptions, profile_manifest
from .arguments import Operations, executor_options, named_operations

if TYPE_CHECKING:
    import pandas as pd

Values = int | str | Iterable[int | str] | None


def generate(
    operations: Operations = (),
    *,
    suite: StrPath | None = None,
    problem_m: Values = None,
    problem_n: Values = None,
    problem_k: Values = None,
    problem_batch: Values = None,
    dtype: Values = None,
    layout: Values = None,
    split_k_slices: Values = None,
    operation_kind: Names = None,
    dispatches: Names = None,
    ignore_dispatches: Names = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    max_configs: int | None = None,
    generated_dir: StrPath = ".",
) -> Manifest:
    """Write each operation's MLIR and the Manifest, as `dispatch-profiler generate` does."""
    if max_configs is not None and max_configs < 1:
        raise ProfilerError("max_configs must be 1 or more.")
    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    lists = (problem_m, problem_n, problem_k, problem_batch, dtype, layout, split_k_slices)
    m, n, k, batch, types, layouts, slices = map(_as_typed, lists)
    named, suite = named_operations(operations), None if suite is None else str(suite)
    shapes = Shapes(suite, m, n, k, batch, types, layouts, slices, named)
    selection = Filter.parse(operation_kind, dispatches, ignore_dispatches)
    manifest = build_manifest(shapes, target, selection, max_configs)
    write(manifest, generated_dir)
    return manifest


def _as_typed(values: Values) -> str | None:
    if values is None:
        return None
    return str(values) if isinstance(values, int | str) else ",".join(map(str, values))


def compile(
    manifest: Manifest | None = None,
    *,
    operation_kind: Names = None,
    dispatches: Names = None,
    ignore_dispatches: Names = None,
    force: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> list[CompileResult]:
    """Compile a Manifest, by default the stored one. A config that fails is a result too."""
    options = executor_options(generated_dir, jobs, scheduler)
    manifest = open_manifest(options, (operation_kind, dispatches, ignore_dispatches), manifest)
    with options.open(manifest.target, force=force) as executor:
        results = compile_manifest(manifest, options.workspace, executor.compiler)
        by_dispatch = {result.dispatch: result for result in results}
    return [by_dispatch[dispatch] for dispatch in manifest]


class ProfileResults(Sequence[Measurement]):
    """There is a measurement for each dispatch, and each operation's winner comes first."""

    def __init__(self, setting: Setting, profiled: Iterable[Profiled]) -> None:
        self._setting, self._profiled = setting, list(profiled)
        self._measurements = [each for one in self._profiled for each in one.measurements]

    @overload
    def __getitem__(self, index: int) -> Measurement: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Measurement]: ...
    def __getitem__(self, index: int | slice) -> Measurement | Sequence[Measurement]:
        return self._measurements[index]

    def __len__(self) -> int:
        return len(self._measurements)

    def __repr__(self) -> str:
        return f"<ProfileResults of {len(self)} dispatches on {self._setting.target}>"

    @property
    def winners(self) -> dict[Operation, Measurement]:
        return {each.operation: each.measurements[0] for each in self._profiled if each.entry}

    def to_dataframe(self) -> "pd.DataFrame":
        """Return a data frame with the columns of the CSV report."""
        from ..results.csv import table_of

        return table_of(self._measurements, self._setting)

    def export(self, path: StrPath) -> None:
        """Write the winners as tuned JSON."""
        entries = [each.entry for each in self._profiled if each.entry]
        check_writable(Path(path))
        write_atomically(Path(path), tuned_json(self._setting, entries))


def profile(
    manifest: Manifest | None = None,
    *,
    operation_kind: Names = None,
    dispatches: Names = None,
    ignore_dispatches: Names = None,
    verification_enabled: bool = True,
    profiling_enabled: bool = True,
    benchmark_repetitions: int | None = None,
    batch_size: int | None = None,
    cold: bool = False,
    device: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> ProfileResults:
    """Verify and time a Manifest, by default the stored one, compiling what is missing."""
    where = executor_options(generated_dir, jobs, scheduler, device=device)
    manifest = open_manifest(where, (operation_kind, dispatches, ignore_dispatches), manifest)
    options = ProfileOptions(
        verification_enabled, profiling_enabled, benchmark_repetitions, batch_size
    )
    run_options = RunOptions("profile", cold)
    with where.open(manifest.target) as executor:
        profiled = profile_manifest(manifest, executor, run_options, options)
        return ProfileResults(executor.setting(run_options), profiled)
