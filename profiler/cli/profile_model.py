from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.errors import ProfilerError
from .executor_flags import ExecutorFlags
from .model_flags import COMPILER_FLAGS, EntryPoint, Inputs, ModelFlags, exactly


def profile_model(
    executor_flags: ExecutorFlags,
    model_flags: ModelFlags,
    words: Annotated[
        list[str],
        Argument(
            metavar=f"PATH [PATH] {COMPILER_FLAGS}",
            help="A model, a folder from tune-model, or a .vmfb; two to compare.",
        ),
    ],
    inputs: Inputs = None,
    function: EntryPoint = None,
    export_suite: Annotated[
        Path | None, Option(metavar="FILE", help="Write its operations as a suite.")
    ] = None,
) -> None:
    """List every dispatch of a model with its time, as it runs inside the model.

    Example: dispatch-profiler profile-model model.onnx tuned_model --inputs=inputs.npz
    """
    from ..core.files import check_writable, write_atomically
    from ..workflows.profile_model import profile_models, suite_of
    from .console import record
    from .model_ops import print_before_and_after, print_profile

    requests, options = model_flags.request(words, inputs, function), executor_flags.options()
    exactly(2 if requests[1:] else 1, requests, "one PATH or two")
    if options.scheduler:
        raise ProfilerError("a model is profiled on this machine. Drop --scheduler.")
    if export_suite:
        check_writable(export_suite, [path for each in requests for path in each.files])
    profiles = profile_models(requests, options)
    for request, profile in zip(requests, profiles, strict=True):
        print(request.source)
        print_profile(profile)
    record(**profiles[-1].to_dict())
    if profiles[1:]:
        print_before_and_after(*profiles)
        record(before=profiles[0].to_dict())
    if export_suite:
        write_atomically(export_suite, suite_of(profiles[-1]))
