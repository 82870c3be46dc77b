"""Where a model's time goes, by dispatch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from math import prod

from ...core.arithmetic import ceil_div
from ...core.arrays import Array
from ...core.child import ChildError
from ...core.errors import ProfilerError
from ...core.sizes import Polynomial, Variable
from ...core.target import Runtime
from ...measure.dispatch_times import dispatch_times
from ...measure.kernel import Kernel
from ...measure.measurement import best_ceilings
from ...measure.trial import Trial
from ...operations.base import Operation
from ...recipes.config import Config
from ...runtime.description import DescribedDispatch
from ...runtime.options import cpu_driver
from ...toolchain.cache import Build
from ..model import MAIN, Model
from ..planning.plan import Part, Plan
from ..result import DispatchProfile, ModelProfile
from ..rewriting.builds import OPERATION_MARK, Rewritten
from ..signature import ranges_of, timed_points
from .contest import Contest

_SECONDS, _MOST_NODES = 1.5, 12
# A dispatch that seems to exceed the memory bandwidth by this factor has its operands in a cache.
_MOST_OF_BANDWIDTH = 1.1
_MODELLED_THREADS = (8, 16, 64)
REST = "(between dispatches)"


def described_dispatches(
    model: Model, build: Build, rewritten: Rewritten
) -> dict[str, DescribedDispatch]:
    """Tell what each dispatch computes, by our pieces' labels or the marks in IREE's locations."""
    ranges, by_label = ranges_of(chain(*model.entries.values())), defaultdict(list)
    for place, part in enumerate(rewritten.plan.parts):
        piece = rewritten.pieces.get(place)
        by_label[piece.function if piece else OPERATION_MARK + part.name].append(part)
    found = {}
    for name, labels in build.dispatches.items():
        parts = next((by_label[label] for label in labels if label in by_label), [])
        names = chain(*(part.nodes for part in parts), labels)
        nodes = dict.fromkeys(each for each in names if each in model.node_types)
        found[name] = described = DescribedDispatch(nodes=list(nodes)[:_MOST_NODES])
        if parts and (operation := parts[0].operation):
            config = parts[0].config
            described.operation = operation.name
            described.sizes = _described_sizes(operation, ranges)
            described.config = config.to_dict() if config and not config.is_stock else None
    return found


def _described_sizes(
    operation: Operation, ranges: Mapping[str, Variable]
) -> dict[str, list[tuple[int, list[str]]]]:
    names = {each: name for name, each in ranges.items()}
    described: dict[str, list[tuple[int, list[str]]]] = {}

    def terms(size: Polynomial) -> list[tuple[int, list[str]]]:
        return [(size.offset, []), *((n, list(map(name_of, term))) for term, n in size.terms)]

    def name_of(variable: Variable) -> str:
        if variable.division and variable not in names:
            dividend = terms(variable.division[0])
            names[variable] = f"{len(described)}//{variable.division[1]}"
            described[names[variable]] = dividend
        return names.get(variable, variable.name)

    fields = {field: terms(size) for field, size in operation.ranges}
    return described | fields


def profile_in(
    contest: Contest, trial: Trial[str], rewritten: Rewritten, further: Sequence[Array] = ()
) -> ModelProfile | None:
    """Profile a build at the largest size that is timed, if it runs on this machine's CPU.
    It takes `further` after the model's own inputs."""
    session, job, runtime = contest.session, contest.job, contest.session.runner.runtime
    if not session.runner.is_local or not runtime.cpus:
        return None
    point = timed_points(job.model.inputs, job.typical)[-1]
    sizes = {name: point[each] for name, each in ranges_of(job.model.inputs).items()}
    known = described_dispatches(job.model, trial.build, rewritten)
    ceilings = best_ceilings(session.store.workloads(session.run.setting))
    arrays = [*contest.checker.workloads[MAIN].timed[-1], *further]
    seconds = min(1.0, job.budget / 100)
    if contest.is_large:
        session.runner.close()
    with suppress(ProfilerError), session.exclusive():
        return profile_of(trial.kernel, arrays, runtime, known, sizes, ceilings, seconds)
    return None


def times_of_parts(plan: Plan, profile: ModelProfile, whole_ms: float) -> list[tuple[Part, float]]:
    """Share a build's time out as its profile does. Parts of one operation take equal shares."""
    shares, counts = defaultdict[str | None, float](float), Counter(p.name for p in plan.parts)
    for row in profile.dispatches:
        shares[row.operation] += row.share
    return [(p, whole_ms * shares[p.name] / counts[p.name]) for p in plan.parts]


