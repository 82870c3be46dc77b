from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from . import options as o
from .publishing import PublishingFlags, published


def bench(
    publishing: PublishingFlags,
    paths: Annotated[
        list[str] | None,
        Argument(metavar="[PATH]...", help="Folders, files, path::function, or patterns of ids."),
    ] = None,
    patterns: Annotated[
        list[str] | None,
        Option(
            "-k",
            "--filter",
            metavar="PATTERN",
            help="Keep the ids that hold its *-separated pieces.",
        ),
    ] = None,
    runs: Annotated[
        int,
        Option("--benchmark-repetitions", "--runs", metavar="N", min=1, help="Samples of each."),
    ] = 10,
    run_timeout: o.RunTimeout = 120,
    timeout: o.CompileTimeout = 600,
    cold: o.Cold = False,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    threads: o.Threads = None,
    bin_dir: o.BinDir = None,
    generated_dir: o.GeneratedDir = Path(),
    verbose: o.Verbose = False,
) -> None:
    """Compile and time the benchmark_* functions of benchmark_*.py files.

    Example: dispatch-profiler bench examples --revision=1234
    """
    from ..backends.registry import resolve_target
    from ..core.errors import ProfilerError
    from ..core.files import Workspace
    from ..executors.local import Executor, RunOptions
    from ..toolchain.compiler import CompileOptions
    from ..toolchain.installation import require_bindings
    from ..workflows.bench.discovery import find_files, unmatched
    from .console import note, number, print_table

    require_bindings()
    from ..workflows.bench.running import Bench

    files, named = find_files(paths or ())
    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    workspace, results = Workspace.under(generated_dir), []
    # Compiling is measured too, so nothing comes from the cache.
    options = CompileOptions(1, True, bin_dir, timeout, None, note if verbose else None)
    executor, outputs = (
        Executor(workspace, target, options, device),
        publishing.outputs(workspace, inputs=[file.path for file in files]),
    )
    run_options = RunOptions("bench", cold, outputs.tags, run_timeout)
    with (
        published(outputs, executor.setting(run_options)),
        executor.session(run_options) as session,
    ):
        session.runner.prepare()
        for result in Bench(session, runs, run_timeout).run(files, [*named, *(patterns or ())]):
            note(f"{result.name}: {result.reason or 'done'}")
            outputs.add([result])
            results.append(result)
        if not results:
            wanted = " ".join([*(paths or ()), *(patterns or ())]) or "this folder"
            raise ProfilerError(f"no benchmark_* function was found for {wanted}.")
        rows = [
            [
                each.name,
                each.status.value,
                number(each.compile_seconds, ".3f"),
                number(each.seconds, ".6g"),
                number(each.spread, ".1%"),
                number(each.gflops, ".1f"),
            ]
            for each in results
        ]
        print_table(
            ["Benchmark", "Status", "Compile(s)", "Execution(s)", "Spread", "GFLOP/s"], rows, 2
        )
        for each in results:
            if each.reason:
                print(f"{each.name}: {each.reason}")
    if missing := unmatched(files, [each.name for each in results]):
        raise ProfilerError(f"no benchmark that ran is named {', '.join(missing)}. Check the name.")
    raise Exit(1 if outputs.failed or any(each.status.failed for each in results) else 0)
