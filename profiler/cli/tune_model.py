from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags

if TYPE_CHECKING:
    from ..models.result import ModelOp, ModelResult


def tune_model(
    executor_flags: ExecutorFlags,
    model: o.ModelFile,
    dims: o.Dims = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Sample inputs, each under its name.")
    ] = None,
    function: Annotated[
        str | None, Option(metavar="NAME", help="The entry point, in MLIR that has several.")
    ] = None,
    budget: Annotated[
        float, Option(metavar="SECONDS", help="For the whole model, everything included.")
    ] = 240,
    output_dir: Annotated[
        Path, Option(metavar="DIR", help="Gets model.vmfb, its MLIR and flags, and tuned.json.")
    ] = Path("tuned_model"),
    strategy: o.Strategy = "default",
    seed: o.Seed = 0,
    cold: o.Cold = False,
) -> None:
    """Tune a model's matmuls and convolutions, apply the winners, and check and race the result.

    Example: dispatch-profiler tune-model model.onnx --dim batch_size=1 --output-dir=out
    """
    from ..toolchain.installation import require_bindings

    require_bindings()
    from ..executors.local import RunOptions
    from ..models.samples import read_npz
    from ..models.signature import parse_dims
    from ..models.tuning import Listener
    from ..search.search import SearchOptions
    from ..workflows.models import tune_model_job
    from .console import record
    from .model_ops import print_ops
    from .search_progress import SearchDisplay

    with executor_flags.options().open() as executor, SearchDisplay() as display:
        result = tune_model_job(
            model,
            output_dir,
            dims=parse_dims(dims or ()),
            samples=read_npz(inputs) if inputs else {},
            function=function,
            options=SearchOptions(budget, strategy, seed),
            executor=executor,
            run_options=RunOptions("tune-model", cold),
            listener=Listener(display.step, _note_survey, display.show),
        )
    record(**{**asdict(result), "ops": [op.to_dict() for op in result.ops]}, output_dir=output_dir)
    print_ops(result.ops, "Applied" if result.beats_stock else "Tried, in a build that did not win")
    print("\n".join(_describe(result, output_dir)))
    raise Exit(1 if "tuned" in result.problems else 0)


def _note_survey(ops: "Sequence[ModelOp]") -> None:
    from .console import note

    for op in ops:
        note(f"  {op.share:6.1%} {op.count:4} × {op.name}")


def _describe(result: "ModelResult", output_dir: Path) -> list[str]:
    from .console import inconclusive, overrun

    lines = [f"The {name} build is left out: {why}" for name, why in result.problems.items()]
    winner = "the tuned model"
    if not result.beats_stock:
        winner = f"IREE's stock mode {result.winner}, since no tuned build beat it"
    lines += [
        f"winner      {winner}",
        f"runtime     {result.runtime_ms:.4f} ms, outputs match the untuned model's",
        f"vs default  {result.speedup_vs_default or '- (the default does not work)'}",
    ]
    if result.beats_stock:
        lines.append(f"vs stock    {result.speedup_vs_stock}, against {result.best_stock}")
    times = ", ".join(f"{name} {ms:.4f} ms" for name, ms in result.builds_ms.items())
    lines.append(f"finalists   {times}")
    if not result.is_conclusive:
        lines.append(inconclusive(result.tuned_vs_stock))
    late = overrun(result.seconds, result.budget)
    return [*lines, f"took        {result.seconds:.1f} s{late}", f"wrote       {output_dir}"]
