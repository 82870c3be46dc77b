"""Checking every entry point of a whole build against the reference's outputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...core.errors import ProfilerError
from ...core.program import Status
from ...measure.evaluation import Evaluator
from ...measure.kernel import Kernel
from ...measure.runner import KernelError
from ...measure.trial import Trial
from ...measure.verify import mismatch
from ...operations.cases import Case
from ...runtime.description import IN_PLACE_STEP
from ..dataflow import Probe
from ..model import MAIN, Model
from ..samples import ModelWorkload, Reference, nudged
from ..sources import Source
from .in_place import in_place_workload
from .references import expecting, jumping, largest_error, with_reference, with_sensitivity


class ModelChecker:
    def __init__(
        self,
        evaluator: Evaluator,
        workloads: dict[str, ModelWorkload],
        source: Source | None,
        note: Callable[[str], None],
        model: Model,
    ) -> None:
        self._evaluator, self._source, self._note = evaluator, source, note
        self.workloads, self._model = workloads, model
        self.reference = ""
        """`reference` names the source's runtime, once that has given the outputs of `main`."""
        self.seconds = 0.0
        """The last check took this long."""
        self.unstable: Sequence[Case] = ()
        """On these cases, the reference's own outputs jump with the last bits of its weights."""
        self.cuts: Sequence[str] = ()
        """The reference took these values from our build, to give the expected outputs."""
        self._stock_reference: Kernel | None = None
        self._knows_sensitivity = False

    @property
    def has_expected_outputs(self) -> bool:
        return bool(self.reference or self._stock_reference)

    def run_source(self) -> None:
        """Make the source's outputs those that `main` is expected to give."""
        if not self._source:
            return
        try:
            with self._source as source:
                self.workloads[MAIN], self.reference = with_reference(self.workloads[MAIN], source)
        except ProfilerError as error:
            cause = str(error).rstrip(".")
            self._note(f"it is not checked against its source, since {cause}")

    def take_reference(self, stock: Sequence[Trial[str]]) -> None:
        """The first stock build that runs gives the outputs that the source has not."""
        functions = [name for name in self.workloads if name != MAIN or not self.reference]
        for trial in stock:
            if trial.is_running and not self._stock_reference:
                try:
                    for name in functions:
                        self._expect_outputs_of(replace(trial.kernel, function=name))
                    self._stock_reference = trial.kernel
                except KernelError as error:
                    trial.timing.error = str(error)

    def _expect_outputs_of(self, kernel: Kernel) -> None:
        runner, name = self._evaluator.runner, kernel.function
        workload = self.workloads[name]
        outputs = [runner.call(kernel, list(case.inputs)) for case in workload.checks]
        with suppress(KernelError):  # The model may refuse inputs that we varied.
            outputs += [runner.call(kernel, list(case.inputs)) for case in workload.varied]
        self.workloads[name] = expecting(workload, Reference("IREE", outputs))
        runner.use(self.workloads[name])
        if problem := runner.verify(kernel):
            raise ProfilerError(
                f"a second call of {name} does not repeat the first, so nothing could "
                f"be checked: {problem}. Pass its state in and out as arguments."
            )

    def check(self, trials: Sequence[Trial[str]]) -> None:
        """Verify and calibrate those of these builds that are not verified yet."""
        began = self._evaluator.clock()
        new = [each for each in trials if each.status == Status.UNVERIFIED]
        self._verify(new)
        self.seconds = self._evaluator.clock() - began
        wrong = [trial for trial in new if trial.status == Status.WRONG]
        if wrong and not self._knows_sensitivity and self._allow_for_sensitivity():
            for trial in wrong:
                trial.finding = Status.UNVERIFIED
            self._verify(wrong)

    def _verify(self, trials: Sequence[Trial[str]]) -> None:
        evaluator, workloads = self._evaluator, dict(self.workloads)
        if IN_PLACE_STEP in self._model.entries:
            workloads[IN_PLACE_STEP] = in_place_workload(self._model, workloads[MAIN])
        with evaluator.exclusive():
            for name, workload in sorted(workloads.items(), key=lambda item: item[0] == MAIN):
                evaluator.runner.use(workload)
                for trial in (each for each in trials if each.is_running):
                    entry = Trial(name, replace(trial.kernel, function=name), trial.timing)
                    evaluator.verify([entry])
                    trial.finding, trial.explanation = entry.finding, entry.explanation
            for trial in trials:
                evaluator.calibrate(trial)

    def _allow_for_sensitivity(self) -> bool:
        """Widen the tolerance if rounding alone moves the reference's outputs past it, and tell
        whether it does. Two right builds of a deep model can differ that much."""
        self._knows_sensitivity, workload = True, self.workloads[MAIN]
        if workload.checks[0].spread:
            return False
        calls = [list(map(nudged, case.inputs)) for case in workload.checks]
        try:
            if self._source and self.reference:
                with self._source as source:
                    moved = source.probed(calls, Probe(is_nudged=True))
            else:
                assert self._stock_reference
                moved = [self._evaluator.runner.call(self._stock_reference, each) for each in calls]
        except (ProfilerError, KernelError):
            return False
        self.unstable = jumping(workload.checks, moved)
        if self.is_mostly_unstable:
            return False
        return self._expect(with_sensitivity(workload.checks, moved))

    @property
    def is_mostly_unstable(self) -> bool:
        return 2 * len(self.unstable) > len(self.workloads[MAIN].checks)

    def _expect(self, checks: Sequence[Case]) -> bool:
        """Take these cases for `main`, and tell whether they have a wider tolerance."""
        workload = self.workloads[MAIN]
        usual, needed = (max(c.relative for c in each) for each in (workload.checks, checks))
        self.workloads[MAIN] = replace(workload, checks=checks)
        if needed > usual:
            self._note(
                f"the tolerance is up to {needed:.0e}, not {usual:.0e}, since the reference's own "
                "outputs are that sensitive to rounding on these inputs"
            )
        return needed > usual

    def expect_at_cuts(self, checks: Sequence[Case], cuts: Sequence[str]) -> None:
        """Take the outputs that the reference gives from our build's values at `cuts`."""
        self._expect(checks)
        self.cuts = cuts

    def is_right(self, trial: Trial[str]) -> bool:
        self.check([trial])
        return trial.is_running

    def failing_case(self, trial: Trial[str]) -> Case:
        """Find the first inputs of `main` on which a build is wrong."""
        *cases, last = self.workloads[MAIN].checks
        call = partial(self._evaluator.runner.call, trial.kernel)
        return next((case for case in cases if mismatch(case, call(list(case.inputs)))), last)

    def largest_error(self, trial: Trial[str]) -> float:
        call, cases = (
            partial(self._evaluator.runner.call, trial.kernel),
            self.workloads[MAIN].checks,
        )
        return max(largest_error(call(list(case.inputs)), case.expected) for case in cases)
