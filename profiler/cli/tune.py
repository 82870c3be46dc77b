from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o
from .facility import Place
from .publishing import Publishing

if TYPE_CHECKING:
    from ..tuning.result import TuneResult


def tune(
    place: Place,
    publishing: Publishing,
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
    cold: o.Cold = False,
    export: o.Export = None,
) -> None:
    """Search for the fastest config of each operation. Run it again to go on where it stopped.

    Example: dispatch-profiler tune matmul_1024x1024x1024_f32 --budget=30 --export=tuned.json
    """
    from contextlib import closing

    from ..core.filters import Filter
    from ..core.operation import Operation
    from ..generators.problems import Shapes
    from ..steps.tune import tune_problems
    from ..tuning.facility import Visit
    from ..tuning.search import SearchOptions
    from .outputs import Outputs
    from .search_progress import SearchDisplay

    options, outputs = (
        SearchOptions(budget, strategy, seed),
        Outputs(publishing, place.workspace, export),
    )
    named = [Operation.parse(name) for name in operations or ()]
    sizes = (problem_m, problem_n, problem_k, problem_batch)
    shapes, selection = (
        Shapes(suite, *sizes, dtype, layout, slices, named),
        Filter.parse(kinds, patterns, ignored),
    )
    visit, display = Visit("tune", cold, outputs.tags), SearchDisplay()
    with place.open() as facility:
        searches = tune_problems(shapes, selection, facility, visit, options, display.show)
        with outputs.of(facility.setting(visit)), display, closing(searches):
            for tuned in searches:
                print("\n".join(_describe(tuned.result)), flush=True)
                outputs.add(tuned.finalists, tuned.entry, followed=tuned.named())
                outputs.failed |= tuned.result.config is None
    raise Exit(1 if outputs.failed else 0)


def _describe(result: "TuneResult") -> list[str]:
    lines = [result.operation.name]
    if result.config is None:
        lines.append("  no config works; `dispatch-profiler report` shows each one's reason")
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
