"""The `dispatch_profiler` backend of torch.compile, for inference."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from torch.utils._pytree import tree_leaves

from ..backends.registry import resolve_target
from ..core.arrays import Array
from ..core.errors import ProfilerError, error_context, summary_of
from ..core.files import Workspace, temporary_folder
from ..core.json_text import validated
from ..executors.local import Executor, RunOptions
from ..measure.kernel import Kernel
from ..models.importers.torch.program import declared_inputs, to_numpy, to_tensor
from ..models.measuring.job import Job, Stopwatch
from ..models.model import MAIN
from ..models.pipeline import build_model
from ..models.planning.known import Known, stored_winners
from ..models.planning.precision import AUTO, Precision, Samples
from ..models.rewriting.packaging import Packaging
from ..models.signature import DimValue, Sizes
from ..models.sources import Source
from ..search.loading import caller
from ..search.search import SearchOptions
from ..toolchain.compiler import CompileOptions
from .torch_cache import graph_key, keep, recall
from .torch_weights import BuiltInWeights

# What a symbolic size is built for at first. A larger one is built for again, with this margin.
_FIRST_TOP, _GROWTH = 256, 8
# A number that is no tensor's size is built in. Past this many of its values, calls go to eager.
_MOST_PLAIN_VALUES = 3
_SAMPLES_FOR_AUTO = 16
_RUN_OPTIONS = RunOptions("torch.compile")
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
    precision: str | None = None
    max_error: float | None = None
    samples: NonNegativeInt | None = None
    """So many of a graph's first calls run in eager, and then calibrate and judge its build."""

    @property
    def wanted(self) -> Precision:
        return Precision(self.precision, self.max_error)

    @property
    def sample_count(self) -> int:
        if self.samples is not None and self.wanted.narrows:
            return self.samples
        return _SAMPLES_FOR_AUTO if self.precision == AUTO else 0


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
        checked = validated(Options, {**tunes, **(options or {})})
        if checked.wanted.mode == AUTO and checked.sample_count < 2:
            raise ProfilerError("precision='auto' needs samples, to choose a plan and to judge it.")
        return _Graph(graph, checked)


class _Graph:
    """Compiled at the first call, once for all the values of its symbolic sizes.

    Parameters are built in, so that they are packed once. If they ever change, or another
    instance's are passed, those calls go to a second build that takes them as inputs.
    """

    def __init__(self, graph: Any, options: Options) -> None:
        self._graph, self._options = graph, options
        self._built_in: BuiltInWeights | None = None
        self._plain_values: set[object] = set()
        self._calls: dict[object, _Call] = {}
        self._samples: dict[object, dict[str, dict[str, Array]]] = defaultdict(dict)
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
            a for a in arguments if isinstance(a, torch.nn.Parameter) and not a.is_inference()
        ]
        self._built_in = self._built_in or BuiltInWeights(weights)
        is_frozen = self._built_in.are(weights)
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
            if len(self._plain_values | {tuple(plain)}) > _MOST_PLAIN_VALUES:
                return self._eager("takes a number that keeps changing")(*arguments)
            self._plain_values.add(tuple(plain))
            frozen = set(map(id, weights)) if is_frozen else set()
            if len(samples := self._samples[key]) < self._options.sample_count:
                tensors = (arguments[place] for place in _input_places(arguments, frozen))
                arrays = {str(n): to_numpy(each).copy() for n, each in enumerate(tensors)}
                samples[f"call {len(samples) + 1}"] = arrays
                return cast(Sequence[Any], self._graph(*arguments))
            self._calls[key] = self._compile(arguments, frozen, key)
            del self._samples[key]
        return self._calls[key](*arguments)

    def _eager(self, reason: str) -> _Call:
        warnings.warn(f"dispatch_profiler leaves to eager a graph that {reason}", stacklevel=2)
        return cast(_Call, self._graph)

    def _compile(self, arguments: Sequence[Any], frozen: Container[int], variant: object) -> _Call:
        options, places = self._options, _input_places(arguments, frozen)
        target = resolve_target(options.device, cpu_arch=options.cpu_arch, threads=options.threads)
        workspace = Workspace.under(options.generated_dir)
        executor = Executor(workspace, target, CompileOptions(), options.device)
        setting = executor.setting(_RUN_OPTIONS).key
        known = Known(stored_winners(workspace.store, setting), allows_winograd=options.winograd)
        winners = [(each.operation, each.config) for each in known.entries]
        key = graph_key(self._graph, arguments, frozen, (variant, options, setting, winners))
        if samples := self._samples[variant]:
            key = None  # Its build follows from them too.
        if key and (found := recall(workspace.cache, key)):
            kernel, layouts = Kernel(found[0], MAIN), _Layouts(*found[1])
        else:
            program, reason = self._exported(arguments, places)
            if reason:
                return self._eager(reason)
            with torch.inference_mode(False):
                ranges = self._ranges(program, places)
                kernel = _build(program, ranges, options, executor, known, samples)
            layouts = _Layouts.of(program)
            if key and not kernel.parameters:
                keep(workspace.cache, key, kernel.module, astuple(layouts))
        run, nodes = caller(executor.runtime, kernel), self._graph.graph.nodes
        results = [node.meta["example_value"] for node in tree_leaves(list(nodes)[-1].args[0])]
        built = _Built(run, layouts, [each.requires_grad for each in results])
        modes = [node.args[0] for node in nodes if node.target is torch._C._set_grad_enabled]

        def call(*given: Any) -> Sequence[Any]:
            tensors = [*(given[place] for place in places), *(g for g in given if id(g) in frozen)]
            with torch.set_grad_enabled(torch.is_grad_enabled() or any(built.requires_grad)):
                outputs = _Inference.apply(built, *tensors)
            if modes:  # The graph may end in another mode than it began in.
                torch.set_grad_enabled(modes[-1])
            return cast(Sequence[Any], outputs)

        return call

    def _exported(self, arguments: Sequence[Any], places: Sequence[int]) -> tuple[Any, str]:
        """Return the graph as a program, and the reason if it has to be left to eager."""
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
                return program, _reason_for_eager(program)
            except (RuntimeError, AssertionError) as error:
                return None, f"torch.export cannot trace ({summary_of(error)[:150]})"

    def _ranges(self, program: Any, places: Sequence[int]) -> dict[str, DimValue]:
        """Torch traces sizes of 0 and 1 apart."""
        declared = zip(declared_inputs(program), places, strict=True)
        return {
            name: (2, self._tops[self._symbols[p][axis]])
            for each, p in declared
            for axis, name in enumerate(each.dims)
            if name
        }


