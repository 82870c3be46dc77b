"""A build that a user has already: flags, parameter files and several entry points."""

import subprocess

import numpy as np
import pytest
from model_support import assert_close, built, iree_compile, reals, two_products
from support import BIN, CPU, cli

import profiler
from profiler.backends.registry import backend_of
from profiler.core.errors import ProfilerError
from profiler.models.weights import read_archive, write_archive

MODULE = """
util.global private @weights = #flow.parameter.named<"model"::"weights"> : tensor<128x96xf32>
""" + "".join(
    f"""
func.func @{name}(%x: tensor<{rows}x128xf32>) -> tensor<{rows}x96xf32> {{
  %weights = util.global.load @weights : tensor<128x96xf32>
  %origin = arith.constant 0 : index
  %rows = tensor.dim %x, %origin : tensor<{rows}x128xf32>
  %empty = tensor.empty({"%rows" * (rows == "?")}) : tensor<{rows}x96xf32>
  %zero = arith.constant 0.0 : f32
  %out = linalg.fill ins(%zero : f32) outs(%empty : tensor<{rows}x96xf32>) -> tensor<{rows}x96xf32>
  %y = linalg.matmul ins(%x, %weights : tensor<{rows}x128xf32>, tensor<128x96xf32>)
      outs(%out : tensor<{rows}x96xf32>) -> tensor<{rows}x96xf32>
  return %y : tensor<{rows}x96xf32>
}}"""
    for name, rows in (("prefill", "?"), ("decode", 1))
)


def test_flags_parameters_and_entry_points_are_kept(tmp_path):
    (tmp_path / "model.mlir").write_text(MODULE)
    (tmp_path / "own.flags").write_bytes(b"# Ours.\r--iree-opt-strip-assertions  # A comment.\n")
    write_archive(tmp_path / "model.irpa", {"weights": (weights := reals(128, 96))})
    own = ["--parameters=model=model.irpa", "--iree-opt-level=O2", "@own.flags"]
    cli(tmp_path, "tune-model", "model.mlir", *own, "--dim=prefill.arg0.0=2..40", "--budget=0")
    out, x = tmp_path / "tuned_model", reals(33, 128)
    flags = (out / "tuned_model.flags").read_text().split()
    assert {"--iree-opt-level=O2", "--iree-opt-strip-assertions"} <= set(flags)
    assert [each.size for each in read_archive(out / "weights.irpa").values()] == [weights.nbytes]

    model = profiler.load(out)
    assert_close(
        [model.prefill(x), model(arg0=x), model.decode(x[:1])],
        [x @ weights, x @ weights, x[:1] @ weights],
    )
    for call, cause in (
        (lambda: model.decode(x), r"decode: its input arg0 is float32 of shape \(1, 128\)"),
        (lambda: model.decode(arg=x), "Did you mean 'arg0'"),
        (lambda: model.decode(), "takes each of these once: arg0"),
    ):
        with pytest.raises(ProfilerError, match=cause):
            call()
    assert not hasattr(model, "encode")

    command = [BIN / "iree-run-module", "--module=model.vmfb", "--parameters=prepared=weights.irpa"]
    command += ["--function=decode", "--input=1x128xf32=1", "--output=@y.npy"]
    subprocess.run(command, cwd=out, check=True, capture_output=True)
    assert_close(np.load(out / "y.npy"), [weights.sum(0, keepdims=True)])


@pytest.mark.slow
def test_every_entry_point_is_checked_when_tuned(tmp_path):
    (tmp_path / "model.mlir").write_text(MODULE)
    write_archive(tmp_path / "model.irpa", {"weights": (weights := reals(128, 96))})
    own = {"parameters": {"model": tmp_path / "model.irpa"}, "flags": ["--iree-opt-level=O2"]}
    result = built(
        tmp_path / "model.mlir", tmp_path, dims={"prefill.arg0.0": "2..40"}, budget=2, **own
    )
    assert (len(result.ops), result.problems) == (2, {})
    assert_close(result.load().decode(x := reals(1, 128)), [x @ weights])


@pytest.mark.parametrize("dump", ["benchmarks", "sources"])
def test_tune_takes_what_the_compiler_dumps(tmp_path, dump):
    (tmp_path / "model.mlir").write_text(two_products())
    flags = backend_of(CPU).target_flags(CPU)
    iree_compile(
        tmp_path, "model.mlir", *flags, f"--iree-hal-dump-executable-{dump}-to=dumps", "-o", "out"
    )
    printed = cli(
        tmp_path, "tune", *(tmp_path / "dumps").glob("*.mlir"), "--device=cpu", "--budget=0"
    ).stdout
    assert "matmul_64x128x128_f32t" in printed
    assert "matmul_64x256x128_f32t" in printed
