"""The `dispatch_profiler` backend of torch.compile, for inference."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from pydantic import BaseModel, ConfigDict

from ..backends.registry import resolve_target
from ..core.arrays import Array
from ..core.errors import error_context, summary_of
from ..core.files import Workspace, temporary_folder
from ..core.json_text import validated
from ..executors.local import Executor, RunOptions
from ..models.importers.torch.program import declared_inputs, to_numpy, to_tensor
from ..models.measuring.job import Job, Stopwatch
from ..models.pipeline import build_model
from ..models.planning.known import Known, stored_winners
from ..models.rewriting.packaging import Packaging
from ..models.signature import DimValue, Sizes
from ..models.sources import Source
from ..search.loading import caller
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions

# What a symbolic size is built for at first. A larger one is built for again, with this margin.
_FIRST_TOP, _GROWTH = 256, 8
_Call = Callable[..., Sequence[Any]]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid")
    tune: bool = False
    budget: float = 60
    device: str | None = None
    cpu_arch: str | None = None
    threads: int | None = None
    generated_dir: Path = Path()
    flags: list[str] = []
    winograd: bool = True


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> _Call:
    """The modes that begin with `max-autotune` tune, and the others change nothing."""
    tunes = {"tune": True} if mode and mode.startswith("max-autotune") else {}
    with error_context("the options of torch.compile"):
        return _Graph(graph, validated(Options, {**tunes, **(options or {})}))


class _Graph:
    """Compiled at the first call, once for all the values of its symbolic sizes.

    Parameters are built in, so that they are packed once. If they ever change, or another
    instance's are passed, those calls go to a second build that takes them as inputs.
    """

    def __init__(self, graph: Any, options: Options) -> None:
        self._graph, self._options = graph, options
        self._built_in: list[tuple[Any, int, int]] | None = None
        self._calls: dict[object, _Call] = {}
        self._tops: dict[str, int] = defaultdict(lambda: _FIRST_TOP)
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self._traced = [node.meta.get("example_value") for node in nodes]
        self._symbols = [
            {axis: str(size) for axis, size in enumerate(each.shape) if not str(size).isdigit()}
            if torch.is_tensor(each)
            else {}
            for each in self._traced
        ]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        # An inference tensor has no version, so a change to it would go unseen.
        weights = [
            (a, a._version, a.data_ptr())
            for a in arguments
            if isinstance(a, torch.nn.Parameter) and not a.is_inference()
        ]
        self._built_in = weights if self._built_in is None else self._built_in
        # Holding the first parameters keeps others from taking their addresses.
        is_frozen = [each[1:] for each in weights] == [each[1:] for each in self._built_in]
        known = set()
        for argument, symbols in zip(arguments, self._symbols, strict=True):
            for axis, symbol in symbols.items():
                known.add(symbol)
                if argument.shape[axis] > self._tops[symbol]:
                    self._tops[symbol] = _GROWTH * argument.shape[axis]
        pairs = zip(arguments, self._traced, strict=True)
        plain = [a for a, traced in pairs if not torch.is_tensor(a) and str(traced) not in known]
        key = is_frozen, *self._tops.values(), *plain
        if key not in self._calls:
            self._calls[key] = self._compile(arguments, {id(w[0]) for w in weights if is_frozen})
        return self._calls[key](*arguments)

    def _compile(self, arguments: Sequence[Any], frozen: Container[int]) -> _Call:
        places = [
            p
            for p, each in enumerate(arguments)
            if torch.is_tensor(each) and id(each) not in frozen
        ]
        sources = {s: (p, axis) for p in reversed(places) for axis, s in self._symbols[p].items()}
        sizes = {
            p: sources[str(t)]
            for p, t in enumerate(self._traced)
            if isinstance(t, torch.SymInt) and str(t) in sources
        }
        bound = _Bound(self._graph, arguments, places, sizes)
        dynamic = tuple(dict.fromkeys(self._symbols[p], torch.export.Dim.AUTO) for p in places)
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            examples = tuple(arguments[p].detach().cpu().clone() for p in places)
            try:
                program = torch.export.export(
                    bound, examples, dynamic_shapes=(dynamic,) if sources else None
                )
                reason = _reason_for_eager(program)
            except (RuntimeError, AssertionError) as error:
                reason = f"torch.export cannot trace ({summary_of(error)[:150]})"
        if reason:
            warnings.warn(f"dispatch_profiler leaves to eager a graph that {reason}", stacklevel=2)
            return cast(_Call, self._graph)
        with torch.inference_mode(False):
            run = _build(program, self._ranges(program, places), self._options)
        layouts = _Layouts(program)

        def call(*given: Any) -> Sequence[Any]:
            tensors = [*(given[place] for place in places), *(g for g in given if id(g) in frozen)]
            return cast(Sequence[Any], _Inference.apply(run, layouts, *tensors))

        return call

    def _ranges(self, program: Any, places: Sequence[int]) -> dict[str, DimValue]:
        """Torch traces sizes of 0 and 1 apart."""
        declared = zip(declared_inputs(program), places, strict=True)
        return {
            name: (2, self._tops[self._symbols[p][axis]])
            for each, p in declared
            for axis, name in enumerate(each.dims)
            if name
        }


def _reason_for_eager(program: Any) -> str:
    outputs = program.run_decompositions({}).graph_signature.output_specs
    if any(spec.kind.name != "USER_OUTPUT" for spec in outputs):
        return "changes its inputs"
    if any(node.target is torch.ops.aten.item.default for node in program.graph.nodes):
        return "reads a number that changes from call to call"
    returned = program.graph.output_node().args[0]
    is_plain = all(torch.is_tensor(getattr(value, "meta", {}).get("val")) for value in returned)
    if not is_plain or not returned:
        return "returns more than tensors"
    given = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
    storages = [
        each.untyped_storage()._cdata
        for each in (*given, *(v.meta["val"] for v in returned))
        if torch.is_tensor(each)
    ]
    is_shared = any(
        storage in storages[:place]
        for place, storage in enumerate(storages)
        if place >= len(storages) - len(returned)
    )
    return "returns views of its inputs or of other results" if is_shared else ""


class _Layouts:
    """This records each result's type and its dimensions' order in memory, as eager has them."""

    def __init__(self, program: Any) -> None:
        results = [node.meta["val"] for node in program.graph.output_node().args[0]]
        self.count, self._types = len(declared_inputs(program)), [each.dtype for each in results]
        strides = (
            [s if isinstance(s, int) else s.node.hint for s in each.stride()] for each in results
        )
        self._orders = [
            sorted(range(len(own)), key=[-s for s in own].__getitem__) for own in strides
        ]

    def restored(self, outputs: Sequence[Any]) -> list[Any]:
        outputs = [  # IREE's integers have no sign.
            output.view(wanted) if not wanted.is_signed else output
            for output, wanted in zip(outputs, self._types, strict=True)
        ]
        return [
            output
            if order == sorted(order)
            else torch.empty_permuted(output.shape, order, dtype=output.dtype).copy_(output)
            for output, order in zip(outputs, self._orders, strict=True)
        ]


class _Bound(torch.nn.Module):  # type: ignore[misc]
    """This fixes all of a graph's arguments but those at `places`, and the sizes that they give."""

    def __init__(
        self,
        graph: Any,
        arguments: Sequence[Any],
        places: Sequence[int],
        sizes: Mapping[int, tuple[int, int]],
    ) -> None:
        super().__init__()
        self.graph, self._places, self._sizes = graph, places, sizes
        self._plain = [None if torch.is_tensor(each) else each for each in arguments]
        for place, each in enumerate(arguments):
            if torch.is_tensor(each) and place not in places:
                self.register_buffer(f"weight{place}", each.detach().cpu())

    def forward(self, *tensors: Any) -> Any:
        given = dict(zip(self._places, tensors, strict=True))
        given |= {place: given[source].shape[axis] for place, (source, axis) in self._sizes.items()}
        fixed = (getattr(self, f"weight{place}", each) for place, each in enumerate(self._plain))
        return self.graph(*(given.get(place, each) for place, each in enumerate(fixed)))


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Any, layouts: _Layouts, *tensors: Any) -> Any:
        outputs = layouts.restored(
            list(map(to_tensor, run(list(map(to_numpy, tensors[: layouts.count])))))
        )
        return tuple(output.to(tensors[0].device if tensors else "cpu") for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("the dispatch_profiler backend is for inference, and has no gradients")


def _build(
    program: Any, ranges: Mapping[str, DimValue], options: Options
) -> Callable[[list[Array]], list[Array]]:
    target = resolve_target(options.device, cpu_arch=options.cpu_arch, threads=options.threads)
    executor = Executor(
        Workspace.under(options.generated_dir), target, CompileOptions(), options.device
    )
    sizes = ", ".join(f"{name} in {size}" for name, size in ranges.items())
    logging.getLogger("dispatch_profiler").warning(
        "dispatch_profiler is building a graph%s", f" for {sizes}" if sizes else ""
    )
    with temporary_folder() as folder:
        source, stopwatch = Source(program), Stopwatch()
        model = replace(source.model(folder, Sizes(ranges)), name="a torch.compile graph")
        search = SearchOptions(options.budget if options.tune else 0)
        job = Job(model, folder, search, stopwatch, Packaging(options.flags), source)
        run_options = RunOptions("torch.compile")
        winners = stored_winners(executor.workspace.store, executor.setting(run_options).key)
        known = Known(winners, allows_winograd=options.winograd)
        tuned = build_model(replace(job, known=known), executor, run_options)
    return caller(executor.runtime, tuned.kernel)
