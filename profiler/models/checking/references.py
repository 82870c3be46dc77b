"""What a model's builds are checked against, and where one that is wrong goes wrong."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import cast

import numpy as np

from ...core.arrays import Array
from ...core.errors import ProfilerError
from ...measure.evaluation import Evaluator
from ...measure.runner import KernelError
from ...measure.verify import mismatch, widened
from ...operations.cases import Case
from ..model import MAIN, Model
from ..rewriting.builds import DEFAULT, ModelBuilds, Packaging
from ..samples import ModelWorkload, Reference, relative_error, sample_inputs
from ..signature import Sizes, checked_points, point_label, timed_points
from ..sources import Source


class WrongModelError(ProfilerError):
    """IREE's own builds do not give the source's values."""

    exit_status = 1


def workloads_for(
    builds: ModelBuilds, samples: Mapping[str, Array], typical: Sequence[Mapping[str, int]]
) -> dict[str, ModelWorkload]:
    """Make the inputs of each entry point, with no expected outputs yet."""
    relative, workloads = relative_error(builds.elements), {}
    samples = samples or builds.model.named_examples
    for name, inputs in builds.model.entries.items():
        timed = timed_points(inputs, typical if name == MAIN else ())
        checks = []
        for point in checked_points(inputs, timed):
            label = "the sample inputs" if name == MAIN else f"the sample inputs of {name}"
            if point:
                label += f" at {point_label(inputs, point)}"
            arrays = sample_inputs(inputs, samples if name == MAIN else {}, point)
            checks.append(Case(label, arrays, (), relative=relative))
        workloads[name] = ModelWorkload([case.inputs for case in checks[: len(timed)]], checks)
    return workloads


def expecting(workload: ModelWorkload, reference: Reference) -> ModelWorkload:
    triples = zip_longest(workload.checks, reference.outputs, reference.spreads, fillvalue=())
    return replace(
        workload, checks=[replace(cast(Case, c), expected=e, spread=s) for c, e, s in triples]
    )


def check_informative(workload: ModelWorkload) -> None:
    outputs = [output for case in workload.checks for output in case.expected if output.size]
    if outputs and not any(np.isfinite(widened(output)).any() for output in outputs):
        raise ProfilerError(
            "on the sample inputs it gives no finite number, so nothing could be checked. "
            "Give it valid ones with --inputs."
        )


def first_difference(
    source: Source, model: Model, case: Case, evaluator: Evaluator, folder: Path
) -> str:
    """Name the first node whose value is not the source's in a sentence, which may be empty."""
    sizes = Sizes(
        samples={
            each.name: array.shape for each, array in zip(model.inputs, case.inputs, strict=True)
        }
    )
    with suppress(ProfilerError, KernelError):
        exposing = source.model(folder, sizes, exposes_nodes=True)
        program = ModelBuilds(
            exposing, folder, evaluator.compiler, Packaging(can_read_files=False)
        ).stock()[DEFAULT]
        (trial,) = evaluator.build({DEFAULT: program})
        outputs = evaluator.runner.call(trial.kernel, list(case.inputs)) if trial.is_running else []
        for (node, expected), output in zip(source.node_values(case.inputs), outputs, strict=False):
            own = replace(
                case, expected=[expected], spread=[max(case.spread)] if case.spread else ()
            )
            if mismatch(own, [output]):
                return f" The first node that differs is {node}."
    return ""
