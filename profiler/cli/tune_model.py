from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from . import options as o
from .executor_flags import ExecutorFlags
from .model_flags import COMPILER_FLAGS, EntryPoint, ExternalWeights, Inputs, ModelFlags, exactly

if TYPE_CHECKING:
    from ..models.result import ModelOp


_NOTED_OPERATIONS = 12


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
    last_logits: Annotated[
        bool, Option("--last-logits", help="Compute the logits of the last position alone.")
    ] = False,
    state: Annotated[
        list[str] | None,
        Option(metavar="INPUT=OUTPUT", help="An output that a session feeds back; repeat it."),
    ] = None,
    cache_in_place: Annotated[
        bool | None,
        Option(
            help="Let a session append to a KV cache with no copy. On a CPU it does by default."
        ),
    ] = None,
    typical: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=SIZE,…", help="The sizes of a usual call, to tune ranges for; repeat it."
        ),
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            help="Also search for faster kernels, within this time in all. 0 builds with no check.",
        ),
    ] = None,
    tuned: Annotated[
        Path | None,
        Option(metavar="FILE", help="Reuse the plan in this tuned.json, as for new weights."),
    ] = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="exact|bf16|int8|auto",
            help="Round the products' operands. auto finds the fastest mix within --max-error.",
            show_default="exact",
        ),
    ] = None,
    max_error: Annotated[
        float | None,
        Option(
            metavar="E",
            help="The outputs' relative L2 error that auto may reach, on a folder of --inputs.",
            show_default="0.01",
        ),
    ] = None,
    winograd: Annotated[
        bool, Option(help="Allow Winograd convolutions, which spread a NaN over a whole tile.")
    ] = True,
    race_stock: Annotated[
        bool, Option("--race-stock", help="Also build and race all of IREE's own modes.")
    ] = False,
    external_weights: ExternalWeights = False,
    output_dir: Annotated[
        Path, Option(metavar="DIR", help="Gets model.vmfb, its MLIR and flags, and tuned.json.")
    ] = Path("tuned_model"),
    strategy: o.Strategy = "default",
    seed: o.Seed = 0,
    cold: o.Cold = False,
) -> None:
    """Build a model with fast kernels, check it, and race it against its own runtime.

    Example: dispatch-profiler tune-model model.onnx --dim batch_size=1 --output-dir=out
    """
    from ..toolchain.installation import require_bindings

    require_bindings()
    from ..models.measuring.job import Listener
    from ..models.planning.precision import Precision
    from ..models.signature import parse_typical
    from ..search.search import SearchOptions
    from ..workflows.models import Tuning, parse_state, tune_model_job
    from .console import is_live, record
    from .model_summary import print_details, print_summary
    from .search_progress import SearchDisplay

    requests = model_flags.request(words, inputs, function, external_weights)
    (request,) = exactly(1, requests, "one MODEL")
    names = [] if outputs is None else [name.strip() for name in outputs.split(",")]
    request = replace(request, typical=parse_typical(typical or ()), outputs=names)
    request = replace(
        request,
        state=parse_state(state or ()),
        cache_in_place=cache_in_place,
        last_logits=last_logits,
    )
    search = SearchOptions(budget or 0, strategy, seed)
    wanted = Precision(precision, max_error)
    tuning = Tuning(None if budget is None else search, tuned, winograd, race_stock, cold, wanted)
    with SearchDisplay() as display:
        # A log gets progress only where the wait may be long.
        shows_progress = is_live() or budget or executor_flags.verbose
        listener = (
            Listener(display.step, _note_survey, display.show) if shows_progress else Listener()
        )
        result = tune_model_job(request, output_dir, tuning, executor_flags.options(), listener)
    gain = result.speedup_vs_baseline
    record(**{**asdict(result), "ops": [op.to_dict() for op in result.ops]})
    record(
        profile=result.profile and result.profile.to_dict(),
        runtime_ms=result.runtime_ms if result.checks else None,
        speedup_vs_baseline=gain and asdict(gain),
    )
    print_summary(result)
    if executor_flags.verbose:
        print_details(result)
    raise Exit(1 if {"tuned", "narrowed"} & set(result.problems) else 0)


def _note_survey(ops: "Sequence[ModelOp]") -> None:
    from .console import is_live, note

    for op in () if is_live() else ops[:_NOTED_OPERATIONS]:
        note(f"  {op.share:6.1%} {op.count:4} × {op.name}")
