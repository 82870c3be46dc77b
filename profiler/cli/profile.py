from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o

if TYPE_CHECKING:
    from ..steps.profile import Profiled


def profile(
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
    run_timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.1, help="The limit for one call of a kernel.")
    ] = 120,
    save_cmds: Annotated[
        bool,
        Option("--save-cmds", help="Write a script for each dispatch that rebuilds and times it."),
    ] = False,
    output: o.Output = None,
    append: o.Append = False,
    tags: o.Tags = "",
    export: o.Export = None,
    jobs: o.Jobs = None,
    force: o.ForceCompile = False,
    bin_dir: o.BinDir = None,
    timeout: o.CompileTimeout = 60,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    use_mma_sync: o.UseMmaSync = False,
    threads: o.Threads = None,
    generated_dir: o.GeneratedDir = Path(),
    default_config: o.DefaultConfig = False,
    dialect: o.Dialect = "linalg",
    verbose: o.Verbose = False,
) -> None:
    """Verify and time the Manifest's dispatches, compiling what is missing.

    Example: dispatch-profiler profile --dispatches='*matmul*' --output=results.csv
    --export=tuned.json
    """
    from dataclasses import replace

    from ..backends.registry import runtime_for
    from ..core.errors import ProfilerError
    from ..core.files import Workspace
    from ..generators.sweep import check_fits_memory
    from ..measure.runner import Runner
    from ..reports.tags import parse_tags
    from ..steps.commands import save_commands
    from ..steps.profile import ProfileOptions, Profiler
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..tuning.export import best_of, entry
    from ..tuning.laboratory import Laboratory, setting_of
    from ..tuning.store import Store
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
    filters, labels = (kinds, patterns, ignored), parse_tags(tags)
    manifest = open_manifest(
        generated_dir,
        filters,
        device=device,
        cpu_arch=cpu_arch,
        cuda_arch=cuda_arch,
        threads=threads,
    )
    for operation in manifest.by_operation():
        check_fits_memory(operation)
    workspace, runtime = Workspace.under(generated_dir), runtime_for(manifest.target, device)
    compile_options = CompileOptions(jobs, force, bin_dir, timeout, None, note if verbose else None)
    compiler = Compiler(workspace.cache, manifest.target, compile_options)
    setting, failed = setting_of(compiler, runtime, cold), False
    outputs = Outputs(setting, output, append, labels, export)
    with (
        Store(workspace.store) as store,
        Runner(runtime, cold=cold, timeout=run_timeout) as runner,
        outputs,
    ):
        runner.prepare()
        note(compile_with_progress(manifest, workspace, compiler)[1])
        compiler.options = replace(compile_options, force=False)
        if save_cmds:
            save_commands(manifest, workspace, runtime)
        laboratory = Laboratory(
            compiler, runner, store, store.begin_run(setting, "profile", labels)
        )
        with progress_bar() as bar:
            task = bar.add_task("Profiling", total=len(manifest))
            profiler = Profiler(workspace, laboratory, options, lambda n: bar.advance(task, n))
            for profiled in profiler.profile(manifest):
                _print_ranking(profiled)
                winner = best_of(profiled.records)
                outputs.add(
                    profiled.measurements,
                    entry(store, winner, profiled.records) if winner else None,
                )
                failed |= profiled.failed
    raise Exit(1 if failed else 0)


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
