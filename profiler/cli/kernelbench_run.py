from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import kernelbench_options as k
from . import options as o
from .publishing import PublishingFlags, published

if TYPE_CHECKING:
    from ..measure.measurement import WorkloadResult


def run(
    publishing: PublishingFlags,
    selectors: k.Selectors = None,
    kernelbench_dir: k.Checkout = Path(),
    kernels: Annotated[
        list[str] | None, Option("--kernel", metavar="PREFIX", help="As in level1/2_, or a file.")
    ] = None,
    levels: k.Levels = None,
    kernel_list: Annotated[
        Path | None, Option(metavar="FILE", help="Kernels and sizes, in lighthouse's YAML.")
    ] = None,
    ci: Annotated[bool, Option("--ci", help="Run a small built-in list.")] = False,
    ignore: k.Ignore = None,
    ignore_file: k.IgnoreFile = None,
    dtype: k.Dtype = "f32",
    infer_shapes: Annotated[
        bool, Option("--infer-shapes", help="Use the kernel's own sizes, however large.")
    ] = False,
    input_shapes: Annotated[
        str | None, Option(metavar="LIST", help="As in 64x128xf32xrnd,128x32xf32xid.")
    ] = None,
    output_shape: Annotated[
        str | None, Option(metavar="SHAPE", help="What the result must be.")
    ] = None,
    init_args: Annotated[
        str | None, Option(metavar="VALUES", help="For Model(...), as in 128,[64],32.")
    ] = None,
    max_gflop: Annotated[
        float, Option(metavar="N", min=1e-6, help="What a kernel's own sizes are scaled down to.")
    ] = 2.2,
    validate: Annotated[bool, Option(help="Compare with PyTorch eager.")] = True,
    benchmark: Annotated[bool, Option("--benchmark", help="Time it beside eager.")] = False,
    nwarmup: Annotated[int, Option(metavar="N", min=0, help="Calls before timing.")] = 3,
    nruns: Annotated[int, Option(metavar="N", min=1, help="Samples, one a round.")] = 10,
    smoke_test: Annotated[
        bool, Option("--smoke-test", help="No optimisation, and carry on past failures.")
    ] = False,
    keep_going: Annotated[bool, Option("--keep-going", help="Carry on past failures.")] = False,
    pipeline: Annotated[
        Path | None, Option(metavar="PATH", help="A descriptor, or a folder of them.")
    ] = None,
    target_name: Annotated[
        str | None, Option("--target", metavar="NAME", help="x86_64, aarch64, cuda or vulkan.")
    ] = None,
    feature: Annotated[str | None, Option(metavar="NAME", help="Such as avx2 or amx.")] = None,
    print_mlir_after_all: Annotated[
        bool, Option("--print-mlir-after-all", help="Print the IR after each pass, to stderr.")
    ] = False,
    tune: Annotated[bool, Option("--tune", help="Send each kernel through tune-model.")] = False,
    budget: Annotated[float, Option(metavar="SECONDS", help="For tuning each kernel.")] = 30,
    torch_compile: Annotated[bool, Option(help="Run through our torch.compile backend.")] = False,
    device: o.Device = None,
    threads: o.Threads = None,
    timeout: k.Timeout = 300,
    max_memory: k.MaxMemory = None,
    jobs: o.Jobs = None,
    bin_dir: o.BinDir = None,
    generated_dir: o.GeneratedDir = Path(),
    verbose: o.Verbose = False,
) -> None:
    """Run kernels on IREE and compare with PyTorch eager. --iree-... flags go to the compiler.

    Example: dispatch-profiler kernelbench run --kernelbench-dir=KernelBench --ci --benchmark
    """
    from ..core.errors import ProfilerError, quoted
    from ..core.files import Workspace

    k.require_packages()
    from ..executors.local import Executor, RunOptions
    from ..models.measuring.job import Listener
    from ..search.search import SearchOptions
    from ..toolchain.compiler import CompileOptions
    from ..workflows.kernelbench.discovery import ignored_selectors
    from ..workflows.kernelbench.kernel_list import CI_LIST
    from ..workflows.kernelbench.pipeline import Pipelines, resolve
    from ..workflows.kernelbench.running import KernelOptions, run_kernels
    from ..workflows.kernelbench.selection import Selection, SizeFlags
    from .console import note
    from .search_progress import SearchDisplay

    for first, second, are_both_given in (
        ("--ci", "--smoke-test", ci and smoke_test),
        ("--ci", "--kernel-list", ci and kernel_list),
        ("--smoke-test", "--tune or --pipeline", smoke_test and (tune or pipeline)),
        ("--iree-bin-dir", "--torch-compile", bin_dir and torch_compile),
        ("--pipeline", "--tune or --torch-compile", pipeline and (tune or torch_compile)),
        (
            "--print-mlir-after-all",
            "--tune or --torch-compile",
            print_mlir_after_all and (tune or torch_compile),
        ),
    ):
        if are_both_given:
            raise ProfilerError(f"{first} cannot be combined with {second}. Drop one of them.")
    flags = [word for word in selectors or () if word.startswith("-")]
    if foreign := [flag for flag in flags if not flag.startswith("--iree-")]:
        raise ProfilerError(f"no such option: {quoted(foreign[0])}. See --help.")
    wanted = [*(word for word in selectors or () if word not in flags), *(kernels or ())]
    selection = Selection(
        kernelbench_dir,
        CI_LIST if ci else kernel_list,
        wanted,
        k.parse_levels(levels),
        ignored_selectors(ignore or (), ignore_file),
    )
    sizes = SizeFlags(infer_shapes, input_shapes, output_shape, init_args, max_gflop)
    work, (target, scopes) = (
        selection.jobs(dtype, sizes),
        resolve(device, target_name, feature, threads),
    )
    workspace, display = Workspace.under(generated_dir), SearchDisplay()
    options = KernelOptions(
        pipelines=None if smoke_test else Pipelines(scopes, pipeline),
        flags=flags,
        validate=validate,
        benchmark=benchmark,
        warm_ups=nwarmup,
        runs=nruns,
        tune=SearchOptions(budget) if tune else None,
        torch_compile=torch_compile,
        convert_seconds=timeout,
        convert_bytes=k.memory_bytes(max_memory),
        listener=Listener(search=display.show),
        on_ir=note if print_mlir_after_all else None,
    )
    read = [kernel_list, ignore_file, pipeline, *(job.spec.path for job in work)]
    compiling = CompileOptions(jobs, bin_dir=bin_dir, on_command=note if verbose else None)
    executor, outputs = (
        Executor(workspace, target, compiling, device),
        publishing.outputs(workspace, inputs=list(filter(None, read))),
    )
    run_options = RunOptions("kernelbench", tags=outputs.tags)
    results = run_kernels(work, executor, run_options, options)
    with published(outputs, executor.setting(run_options)), display, closing(results):
        for result in results:
            print(_describe(result), flush=True)
            outputs.add([result])
            outputs.failed |= result.status.failed
            if result.status.failed and not (keep_going or smoke_test):
                note("Stopped at the first failure; --keep-going carries on.")
                break
        _print_summary(outputs.results, len(work), validate)
    raise Exit(1 if outputs.failed else 0)


def _print_summary(results: "list[WorkloadResult]", count: int, is_validated: bool) -> None:
    from statistics import geometric_mean

    from ..core.errors import counted

    failed, verb = (
        sum(each.status.failed for each in results),
        "match eager" if is_validated else "ran",
    )
    print(f"{len(results) - failed} of {counted(count, 'kernel')} {verb}; {failed} failed.")
    if ratios := [result.notes["speedup"] for result in results if result.samples]:
        print(f"Geometric mean: {geometric_mean(ratios):.2f}× eager.")


def _describe(result: "WorkloadResult") -> str:
    notes = result.notes
    size = f" [{notes['inputs']}{', scaled down' * notes['scaled']}]" if "inputs" in notes else ""
    line = f"{'FAILED' if result.status.failed else 'ok':6} {result.name}{size}"
    if result.reason:
        line += f": {result.reason}"
    elif result.seconds:
        line += (
            f": {result.seconds * 1e3:.4f} ms, {result.gflops or 0:.1f} "
            f"GFLOP/s, {notes['speedup']:.2f}× eager ({notes['pipeline']})"
        )
    return line + (f"\n       warning: {notes['warning']}" if notes["warning"] else "")
