import json
import subprocess

import numpy as np
import onnx
import pytest
import torch
from model_support import (
    build_and_run,
    builds_of,
    built,
    kinds_in,
    names_in,
    reals,
    run,
    two_products,
)
from onnx import helper, numpy_helper
from support import BIN, cli, wrapped_compiler
from torch import nn

import profiler


def save_onnx(path):
    """Opset 11, with a dynamic batch, integer indices, and its weights in another file."""
    arrays = {"table": reals(2, 256), "weights": reals(256, 256), "bias": reals(256)}
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weights"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["out"]),
    ]
    graph = helper.make_graph(
        nodes,
        "some graph",
        [helper.make_tensor_value_info("ids", onnx.TensorProto.INT64, ["batch", 32])],
        [helper.make_tensor_value_info("out", onnx.TensorProto.FLOAT, ["batch", 32, 256])],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)])
    onnx.save_model(model, path, save_as_external_data=True, location="weights.bin")
    return lambda ids: np.maximum(arrays["table"][ids] @ arrays["weights"] + arrays["bias"], 0)


def test_an_onnx_model_is_tuned_into_a_folder_that_rebuilds(tmp_path):
    reference, out = save_onnx(tmp_path / "model.onnx"), tmp_path / "out"
    command = ["tune-model", "model.onnx", "--device=cpu", "--output-dir=out"]
    assert "--output-dir=out --dim batch=1" in cli(tmp_path, *command, status=2).stderr
    assert not out.exists()
    report = cli(tmp_path, *command, "--dim", "batch=2").stdout
    name = "matmul_64x256x256_f32t_f32t_f32t_const_bias_relu"
    assert name in report
    assert [
        entry["operation"] for entry in json.loads((out / "tuned.json").read_text())["entries"]
    ] == [name]
    ids = np.arange(64).reshape(2, 32) % 2
    for (actual,) in (run(out / "model.vmfb", ids), build_and_run(out, ids)):
        np.testing.assert_allclose(actual, reference(ids), atol=1e-4)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 2, dilation=2)
        self.norm, self.depthwise = nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, groups=16)
        self.norm.running_mean.uniform_(-1, 1)
        nn.init.uniform_(self.norm.weight, 0.5, 2)

    def forward(self, image):
        features = self.first(image).relu()
        return self.depthwise(nn.functional.gelu(self.norm(self.second(features)) + features))


@pytest.mark.slow
def test_a_module_is_tuned_through_the_api(tmp_path):
    module, image = Residual().eval(), torch.randn(1, 4, 32, 32)
    result = profiler.tune_model(
        module, [image], device="cpu", budget=1, output_dir=tmp_path, generated_dir=tmp_path
    )
    assert not result.problems
    assert result.runtime_ms == result.builds_ms[result.winner]
    assert {"tuned", "default"} <= set(result.builds_ms)
    assert kinds_in(result) == {"conv2d", "depthwise_conv2d"}
    tails = {op.name.partition("_const_")[2] for op in result.ops}
    assert tails >= {"bias_relu", "bias_scale_add_gelu"}
    assert result.reference == "PyTorch"
    (actual,) = run(tmp_path / "model.vmfb", image.numpy())
    np.testing.assert_allclose(actual, module(image).detach(), atol=1e-5)


@pytest.mark.slow
def test_a_wrong_tuned_build_is_never_handed_back(tmp_path):
    (tmp_path / "model.mlir").write_text(two_products("f16").replace("@main", "@forward"))
    spoil = 'case "$1" in */tuned_model.mlir) grep -q compilation_info "$1" && '
    spoil += 'sed -i "s/arith.constant dense<0.000000e+00>/'
    spoil += (
        'arith.constant dense<1.0>/; s/arith.constant 0.000000e+00/arith.constant 1.0/" "$1";; esac'
    )
    arguments = ["--budget=1", f"--iree-bin-dir={wrapped_compiler(tmp_path / 'bin', spoil)}"]
    x, a, b = (reals(*shape).astype("f2") for shape in ((64, 128), (128, 128), (128, 256)))
    np.savez(tmp_path / "in.npz", x, a, b)
    report = cli(
        tmp_path,
        "tune-model",
        "model.mlir",
        "--device=cpu",
        "--inputs=in.npz",
        *arguments,
        status=1,
    )
    assert "The tuned build is left out: on the sample inputs" in report.stdout
    out = tmp_path / "tuned_model"
    for outputs in (run(out / "model.vmfb", x, a, b), build_and_run(out, x, a, b)):
        np.testing.assert_allclose(outputs[1], x.astype("f4") @ b, atol=1e-4)


def test_a_model_may_accumulate_into_its_argument(tmp_path):
    kind = "tensor<96x96xf32>"
    (tmp_path / "model.mlir").write_text(
        f"""func.func @main(%a: {kind}, %b: {kind}, %c: {kind}) -> {kind} {{
          %r = linalg.matmul ins(%a, %b : {kind}, {kind}) outs(%c : {kind}) -> {kind}
          return %r : {kind}
        }}"""
    )
    result = profiler.tune_model(
        tmp_path / "model.mlir", device="cpu", budget=1, output_dir=tmp_path, generated_dir=tmp_path
    )
    assert not result.problems
    a, b, c = reals(3, 96, 96)
    np.testing.assert_allclose(run(tmp_path / "model.vmfb", a, b, c)[0], a @ b + c, atol=1e-4)


