"""Tuning and annotating whole models."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..core.arrays import Array
from ..core.errors import require_extra
from ..core.files import StrPath
from ..executors.local import RunOptions
from ..models.result import Annotation, ModelResult
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions
from ..toolchain.installation import require_bindings
from .arguments import executor_options


def tune_model(
    model: Any,
    example_inputs: Sequence[Any] = (),
    *,
    output_dir: StrPath = "tuned_model",
    dims: Mapping[str, int] | None = None,
    inputs: StrPath | Mapping[str, Array] | None = None,
    function: str | None = None,
    device: str | None = None,
    cpu_arch: str | None = None,
    cuda_arch: str | None = None,
    threads: int | None = None,
    budget: float = 240.0,
    strategy: str = "default",
    seed: int = 0,
    cold: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    generated_dir: StrPath = ".",
) -> ModelResult:
    """Tune a whole model into `output_dir`, as `dispatch-profiler tune-model` does.

    `model` is a path, a `torch.export` program, or a `torch.nn.Module` with `example_inputs`.
    """
    require_bindings()
    from ..models.samples import read_npz
    from ..models.tuning import Listener
    from ..workflows.models import tune_model_job

    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(Path(inputs))
    source = _model_source(model, example_inputs)
    if inputs is None and isinstance(source, Path):
        inputs = {str(place): array for place, array in enumerate(example_inputs)}
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    with executor_options(generated_dir, jobs, scheduler, **flags).open() as executor:
        return tune_model_job(
            source,
            Path(output_dir),
            dims=dims or {},
            samples={name: np.asarray(array) for name, array in (inputs or {}).items()},
            function=function,
            options=SearchOptions(budget, strategy, seed),
            executor=executor,
            run_options=RunOptions("tune-model", cold),
            listener=Listener(),
        )


def annotate(
    model: Any,
    configs: StrPath | Mapping[str, Any],
    *,
    search_op: str = "all",
    output: StrPath | None = None,
    dims: Mapping[str, int] | None = None,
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
    from ..models.annotate import parse_configs
    from ..models.matching.sites import parse_search_op
    from ..workflows.models import annotate_job

    if isinstance(configs, Mapping):
        name, data = "the configs", dict(configs)
    elif _is_text(configs):
        name, data = "the configs", parse_json(str(configs), "the configs")
    else:
        name, data = str(configs), read_json(Path(configs))
    flags = {"device": device, "cpu_arch": cpu_arch, "cuda_arch": cuda_arch, "threads": threads}
    return annotate_job(
        model if _is_text(model) else _model_source(model, ()),
        parse_configs(name, data, flags),
        None if output is None else Path(output),
        search_op=parse_search_op(search_op),
        dims=dims or {},
        options=CompileOptions(),
    )


def _is_text(given: object) -> bool:
    """MLIR and JSON have braces, and a string that has some is a path only if that exists."""
    return isinstance(given, str) and "{" in given and not os.path.exists(given)


def _model_source(model: Any, example_inputs: Sequence[Any]) -> Any:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    require_extra("torch", "torch")
    from ..models.importers.torch_program import exported

    is_single = hasattr(example_inputs, "shape")
    return exported(model, [example_inputs] if is_single else list(example_inputs))
