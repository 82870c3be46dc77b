"""Other readings of a part, tried in the model."""

import numpy as np
import pytest
from model_support import assert_close, built, node, onnx_model, reals, source_outputs

from profiler.measure.statistics import Speedup
from profiler.models import pipeline
from profiler.models.measuring import readings, stock
from profiler.models.measuring.contest import Contest
from profiler.models.measuring.search import Findings
from profiler.models.planning.plan import Part


def test_a_part_is_read_otherwise_only_where_that_is_faster_in_the_model(monkeypatch):
    monkeypatch.setattr(readings, "has_other_reading", lambda part: part.name != "pool")
    starts = {"early": 0, "pool": 3, "fused": 5, "late": 9}
    draft = [(Part(name, start=start), 2.0) for name, start in starts.items()]

    def better(second_half):
        times = {0: 3.0, 3: 0.1, 5: 1.0, 7: second_half, 9: 1.5}
        other = [(Part("other", start=start), time) for start, time in times.items()]
        return readings.faster_otherwise(draft, other)

    assert better(0.5) == {"fused", "late"}
    assert better(1.0) == {"late"}


@pytest.mark.slow
def test_a_direct_convolution_that_wins_in_the_model_is_kept_with_the_plan(tmp_path, monkeypatch):
    x, nodes = reals(1, 32, 24, 24), [node("Conv", "x filters", pads=[1] * 4)]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": x}, {"filters": reals(32, 32, 3, 3)})

    def with_direct_faster(contest, ours, other):
        ratio = 0.01 if "otherwise" in other.program.file.name else 100
        return Speedup(ratio, ratio, ratio)

    monkeypatch.setattr(Contest, "speedup_of", with_direct_faster)
    monkeypatch.setattr(pipeline, "search", lambda *_: Findings())
    monkeypatch.setattr(stock, "_wants_default", lambda contest: False)
    assert [op.config.recipe for op in built(path, tmp_path).ops] == ["winograd"]
    result = built(path, tmp_path, budget=300)
    assert [op.config.recipe for op in result.ops] == ["direct"]
    assert_close(list(result.load().run({"x": x}).values()), source_outputs(path, x=x))
    again = built(path, tmp_path, tuned=tmp_path / "out/tuned.json")
    assert [op.config.recipe for op in again.ops] == ["direct"]


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "wins"), [(0.5, True), (2, False)])
def test_the_rest_of_a_model_gets_the_mode_that_wins(tmp_path, monkeypatch, ratio, wins):
    nodes = [
        node("MatMul", "x weights", "points"),
        node("Unsqueeze", "points one", "column"),
        node("Sub", "points column", "apart"),
        node("ReduceL1", "apart", axes=[2]),
    ]
    x, weights = reals(512, 16), {"weights": reals(16, 128), "one": np.array([1])}
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": x}, weights)
    monkeypatch.setattr(Contest, "speedup_of", lambda *_: Speedup(ratio, ratio, ratio))
    first = built(path, tmp_path, budget=None)
    again = built(path, tmp_path, tuned=tmp_path / "out/tuned.json")
    for result in (first, again):
        assert ("--iree-opt-level=O3" in result.compile_flags) == wins
        assert [op.applied for op in result.ops] == [True]
    assert_close([again.load()(x)], source_outputs(path, x=x))
