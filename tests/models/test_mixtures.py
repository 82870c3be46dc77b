"""The logic of the search for a mixture of precisions, and its measure of error."""

import numpy as np
import pytest

from profiler import DispatchProfile, ModelProfile, Operation, ProfilerError
from profiler.backends.registry import resolve_target
from profiler.measure.verify import mismatch
from profiler.models.checking.narrowed import allowing_for_rounding
from profiler.models.measuring.precision.hint import hint_for
from profiler.models.measuring.precision.losses import Losses, losses_of, relative_l2
from profiler.models.measuring.precision.mixtures import (
    Step,
    confirmed,
    fastest_within,
    in_effect,
    in_order_of_worth,
    predicted_error,
)
from profiler.models.planning.plan import Part, Plan
from profiler.models.planning.precision import Form
from profiler.models.samples import ModelWorkload
from profiler.operations.cases import Case


def int8_steps(*pairs):
    return [Step(place, Form.INT8, *pair) for place, pair in enumerate(pairs)]


def test_steps_are_ordered_by_time_for_error():
    steps = int8_steps((1, 0.02), (4, 0.02), (-1, 0), (9, np.inf), (1, 0.001))
    assert [step.place for step in in_order_of_worth(steps)] == [4, 1, 0]


def test_a_part_moves_through_its_forms_and_skips_a_poor_one():
    fine, coarse = Step(0, Form.BF16, 2, 0.001), Step(0, Form.INT8, 3, 0.02)
    assert in_order_of_worth([coarse, fine]) == [fine, coarse]
    assert in_effect([fine, coarse]) == [coarse]
    assert in_order_of_worth([coarse, Step(0, Form.BF16, 2, 0.02)]) == [coarse]


@pytest.mark.parametrize(("misjudged", "count"), [(0.5, 40), (1, 25), (2, 6), (9, 0)])
def test_the_measured_error_decides_how_many_steps_are_taken(misjudged, count):
    tried = []

    def error_of(mixture):
        tried.append(mixture)
        return misjudged * predicted_error(mixture)

    steps = int8_steps(*[(1, 0.01)] * 40)
    assert len(fastest_within(steps, 0.0501, error_of, lambda: True)) == count
    assert len(tried) <= 4


def test_small_steps_fill_the_room_that_a_large_one_leaves():
    steps = in_order_of_worth(int8_steps((10, 0.01), (100, 0.04), (1, 0.005)))
    mixture = fastest_within(steps, 0.02, predicted_error, lambda: True)
    assert [step.place for step in mixture] == [0, 2]


def test_with_no_time_the_search_ends_at_the_first_mixture_that_holds():
    steps = int8_steps(*[(1, 0.01)] * 40)
    mixture = fastest_within(steps, 0.05, lambda m: 0.004 * len(m), lambda: False)
    assert 0 < 0.004 * len(mixture) <= 0.05


def test_the_judges_take_steps_back():
    steps = int8_steps(*[(1, 0.01)] * 25)
    assert len(confirmed(steps, 0.05, lambda mixture: 1.2 * predicted_error(mixture))) == 17
    assert not confirmed(steps, 0.05, lambda mixture: np.inf)


def test_masked_values_must_match_and_add_no_size():
    expected = np.array([3, 4, -np.inf, -3e38, np.nan], np.float32)
    assert relative_l2(expected + np.float32([0.5, 0, 0, 0, 0]), expected) == pytest.approx(0.1)
    assert relative_l2(np.float32([3, 4, 0, -3e38, np.nan]), expected) == np.inf
    assert relative_l2(np.float32([np.nan, 4]), expected[:2]) == np.inf
    assert relative_l2(expected[:1], expected[:2]) == np.inf


def test_each_output_is_bounded_with_a_margin_for_other_samples():
    losses = Losses.of([[0.01, 0.02], [0.01, 0.04]])
    assert losses.mean == pytest.approx(0.03)
    assert losses.upper == pytest.approx(0.068)


def test_a_metric_may_count_agreement_or_error():
    ours, theirs = [np.array([1, 2, 3, 4])], [np.array([1, 2, 3, 0])]
    assert losses_of(ours, theirs, lambda a, b: np.mean(a[0] == b[0])) == [0.25]
    assert losses_of(ours, theirs, lambda a, b: np.mean(a[0] != b[0])) == [0.25]
    with pytest.raises(ProfilerError, match="must return a number"):
        losses_of(ours, theirs, lambda a, b: None)


def test_a_few_positions_may_be_thrown_off_by_chance_but_not_most():
    expected, noise, other_noise = np.random.default_rng(0).normal(size=(3, 50, 40))
    case = Case("a case", [], [expected])

    def is_right(output):
        (allowing,) = allowing_for_rounding(
            ModelWorkload([], [case]), lambda _: [output], lambda _: [expected + noise / 100]
        ).checks
        return not mismatch(allowing, [output])

    output = expected + other_noise / 100
    assert is_right(output)
    assert is_right(output + 0.12 * np.eye(50, 1))
    assert not is_right(output + np.eye(50, 1))
    assert not is_right(output + 0.02)


@pytest.mark.parametrize(
    ("arch", "name", "advice"),
    [
        ("znver4", "matmul_64x64x64_f32_const", "--precision=bf16"),
        ("znver3", "matmul_64x64x64_f32_const", "--precision=auto"),
        ("cortex-a53", "matmul_64x64x64_f32_const", ""),
        ("znver4", "matmul_64x64x64_f32", ""),
        ("znver4", "block_matmul_64x64x64_f32_ui4_b32", ""),
    ],
)
def test_the_hint_follows_the_cpu_and_the_model(arch, name, advice):
    operation = Operation.parse(name)
    plan = Plan((), (Part(operation.name, operation=operation, precision="f32"),))
    profile = ModelProfile(1, (DispatchProfile("product", 1, 1, 1, operation.name),))
    assert hint_for(plan, profile, resolve_target(cpu_arch=arch)).partition(" ")[0] == advice
