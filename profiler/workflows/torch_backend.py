"""The `dispatch_profiler` backend of torch.compile, for inference."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict

from ..backends.registry import resolve_target
from ..core.arrays import Array
from ..core.errors import error_context
from ..core.files import Workspace, temporary_folder
from ..core.json_text import validated
from ..executors.local import Executor, RunOptions
from ..measure.kernel import Kernel
from ..models.importers.torch_program import import_program, to_numpy
from ..models.model import Model
from ..models.signature import Sizes
from ..models.stored_winners import build_with_winners
from ..models.tuning import ModelTuner
from ..search.loading import caller
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tune: bool = False
    budget: float = 60
    device: str | None = None
    cpu_arch: str | None = None
    threads: int | None = None
    generated_dir: Path = Path()
    flags: list[str] = []


def backend(
    graph: Any, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None
) -> Callable[..., Sequence[Any]]:
    with error_context("the options of torch.compile"):
        return _Graph(graph, validated(Options, dict(options or {})))


class _Graph:
    """Compiled at the first call with each set of shapes.

    Parameters are built in, so that they are packed once. If they ever change, or another
    instance's are passed, those calls go to a second build that takes them as inputs.
    """

    def __init__(self, graph: Any, options: Options) -> None:
        self._graph, self._options = graph, options
        self._built_in: list[tuple[Any, int, int]] | None = None
        self._calls: dict[object, Callable[..., Sequence[Any]]] = {}

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        weights = [
            (a, a._version, a.data_ptr()) for a in arguments if isinstance(a, torch.nn.Parameter)
        ]
        self._built_in = weights if self._built_in is None else self._built_in
        # Holding the first parameters keeps others from taking their addresses.
        is_frozen = [each[1:] for each in weights] == [each[1:] for each in self._built_in]
        key = is_frozen, *((a.shape, a.dtype) if torch.is_tensor(a) else a for a in arguments)
        if key not in self._calls:
            self._calls[key] = self._compile(arguments, is_frozen)
        return self._calls[key](*arguments)

    def _compile(self, arguments: Sequence[Any], is_frozen: bool) -> Callable[..., Sequence[Any]]:
        places = [
            place
            for place, each in enumerate(arguments)
            if torch.is_tensor(each) and not (is_frozen and isinstance(each, torch.nn.Parameter))
        ]
        examples = tuple(arguments[place].detach().cpu() for place in places)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.export.export(_Bound(self._graph, arguments, places), examples)
            outputs = program.run_decompositions({}).graph_signature.output_specs
        returned = program.graph.output_node().args[0]
        is_pure = all(spec.kind.name == "USER_OUTPUT" for spec in outputs)
        if not is_pure or not all(
            torch.is_tensor(getattr(v, "meta", {}).get("val")) for v in returned
        ):
            warnings.warn(
                "dispatch_profiler leaves to eager a graph that changes its inputs or returns "
                "more than tensors",
                stacklevel=2,
            )
            return self._graph  # type: ignore[no-any-return]
        run = _build(program, self._options)

        def call(*given: Any) -> Sequence[Any]:
            results: Sequence[Any] = _Inference.apply(run, places, *given)
            return results

        return call


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """A graph with all its arguments fixed but those at `places`."""

    def __init__(self, graph: Any, arguments: Sequence[Any], places: Sequence[int]) -> None:
        super().__init__()
        self.graph, self._places = graph, places
        self._plain = [None if torch.is_tensor(each) else each for each in arguments]
        for place, each in enumerate(arguments):
            if torch.is_tensor(each) and place not in places:
                self.register_buffer(f"weight{place}", each.detach().cpu())

    def forward(self, *tensors: Any) -> Any:
        given = dict(zip(self._places, tensors, strict=True))
        fixed = (getattr(self, f"weight{place}", each) for place, each in enumerate(self._plain))
        return self.graph(*(given.get(place, each) for place, each in enumerate(fixed)))


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, places: Sequence[int], *arguments: Any) -> Any:
        device = next((each.device for each in arguments if torch.is_tensor(each)), "cpu")
        outputs = run([to_numpy(arguments[place]) for place in places])
        return tuple(_tensor(output).to(device) for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("the dispatch_profiler backend is for inference, and has no gradients")


def _tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


def _build(program: Any, options: Options) -> Callable[[list[Array]], list[Array]]:
    target = resolve_target(options.device, cpu_arch=options.cpu_arch, threads=options.threads)
    executor = Executor(
        Workspace.under(options.generated_dir), target, CompileOptions(), options.device
    )
    run_options = RunOptions("torch.compile")
    with temporary_folder() as name:
        folder, path = Path(name), Path(name, "graph.mlirbc")
        model = Model("a torch.compile graph", path, *import_program(program, path, Sizes()))
        if options.tune:
            with executor.session(run_options) as session:
                tuner = ModelTuner(
                    session, SearchOptions(options.budget), folder, flags=options.flags
                )
                module = tuner.tune(model, model.examples).module
        else:
            module = build_with_winners(
                model, folder, executor, executor.setting(run_options), options.flags
            )
    return caller(executor.runtime, Kernel(module, "main"))
