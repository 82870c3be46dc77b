import numpy as np
from model_support import built

import profiler

MODEL = """func.func @main(%x: tensor<8xf64>) -> tensor<8xf64> {
  %y = arith.addf %x, %x : tensor<8xf64>
  return %y : tensor<8xf64>
}"""


def test_a_model_of_arith_ops_keeps_its_f64(tmp_path):
    (tmp_path / "model.mlir").write_text(MODEL)
    built(tmp_path / "model.mlir", tmp_path)
    x = 1 + np.arange(8) * 2.0**-40
    np.testing.assert_array_equal(profiler.load(tmp_path / "out")(x), 2 * x)
