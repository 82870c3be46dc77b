"""`tune-model` and `annotate` from end to end, for the commands and the API alike."""

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.errors import ProfilerError, quoted
from ..core.files import StrPath, check_writable, read_text, temporary_folder, write_atomically
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from ..models.annotate import ConfigFile, annotate_model
from ..models.builds import ModelBuilds, Packaging, flag_file
from ..models.delivery.folder import OUTPUT_FILES, write_folder
from ..models.delivery.tuned import TunedModel, untimed_build
from ..models.model import Model, format_of
from ..models.plan import stored_entries_for
from ..models.result import Annotation, ModelResult
from ..models.signature import DimValue, Sizes
from ..models.sources import Source
from ..models.tuning import Listener, ModelTuner
from ..models.weights import IMPORTED, PREPARED_SCOPE
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions, Compiler

_MAX_FLAG_FILE_BYTES = 1 << 20
_OUR_FLAG = "--iree-hal-dump-executable-configurations-to"


@dataclass(frozen=True)
class ModelRequest:
    """A model, and what the user has said about it."""

    source: Any
    """A path, or a program from torch.export."""
    dims: Mapping[str, DimValue] = field(default_factory=dict)
    samples: Mapping[str, Array] = field(default_factory=dict)
    function: str | None = None
    packaging: Packaging = field(default_factory=Packaging)
    typical: Sequence[Mapping[str, int]] = ()
    other_files: Sequence[Path] = ()
    """That are read, and so must not be written."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.dims, {name: array.shape for name, array in self.samples.items()})

    @property
    def files(self) -> list[Path]:
        own = [self.source] if isinstance(self.source, Path) else []
        return [*own, *self.other_files, *(path for _, path in self.packaging.parameters)]

    def samples_for(self, model: Model) -> Mapping[str, Array]:
        return self.samples or {
            each.name: array for each, array in zip(model.inputs, model.examples, strict=False)
        }


def parse_packaging(
    flags: Sequence[str],
    parameters: Sequence[str] | Mapping[str, StrPath],
    external_weights: bool = False,
) -> Packaging:
    """From flags that may be `@FILE`, and parameters as `SCOPE=FILE` or `FILE`."""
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


def flags_beside(output: Path) -> Path:
    return output.with_suffix(".flags")


def _check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    for output in outputs:
        check_writable(output, inputs)


def tune_model_job(
    request: ModelRequest,
    output_dir: Path,
    options: SearchOptions,
    executor: Executor,
    run_options: RunOptions,
    listener: Listener,
) -> ModelResult:
    started, outputs = time.monotonic(), [output_dir / name for name in OUTPUT_FILES]
    _check_outputs(outputs, [*request.files, *executor.workspace.kept_files()])
    setting = (
        executor.setting(run_options)
        if options.budget
        else executor.setting_for_lookup(run_options)
    )
    with temporary_folder() as folder, Source(request.source) as source:
        listener.step("Importing the model")
        model = source.model(folder, request.sizes, request.function)
        _check_outputs(outputs, model.files)

        def tune(session: Session, model: Model) -> TunedModel:
            if request.packaging.keeps_weights_outside and not session.runner.is_local:
                raise ProfilerError("parameter files are not sent to a cluster. Drop --scheduler.")
            tuner = ModelTuner(
                session, options, folder, listener, started, request.packaging, request.typical
            )
            return tuner.tune(model, request.samples_for(model), source)

        if options.budget:
            (tuned,) = executor.each(run_options, tune, [model])
        else:
            source.close()
            compiler = executor.compiler.for_models()
            builds = ModelBuilds(model, folder, compiler, request.packaging)
            listener.step("Compiling the model")
            tuned = untimed_build(
                builds, compiler, stored_entries_for(executor.workspace.store, setting.key)
            )
        write_folder(output_dir, tuned, model, setting)
    return replace(tuned.result, seconds=time.monotonic() - started, output_dir=output_dir)


def annotate_job(
    request: ModelRequest,
    configs: ConfigFile,
    output: Path | None,
    search_op: str,
    options: CompileOptions,
) -> Annotation:
    """The source may be MLIR text too. Nothing is written unless a config is applied."""
    outputs = [output, flags_beside(output), output.with_suffix(".irpa")] if output else []
    if len(set(outputs)) < len(outputs):
        raise ProfilerError(
            f"{output} is the flag file's name or the weights'. End the output in .mlir."
        )
    if request.packaging.keeps_weights_outside and not output:
        raise ProfilerError("weights that stay outside need an output to be written beside.")
    _check_outputs(
        outputs[: 2 + request.packaging.keeps_weights_outside], [*request.files, Path(configs.name)]
    )
    with temporary_folder() as folder:
        given, is_text = request.source, isinstance(request.source, str)
        if is_text:
            given = folder / "model.mlir"
            given.write_text(request.source)
        if isinstance(given, Path) and format_of(given) == "mlir" and not request.dims:
            model = Model(str(given), given, is_as_written=True)
        else:
            with Source(given) as source:
                model = source.model(folder, request.sizes)
        _check_outputs(outputs, model.files)
        compiler = Compiler(folder / "cache", configs.target, options).for_models()
        builds = ModelBuilds(
            replace(model, name="the model") if is_text else model,
            folder,
            compiler,
            request.packaging,
        )
        annotation, program = annotate_model(builds, configs, search_op, compiler)
        assert program.file
        if not output:
            return replace(annotation, mlir=program.file.read_text())
        for path in (path for scope, path in program.parameters if scope == PREPARED_SCOPE):
            write_atomically(outputs[2], path)
            note = f"run it with --parameters={PREPARED_SCOPE}={outputs[2]}"
            annotation = replace(annotation, notes=(*annotation.notes, note))
        write_atomically(output, program.file)
        write_atomically(flags_beside(output), flag_file(annotation.compile_flags))
    return annotation
