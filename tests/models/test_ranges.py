"""One build for every size in a range."""

import json

import numpy as np
import pytest
import torch
from model_support import (
    assert_close,
    best_config,
    built,
    kinds_in,
    node,
    onnx_model,
    reals,
    run,
    tuned,
)
from support import cli
from torch import nn

import profiler
from profiler.core.errors import ProfilerError
from profiler.generators.suites import load_suite
from profiler.measure.runner import KernelError


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.out = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 20)

    def forward(self, x, past):
        query = self.project(self.norm(x)).unflatten(2, (2, 16)).transpose(1, 2)
        angles = x[:, None, :, :16]
        turned = torch.cat([-query[..., 8:], query[..., :8]], -1)
        query = query * angles.cos() + turned * angles.sin()
        keys = torch.cat([past, query], 2)
        mixed = nn.functional.scaled_dot_product_attention(query, keys, keys)
        return self.out(mixed.transpose(1, 2).flatten(2)), keys, angles.cos(), angles.sin()


def test_a_program_with_a_growing_cache_is_right_in_range_and_fails_outside(tmp_path):
    model, auto = Decoder().eval(), torch.export.Dim.DYNAMIC
    examples = torch.randn(1, 5, 32), torch.randn(1, 2, 3, 16)
    program = torch.export.export(model, examples, dynamic_shapes=({1: auto}, {2: auto}))
    result = built(program, tmp_path, dims={"x.1": "1..20", "past.2": (0, 40)})
    assert kinds_in(result) == {"layer_norm", "matmul", "rotary", "attention"}
    loaded = result.load()
    for tokens, past in ((1, 0), (20, 0), (1, 40), (7, 13), (20, 40)):
        given = torch.randn(1, tokens, 32), torch.randn(1, 2, past, 16)
        with torch.no_grad():
            assert_close(loaded(*given), model(*given))
    with pytest.raises(ProfilerError, match=r"input x is float32 of shape \(1, 1\.\.20, 32\)"):
        loaded(reals(1, 21, 32), reals(1, 2, 0, 16))
    with pytest.raises(KernelError, match=r"dimension 1 of x must be in 1\.\.20"):
        run(tmp_path / "out/model.vmfb", reals(1, 21, 32), reals(1, 2, 0, 16))


@pytest.mark.slow
def test_a_range_is_tuned_profiled_reported_and_lent_to_its_neighbours(tmp_path):
    def model(name, n):
        nodes = [
            node("MatMul", "x weights", "p", name="dense"),
            node("Relu", "p"),
            node("Cos", "x", "z", name="wave"),
        ]
        inputs = {"x": (np.float32, ["rows", 256])}
        return onnx_model(tmp_path / name, nodes, inputs, {"weights": reals(256, n)}, "yz")

    path, name = model("model.onnx", 256), "matmul_1..64x256x256_f32t_f32t_f32t_const_relu"
    flags = ["--dim=rows=1..64", "--typical=rows=1", "--typical=rows=50", "--budget=2"]
    result = json.loads(cli(tmp_path, "tune-model", path, *flags, "--device=cpu", "--json").stdout)
    assert [op["name"] for op in result["ops"]] == [name]
    assert list(result["sizes_ms"]["tuned"]) == ["rows=1", "rows=50"]

    asked = ["profile-model", "tuned_model", "--dim=rows=33", "--json", "--export-suite=ops.yaml"]
    profile = json.loads(cli(tmp_path, *asked).stdout)
    assert sum(row["total_ms"] for row in profile["dispatches"]) == pytest.approx(
        profile["runtime_ms"]
    )
    (dense,) = (row for row in profile["dispatches"] if row["operation"] == name)
    assert (dense["count"], dense["nodes"][0]) == (1, "dense")
    assert dense["gflops"] * dense["total_ms"] == pytest.approx(2 * 33 * 256**2 / 1e6)
    assert ["wave"] in [row["nodes"] for row in profile["dispatches"]]
    assert [each.operation.name for each in load_suite(str(tmp_path / "ops.yaml"))] == [name]

    np.savez(tmp_path / "in.npz", x=reals(9, 256))
    both = cli(tmp_path, "profile-model", path, "tuned_model/model.vmfb", "--inputs=in.npz").stdout
    assert both.count("(between dispatches)") == 2

    configs = tuned({name: best_config(name, "blocked")})
    (op,) = profiler.annotate(model("other.onnx", 320), configs, dims={"rows": (1, 64)}).ops
    assert (op.applied, op.origin[:22]) == (True, "from the nearest shape")
    with pytest.raises(ProfilerError, match="already built takes sizes, not ranges"):
        profiler.profile_model(tmp_path / "tuned_model", dims={"rows": range(1, 9)})


def test_a_size_inside_a_range_is_no_distance_from_it():
    ranged = profiler.Operation.parse("matmul_2..512x64x64_f32")
    others = (profiler.Operation.parse(f"matmul_{m}x64x64_f32") for m in (1, 3, 512, 2048))
    assert list(map(ranged.distance_to, others)) == [1, 0, 0, 2]
