"""What a model's builds are checked against, and where one that is wrong goes wrong."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf, sqrt
from pathlib import Path

import numpy as np

from ...core.arrays import Array
from ...core.errors import ProfilerError
from ...measure.evaluation import Evaluator
from ...measure.runner import KernelError
from ...measure.verify import mismatch, widened
from ...operations.cases import Case
from ...runtime.description import IN_PLACE_STEP
from ..dataflow import Probe
from ..model import MAIN, Model
from ..rewriting.builds import DEFAULT, ModelBuilds
from ..rewriting.packaging import Packaging
from ..samples import (
    MASKED,
    ModelWorkload,
    Reference,
    movement,
    relative_error,
    sample_inputs,
    sample_point,
    varied,
)
from ..signature import (
    Input,
    Point,
    Sizes,
    checked_points,
    distinct_points,
    point_label,
    ranges_of,
    timed_points,
)
from ..sources import Source

_SENSITIVITIES_ALLOWED, _LOOSEST_TOLERANCE, _JUMP = 5, 1e-2, 0.05
# Errors under this share of the tolerance are rounding. A node is blamed for at least this growth.
_NOISE_SHARE, _LEAST_GROWTH, _CLEAR_GROWTH = 0.01, 4.0, 10.0


class WrongModelError(ProfilerError):
    """IREE's own builds do not give the source's values."""

    exit_status = 1


def workloads_for(
    builds: ModelBuilds, samples: Mapping[str, Array], typical: Sequence[Mapping[str, int]]
) -> dict[str, ModelWorkload]:
    """Make the inputs of each entry point, with no expected outputs yet."""
    relative, model = relative_error(builds.elements), builds.model
    # A shuffled cache is a random one, and this op takes a mask for the count of tokens in it.
    kept = {each.name for each in model.inputs if each.name.startswith("past") and model.examples}
    if "GroupQueryAttention" in model.node_types.values():
        kept.add("attention_mask")
    main = _workload(model.inputs, samples or model.named_examples, typical, relative, "", kept)
    return {
        name: main if name == MAIN else _workload(inputs, {}, (), relative, f" of {name}")
        for name, inputs in model.entries.items()
        if name != IN_PLACE_STEP  # Its cases are made from those of `main`.
    }


def _workload(
    inputs: Sequence[Input],
    given: Mapping[str, Array],
    typical: Sequence[Mapping[str, int]],
    relative: float,
    owner: str,
    kept: Container[str] = (),
) -> ModelWorkload:
    def case(kind: str, point: Point, arrays: Sequence[Array]) -> Case:
        sizes = f" at {point_label(inputs, point)}" if point else ""
        return Case(f"{kind} inputs{owner}{sizes}", arrays, (), relative=relative)

    timed = timed_points(inputs, typical)
    points = checked_points(inputs, timed)
    with suppress(ProfilerError):  # Samples whose sizes disagree are cut or repeated to fit.
        points = distinct_points([*points, timed[0] | sample_point(inputs, given)])
    checks = [case("the sample", point, sample_inputs(inputs, given, point)) for point in points]
    other = varied(inputs, sample_inputs(inputs, given, timed[-1], seed=1), kept)
    timed_inputs = [each.inputs for each in checks[: len(timed)]]
    others = [case("varied", timed[-1], other)]
    if flags := [
        place for place, array in enumerate(other) if array.dtype == bool and array.size == 1
    ]:
        # A flag chooses a branch. That of a merged decoder's first call has no past.
        first = timed[-1] | {v: v.low for name, v in ranges_of(inputs).items() if "past" in name}
        arrays = enumerate(sample_inputs(inputs, given, first))
        others.append(
            case("negated", first, [np.asarray(~x) if p in flags else x for p, x in arrays])
        )
    return ModelWorkload(timed_inputs, checks, others)


def with_reference(workload: ModelWorkload, source: Source) -> tuple[ModelWorkload, str]:
    """Expect the source's outputs, and name the runtime that gave them, if it has one."""
    try:
        reference = source.reference([c.inputs for c in (*workload.checks, *workload.varied)])
    except ProfilerError:  # The model may refuse inputs that we varied.
        reference = source.reference([case.inputs for case in workload.checks])
    return (expecting(workload, reference), reference.runtime) if reference else (workload, "")


