from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags
from .publishing import PublishingFlags, published

if TYPE_CHECKING:
    from ..workflows.profile import Profiled

_WIDTH = 80


def profile(
    executor_flags: ExecutorFlags,
    publishing: PublishingFlags,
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
        int | None,
        Option(metavar="N", min=1, help="Samples of each; by default 7, or more while undecided."),
    ] = None,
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

    from ..core.errors import ProfilerError
    from ..executors.local import RunOptions
    from ..workflows.compile import open_manifest
    from ..workflows.profile import ProfileOptions, profile_manifest
    from .compiling import with_progress
    from .console import note, progress_bar

    o.check_dialect(dialect)
    options = ProfileOptions(
        o.truth("--verification-enabled", verification_enabled),
        o.truth("--profiling-enabled", profiling_enabled),
        benchmark_repetitions,
        batch_size,
        save_cmds,
    )
    if export and not options.time:
        raise ProfilerError("--export needs times to pick winners; drop --profiling-enabled=false.")
    where, bar = executor_flags.options(), progress_bar()
    outputs = publishing.outputs(where.workspace, export)
    manifest = open_manifest(where, (kinds, patterns, ignored))
    run_options = RunOptions("profile", cold, outputs.tags, run_timeout)
    task = bar.add_task("Profiling", total=len(manifest))
    with where.open(manifest.target, force=force) as executor:
        results = profile_manifest(
            manifest,
            executor,
            run_options,
            options,
            lambda compiled: note(with_progress(compiled, len(manifest))[1]),
            lambda count: bar.advance(task, count),
        )
        with published(outputs, executor.setting(run_options)), bar, closing(results):
            for profiled in results:
                _print_ranking(profiled)
                outputs.add(profiled.measurements, profiled.entry)
                outputs.failed |= profiled.failed
    raise Exit(1 if outputs.failed else 0)


def _print_ranking(profiled: "Profiled") -> None:
    from .console import inconclusive, number, print_lines, table_lines

    operation = profiled.operation
    print(f"\n{operation.name}")
    contradicted = profiled.contradicted
    rows = [
        [
            each.dispatch.config.name,
            each.status.value,
            number(each.seconds and each.seconds * 1e3, ".4f"),
            number(each.spread, ".1%"),
            number(each.seconds and operation.gflops(each.seconds), ".1f"),
            number(each.speedup, ".2f", "x*" if each in contradicted else "x"),
        ]
        for each in profiled.measurements
    ]
    header = ["Config", "Status", "Runtime(ms)", "Spread", "GFLOP/s", "Speed-up"]
    print_lines(table_lines(header, rows, left=2, width=_WIDTH))
    if contradicted:
        print("* Its runtime and the default's disagree with this: the machine's speed drifted.")
    if profiled.verdict and not profiled.verdict.is_conclusive:
        print_lines([inconclusive(profiled.verdict.tuned_vs_stock)])
    for each in profiled.measurements:
        if each.reason:
            print(f"{each.dispatch.config.name}: {each.reason}")
