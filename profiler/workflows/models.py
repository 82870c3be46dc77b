"""`tune-model` and `annotate` from end to end, for the commands and the API alike."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.errors import ProfilerError, error_context
from ..core.files import check_writable, temporary_folder, write_atomically
from ..executors.local import Executor, RunOptions
from ..executors.session import Session
from ..models.annotate import Configs, annotate_model
from ..models.applying import flag_file
from ..models.model import Model, format_of, import_model
from ..models.result import Annotation, ModelResult
from ..models.samples import sample_inputs
from ..models.signature import Sizes
from ..models.tuning import Listener, ModelTuner, TunedModel
from ..results.tuned_json import tuned_json
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions, Compiler

_OUTPUTS = ("model.vmfb", "tuned_model.mlir", "tuned_model.flags", "tuned.json")


def flags_beside(output: Path) -> Path:
    return output.with_suffix(".flags")


def _check_outputs(outputs: list[Path], inputs: list[Any]) -> None:
    for output in outputs:
        check_writable(output)
        for given in inputs:
            if (
                isinstance(given, Path)
                and output.exists()
                and given.exists()
                and output.samefile(given)
            ):
                raise ProfilerError(
                    f"{output} is an input, and would be overwritten. Choose another output."
                )


def _imported(source: Any, folder: Path, sizes: Sizes, function: str | None) -> Model:
    """`source` is a path, or a program from torch.export."""
    if isinstance(source, Path):
        return import_model(source, folder, sizes, function)
    from ..models.importers.torch_program import import_in_process

    output, name = folder / "imported.mlirbc", "the PyTorch model"
    with error_context(name):
        return Model(name, output, *import_in_process(source, output, sizes))


def tune_model_job(
    source: Any,
    output_dir: Path,
    *,
    dims: Mapping[str, int],
    samples: Mapping[str, Array],
    function: str | None,
    options: SearchOptions,
    executor: Executor,
    run_options: RunOptions,
    listener: Listener,
) -> ModelResult:
    setting = executor.setting(run_options)
    started, outputs = time.monotonic(), [output_dir / name for name in _OUTPUTS]
    _check_outputs(outputs, [source])
    sizes = Sizes(dims, {name: array.shape for name, array in samples.items()})
    with temporary_folder() as folder:
        listener.step("Importing the model")
        model = _imported(source, Path(folder), sizes, function)
        examples = {
            each.name: array for each, array in zip(model.inputs, model.examples, strict=False)
        }
        with error_context(model.name):
            inputs = sample_inputs(model.inputs, samples or examples)

        def tune(session: Session, model: Model) -> TunedModel:
            return ModelTuner(session, options, Path(folder), listener, started).tune(model, inputs)

        (tuned,) = executor.each(run_options, tune, [model])
        document = tuned_json(setting, tuned.entries)
        flags = flag_file(tuned.result.compile_flags)
        contents: list[Path | str] = [tuned.module, tuned.mlir, flags, document]
        for output, content in zip(outputs, contents, strict=True):
            write_atomically(output, content)
    return replace(tuned.result, seconds=time.monotonic() - started)


def annotate_job(
    source: Any,
    configs: Configs,
    output: Path | None,
    *,
    search_op: str,
    dims: Mapping[str, int],
    options: CompileOptions,
) -> Annotation:
    """`source` may be MLIR text too. Nothing is written unless a config is applied."""
    if output:
        if flags_beside(output) == output:
            raise ProfilerError(f"{output} is the flag file's name. End the output in .mlir.")
        _check_outputs([output, flags_beside(output)], [source, Path(configs.name)])
    with temporary_folder() as name:
        folder, is_text = Path(name), isinstance(source, str)
        if is_text:
            (folder / "model.mlir").write_text(source)
            source = folder / "model.mlir"
        if isinstance(source, Path) and format_of(source) == "mlir" and not dims:
            model = Model(str(source), source, is_as_written=True)
        else:
            model = _imported(source, folder, Sizes(dims), None)
        model = replace(model, name="the model") if is_text else model
        compiler = Compiler(folder / "cache", configs.target, options).for_models()
        annotation, path = annotate_model(model, configs, search_op, compiler, folder)
        if not output:
            return replace(annotation, mlir=path.read_text())
        write_atomically(output, path)
        write_atomically(flags_beside(output), flag_file(annotation.compile_flags))
    return annotation
