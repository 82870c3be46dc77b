"""What `profile-model` says of more threads."""

import pytest
from model_support import built, node, onnx_model, reals

import profiler
from profiler import DispatchProfile
from profiler.core.limits import usable_cpu_count
from profiler.models.measuring.profiling import speedup_bound


def test_the_bound_counts_rounds_of_workgroups_and_serial_time():
    rows = [DispatchProfile("wide", 1, 12, 0), DispatchProfile("rest", 1, 2, 0)]
    assert [speedup_bound(rows, {"wide": 12}, threads) for threads in (1, 8, 64)] == [
        1,
        14 / 4,
        14 / 3,
    ]


@pytest.mark.slow
@pytest.mark.skipif(usable_cpu_count() < 2, reason="it needs two cores")
def test_a_build_for_two_threads_has_its_efficiency_and_its_bound(tmp_path):
    inputs, weights = {"x": reals(256, 256)}, {"w": reals(256, 512)}
    built(
        onnx_model(tmp_path / "m.onnx", [node("MatMul", "x w")], inputs, weights),
        tmp_path,
        threads=2,
    )
    profile = profiler.profile_model(tmp_path / "out", generated_dir=tmp_path)
    product, rest = profile.dispatches
    assert product.workgroups > 1
    assert product.parallel_efficiency > 0
    assert rest.parallel_efficiency is None
    assert list(profile.modelled_speedups) == [8, 16, 64]
    assert 1 < profile.modelled_speedups[8] <= 8
    assert profile.modelled_speedups[8] < profile.modelled_speedups[64]
