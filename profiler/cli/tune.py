from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o

if TYPE_CHECKING:
    from ..tuning.result import TuneResult


def tune(
    operations: o.Operations = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="For each operation, everything included.")
    ] = 30,
    strategy: o.Strategy = "default",
    seed: o.Seed = 0,
    suite: o.Suite = None,
    problem_m: o.ProblemM = None,
    problem_n: o.ProblemN = None,
    problem_k: o.ProblemK = None,
    problem_batch: o.ProblemBatch = None,
    dtype: o.Dtype = None,
    layout: o.Layout = None,
    slices: o.Slices = None,
    kinds: o.Kinds = None,
    patterns: o.Patterns = None,
    ignored: o.Ignored = None,
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    use_mma_sync: o.UseMmaSync = False,
    threads: o.Threads = None,
    cold: o.Cold = False,
    output: o.Output = None,
    append: o.Append = False,
    tags: o.Tags = "",
    export: o.Export = None,
    jobs: o.Jobs = None,
    bin_dir: o.BinDir = None,
    timeout: o.CompileTimeout = 60,
    generated_dir: o.GeneratedDir = Path(),
    verbose: o.Verbose = False,
) -> None:
    """Search for the fastest config of each operation. Run it again to go on where it stopped.

    Example: dispatch-profiler tune matmul_1024x1024x1024_f32 --budget=30 --export=tuned.json
    """
    from contextlib import closing

    from ..backends.registry import resolve_target, runtime_for
    from ..core.files import Workspace
    from ..core.filters import Filter
    from ..core.operation import Operation
    from ..generators.problems import Shapes
    from ..reports.tags import parse_tags
    from ..steps.tune import select_problems, tune_problems
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..tuning.laboratory import setting_of
    from ..tuning.search import SearchOptions
    from .console import note
    from .outputs import Outputs
    from .search_progress import SearchDisplay

    options, labels = SearchOptions(budget, strategy, seed), parse_tags(tags)
    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    named = [Operation.parse(name) for name in operations or ()]
    sizes = (problem_m, problem_n, problem_k, problem_batch)
    shapes = Shapes(suite, *sizes, dtype, layout, slices, named)
    problems = select_problems(shapes, target, Filter.parse(kinds, patterns, ignored))
    workspace, runtime = Workspace.under(generated_dir), runtime_for(target, device)
    compile_options = CompileOptions(jobs, False, bin_dir, timeout, None, note if verbose else None)
    compiler = Compiler(workspace.cache, target, compile_options)
    failed, display = False, SearchDisplay()
    searches = tune_problems(
        problems,
        workspace,
        compiler,
        options,
        runtime=runtime,
        cold=cold,
        tags=labels,
        observer=display.show,
    )
    outputs = Outputs(setting_of(compiler, runtime, cold), output, append, labels, export)
    with outputs, display, closing(searches):
        for tuned in searches:
            print("\n".join(_describe(tuned.result)), flush=True)
            outputs.add(tuned.finalists, tuned.entry)
            failed |= tuned.result.config is None
    raise Exit(1 if failed else 0)


def _describe(result: "TuneResult") -> list[str]:
    lines = [result.operation.name]
    if result.config is None:
        lines.append("  no config works; `dispatch-profiler profile` shows each one's reason")
    else:
        lines += [
            f"  winner      {result.config.name}",
            f"  runtime     {result.runtime_ms:.4f} ms, {result.gflops:.1f} GFLOP/s, verified",
            f"  vs default  {result.speedup_vs_default or '- (the default does not work)'}",
        ]
        if result.beats_stock and result.best_stock:
            lines.append(
                f"  vs stock    {result.speedup_vs_stock}, against {result.best_stock.label}"
            )
        elif result.best_stock:
            lines.append("  vs stock    nothing beat IREE's best stock mode, so that is the winner")
        if result.numpy_ms:
            lines.append(
                f"  vs numpy    {result.speedup_vs_numpy}, numpy took {result.numpy_ms:.4f} ms"
            )
    effort = f"  search      {result.trials} trials in {result.seconds:.1f} s"
    if result.from_store:
        effort += ", answered from the store; a larger --budget continues it"
    elif result.seconds > result.budget + 0.05:
        overrun = result.seconds - result.budget
        effort += f", an overrun of {overrun:.1f} s on the budget of {result.budget:g} s"
    return [*lines, effort]
