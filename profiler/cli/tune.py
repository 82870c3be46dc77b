from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags
from .publishing import PublishingFlags, published

if TYPE_CHECKING:
    from ..search.tuned import Tuned


def tune(
    executor_flags: ExecutorFlags,
    publishing: PublishingFlags,
    operations: o.Operations = None,
    budget: Annotated[
        float,
        Option(
            metavar="SECONDS", help="For each operation, everything included. 0 measures nothing."
        ),
    ] = 30,
    use_whole_budget: Annotated[
        bool, Option("--use-whole-budget", help="Search on after it has converged.")
    ] = False,
    typical: Annotated[
        str | None, Option(metavar="SIZES", help="The sizes to time a range at.")
    ] = None,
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
    cold: o.Cold = False,
    export: o.Export = None,
) -> None:
    """Search for the fastest config of each operation. Run it again to go on where it stopped.

    Example: dispatch-profiler tune matmul_1024x1024x1024_f32 --budget=30 --export=tuned.json
    """
    from contextlib import closing

    from ..executors.local import RunOptions
    from ..generators.filters import Filter
    from ..generators.problems import Shapes
    from ..generators.sweep import parse_sizes
    from ..search.search import SearchOptions
    from ..workflows.dumped import operations_in
    from ..workflows.tune import tune_problems
    from .console import print_lines
    from .search_progress import SearchDisplay

    options, where = (
        SearchOptions(budget, strategy, seed, uses_whole_budget=use_whole_budget),
        executor_flags.options(),
    )
    outputs = publishing.outputs(where.workspace, export, [Path(suite or "")])
    named = operations_in(operations or ())
    sizes = (problem_m, problem_n, problem_k, problem_batch)
    shapes, selection = (
        Shapes(suite, *sizes, dtype, layout, slices, named),
        Filter.parse(kinds, patterns, ignored),
    )
    run_options, display = RunOptions("tune", cold, outputs.tags), SearchDisplay()
    with where.open() as executor:
        searches = tune_problems(
            shapes,
            selection,
            executor,
            run_options,
            options,
            display.show,
            parse_sizes(typical, "--typical") if typical else (),
        )
        with (
            published(outputs, executor.setting_for_lookup(run_options)),
            display,
            closing(searches),
        ):
            for tuned in searches:
                print_lines(_describe(tuned, cold))
                outputs.add(tuned.finalists, tuned.entry, followed=tuned.named())
                outputs.failed |= tuned.result.config is None
    raise Exit(1 if outputs.failed else 0)


def _describe(tuned: "Tuned", cold: bool) -> list[str]:
    from .console import inconclusive, overrun

    result = tuned.result
    lines = [result.operation.name]
    if result.config is None:
        lines.append(f"  no config works; the commonest cause: {tuned.problem}")
    elif not result.budget:
        origin = f"the stored winner, {result.runtime_ms:.4f} ms then" if result.from_store else ""
        return [
            *lines,
            f"  config      {result.config.name}",
            f"  {origin or 'by the cost model; neither verified nor timed'}",
        ]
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
        if result.cublas_ms:
            lines.append(
                f"  vs cuBLAS   {result.speedup_vs_cublas}, it took {result.cublas_ms:.4f} ms"
            )
        if result.numpy_ms:
            lines.append(
                f"  vs numpy    {result.speedup_vs_numpy}, numpy took {result.numpy_ms:.4f} ms"
            )
            if cold or any(each.is_constant for each in result.operation.inputs):
                whose = "operands" if cold else "weights"
                lines.append(f"              its {whose} stay in the cache, and ours do not")
        for index, each in enumerate(tuned.finalists):
            time = f"{(each.seconds or 0) * 1e3:.4f} ms"
            lines.append(f"  {'' if index else 'finalists':12}{time}  {each.dispatch.config.label}")
        if not result.is_conclusive:
            lines.append(f"  {inconclusive(result.tuned_vs_stock)}")
    effort = f"  search      {result.trials} trials in {result.seconds:.1f} s"
    if result.from_store:
        effort += ", answered from the store; a larger --budget continues it"
    else:
        effort += overrun(result.seconds, result.budget)
    lines.append(effort)
    if result.config and not result.has_searched:
        lines.append(f"{'':14}the budget allowed no search beyond the cost model's first guesses")
    return lines
