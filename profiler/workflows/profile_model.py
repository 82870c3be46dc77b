"""`profile-model`: a model, a folder from `tune-model`, or a compiled module."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ..backends.registry import conflicts
from ..core.arrays import Array
from ..core.errors import ProfilerError, error_context, unknown
from ..core.files import temporary_folder, write_atomically
from ..core.program import Program
from ..executors.local import Executor, RunOptions
from ..executors.options import ExecutorOptions
from ..measure.kernel import Kernel
from ..measure.measurement import best_ceilings
from ..models.matching.match import Match
from ..models.matching.sites import Fit, find_sites
from ..models.measuring.profiling import described_dispatches, profile_of, with_scaling
from ..models.model import MAIN, Model, format_of, refusal
from ..models.result import ModelProfile
from ..models.rewriting.builds import ModelBuilds
from ..models.samples import sample_inputs, sample_point
from ..models.signature import Input, Sizes, one_call, point_at, ranges_of
from ..models.sources import Source
from ..results.tuned_json import TunedTarget, target_of
from ..runtime.description import DescribedDispatch, ModelDescription
from ..runtime.folder import build_files, read_folder
from ..runtime.placement import best_build
from .ceilings import measure_ceilings
from .model_kernels import ListedModel, listed, remember
from .models import ModelRequest, parse_packaging


def profile_models(
    requests: Sequence[ModelRequest], options: ExecutorOptions
) -> list[ModelProfile]:
    """Profile each model, and leave the list of their dispatches for `show`."""
    copies = (options.workspace.root / "profiled" / f"{n}.mlirbc" for n in range(len(requests)))
    profiled = [_profile(each, options, copy) for each, copy in zip(requests, copies, strict=True)]
    remember(options.workspace, [model for _, model in profiled])
    return [profile for profile, _ in profiled]


def _profile(
    request: ModelRequest, options: ExecutorOptions, copy: Path
) -> tuple[ModelProfile, ListedModel]:
    """The MLIR of a model that is built here is kept at `copy`."""
    path = request.source if isinstance(request.source, Path) else None
    stored = read_folder(path) if path and path.is_dir() else None
    build = best_build(stored) if stored else None
    target = target_of(TunedTarget(**asdict(build.target))) if build else None
    if target and (wrong := " ".join(conflicts(target, options.target_flags))):
        raise ProfilerError(f"{path} was built for {target}, which {wrong} contradicts. Drop that.")
    with options.open(target) as executor, temporary_folder() as folder:
        function, known = request.function or MAIN, dict[str, DescribedDispatch]()
        inputs: list[Input] | None = None
        mlir, flags = None, list[str]()
        if path and stored and build:
            description = stored.description
            if function not in description.functions:
                raise unknown("function", function, description.functions)
            files = stored.files_of(build)
            files.check_contents()
            kernel = Kernel(files.module, function, parameters=files.parameters)
            inputs, known = _stored_inputs(description, function), build.dispatches
            is_first = build is description
            mlir, flag_path = (
                path / name for name in build_files("" if is_first else executor.target.arch)[1:3]
            )
            with suppress(ProfilerError):  # A deployed folder may lack what it was built from.
                flags = list(parse_packaging([f"@{flag_path}"], ()).flags)
        elif path and path.suffix.lower() == ".vmfb":
            format_of(path)  # Refuses one that cannot be read.
            kernel = Kernel(path.absolute(), function, parameters=request.packaging.parameters)
        else:
            kernel, model, known, program = _untuned(request, executor, folder)
            mlir, flags = copy, list(program.flags)
            write_atomically(copy, program.file or "")
            samples = {"the sample": request.samples or model.named_examples}
            request = replace(request, all_samples=samples, dims={})
            inputs = model.inputs
        with error_context(path or "the PyTorch model"):
            arrays, sizes = _call(request, inputs)
            ceilings = _ceilings(executor) if known else {}
            with executor.compiler.lock(exclusive=True):
                profile = profile_of(kernel, arrays, executor.runtime, known, sizes, ceilings)
                if executor.runtime.cpus:
                    profile = with_scaling(profile, kernel, arrays, executor.runtime)
    rows, name = (
        [row.to_dict() for row in profile.dispatches[:-1]],
        str(path or "the PyTorch model"),
    )
    return profile, listed(options.workspace, name, executor.target, rows, mlir, flags)


def _untuned(
    request: ModelRequest, executor: Executor, folder: Path
) -> tuple[Kernel, Model, dict[str, DescribedDispatch], Program]:
    with Source(request.source) as source:
        model = source.model(folder, request.sizes, request.function)
    compiler = executor.compiler.for_models()
    builds = ModelBuilds(model, folder, compiler, request.packaging)
    graph = builds.graph()
    labelled = builds.labelled(graph, find_sites(graph, _fit_in_stock_build))
    (build,) = compiler.build([labelled.program])
    if build.failure:
        raise ProfilerError(f"{model.name}: {refusal(model, build.reason)}")
    kernel = Kernel(compiler.cache.path(build), MAIN, parameters=labelled.program.parameters)
    return kernel, builds.model, described_dispatches(model, build, labelled), labelled.program


def _fit_in_stock_build(match: Match) -> Fit:
    """IREE does not narrow weights, so a reading that does names an op only as a last resort."""
    return Fit.BORROWED if getattr(match.operation, "weight_type", "") else Fit.OWN


def _call(
    request: ModelRequest, inputs: Sequence[Input] | None
) -> tuple[list[Array], dict[str, int]]:
    """Return the inputs of the call to profile, and the sizes that they give the dynamic
    dimensions."""
    if inputs is None:
        return list(request.samples.values()), {}
    given = one_call(request.dims, "A model that is already built")
    point = sample_point(inputs, request.samples)
    named = {name: point[each] for name, each in ranges_of(inputs).items() if each in point}
    point = point_at(inputs, 0.5, named | given)
    return sample_inputs(inputs, request.samples, point), {
        n: point[v] for n, v in ranges_of(inputs).items()
    }


def _ceilings(executor: Executor) -> dict[str, float]:
    """The ceilings are measured once for each machine, where there is a compiler."""
    with suppress(ProfilerError), executor.session(RunOptions("profile-model")) as session:
        return best_ceilings(session.store.workloads(session.run.setting)) or best_ceilings(
            measure_ceilings(session)
        )
    return {}


def suite_of(profile: ModelProfile) -> str:
    names = dict.fromkeys(each.operation for each in profile.dispatches if each.operation)
    if not names:
        raise ProfilerError("none of its dispatches is an operation that a suite can name.")
    return "operations:\n" + "".join(f"  - {name}\n" for name in names)


def _stored_inputs(description: ModelDescription, function: str) -> list[Input] | None:
    described = description.functions[function]
    if described is None:
        return None
    declared = [Input.declared(each.name, each.shape, each.element) for each in described]
    return Sizes(description.ranges, sums=description.sums if function == "main" else {}).fix(
        declared, list(description.ranges)
    )
