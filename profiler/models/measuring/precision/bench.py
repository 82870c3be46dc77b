"""Running builds of a model on the user's samples."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ....core.arrays import Array
from ....core.errors import ProfilerError, error_context
from ....measure.runner import KernelError
from ....measure.trial import Trial
from ...graph.graph import Graph
from ...model import MAIN, Model
from ...narrowing.calibration import Observation, calibrated
from ...narrowing.edits import expose_activations
from ...narrowing.groups import Group, Products
from ...planning.plan import Plan
from ...planning.precision import Calibration, Metric, Samples
from ...result import ModelProfile
from ...rewriting.builds import Rewritten
from ...samples import fitted
from ...signature import Point, sample_keys
from ..contest import TUNED, Contest
from ..profiling import times_of_parts
from .losses import Losses, losses_of

_MOST_CALIBRATING = 32
Edit = Callable[[Graph], Graph]


def sample_calls(model: Model, samples: Samples) -> dict[str, list[Array]]:
    """Put each sample's arrays in the order and the types of the model's inputs."""
    calls = {}
    for name, given in samples.items():
        point = Point()
        with error_context(name):
            keys = sample_keys(model.inputs, list(given))
            if model.inputs and not keys:
                raise ProfilerError("it holds no arrays.")
            calls[name] = [
                fitted(each, given[key], point)
                for each, key in zip(model.inputs, keys, strict=True)
            ]
    return calls


class Bench:
    """The first half of the samples choose a plan, and the others judge it. Neighbours are often
    alike, as frames of one film are, so taking turns would flatter the plan."""

    def __init__(self, contest: Contest, rewrite: Callable[[Edit, str], Rewritten]) -> None:
        """`rewrite` makes a program that is only run here, from an edit and a name."""
        self.contest, self._rewrite, self._exact = contest, rewrite, contest.trials[TUNED]
        self._calls = sample_calls(contest.job.model, contest.job.real_samples)
        names = list(self._calls)
        self.choosing, self.judging = names[: len(names) // 2], names[len(names) // 2 :]
        self._expected: dict[str, list[Array]] = {}

    def built(self, edit: Edit, name: str) -> tuple[Rewritten, Trial[str]]:
        rewritten = self._rewrite(edit, name)
        trial = self.contest.built(rewritten.program)
        if not trial.is_running:
            raise ProfilerError(f"its build for {name} failed: {trial.reason}")
        return rewritten, trial

    def _call(self, trial: Trial[str], sample: str, further: Sequence[Array] = ()) -> list[Array]:
        try:
            return self.contest.session.runner.call(trial.kernel, [*self._calls[sample], *further])
        except KernelError as error:
            raise ProfilerError(f"it fails on {sample}: {error}") from None

    def _outputs(self, trial: Trial[str], sample: str, further: Sequence[Array]) -> list[Array]:
        """IREE's integers have no sign."""
        known = self.contest.checker.workloads[MAIN].checks[0].expected
        pairs = zip(self._call(trial, sample, further), known, strict=True)
        return [own.view(like.dtype) if like.dtype.kind in "ub" else own for own, like in pairs]

    def losses(
        self,
        trial: Trial[str],
        samples: Sequence[str],
        metric: Metric | None,
        further: Sequence[Array] = (),
    ) -> Losses:
        """Compare a build with the exact one, which has been checked against the source."""
        for name in samples:
            if name not in self._expected:
                self._expected[name] = self._outputs(self._exact, name, ())
        return Losses.of(
            [
                losses_of(self._outputs(trial, name, further), self._expected[name], metric)
                for name in samples
            ]
        )

    def calibrations(self, wanted: Mapping[int, Group]) -> dict[int, Calibration | None]:
        groups = {place: each for place, each in wanted.items() if isinstance(each, Products)}
        if not groups or not self.choosing:
            return {}
        self.contest.job.listener.step("Calibrating")
        _, trial = self.built(partial(expose_activations, list(groups)), "calibration")
        seen = [
            list(map(Observation.of, self._call(trial, name)))
            for name in self.choosing[:: (len(self.choosing) - 1) // _MOST_CALIBRATING + 1]
        ]
        by_group = zip(groups.items(), zip(*seen, strict=True), strict=True)
        return {place: calibrated(group, own) for (place, group), own in by_group}


def times_by_node(plan: Plan, profile: ModelProfile, whole_ms: float) -> Mapping[str, float]:
    times = defaultdict[str, float](float)
    for part, ms in times_of_parts(plan, profile, whole_ms):
        for node in part.nodes:
            times[node] += ms
    return times
