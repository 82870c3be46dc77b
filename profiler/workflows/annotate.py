"""`annotate`: applying a file's configs to a model, with no measuring."""

from dataclasses import replace
from pathlib import Path

from ..core.errors import ProfilerError, error_context
from ..core.files import temporary_folder, write_atomically
from ..core.program import Program
from ..models.model import Model, format_of, refusal
from ..models.pipeline import rewritten
from ..models.planning.config_files import ConfigFile
from ..models.result import Annotation
from ..models.rewriting.builds import DEFAULT, ModelBuilds
from ..models.rewriting.packaging import flag_file
from ..models.sources import Source
from ..models.weights import PREPARED_SCOPE
from ..recipes.config import DEFAULT_CONFIG
from ..toolchain.compiler import CompileOptions, Compiler
from .models import ModelRequest, check_outputs

_MOST_REASONS = 12


def flags_beside(output: Path) -> Path:
    return output.with_suffix(".flags")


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
    written = outputs if request.packaging.keeps_weights_outside else outputs[:2]
    check_outputs(written, [*request.files, Path(configs.name)])
    with temporary_folder() as folder:
        given, is_text = request.source, isinstance(request.source, str)
        if is_text:
            given = folder / "model.mlir"
            given.write_text(request.source)
        if isinstance(given, Path) and format_of(given) == "mlir" and not request.dims:
            model = Model(str(given), given, keeps_user_mlir=True)
        else:
            with Source(given) as source:
                model = source.model(folder, request.sizes)
        check_outputs(outputs, model.files)
        compiler = Compiler(folder / "cache", configs.target, options).for_models()
        builds = ModelBuilds(
            replace(model, name="the model") if is_text else model,
            folder,
            compiler,
            request.packaging,
        )
        annotation, program = _annotated(builds, configs, search_op, compiler)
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


def _annotated(
    builds: ModelBuilds, file: ConfigFile, search_op: str, compiler: Compiler
) -> tuple[Annotation, Program]:
    with error_context(file.name):
        ours = rewritten(builds, file.planner(search_op))
    name, parts, notes = builds.model.name, ours.plan.parts, list(ours.plan.notes)
    if not any(part.config for part in parts):
        lines = [*notes, *dict.fromkeys(f"{part.name}: {part.reason}" for part in parts)]
        found = "".join(f"\n  {line}" for line in lines[:_MOST_REASONS])
        found = found or f" It has no op for --search-op={search_op}."
        raise ProfilerError(f"none of the configs in {file.name} applies to {name}.{found}")
    (build,) = compiler.build([ours.program])
    if build.failure:
        (plain,) = compiler.build([builds.stock()[DEFAULT]])
        if plain.failure:
            raise ProfilerError(f"{name}: {refusal(builds.model, plain.reason)}")
        raise ProfilerError(f"{file.name}: IREE refuses one of its configs: {build.reason}")
    outcomes = ours.outcomes(build)
    if not any(op.applied for op in outcomes):
        raise ProfilerError(f"none of the configs in {file.name} reached code generation.")
    if all(op.config == DEFAULT_CONFIG for op in outcomes if op.applied):
        notes.append("IREE's default is the best config of each op, so nothing was changed")
    return Annotation(ours.program.flags, tuple(outcomes), tuple(notes)), ours.program
