from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o
from .facility import Place
from .publishing import Publishing

if TYPE_CHECKING:
    from ..steps.profile import Profiled


def profile(
    place: Place,
    publishing: Publishing,
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    verification_enabled: Annotated[
        str, Option(metavar="true|false", help="Check each dispatch against numpy.")
    ] = "true",
    profiling_enabled: Annotated[
        str, Option(metavar="true|false", help="Time each dispatch.")
    ] = "true",
    benchmark_repetitions: Annotated[
        int, Option(metavar="N", min=1, help="Samples of each dispatch, one a round.")
    ] = 7,
    batch_size: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Launches averaged in a sample; by default, 10 ms worth."),
    ] = None,
    cold: o.Cold = False,
    run_timeout: o.RunTimeout = 120,
    save_cmds: Annotated[
        bool,
        Option("--save-cmds", help="Write a script for each dispatch that rebuilds and times it."),
    ] = False,
    export: o.Export = None,
    force: o.ForceCompile = False,
    default_config: o.DefaultConfig = False,
    dialect: o.Dialect = "linalg",
) -> None:
    """Verify and time the Manifest's dispatches, compiling what is missing.

    Example: dispatch-profiler profile --dispatches='*matmul*' --output=results.csv
    --export=tuned.json
    """
    from contextlib import closing
    from dataclasses import replace

    from ..core.config import Dispatch
    from ..core.errors import ProfilerError
    from ..generators.sweep import check_fits_memory
    from ..steps.commands import save_commands
    from ..steps.profile import ProfileOptions, Profiler
    from ..tuning.facility import Visit
    from ..tuning.laboratory import Laboratory
    from .compiling import compile_with_progress, open_manifest
    from .console import note, progress_bar
    from .outputs import Outputs

    o.check_dialect(dialect)
    options = ProfileOptions(
        o.truth("--verification-enabled", verification_enabled),
        o.truth("--profiling-enabled", profiling_enabled),
        benchmark_repetitions,
        batch_size,
    )
    if export and not options.time:
        raise ProfilerError("--export needs times to pick winners; drop --profiling-enabled=false.")
    outputs, workspace = Outputs(publishing, place.workspace, export), place.workspace
    manifest = open_manifest(place, (kinds, patterns, ignored))
    visit, groups = Visit("profile", cold, outputs.tags, run_timeout), manifest.by_operation()
    with place.open(manifest.target, force=force) as facility:
        for operation in groups:
            check_fits_memory(operation, facility.runtime.memory_bytes)
        compiler = facility.compiler
        note(compile_with_progress(manifest, workspace, compiler)[1])
        compiler.options = replace(compiler.options, force=False)
        if save_cmds:
            save_commands(manifest, workspace, facility.runtime)
        bar = progress_bar()
        task = bar.add_task("Profiling", total=len(manifest))

        def work(laboratory: Laboratory, dispatches: list[Dispatch]) -> "Profiled":
            profiler = Profiler(workspace, laboratory, options, lambda n: bar.advance(task, n))
            return profiler.profile(dispatches)

        results = facility.each(visit, work, groups.values())
        with outputs.of(facility.setting(visit)), bar, closing(results):
            for profiled in results:
                _print_ranking(profiled)
                outputs.add(profiled.measurements, profiled.entry)
                outputs.failed |= profiled.failed
    raise Exit(1 if outputs.failed else 0)


def _print_ranking(profiled: "Profiled") -> None:
    from .console import number, print_table

    operation = profiled.operation
    print(f"\n{operation.name}")
    rows = [
        [
            each.dispatch.config.name,
            each.status.value,
            number(each.seconds and each.seconds * 1e3, ".4f"),
            number(each.spread, ".1%"),
            number(each.seconds and operation.gflops(each.seconds), ".1f"),
            number(each.speedup, ".2f", "x"),
        ]
        for each in profiled.measurements
    ]
    print_table(["Config", "Status", "Runtime(ms)", "Spread", "GFLOP/s", "Speed-up"], rows, left=2)
    for each in profiled.measurements:
        if each.reason:
            print(f"{each.dispatch.config.name}: {each.reason}")