def profile_of(
    kernel: Kernel,
    arrays: Sequence[Array],
    runtime: Runtime,
    known: Mapping[str, DescribedDispatch],
    sizes: Mapping[str, int],
    ceilings: Mapping[str, float],
    seconds: float = _SECONDS,
) -> ModelProfile:
    try:
        times = dispatch_times(kernel, arrays, runtime, seconds)
    except ChildError as error:
        raise ProfilerError(f"it cannot be profiled on these inputs: {error}") from None
    # Threads run some dispatches side by side, so their times may add up to more than the whole.
    busy = sum(total for _, total in times.dispatches.values())
    scale, rows = times.seconds / max(busy, times.seconds), []
    for name, (count, total) in times.dispatches.items():
        own, total = known.get(name, DescribedDispatch()), max(total * scale, 1e-12)
        config = Config.from_dict(own.config) if own.config else None
        row = DispatchProfile(
            name, count, total * 1e3, total / times.seconds, own.operation, config, tuple(own.nodes)
        )
        row = replace(row, workgroups=times.workgroups.get(name))
        if operation := _operation_at(own, sizes):
            rates = {
                "peak": operation.flops * count / total / 1e9,
                "bandwidth": operation.bytes * count / total / 1e9,
            }
            shares = {key: rates[key] / limit for key, limit in ceilings.items()}
            if shares.get("bandwidth", 0) > _MOST_OF_BANDWIDTH:
                del shares["bandwidth"]
            row = replace(
                row,
                gflops=rates["peak"],
                gigabytes_a_second=rates["bandwidth"],
                ceiling_share=max(shares.values(), default=None),
            )
        rows.append(row)
    rest = max(0.0, times.seconds - busy)
    rows = [
        *sorted(rows, key=lambda row: -row.total_ms),
        DispatchProfile(REST, 1, rest * 1e3, rest / times.seconds),
    ]
    notes = () if times.dispatches else (f"the {runtime.driver} driver gave no times by dispatch",)
    return ModelProfile(times.seconds * 1e3, tuple(rows), sizes, notes)


def with_scaling(
    profile: ModelProfile, kernel: Kernel, arrays: Sequence[Array], runtime: Runtime
) -> ModelProfile:
    """Add each dispatch's parallel efficiency, and the modelled bound for more threads."""
    threads, serial = len(runtime.cpus), profile
    if threads > 1:
        one_thread = replace(runtime, driver=cpu_driver(1), cpus=runtime.cpus[:1])
        serial = profile_of(kernel, arrays, one_thread, {}, {}, {})
        alone = {row.name: row.total_ms for row in serial.dispatches if row.name != REST}
        rows = (
            replace(row, parallel_efficiency=alone[row.name] / (threads * row.total_ms))
            if row.name in alone
            else row
            for row in profile.dispatches
        )
        profile = replace(profile, dispatches=tuple(rows))
    bounds = {}
    for count in _MODELLED_THREADS:
        # Kernels take their number of workgroups from the device. These runs only count them.
        crowded = replace(runtime, driver=cpu_driver(count), cpus=tuple(range(count)), pinned=False)
        with suppress(ChildError):
            if workgroups := dispatch_times(kernel, arrays, crowded, 0).workgroups:
                bounds[count] = speedup_bound(serial.dispatches, workgroups, count)
    return replace(profile, modelled_speedups=bounds)


def speedup_bound(
    serial: Sequence[DispatchProfile], workgroups: Mapping[str, int], threads: int
) -> float:
    """Dispatches run in turn, each one's workgroups take equal times, and waiting costs nothing."""
    groups = [(row.total_ms, workgroups.get(row.name) or 1) for row in serial]
    parallel_ms = sum(ms * ceil_div(count, threads) / count for ms, count in groups)
    return sum(ms for ms, _ in groups) / parallel_ms


def _operation_at(dispatch: DescribedDispatch, sizes: Mapping[str, int]) -> Operation | None:
    """Return the dispatch's operation at these sizes, or None if any of its sizes is unknown."""
    operation = Operation.parse(dispatch.operation) if dispatch.operation else None
    known, own = dict(sizes), {}
    for key, terms in dispatch.sizes.items():
        if all(name in known for _, names in terms for name in names):
            value = sum(factor * prod(known[name] for name in names) for factor, names in terms)
            if "//" in key:
                known[key] = value // int(key.partition("//")[2])
            else:
                own[key] = value
    if not operation or len(own) < len(operation.ranges):
        return None
    return operation.at(own)
