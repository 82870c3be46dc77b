"""What quantisers write, as integer products with their source's values."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from model_support import (
    assert_close,
    built,
    kinds_in,
    literal,
    node,
    onnx_model,
    reals,
    source_outputs,
)
from onnx import numpy_helper
from onnxruntime import quantization

from profiler.measure.verify import mismatch
from profiler.models.importers.onnx.reference import reference as reference_of
from profiler.operations.base import Operation
from profiler.operations.cases import Case

RANDOM = np.random.default_rng(5)


def integers(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def assert_like_source(result, path, **arrays):
    reference = reference_of(path, [list(arrays.values())])
    case = Case("inputs", [], reference.outputs[0], spread=reference.spreads[0])
    outputs = result.load()(**arrays)
    assert mismatch(case, outputs if type(outputs) is list else [outputs]) == ""


def quantized_cnn(folder, form, activations):
    nodes = [
        node("Conv", "x first bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Conv", "c depthwise", "d", pads=[1] * 4, group=24),
        node("Conv", "d pointwise", "e"),
        node("Add", "e c", "f"),
        node("Flatten", "f", "g", axis=2),
        node("MatMul", "g last"),
    ]
    weights = {"first": reals(24, 3, 3, 3), "bias": reals(24), "depthwise": reals(24, 1, 3, 3)}
    weights |= {"pointwise": reals(24, 24, 1, 1), "last": reals(64, 40)}
    x, path = reals(1, 3, 16, 16), folder / "quantized.onnx"
    samples = iter([{"x": x}])

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    model = onnx.load(onnx_model(folder / "model.onnx", nodes, {"x": x}, weights))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    options = {"per_channel": True, "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(path, path, Samples(), quantization.QuantFormat[form], **options)
    return path, x


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QInt8"), ("QOperator", "QUInt8"), ("QOperator", "QInt8")]
)
def test_a_static_model_stays_in_8_bits(tmp_path, form, activations):
    path, x = quantized_cnn(tmp_path, form, activations)
    result = built(path, tmp_path)
    kinds_in(result)
    products = [
        op for op in map(Operation.parse, (op.name for op in result.ops)) if "pool" not in op.kind
    ]
    assert {(op.kind.split("_")[0], op.result_type[-2:]) for op in products} == {
        ("quantized", "i8")
    }
    assert len(products) == 4
    assert_like_source(result, path, x=x)


def lose_a_zero_point(arrays):
    name = max(
        (name for name in arrays if name[1:] == "_zero_point"), key=lambda n: abs(int(arrays[n]))
    )
    arrays[name] = np.zeros_like(arrays[name])


def swap_two_scales(arrays):
    arrays["first_scale"], arrays["last_scale"][:24] = (
        arrays["last_scale"][:24] / 2,
        arrays["first_scale"],
    )


def drop_a_channel(arrays):
    arrays["last_quantized"][:, 7] = 0


@pytest.mark.parametrize("fault", [lose_a_zero_point, swap_two_scales, drop_a_channel])
def test_the_rule_for_a_whole_model_fails_on_a_fault(tmp_path, fault):
    path, x = quantized_cnn(tmp_path, "QDQ", "QInt8")
    reference, model = reference_of(path, [[x]]), onnx.load(path)
    arrays = {each.name: numpy_helper.to_array(each).copy() for each in model.graph.initializer}
    fault(arrays)
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(arrays[each.name], each.name))
    case = Case("x", [x], reference.outputs[0], spread=reference.spreads[0])
    assert mismatch(case, source_outputs(path, x=x)) == ""
    assert "flipped roundings" in mismatch(case, source_outputs(model.SerializeToString(), x=x))


def test_dynamic_and_weight_only_forms_are_tuned_over_a_range(tmp_path):
    bits = {"K": 64, "N": 40, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    nodes = [
        node("DynamicQuantizeLinear", "x", "q scale zero"),
        node("MatMulInteger", "q bytes zero weight_zeros", "sums"),
        node("Cast", "sums", "real", to=onnx.TensorProto.FLOAT),
        node("Mul", "real scale", "a"),
        node("MatMulNBits", "x nibbles scales", "b", accuracy_level=4, **bits),
        node("MatMulNBits", "x nibbles scales zeros", "c", **bits),
        node("DequantizeLinear", "signed by_block", "blocked", axis=0, block_size=32),
        node("MatMul", "x blocked", "d"),
        node("DequantizeLinear", "bytes by_column weight_zeros", "plain"),
        node("MatMul", "x plain", "e"),
    ]
    weights = {"bytes": integers(np.uint8, 64, 40), "weight_zeros": integers(np.uint8, 40)}
    weights |= {"nibbles": integers(np.uint8, 40, 2, 16), "zeros": integers(np.uint8, 40, 1)}
    weights |= {"scales": reals(40, 2), "by_block": reals(2, 40), "by_column": reals(40)}
    weights["signed"] = (integers(np.int8, 64, 40) >> 4).astype(ml_dtypes.int4)
    inputs = {"x": (np.float32, [1, "rows", 64])}
    path = onnx_model(tmp_path / "model.onnx", nodes, inputs, weights, "abcde", opset=21)
    result = built(path, tmp_path, dims={"rows": "1..20"})
    kinds_in(result)
    assert sorted(op.name for op in result.ops) == [
        "block_matmul_1..20x40x64_f32_i4_b32",
        "block_matmul_1..20x40x64_f32_ui4_b32_rounded",
        "block_matmul_1..20x40x64_f32_ui4_b32_zp",
        "block_matmul_1..20x40x64_f32_ui8_b64_zp",
        "dynamic_quantize_1..20x64_f32",
        "quantized_matmul_1..20x40x64_ui8_ui8_f32_zp_const",
    ]
    for rows in (1, 7, 20):
        assert_like_source(result, path, x=reals(1, rows, 64))


@pytest.mark.slow
def test_a_product_of_long_rounded_rows_passes_its_check(tmp_path):
    """Among so many elements, some are within a last bit of a tie."""
    bits = {"K": 8192, "N": 64, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    nodes = [
        node("MatMulNBits", "x nibbles scales", "product", accuracy_level=4, **bits),
        node("Add", "product residual"),
    ]
    weights = {"nibbles": integers(np.uint8, 64, 256, 16), "scales": reals(64, 256)}
    arrays = {"x": reals(1, 512, 8192), "residual": reals(1, 512, 64)}
    path = onnx_model(tmp_path / "model.onnx", nodes, arrays, weights, opset=21)
    result = built(path, tmp_path, budget=None)
    assert kinds_in(result) == {"block_matmul"}
    assert_like_source(result, path, **arrays)


def test_linalg_s_quantized_ops_and_packed_nibbles_are_read(tmp_path):
    nibbles, scales = integers(np.uint8, 8, 2, 32) >> 4, reals(8, 2)
    all_three, by_block = "affine_map<(n, b, k) -> (n, b, k)>", "affine_map<(n, b, k) -> (n, b)>"
    (tmp_path / "model.mlir").write_text(f"""
    func.func @main(%a: tensor<5x9xi8>, %b: tensor<9x7xi8>, %image: tensor<1x6x6x4xi8>,
        %filters: tensor<3x3x4x8xi8>, %x: tensor<3x2x32xf32>)
        -> (tensor<5x7xi32>, tensor<1x4x4x8xi32>, tensor<3x8xf32>) {{
      %left = arith.constant -100 : i32
      %right = arith.constant 3 : i32
      %zeros = arith.constant dense<0> : tensor<5x7xi32>
      %sums = linalg.quantized_matmul ins(%a, %b, %left, %right : tensor<5x9xi8>, tensor<9x7xi8>,
          i32, i32) outs(%zeros : tensor<5x7xi32>) -> tensor<5x7xi32>
      %blank = arith.constant dense<0> : tensor<1x4x4x8xi32>
      %pixels = linalg.conv_2d_nhwc_hwcf_q ins(%image, %filters, %left, %right :
          tensor<1x6x6x4xi8>, tensor<3x3x4x8xi8>, i32, i32) outs(%blank : tensor<1x4x4x8xi32>)
          -> tensor<1x4x4x8xi32>
      %nibbles = arith.constant dense<{nibbles.tolist()}> : tensor<8x2x32xi4>
      %scales = arith.constant {literal(scales)}
      %empty = tensor.empty() : tensor<8x2x32xf32>
      %weights = linalg.generic {{indexing_maps = [{all_three}, {by_block}, {by_block},
          {all_three}], iterator_types = ["parallel", "parallel", "parallel"]}}
          ins(%nibbles, %scales, %scales : tensor<8x2x32xi4>, tensor<8x2xf32>, tensor<8x2xf32>)
          outs(%empty : tensor<8x2x32xf32>) {{
      ^bb0(%q: i4, %scale: f32, %zero: f32, %out: f32):
        %wide = arith.extui %q : i4 to i32
        %real = arith.uitofp %wide : i32 to f32
        %centred = arith.subf %real, %zero : f32
        %weight = arith.mulf %centred, %scale : f32
        linalg.yield %weight : f32
      }} -> tensor<8x2x32xf32>
      %start = arith.constant dense<0.0> : tensor<3x8xf32>
      %y = linalg.contract indexing_maps = [affine_map<(m, n, b, k) -> (m, b, k)>,
          affine_map<(m, n, b, k) -> (n, b, k)>, affine_map<(m, n, b, k) -> (m, n)>]
          ins(%x, %weights : tensor<3x2x32xf32>, tensor<8x2x32xf32>)
          outs(%start : tensor<3x8xf32>) -> tensor<3x8xf32>
      return %sums, %pixels, %y : tensor<5x7xi32>, tensor<1x4x4x8xi32>, tensor<3x8xf32>
    }}""")
    result = built(tmp_path / "model.mlir", tmp_path)
    assert kinds_in(result) == {"quantized_matmul", "quantized_conv2d", "block_matmul"}
    given = [integers(np.int8, *shape) for shape in ((5, 9), (9, 7), (1, 6, 6, 4), (3, 3, 4, 8))]
    sums, pixels, y = result.load()(*given, x := reals(3, 2, 32))
    a, b, image, filters = (
        each.astype(int) - zero for each, zero in zip(given, [-100, 3] * 2, strict=True)
    )
    np.testing.assert_array_equal(sums, a @ b)
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
    np.testing.assert_array_equal(pixels, np.einsum("nhwcrs,rscf->nhwf", windows, filters))
    assert_close(
        y, [np.einsum("mbk,nbk->mn", x, (nibbles - scales[..., None]) * scales[..., None])]
    )


@pytest.mark.slow
def test_each_replacement_passes_its_check_when_tuned(tmp_path):
    path, x = quantized_cnn(tmp_path, "QDQ", "QUInt8")
    result = built(path, tmp_path, x, budget=1)
    assert (result.reference, result.problems) == ("ONNX Runtime", {})
    assert "tuned" in result.builds_ms
    assert not [op.reason for op in result.ops if "check" in op.reason]


@pytest.mark.parametrize(
    ("scale", "zero"), [(0.1, np.uint8(3)), (1 / 255, np.uint8(0)), (0.0237, np.int8(-77))]
)
def test_a_fused_requantisation_rounds_as_the_division_does(tmp_path, scale, zero):
    scale = np.float32(scale)
    ties = (np.arange(-320, 320, dtype=np.float32) + 0.5) * scale
    near = (ties.view(np.int32) + np.arange(-4, 5, dtype=np.int32)[:, None]).view(np.float32)
    values, x = np.concatenate([*near, ties * 1e30, ties * np.inf]), np.zeros((1, 8), np.uint8)
    nodes = [
        node("MatMulInteger", "x w", "sums"),
        node("Cast", "sums", "reals", to=onnx.TensorProto.FLOAT),
        node("Add", "reals values", "a"),
        node("QuantizeLinear", "a scale zero"),
    ]
    weights = {"w": integers(np.int8, 8, len(values)), "scale": scale, "zero": zero}
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": x, "values": values}, weights)
    result, ends = built(path, tmp_path), np.iinfo(zero.dtype)
    assert [op.name for op in result.ops] == [
        f"quantized_matmul_1x{len(values)}x8_ui8_i8_ui8_const_bias"
    ]
    wanted = np.clip(np.rint(values / scale) + zero, ends.min, ends.max).astype(zero.dtype)
    np.testing.assert_array_equal(result.load()(x, values)[0], wanted, strict=True)