def expecting(workload: ModelWorkload, reference: Reference) -> ModelWorkload:
    """Give each case its expected outputs. A varied case that has none is dropped."""
    spreads = reference.spreads or [()] * len(reference.outputs)
    triples = zip((*workload.checks, *workload.varied), reference.outputs, spreads, strict=False)
    checks = [replace(case, expected=outputs, spread=spread) for case, outputs, spread in triples]
    return replace(workload, checks=checks, varied=())


def with_sensitivity(cases: Sequence[Case], moved: Sequence[Sequence[Array]]) -> list[Case]:
    """Widen each case's tolerance as far as the reference's own sensitivity to rounding calls for.

    `moved` has its outputs after a nudge. One run may move little by chance, so each case's figure
    is averaged with the largest. A jump comes from a step function, and says nothing of rounding.
    """
    found = [
        max(map(_movement_of_f32, own, c.expected)) for c, own in zip(cases, moved, strict=True)
    ]
    found = [each if each < _JUMP else 0 for each in found]
    needed = [_SENSITIVITIES_ALLOWED * sqrt(each * max(found)) for each in found]
    return [
        replace(case, relative=max(case.relative, min(own, _LOOSEST_TOLERANCE)))
        for case, own in zip(cases, needed, strict=True)
    ]


def jumping(cases: Sequence[Case], moved: Sequence[Sequence[Array]]) -> list[Case]:
    """List the cases whose outputs a nudge moves by more than any tolerance allows for."""
    pairs = zip(cases, moved, strict=True)
    return [c for c, own in pairs if max(map(movement, own, c.expected)) > _LOOSEST_TOLERANCE]


def _movement_of_f32(output: Array, expected: Array) -> float:
    is_comparable = expected.dtype == np.float32 and output.shape == expected.shape
    return movement(output, expected) if is_comparable else 0.0


def largest_error(outputs: Sequence[Array], expected: Sequence[Array]) -> float:
    """Return the largest difference, as a share of the largest magnitude in its output."""
    errors = [0.0]
    for output, wanted in zip(outputs, expected, strict=True):
        if wanted.dtype.kind in "ub" and output.itemsize == wanted.itemsize:
            output = output.view(wanted.dtype)  # IREE's integers have no sign.
        own, theirs = output.astype(np.float64), wanted.astype(np.float64)
        is_ordinary = abs(theirs) < MASKED
        apart = abs(own[is_ordinary] - theirs[is_ordinary]).max(initial=0)
        errors.append(apart / (abs(theirs[is_ordinary]).max(initial=0) or 1))
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max())


def check_informative(workload: ModelWorkload) -> None:
    outputs = [output for case in workload.checks for output in case.expected if output.size]
    if outputs and not any(np.isfinite(widened(output)).any() for output in outputs):
        raise ProfilerError(
            "on the sample inputs it gives no finite number, so nothing could be checked. "
            "Give it valid ones with --inputs."
        )


def source_of_error(
    source: Source, model: Model, case: Case, evaluator: Evaluator, folder: Path
) -> str:
    """Describe the first node at which the error leaps, or else the one where it grows most. Later
    nodes only pass it on or magnify it. Return an empty string if the nodes cannot be compared."""
    shapes = {each.name: array.shape for each, array in zip(model.inputs, case.inputs, strict=True)}
    culprit, largest_growth = "", _LEAST_GROWTH
    with suppress(ProfilerError, KernelError):
        flow = source.dataflow()
        exposing = source.showing(flow.tensors, folder, Sizes(samples=shapes))
        builds = ModelBuilds(exposing, folder, evaluator.compiler, Packaging(can_read_files=False))
        (trial,) = evaluator.build({DEFAULT: builds.stock()[DEFAULT]})
        outputs = evaluator.runner.call(trial.kernel, list(case.inputs)) if trial.is_running else []
        error_so_far = _NOISE_SHARE * relative_error(builds.elements) or 1e-12
        spread = [max(case.spread)] if case.spread else ()
        values = source.probed([case.inputs], Probe(flow.tensors))[0][len(case.expected) :]
        for name, expected, output in zip(flow.tensors, values, outputs, strict=False):
            is_wrong = bool(mismatch(replace(case, expected=[expected], spread=spread), [output]))
            error = largest_error([output], [expected]) if output.shape == expected.shape else inf
            # A NaN that should not be there, or is missing, is wrong with no error to measure.
            if error / error_so_far > largest_growth or (is_wrong and not culprit):
                culprit, largest_growth = flow.steps[name].node, error / error_so_far
            if is_wrong or largest_growth > _CLEAR_GROWTH:
                break
            error_so_far = max(error_so_far, error)
    return culprit
