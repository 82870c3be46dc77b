from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from . import options as o

if TYPE_CHECKING:
    from ..models.result import ModelOp, ModelResult


def tune_model(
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
    device: o.Device = None,
    cpu_arch: o.CpuArch = None,
    cuda_arch: o.CudaArch = None,
    threads: o.Threads = None,
    cold: o.Cold = False,
    tags: o.Tags = "",
    jobs: o.Jobs = None,
    bin_dir: o.BinDir = None,
    timeout: o.CompileTimeout = 60,
    generated_dir: o.GeneratedDir = Path(),
    verbose: o.Verbose = False,
) -> None:
    """Tune a model's matmuls and convolutions, apply the winners, and check and race the result.

    Example: dispatch-profiler tune-model model.onnx --dim batch_size=1 --output-dir=out
    """
    from ..toolchain.installation import require_bindings

    require_bindings()
    from ..backends.registry import resolve_target, runtime_for
    from ..core.files import Workspace
    from ..models.jobs import tune_model_job
    from ..models.samples import read_npz
    from ..models.signature import parse_dims
    from ..models.tuning import Listener
    from ..reports.tags import parse_tags
    from ..toolchain.compiler import CompileOptions, Compiler
    from ..tuning.search import SearchOptions
    from .console import note
    from .model_ops import print_ops
    from .search_progress import SearchDisplay

    target = resolve_target(device, cpu_arch=cpu_arch, cuda_arch=cuda_arch, threads=threads)
    workspace, runtime = Workspace.under(generated_dir), runtime_for(target, device)
    compile_options = CompileOptions(jobs, False, bin_dir, timeout, None, note if verbose else None)
    with SearchDisplay() as display:
        result = tune_model_job(
            model,
            output_dir,
            dims=parse_dims(dims or ()),
            samples=read_npz(inputs) if inputs else {},
            function=function,
            options=SearchOptions(budget, strategy, seed),
            workspace=workspace,
            compiler=Compiler(workspace.cache, target, compile_options),
            runtime=runtime,
            cold=cold,
            tags=parse_tags(tags),
            listener=Listener(display.step, _note_survey, display.show),
        )
    print_ops(result.ops)
    print("\n".join(_describe(result, output_dir)))
    raise Exit(1 if "tuned" in result.problems else 0)


def _note_survey(ops: "Sequence[ModelOp]") -> None:
    from .console import note

    for op in ops:
        note(f"  {op.share:6.1%} {op.count:4} × {op.name}")


def _describe(result: "ModelResult", output_dir: Path) -> list[str]:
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
    overrun = result.seconds - result.budget
    late = f", an overrun of {overrun:.1f} s on the budget of {result.budget:g} s" * (
        overrun > 0.05
    )
    return [*lines, f"took        {result.seconds:.1f} s{late}", f"wrote       {output_dir}"]