TOSA = """func.func @f(%a: tensor<2x8x16xf32>, %b: tensor<2x16x4xf32>) -> tensor<2x8x4xf32> {
  %zero = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %c = tosa.matmul %a, %b, %zero, %zero
      : (tensor<2x8x16xf32>, tensor<2x16x4xf32>, tensor<1xf32>, tensor<1xf32>) -> tensor<2x8x4xf32>
  return %c : tensor<2x8x4xf32>
}"""
TORCH = """func.func @f(%a: !torch.vtensor<[?,16],f32>, %b: !torch.vtensor<[16,4],f32>)
    -> !torch.vtensor<[?,4],f32> {
  %c = torch.aten.mm %a, %b
      : !torch.vtensor<[?,16],f32>, !torch.vtensor<[16,4],f32> -> !torch.vtensor<[?,4],f32>
  return %c : !torch.vtensor<[?,4],f32>
}"""
STABLEHLO = """func.func @f(%a: tensor<?x16xf32>, %b: tensor<16x4xf32>) -> tensor<?x4xf32> {
  %c = stablehlo.dot %a, %b : (tensor<?x16xf32>, tensor<16x4xf32>) -> tensor<?x4xf32>
  return %c : tensor<?x4xf32>
}"""


def save_text(text):
    return lambda path: path.write_text(text)


def save_bytecode(path):
    subprocess.run(
        [BIN / "iree-opt", "--emit-bytecode", "-o", path], input=STABLEHLO.encode(), check=True
    )


def save_pt2(path):
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(nn.Linear(16, 5), (torch.ones(3, 16),), dynamic_shapes=shapes)
    torch.export.save(program, path)


FORMATS = {
    "tosa.mlir": (save_text(TOSA), {}, "batch_matmul_2x8x4x16_f32t_f32t_f32t"),
    "torch.mlir": (save_text(TORCH), {"arg0.0": 8}, "matmul_8x4x16_f32t_f32t_f32t"),
    "stablehlo.mlirbc": (save_bytecode, {"arg0.0": 8}, "matmul_8x4x16_f32t_f32t_f32t"),
    "linear.pt2": (save_pt2, {"input.0": 8}, "matmul_8x5x16_f32t_f32n_f32t_const_bias"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_static_operations_under_main(tmp_path, compiler, name):
    save, dims, expected = FORMATS[name]
    save(tmp_path / name)
    builds = builds_of(tmp_path / name, tmp_path, compiler, dims)
    assert names_in(builds) == [expected]
    assert "@main(" in str(builds.graph().module)


def test_one_of_several_functions_is_chosen_and_its_sizes_must_agree(tmp_path, compiler):
    other = (
        two_products()
        .replace("@main", "@other")
        .replace("tensor<64x128xf32>,", "tensor<?x128xf32>,", 1)
    )
    other = other.replace("%x, %a : tensor<64x", "%x, %a : tensor<?x").replace(
        "%x, %b : tensor<64x", "%x, %b : tensor<?x"
    )
    (tmp_path / "a.mlir").write_text(two_products() + other)

    def sites(rows):
        return names_in(
            builds_of(tmp_path / "a.mlir", tmp_path, compiler, {"arg0.0": rows}, "other")
        )

    assert [name.split("x")[1] for name in sites(64)] == ["128", "256"] * 2
    with pytest.raises(profiler.ProfilerError, match="found 64"):
        sites(65)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.onnx", b"not a model", "a.onnx: cannot be read as a model"),
        ("a.mlir", b"\xff\x00\x01", "a.mlir: it is not valid MLIR"),
        ("a.mlir", b"", "0 public functions"),
        ("a.mlir", STABLEHLO.encode(), "--dim arg0.0=1"),
        ("a.pt", b"PK", "torch.export.save"),
    ],
)
def test_a_bad_model_is_named_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in cli(tmp_path, "tune-model", name, "--device=cpu", status=2).stderr
    assert not (tmp_path / "tuned_model").exists()


class Attention(nn.Module):
    """Its rows are no whole number of vectors, and its mask has infinities."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(40, 40)
        self.register_buffer("mask", torch.full((37, 37), -torch.inf).triu(1), persistent=False)

    def forward(self, x):
        heads = nn.functional.gelu(4 * self.query(x)).view(37, 2, 20).transpose(0, 1)
        return (heads @ heads.mT / 0.7 + self.mask).softmax(-1)


def test_softmax_and_gelu_get_kernels_that_are_right(tmp_path):
    module, x = Attention().eval(), torch.randn(37, 40)
    result = built(module, tmp_path, x)
    assert kinds_in(result) == {"matmul", "batch_matmul", "softmax"}
    actual = result.load()(x.numpy())
    np.testing.assert_allclose(actual, module(x).detach(), rtol=1e-3, atol=1e-6)
    assert not np.triu(actual, 1).any()