def _input_places(arguments: Sequence[Any], frozen: Container[int]) -> list[int]:
    return [
        p for p, each in enumerate(arguments) if torch.is_tensor(each) and id(each) not in frozen
    ]


def _reason_for_eager(program: Any) -> str:
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    if any(_draws_random_numbers(node) for graph in graphs for node in graph.nodes):
        return "draws random numbers, which have to come from PyTorch's generator"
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


def _draws_random_numbers(node: Any) -> bool:
    """Dropout and attention carry the tag even where they drop nothing."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    declared = node.target._schema.arguments
    given = {each.name: each.default_value for each in declared}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    rates = ["dropout_p", "dropout", *(["p"] if "dropout" in str(node.target) else [])]
    is_off = given.get("train") is False or given.get("training") is False
    return not is_off and all(given.get(name) != 0 for name in rates)


@dataclass(frozen=True)
class _Layouts:
    """This records each result's type and its dimensions' order in memory, as eager has them."""

    input_count: int
    types: Sequence[str]
    orders: Sequence[list[int]]

    @classmethod
    def of(cls, program: Any) -> Self:
        results = [node.meta["val"] for node in program.graph.output_node().args[0]]
        strides = (
            [s if isinstance(s, int) else s.node.hint for s in each.stride()] for each in results
        )
        orders = [sorted(range(len(own)), key=[-s for s in own].__getitem__) for own in strides]
        types = [str(each.dtype).removeprefix("torch.") for each in results]
        return cls(len(declared_inputs(program)), types, orders)

    def restored(self, outputs: Sequence[Any]) -> list[Any]:
        outputs = [  # IREE's integers have no sign.
            output.view(wanted) if not wanted.is_signed else output
            for output, wanted in zip(outputs, (getattr(torch, t) for t in self.types), strict=True)
        ]
        return [
            output
            if order == sorted(order)
            else torch.empty_permuted(output.shape, order, dtype=output.dtype).copy_(output)
            for output, order in zip(outputs, self.orders, strict=True)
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


@dataclass(frozen=True)
class _Built:
    run: Callable[[list[Array]], list[Array]]
    layouts: _Layouts
    requires_grad: Sequence[bool]
    """Each result requires a gradient only if it would in eager."""


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, built: _Built, *tensors: Any) -> Any:
        arrays = built.run(list(map(to_numpy, tensors[: built.layouts.input_count])))
        device = tensors[0].device if tensors else "cpu"
        outputs = [each.to(device) for each in built.layouts.restored(list(map(to_tensor, arrays)))]
        pairs = zip(outputs, built.requires_grad, strict=True)
        context.mark_non_differentiable(*(output for output, is_needed in pairs if not is_needed))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("the dispatch_profiler backend is for inference, and has no gradients")


def _build(
    program: Any,
    ranges: Mapping[str, DimValue],
    options: Options,
    executor: Executor,
    known: Known,
    samples: Samples,
) -> Kernel:
    sizes = ", ".join(f"{name} in {size}" for name, size in ranges.items())
    logging.getLogger("dispatch_profiler").warning(
        "dispatch_profiler is building a graph%s", f" for {sizes}" if sizes else ""
    )
    with temporary_folder() as folder:
        source, stopwatch = Source(program), Stopwatch()
        model = replace(source.model(folder, Sizes(ranges)), name="a torch.compile graph")
        search = SearchOptions(options.budget if options.tune else 0)
        measuring = None if samples and not options.tune else search
        job = Job(model, folder, measuring, stopwatch, Packaging(options.flags), source)
        job = replace(job, known=known, precision=options.wanted, real_samples=samples)
        tuned = build_model(job, executor, _RUN_OPTIONS)
    failures = [
        f"the {name} build is left out: {why}" for name, why in tuned.result.problems.items()
    ]
    for note in (*tuned.result.notes, *failures) if job.narrows else ():
        logging.getLogger("dispatch_profiler").warning("dispatch_profiler: %s", note)
    return tuned.kernel
