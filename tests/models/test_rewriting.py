"""What rewriting must keep: run-time offsets, f64, and the guards on dynamic sizes."""

import numpy as np
import pytest
from model_support import assert_close, built, node, onnx_model, reals, run

from profiler.measure.runner import KernelError

SLICED = """
func.func @main(%x: tensor<1x16x10x10xf32>, %w: tensor<16x16x3x3xf32>, %at: tensor<2xi64>)
    -> (tensor<1x4x4x8xf32>, tensor<1x16x8x8xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<1x16x8x8xf32>
  %y = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<1x16x10x10xf32>, tensor<16x16x3x3xf32>)
      outs(%zeros : tensor<1x16x8x8xf32>) -> tensor<1x16x8x8xf32>
  %first = arith.constant 0 : index
  %second = arith.constant 1 : index
  %c = tensor.extract %at[%first] : tensor<2xi64>
  %r = tensor.extract %at[%second] : tensor<2xi64>
  %channel = arith.index_cast %c : i64 to index
  %row = arith.index_cast %r : i64 to index
  %part = tensor.extract_slice %y[0, %channel, %row, 0] [1, 4, 4, 8] [1, 1, 1, 1]
      : tensor<1x16x8x8xf32> to tensor<1x4x4x8xf32>
  return %part, %y : tensor<1x4x4x8xf32>, tensor<1x16x8x8xf32>
}"""


def test_run_time_offsets_keep_their_axes_behind_a_convolution(tmp_path):
    (tmp_path / "model.mlir").write_text(SLICED)
    result = built(tmp_path / "model.mlir", tmp_path)
    assert [op.applied for op in result.ops] == [True]
    part, whole = result.load()(reals(1, 16, 10, 10), reals(16, 16, 3, 3), np.array([3, 1]))
    np.testing.assert_array_equal(part, whole[:, 3:7, 1:5])


def test_f64_that_is_only_in_the_signature_is_kept(tmp_path):
    (tmp_path / "model.mlir").write_text("""func.func @main(%x: tensor<4xf64>) -> tensor<4xf64> {
      %y = arith.mulf %x, %x : tensor<4xf64>
      return %y : tensor<4xf64>
    }""")
    x = np.arange(4) + 1e-12
    assert_close(built(tmp_path / "model.mlir", tmp_path).load()(x), [x * x], 1e-15)


def test_a_module_with_nothing_replaced_refuses_sizes_that_disagree(tmp_path):
    inputs = dict.fromkeys("ab", (np.float32, ["rows", 4]))
    path = onnx_model(tmp_path / "model.onnx", [node("Add", "a b")], inputs)
    assert built(path, tmp_path, dims={"rows": "1..8"}).ops == ()
    with pytest.raises(KernelError, match="dimension 0 of b must be in"):
        run(tmp_path / "out/model.vmfb", reals(8, 4), reals(9, 4))
