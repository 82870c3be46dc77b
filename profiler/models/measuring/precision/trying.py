"""Trying mixtures of precisions in one build, whose parts are switched at run time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import inf
from statistics import median

import numpy as np

from ....core.arrays import Array
from ....core.errors import ProfilerError
from ...narrowing.edits import mark_of, with_switches
from ...planning.precision import Calibration, Form
from ..profiling import profile_in
from .bench import Bench, times_by_node
from .mixtures import Mixture, Step, confirmed, fastest_within, in_effect, in_order_of_worth

# A part gets its least time of so many profiles, since an interruption falls on single parts.
_PROFILES = 3
_MOST_SAMPLES_A_PART = 4
_SECONDS_WITHOUT_BUDGET = 60
# This share of the time goes to the parts one by one, and the rest to mixtures.
_PARTS_SHARE = 0.4


class Switchboard:
    def __init__(
        self,
        bench: Bench,
        options: Mapping[int, Sequence[Form]],
        calibrations: Mapping[int, Calibration | None],
    ) -> None:
        self._bench, self._options, contest = bench, options, bench.contest
        self._job, self._clock = contest.job, contest.session.clock
        self._job.listener.step("Building each part in each precision")
        edit = partial(with_switches, options, calibrations)
        rewritten, self._trial = bench.built(edit, "switches")
        runs = (
            profile_in(contest, self._trial, rewritten, self._switches([]))
            for _ in range(_PROFILES)
        )
        if not (profiles := list(filter(None, runs))):
            raise ProfilerError("its parts could not be timed, which --precision=auto needs.")
        self._call_seconds = median(each.runtime_ms for each in profiles) / 1e3
        times = [times_by_node(rewritten.plan, each, each.runtime_ms) for each in profiles]
        self._times = defaultdict(float, {key: min(own[key] for own in times) for key in times[0]})
        self.steps: list[Step] = []
        self.tried: list[tuple[Mixture, float]] = []
        """Each mixture that was run has its mean error."""

    def exact_ms(self, places: Iterable[int]) -> float:
        """Return how long parts take in f32, in the runs that their savings are from."""
        return sum(self._times[mark_of(place, Form.F32)] for place in places)

    def _switches(self, mixture: Mixture) -> list[Array]:
        forms = {step.place: step.form for step in in_effect(mixture)}
        return [
            np.array([Form.F32, *own].index(forms.get(place, Form.F32)), np.int32)
            for place, own in self._options.items()
        ]

    def _error(self, samples: Sequence[str], mixture: Mixture) -> float:
        metric = self._job.precision.metric
        losses = self._bench.losses(self._trial, samples, metric, self._switches(mixture))
        self.tried.append((mixture, losses.mean))
        return losses.upper

    def best_mixture(self, bound: float) -> Mixture:
        job, bench = self._job, self._bench
        seconds = job.seconds_left - bench.contest.seconds_to_finish
        seconds = seconds if job.search else _SECONDS_WITHOUT_BUDGET
        job.listener.step("Measuring each part's error")
        deadline = self._clock() + seconds
        self.steps = self._measured_steps(seconds * _PARTS_SHARE)
        job.listener.step("Trying mixtures of precisions")
        steps, choosing = in_order_of_worth(self.steps), partial(self._error, bench.choosing)
        spare = 2 * self._call_seconds * len(bench.judging)
        mixture = fastest_within(steps, bound, choosing, lambda: self._clock() + spare < deadline)
        return confirmed(mixture, bound, partial(self._error, bench.judging))

    def _measured_steps(self, seconds: float) -> list[Step]:
        """The error of a part is always its L2 error, since a user's metric may be too coarse to
        show so little. When time is short, neighbours are run together and share their error."""
        saving = [
            Step(place, form, saved_ms, inf)
            for form in Form
            for place, forms in self._options.items()
            if form in forms and (saved_ms := self._saved_ms(place, form)) > 0
        ]
        calls, choosing = max(seconds / self._call_seconds, 16), self._bench.choosing
        count = int(
            np.clip(calls / (len(saving) or 1), 1, min(_MOST_SAMPLES_A_PART, len(choosing)))
        )
        samples, together = (
            choosing[:: len(choosing) // count][:count],
            int(len(saving) / calls) + 1,
        )
        steps = []
        for form in Form:
            own = [step for step in saving if step.form == form]
            for batch in (own[at : at + together] for at in range(0, len(own), together)):
                error = self._bench.losses(self._trial, samples, None, self._switches(batch)).mean
                steps += [Step(s.place, form, s.saved_ms, error / len(batch) ** 0.5) for s in batch]
        return steps

    def _saved_ms(self, place: int, form: Form) -> float:
        """A form that got none of our kernels has no time, and saves nothing."""
        exact, narrow = (self._times[mark_of(place, each)] for each in (Form.F32, form))
        return exact - narrow if narrow else 0
