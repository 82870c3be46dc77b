"""Tuning and annotating whole models."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError, require_extra
from ..core.files import StrPath
from ..models.planning.precision import Metric, Precision
from ..models.result import Annotation, ModelProfile, ModelResult
from ..models.signature import DimValue
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions
from ..toolchain.installation import require_bindings
from .arguments import executor_options

if TYPE_CHECKING:
    from ..workflows.models import ModelRequest

Inputs = StrPath | Mapping[str, Array] | Sequence[Mapping[str, Array]] | None
"""One sample or several: as arrays by name, as an .npz file, or as a folder of those."""


def tune_model(
    model: Any,
    example_inputs: Sequence[Any] = (),
    *,
    output_dir: StrPath = "tuned_model",
    dims: Mapping[str, DimValue] | None = None,
    typical: Sequence[Mapping[str, int]] = (),
    flags: Sequence[str] = (),
    parameters: Mapping[str, StrPath] | None = None,
    external_weights: bool = False,
    inputs: Inputs = None,
    function: str | None = None,
    outputs: Sequence[str] = (),
    last_logits: bool = False,
    state: Mapping[str, str] | None = None,
    cache_in_place: bool | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    budget: float | None = None,
    tuned: StrPath | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    metric: Metric | None = None,
    winograd: bool = True,
    race_stock: bool = False,
    strategy: str = "default",
    seed: int = 0,
    cold: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> ModelResult:
    """Tune a whole model into `output_dir`, as `dispatch-profiler tune-model` does.

    `model` is a path, a `torch.export` program, or a `torch.nn.Module` with `example_inputs`.
    It is built, checked and raced against its own runtime. A `budget` in seconds adds a search,
    and a budget of 0 only builds. `precision` is "bf16", "int8", or "auto" for the fastest mixture
    whose error on the samples in `inputs` is within `max_error`. That error is the relative L2, or
    how far `metric(outputs, expected)` falls from its score for the expected outputs.
    """
    require_bindings()
    from ..models.measuring.job import Listener
    from ..workflows.models import Tuning, tune_model_job

    request = _request(
        model, example_inputs, dims, inputs, function, (flags, parameters or {}, external_weights)
    )
    target = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    search = SearchOptions(budget or 0, strategy, seed)
    wanted = Precision(precision, max_error, metric)
    file = None if tuned is None else Path(tuned)
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    request = replace(request, state=state or {}, cache_in_place=cache_in_place)
    return tune_model_job(
        replace(request, typical=typical, outputs=names, last_logits=last_logits),
        Path(output_dir),
        Tuning(None if budget is None else search, file, winograd, race_stock, cold, wanted),
        executor_options(generated_dir, jobs, scheduler, **target),
        Listener(),
        defers_stock=True,
    )


def profile_model(
    model: Any,
    example_inputs: Sequence[Any] = (),
    *,
    dims: Mapping[str, DimValue] | None = None,
    inputs: StrPath | Mapping[str, Array] | None = None,
    function: str | None = None,
    flags: Sequence[str] = (),
    parameters: Mapping[str, StrPath] | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    threads: int | None = None,
    generated_dir: StrPath = ".",
) -> ModelProfile:
    """Time each dispatch inside a model, as `dispatch-profiler profile-model` does.

    `model` is what `tune_model` takes, a folder that it wrote, or a .vmfb with its `inputs`.
    """
    require_bindings()
    from ..workflows.profile_model import profile_models

    request = _request(
        model, example_inputs, dims, inputs, function, (flags, parameters or {}, False)
    )
    target = {"device": device, "cpu_arch": cpu_arch, "threads": threads}
    return profile_models([request], executor_options(generated_dir, None, None, **target))[0]


def _request(
    model: Any,
    example_inputs: Sequence[Any],
    dims: Mapping[str, DimValue] | None,
    inputs: Inputs,
    function: str | None,
    packaging: tuple[Sequence[str], Mapping[str, StrPath], bool],
) -> "ModelRequest":
    from ..models.samples import read_samples
    from ..workflows.models import ModelRequest, parse_packaging

    source, read = model if _is_text(model) else _model_source(model, example_inputs), []
    if inputs is None and isinstance(source, Path):
        inputs = {str(place): array for place, array in enumerate(example_inputs)}
    if isinstance(inputs, str | os.PathLike):
        samples = read_samples(Path(inputs))
        read = list(map(Path, samples))
    else:
        given = [inputs] if inputs and isinstance(inputs, Mapping) else inputs or []
        samples = {f"sample {place}": _named(each) for place, each in enumerate(given)}
    return ModelRequest(
        source, dims or {}, samples, function, parse_packaging(*packaging), (), read
    )


def _named(sample: object) -> dict[str, Array]:
    if not isinstance(sample, Mapping):
        raise ProfilerError("each sample in inputs must be a dict from input names to arrays.")
    return {name: np.asarray(array) for name, array in sample.items()}


def annotate(
    model: Any,
    configs: StrPath | Mapping[str, Any],
    *,
    search_op: str = "all",
    output: StrPath | None = None,
    dims: Mapping[str, DimValue] | None = None,
    flags: Sequence[str] = (),
    parameters: Mapping[str, StrPath] | None = None,
    external_weights: bool = False,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
) -> Annotation:
    """Apply tuned configs to a model, as `dispatch-profiler annotate` does.

    `model` is a path, MLIR text or a `torch.export` program. `configs` is a path, JSON text or
    what that parses to. Without `output`, nothing is written and the result holds the MLIR.
    """
    require_bindings()
    from ..core.json_text import parse_json, read_json
    from ..models.planning.config_files import parse_configs, parse_search_op
    from ..workflows.annotate import annotate_job

    if isinstance(configs, Mapping):
        name, data = "the configs", dict(configs)
    elif _is_text(configs):
        name, data = "the configs", parse_json(str(configs), "the configs")
    else:
        name, data = str(configs), read_json(Path(configs))
    target = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    file, path = parse_configs(name, data, target), None if output is None else Path(output)
    request = _request(model, (), dims, None, None, (flags, parameters or {}, external_weights))
    return annotate_job(request, file, path, parse_search_op(search_op), CompileOptions())


def _is_text(given: object) -> bool:
    """MLIR and JSON have braces, and a string that has some is a path only if that exists."""
    return isinstance(given, str) and "{" in given and not os.path.exists(given)


def _model_source(model: Any, example_inputs: Sequence[Any]) -> Any:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    require_extra("torch", "torch")
    from ..models.importers.torch.program import exported

    is_single = hasattr(example_inputs, "shape")
    return exported(model, [example_inputs] if is_single else list(example_inputs))
