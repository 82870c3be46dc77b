"""The main job from Python, on a kind that is no product."""

import json
import pickle
from dataclasses import replace

from support import cli

import profiler
from profiler.operations.base import Operation


def test_softmax_is_generated_compiled_profiled_exported_and_reported(tmp_path):
    manifest = profiler.generate("softmax_40x77_f32", device="cpu", generated_dir=tmp_path)
    assert {dispatch.config.recipe for dispatch in manifest} == {"stock", "rows"}
    assert [each.status for each in profiler.compile(generated_dir=tmp_path)] == ["compiled"] * 4
    results = profiler.profile(manifest, benchmark_repetitions=2, generated_dir=tmp_path)
    assert {(each.status, len(each.samples)) for each in results} == {("verified", 2)}
    assert set(results.to_dataframe()["op_kind"]) == {"softmax"}
    results.export(tmp_path / "tuned.json")
    (entry,) = json.loads((tmp_path / "tuned.json").read_text())["entries"]
    (winner,) = results.winners.values()
    assert entry["config"] == winner.dispatch.config.to_dict()
    assert json.loads(cli(tmp_path, "export").stdout)["entries"] == [entry]


def test_sizes_may_be_numbers_lists_or_text(tmp_path):
    manifest = profiler.generate(
        problem_m=range(8, 17, 8), problem_n=8, problem_k="4:5", dtype=["f32"], device="cpu",
        max_configs=1, generated_dir=tmp_path,
    )  # fmt: skip
    assert [(op.m, op.n, op.k) for op in manifest.by_operation()] == [(8, 8, 4), (16, 8, 4)]


def test_operations_are_made_changed_and_pickled_as_released():
    matmul = Operation("matmul", 2, 3, k=4, tail=("bias",))
    assert (matmul.flops, matmul.operands[2], matmul.window) == (48, ((3,), "f32"), None)
    assert replace(matmul, kind="batch_matmul", batch=5).lhs_shape == (5, 2, 4)
    conv = Operation.parse("conv2d_nhwc_1x6x6x4_8x3x3_f32")
    assert Operation("conv2d", 16, 8, 36, layout="nhwc", window=conv.window) == conv
    assert replace(conv, kind="matmul", layout="tt", window=None) == conv.as_matmul()
    assert pickle.loads(pickle.dumps([matmul, conv])) == [matmul, conv]
    assert isinstance(conv, Operation)
