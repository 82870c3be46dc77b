"""`tune-model` from end to end, and the request that the commands on models share."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.errors import ProfilerError, quoted
from ..core.files import StrPath, check_writable, read_text, temporary_folder
from ..executors.local import RunOptions
from ..executors.options import ExecutorOptions
from ..models.delivery.folder import OUTPUT_FILES, write_folder
from ..models.measuring.job import Job, Listener, Stopwatch
from ..models.result import ModelResult
from ..models.rewriting.builds import Packaging
from ..models.signature import DimValue, Sizes
from ..models.sources import Source
from ..models.weights import IMPORTED, PREPARED_SCOPE
from ..search.search import SearchOptions
from .fleet import build_fleet, fleet_result, open_fleet

_MAX_FLAG_FILE_BYTES = 1 << 20
_OUR_FLAG = "--iree-hal-dump-executable-configurations-to"


@dataclass(frozen=True)
class ModelRequest:
    """A model, and what the user has said about it."""

    source: Any
    """The source is a path, or a program from torch.export."""
    dims: Mapping[str, DimValue] = field(default_factory=dict)
    samples: Mapping[str, Array] = field(default_factory=dict)
    function: str | None = None
    packaging: Packaging = field(default_factory=Packaging)
    typical: Sequence[Mapping[str, int]] = ()
    other_files: Sequence[Path] = ()
    """These files are read, and so must not be written."""
    outputs: Sequence[str] = ()
    """If any outputs are named, the others are dropped."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.dims, {name: array.shape for name, array in self.samples.items()})

    @property
    def files(self) -> list[Path]:
        own = [self.source] if isinstance(self.source, Path) else []
        return [*own, *self.other_files, *(path for _, path in self.packaging.parameters)]


def parse_packaging(
    flags: Sequence[str],
    parameters: Sequence[str] | Mapping[str, StrPath],
    external_weights: bool = False,
) -> Packaging:
    """Read flags that may be `@FILE`, and parameters as `SCOPE=FILE` or `FILE`."""
    words = []
    for flag in flags:
        try:
            words += (
                shlex.split(_flag_file(Path(flag[1:])), comments=True)
                if flag.startswith("@")
                else [flag]
            )
        except ValueError as error:
            raise ProfilerError(f"{flag[1:]} is not a file of flags: {error}.") from None
    for word in words:
        if not word.startswith(("--iree-", "--mlir-")):
            raise ProfilerError(
                f"{quoted(word)} is no option of this command, nor an --iree-… flag."
            )
        if word.startswith(_OUR_FLAG):
            raise ProfilerError(f"{_OUR_FLAG} is needed to check the configs. Drop it.")
    pairs = (
        parameters.items()
        if isinstance(parameters, Mapping)
        else (text.partition("=")[::2] if "=" in text else ("", text) for text in parameters)
    )
    files = tuple((scope, Path(path).absolute()) for scope, path in pairs)
    for scope, _ in files:
        if scope in (IMPORTED, PREPARED_SCOPE):
            raise ProfilerError(f"the scope {scope} is that of the packed weights. Use another.")
    return Packaging(tuple(words), files, external_weights or bool(files))


def _flag_file(path: Path) -> str:
    """shlex ends a comment at a line feed only."""
    return "\n".join(read_text(path, _MAX_FLAG_FILE_BYTES).splitlines())


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    for output in outputs:
        check_writable(output, inputs)


def tune_model_job(
    request: ModelRequest,
    output_dir: Path,
    options: SearchOptions,
    executor_options: ExecutorOptions,
    run_options: RunOptions,
    listener: Listener,
) -> ModelResult:
    stopwatch, outputs = Stopwatch(), [output_dir / name for name in OUTPUT_FILES]
    check_outputs(outputs, [*request.files, *executor_options.workspace.kept_files()])
    with (
        open_fleet(executor_options, run_options, measures=bool(options.budget)) as members,
        temporary_folder() as folder,
        Source(request.source, request.outputs) as source,
    ):
        listener.step("Importing the model")
        model = source.model(folder, request.sizes, request.function)
        check_outputs(outputs, model.files)
        job = Job(
            model,
            folder,
            options,
            stopwatch,
            replace(request.packaging, allows_bytecode=True),
            source,
            request.samples,
            request.typical,
            listener,
        )
        builds = build_fleet(job, members, run_options)
        settings = [member.setting for member in members]
        write_folder(output_dir, model, list(zip(builds, settings, strict=True)))
    result = fleet_result([each.result for each in builds])
    return replace(result, seconds=stopwatch.seconds, budget=options.budget, output_dir=output_dir)
