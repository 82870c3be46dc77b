from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags
from .model_flags import COMPILER_FLAGS, EntryPoint, ExternalWeights, Inputs, ModelFlags, exactly

if TYPE_CHECKING:
    from ..models.result import ModelOp, ModelResult


_PRINTED_DISPATCHES = 12


def tune_model(
    executor_flags: ExecutorFlags,
    model_flags: ModelFlags,
    words: Annotated[
        list[str],
        Argument(
            metavar=f"MODEL {COMPILER_FLAGS}",
            help="MLIR as text or bytecode, .onnx, or torch.export's .pt2.",
        ),
    ],
    inputs: Inputs = None,
    function: EntryPoint = None,
    outputs: Annotated[
        str | None, Option(metavar="NAME,…", help="Keep these outputs, and drop the others.")
    ] = None,
    typical: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SIZE,…", help="The sizes of a usual call, to tune ranges for; repeat it."
        ),
    ] = None,
    budget: Annotated[
        float,
        Option(
            metavar="SECONDS", help="For the whole model, everything included. 0 measures nothing."
        ),
    ] = 240,
    external_weights: ExternalWeights = False,
    output_dir: Annotated[
        Path, Option(metavar="DIR", help="Gets model.vmfb, its MLIR and flags, and tuned.json.")
    ] = Path("tuned_model"),
    strategy: o.Strategy = "default",
    seed: o.Seed = 0,
    cold: o.Cold = False,
) -> None:
    """Tune a model's operations, apply the winners, and check and race the result.

    Example: dispatch-profiler tune-model model.onnx --dim batch_size=1 --output-dir=out
    """
    from ..toolchain.installation import require_bindings

    require_bindings()
    from ..executors.local import RunOptions
    from ..models.measuring.job import Listener
    from ..models.signature import parse_typical
    from ..search.search import SearchOptions
    from ..workflows.models import tune_model_job
    from .console import print_lines, record
    from .model_ops import print_ops, print_profile
    from .search_progress import SearchDisplay

    (request,) = exactly(
        1, model_flags.request(words, inputs, function, external_weights), "one MODEL"
    )
    names = [] if outputs is None else [name.strip() for name in outputs.split(",")]
    request = replace(request, typical=parse_typical(typical or ()), outputs=names)
    options, executor = SearchOptions(budget, strategy, seed), executor_flags.options()
    with SearchDisplay() as display:
        listener = Listener(display.step, _note_survey, display.show)
        result = tune_model_job(
            request, output_dir, options, executor, RunOptions("tune-model", cold), listener
        )
    record(**{**asdict(result), "ops": [op.to_dict() for op in result.ops]})
    record(
        profile=result.profile and result.profile.to_dict(),
        runtime_ms=result.runtime_ms if budget else None,
    )
    print_ops(result.ops, "Applied" if result.beats_stock else "Tried, in a build that did not win")
    if result.profile:
        print_profile(result.profile, _PRINTED_DISPATCHES)
    print_lines(_describe(result, output_dir))
    raise Exit(1 if "tuned" in result.problems else 0)


def _note_survey(ops: "Sequence[ModelOp]") -> None:
    from .console import is_live, note

    for op in () if is_live() else ops[:_PRINTED_DISPATCHES]:
        note(f"  {op.share:6.1%} {op.count:4} × {op.name}")


def _describe(result: "ModelResult", output_dir: Path) -> list[str]:
    from .console import inconclusive, overrun

    lines = [f"The {name} build is left out: {why}" for name, why in result.problems.items()]
    lines += [f"Note: {remark}." for remark in result.notes]
    if not result.budget:
        return [*lines, f"took        {result.seconds:.1f} s", f"wrote       {output_dir}"]
    winner = "the tuned model"
    if not result.beats_stock:
        winner = f"IREE's stock mode {result.winner}, since no tuned build beat it"
    lines += [
        f"winner      {winner}",
        f"runtime     {result.runtime_ms:.4f} ms, outputs match those of {result.reference}",
        f"vs default  {result.speedup_vs_default or '- (the default does not work)'}",
    ]
    if result.beats_stock and result.best_stock:
        lines.append(f"vs stock    {result.speedup_vs_stock}, against {result.best_stock}")
    times = ", ".join(f"{name} {ms:.4f} ms" for name, ms in result.builds_ms.items())
    lines.append(f"finalists   {times}")
    for label, ms in result.sizes_ms.get(result.winner, {}).items():
        lines.append(f"            {ms:.4f} ms at {label}")
    if not result.is_conclusive:
        lines.append(inconclusive(result.tuned_vs_stock))
    late = overrun(result.seconds, result.budget)
    return [*lines, f"took        {result.seconds:.1f} s{late}", f"wrote       {output_dir}"]
