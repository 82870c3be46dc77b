"""`tune-model` from end to end, and the request that the commands on models share."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..core.arrays import Array
from ..core.errors import ProfilerError, quoted
from ..core.files import StrPath, Workspace, check_writable, read_text, temporary_folder
from ..core.target import Target
from ..executors.local import RunOptions
from ..executors.options import ExecutorOptions
from ..models.delivery.folder import OUTPUT_FILES, write_folder
from ..models.delivery.record import origin_of
from ..models.delivery.tuned import TunedModel
from ..models.importers.in_place_caches import with_caches_in_place
from ..models.measuring.job import Job, Listener, Stopwatch
from ..models.measuring.precision.bench import sample_calls
from ..models.model import Model, with_state
from ..models.pipeline import build_model
from ..models.planning.config_files import read_tuned
from ..models.planning.known import Known, stored_winners
from ..models.planning.precision import AUTO, Precision, Samples
from ..models.result import ModelResult
from ..models.rewriting.builds import DEFAULT
from ..models.rewriting.packaging import Packaging
from ..models.signature import DimValue, Sizes
from ..models.sources import Source
from ..models.weights import IMPORTED, PREPARED_SCOPE
from ..results.tuned_json import TunedEntry
from ..runtime.folder import build_files
from ..search.search import SearchOptions
from .fleet import Member, build_fleet, fleet_result, open_fleet
from .model_kernels import listed, remember

_MAX_FLAG_FILE_BYTES = 1 << 20
_OUR_FLAG = "--iree-hal-dump-executable-configurations-to"


@dataclass(frozen=True)
class ModelRequest:
    """A model, and what the user has said about it."""

    source: Any
    """The source is a path, or a program from torch.export."""
    dims: Mapping[str, DimValue] = field(default_factory=dict)
    all_samples: Samples = field(default_factory=dict)
    function: str | None = None
    packaging: Packaging = field(default_factory=Packaging)
    typical: Sequence[Mapping[str, int]] = ()
    other_files: Sequence[Path] = ()
    """These files are read, and so must not be written."""
    outputs: Sequence[str] = ()
    """If any outputs are named, the others are dropped."""
    last_logits: bool = False
    cache_in_place: bool | None = None
    """By default, a CPU keeps in place the caches that are known to be state."""
    halves_cache: bool = False
    state: Mapping[str, str] = field(default_factory=dict)
    command: str = ""
    """`command` is the command line that made the request, if one did."""

    @property
    def samples(self) -> Mapping[str, Array]:
        """The first sample gives the sizes, and the model is checked and timed on it."""
        return next(iter(self.all_samples.values()), {})

    @property
    def sizes(self) -> Sizes:
        shapes = {name: array.shape for name, array in self.samples.items()}
        return Sizes(self.dims, shapes, self.command)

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


def parse_state(items: Sequence[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    for item, (name, _, output) in zip(items, pairs, strict=True):
        if not name or not output:
            raise ProfilerError(f"--state: {quoted(item)} is not INPUT=OUTPUT, as in h=next_h.")
    return {name: output for name, _, output in pairs}


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    for output in outputs:
        check_writable(output, inputs)


@dataclass(frozen=True)
class Tuning:
    """This says how much work a model gets, and from which configs it starts."""

    search: SearchOptions | None = None
    """Without this nothing is searched, and with a budget of 0 nothing is run."""
    tuned: Path | None = None
    allows_winograd: bool = True
    races_stock: bool = False
    cold: bool = False
    precision: Precision = field(default_factory=Precision)

    def __post_init__(self) -> None:
        budget = self.search.budget if self.search else None
        if self.tuned and budget:
            raise ProfilerError("--tuned reuses a plan with no search. Drop it, or drop --budget.")
        if self.races_stock and budget == 0:
            raise ProfilerError("--budget=0 runs nothing. Drop it, or drop --race-stock.")
        if self.precision.mode == AUTO and budget == 0:
            raise ProfilerError("--budget=0 runs nothing. Drop it, or drop --precision=auto.")


def tune_model_job(
    request: ModelRequest,
    output_dir: Path,
    tuning: Tuning,
    where: ExecutorOptions,
    listener: Listener,
    *,
    defers_stock: bool = False,
) -> ModelResult:
    """With `defers_stock`, the result races the stock modes if it is asked for their figures."""
    stopwatch, outputs = Stopwatch(), [output_dir / name for name in OUTPUT_FILES]
    check_outputs(outputs, [*request.files, *where.workspace.kept_files()])
    run_options = RunOptions("tune-model", tuning.cold)
    measures = not tuning.search or tuning.search.budget > 0
    tuning.precision.check_samples(len(request.all_samples))
    given, target = _given_plan(tuning.tuned, where)
    with (
        open_fleet(where, run_options, measures, target) as members,
        temporary_folder() as folder,
        Source(request.source, request.outputs, request.last_logits) as source,
    ):
        if tuning.tuned and given and given.measured_on != members[0].executor.target:
            check_outputs(outputs, [tuning.tuned])  # The new file would not hold its entries.
        if members[0].executor.target.backend != "cpu":
            if request.cache_in_place:
                raise ProfilerError("--cache-in-place is for CPUs. Drop it, or use --device=cpu.")
            request = replace(request, cache_in_place=False)
        # The error that `auto` measures is that of `main`, which has no such cache.
        is_narrow = tuning.precision.narrows and tuning.precision.mode != AUTO
        request = replace(request, halves_cache=is_narrow)
        if tuning.precision.mode == AUTO and (members[1:] or where.scheduler):
            raise ProfilerError(
                "--precision=auto measures one CPU, on this machine. Run it for that, and give its "
                "tuned.json to --tuned for the others."
            )
        for place, member in enumerate(members):
            known = given or _known_before(output_dir, member)
            known = replace(known, allows_winograd=tuning.allows_winograd)
            members[place] = replace(member, known=known)
        listener.step("Importing the model")
        job = _job(request, source, folder, tuning.search, stopwatch)
        job = replace(job, listener=listener, races_baseline=True, races_stock=tuning.races_stock)
        job = replace(job, precision=tuning.precision, real_samples=request.all_samples)
        if len(request.all_samples) > 1:
            _check_samples(job.model, request.all_samples)
        check_outputs(outputs, job.model.files)
        builds = build_fleet(job, members, run_options)
        settings = [member.setting for member in members]
        origin = origin_of(request.source, job.model, settings[0].iree_version)
        write_folder(output_dir, job.model, list(zip(builds, settings, strict=True)), origin)
    result = fleet_result([each.result for each in builds])
    result = replace(result, seconds=stopwatch.seconds, budget=job.budget, output_dir=output_dir)
    shown = next(each for each in builds if each.result.target == result.target)
    mlir = output_dir / build_files("" if shown is builds[0] else result.target.arch)[1]
    _remember_dispatches(shown, mlir, where.workspace)
    if not (defers_stock and measures) or DEFAULT in (*result.builds_ms, *result.problems):
        return result
    plan = Known(
        shown.entries,
        result.target,
        tuning.allows_winograd,
        shown.precision,
        shown.plan.read_otherwise,
        shown.plan.stock_mode,
    )
    if isinstance(request.source, Path):
        request = replace(request, source=request.source.absolute())
    racing = partial(_race_stock, request, origin["source"], plan, result, where, run_options)
    return result.deferring_stock(racing)


def _check_samples(model: Model, samples: Samples) -> None:
    try:
        sample_calls(model, samples)
    except ProfilerError as error:
        shapes = {tuple(array.shape for array in each.values()) for each in samples.values()}
        cure = " Samples of different sizes need --dim NAME=LOW..HIGH." if len(shapes) > 1 else ""
        raise ProfilerError(f"{error}{cure}") from None


def _remember_dispatches(tuned: TunedModel, mlir: Path, workspace: Workspace) -> None:
    result = tuned.result
    rows = [{"name": name, **asdict(each)} for name, each in tuned.dispatches.items()]
    if result.profile and result.profile.dispatches[:-1]:
        rows = [row.to_dict() for row in result.profile.dispatches[:-1]]
    model = listed(workspace, str(mlir.parent), result.target, rows, mlir, tuned.program.flags)
    remember(workspace, [model])


def _job(
    request: ModelRequest,
    source: Source,
    folder: Path,
    search: SearchOptions | None,
    stopwatch: Stopwatch,
) -> Job:
    model = source.model(folder, request.sizes, request.function)
    if not request.samples and (search is None or search.budget):
        model = source.with_primed_examples(model)
    model = with_state(model, request.state)
    if request.cache_in_place is not False:
        model = with_caches_in_place(model, bool(request.cache_in_place), request.halves_cache)
    packaging = replace(request.packaging, allows_bytecode=True)
    return Job(
        model, folder, search, stopwatch, packaging, source, request.samples, request.typical
    )


def _given_plan(path: Path | None, where: ExecutorOptions) -> tuple[Known | None, Target | None]:
    """The file also gives the target, unless the flags name a fleet."""
    if not path:
        return None, None
    if "," in (where.target_flags.get("cpu_arch") or ""):
        return read_tuned(path, {**where.target_flags, "cpu_arch": "host"})[0], None
    return read_tuned(path, where.target_flags)


def _known_before(output_dir: Path, member: Member) -> Known:
    """Take the store's winners, and the entries that an earlier run left in the output folder."""
    executor, earlier, otherwise = member.executor, list[TunedEntry](), frozenset[str]()
    for path in sorted(output_dir.glob("tuned*.json")):
        with suppress(ProfilerError):
            known, _ = read_tuned(path, {})
            if known.measured_on == executor.target:
                earlier += known.entries
                otherwise |= known.read_otherwise
    winners = stored_winners(executor.workspace.store, member.setting.key)
    return Known(earlier, read_otherwise=otherwise).updated(winners)


def _race_stock(
    request: ModelRequest,
    hashes: object,
    plan: Known,
    earlier: ModelResult,
    where: ExecutorOptions,
    run_options: RunOptions,
) -> ModelResult:
    """Build an earlier result's model again, and race it with all of IREE's stock modes."""
    with (
        where.open(earlier.target) as executor,
        temporary_folder() as folder,
        Source(request.source, request.outputs, request.last_logits) as source,
    ):
        job = _job(request, source, folder, None, Stopwatch())
        is_file = isinstance(request.source, Path)
        if is_file and origin_of(request.source, job.model, "")["source"] != hashes:
            raise ProfilerError(
                f"{request.source} has changed since it was built, so IREE's stock modes cannot "
                "be raced against that build. Pass race_stock=True to race them at once."
            )
        job = replace(job, known=plan, races_stock=True, earlier=earlier)
        return build_model(job, executor, run_options).result
