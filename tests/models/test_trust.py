"""No wrong model: what is misread, rewritten inexactly or imported wrongly is caught or mended."""

import json
import os
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from model_support import (
    assert_close,
    builds_of,
    built,
    kinds_in,
    node,
    onnx_model,
    reals,
    source_outputs,
    tuned,
)
from support import cli, wrapped_compiler
from torch import nn

import profiler
from profiler.core.errors import ProfilerError
from profiler.models.matching import match
from profiler.models.matching.sites import find_sites
from profiler.operations.base import Operation

GENERIC = """%{name} = linalg.generic {{indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
    affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
    iterator_types = ["parallel", "parallel", "reduction"]}}
    ins(%a, %a : tensor<32x32xi8>, tensor<32x32xi8>) outs(%zeros : tensor<32x32xi32>) {{
  ^bb0(%x: i8, %y: i8, %total: i32):
    {body}
    %sum = arith.addi %total, %term : i32
    linalg.yield %sum : i32
  }} -> tensor<32x32xi32>"""


def test_standard_onnx_that_iree_cannot_import_gives_the_source_s_values(tmp_path):
    nodes = [
        node("MatMul", "vector batch", "a"),
        node("Concat", "nothing x", "joined", axis=0),
        node("MatMul", "joined weights", "b"),
        node("Attention", "q k k mask", "c"),
        node("RMSNormalization", "x vector", "d"),
        node("Expand", "column shape", "wide"),
        node("MatMul", "wide weights", "e"),
        node("MatMul", "image weights", "f"),
    ]
    arrays = {
        "vector": reals(16),
        "batch": reals(2, 16, 8),
        "nothing": reals(0, 16),
        "x": reals(4, 16),
    }
    arrays |= {"q": reals(1, 4, 9, 8), "k": reals(1, 2, 9, 8), "mask": reals(9, 9)}
    arrays |= {"column": reals(5, 1), "image": reals(1, 3, 7, 16)}
    arrays["mask"][2] = -np.inf
    weights = {"weights": reals(16, 70), "shape": [5, 16]}
    saving = {"save_as_external_data": True, "location": "weights.bin"}
    path = onnx_model(tmp_path / "model.onnx", nodes, arrays, weights, "abcdef", 23, **saving)
    expected = source_outputs(path, **arrays)
    os.rename(tmp_path / "weights.bin", tmp_path / "blob")
    os.symlink("blob", tmp_path / "weights.bin")
    result = built(path, tmp_path)
    assert kinds_in(result) == {"matmul", "attention", "rms_norm"}
    assert "matmul_21x70x16_f32t_f32t_f32t_const" in [op.name for op in result.ops]
    assert_close(result.load()(**arrays), expected)


def test_an_op_of_another_domain_is_named_with_its_cure(tmp_path):
    nodes = [node("Mystery", "x x x", domain="com.microsoft", name="layer 1")]
    with pytest.raises(ProfilerError, match=r"'layer 1', a com\.microsoft\.Mystery.*Export"):
        built(onnx_model(tmp_path / "model.onnx", nodes, {"x": reals(2, 2)}), tmp_path)


def test_steps_are_exact_and_pieces_that_differ_share_nothing(tmp_path):
    nodes = [node("MatMul", "x x", "p"), node("Div", "p c", "q"), node("Floor", "q")]
    for name in "ab":
        nodes += [node("MatMul", f"x{name} x", f"p{name}"), node("Mul", f"p{name} by_{name}", name)]
    x = np.ones((41, 41), np.float32)
    numbers = {"c": np.float32(41), "by_a": np.float32(7179), "by_b": np.float32(10838)}
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": x, "xa": x, "xb": x}, numbers, "yab")
    result = built(path, tmp_path)
    assert kinds_in(result) == {"matmul"}
    assert [each.mean() for each in result.load()(x, x, x)] == [1, 41 * 7179, 41 * 10838]


def test_a_product_that_wraps_before_it_is_summed_is_left_alone(tmp_path):
    body = "%narrow = arith.muli %x, %y : i8\n %term = arith.extsi %narrow : i8 to i32"
    (tmp_path / "model.mlir").write_text(f"""
    func.func @main(%a: tensor<32x32xi8>) -> tensor<32x32xi32> {{
      %zeros = arith.constant dense<0> : tensor<32x32xi32>
      {GENERIC.format(name="wrapped", body=body)}
      return %wrapped : tensor<32x32xi32>
    }}""")
    result = built(tmp_path / "model.mlir", tmp_path)
    assert [op.applied for op in result.ops] == [False]
    assert result.load()(np.full((32, 32), 100, np.int8))[0, 0] == 32 * 16


@pytest.mark.slow
def test_a_replacement_that_is_wrong_costs_only_its_own_op(tmp_path, monkeypatch):
    nodes = [node("MatMul", "x weights", "p"), node("Erf", "p"), node("MatMul", "x other", "z")]
    weights = {"weights": reals(64, 64), "other": reals(64, 96)}
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": reals(32, 64)}, weights, "yz")
    read = match.epilogue_from

    def misread(*arguments):
        own = read(*arguments)
        return replace(
            own, steps=tuple(replace(s, op=s.op.replace("erf", "tanh")) for s in own.steps)
        )

    monkeypatch.setattr(match, "epilogue_from", misread)
    result = built(path, tmp_path, budget=None)
    assert result.problems == {}
    assert {"64x64" in op.name: "failed its check" in op.reason for op in result.ops} == {
        True: True,
        False: False,
    }


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.ones(4))

    def forward(self, x):
        return self.history.add_(x) * 2


def test_state_that_does_not_start_as_zeros_is_refused_by_name(tmp_path):
    with pytest.raises(ProfilerError, match="updates history in place"):
        built(Cached(), tmp_path, torch.ones(4))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3).bfloat16()

    def forward(self, image, batch, vector):
        return self.conv(image.bfloat16()).float(), batch @ vector


@pytest.mark.slow
def test_bf16_layers_and_a_batch_by_a_vector_are_tuned(tmp_path):
    model, given = Mixed(), [torch.randn(shape) for shape in ((1, 4, 9, 9), (2, 16, 64), (64,))]
    result = built(model, tmp_path, *given, budget=None)
    assert (result.reference, result.problems) == ("PyTorch", {})
    assert {Operation.parse(op.name).kind for op in result.ops} == {"conv2d", "matmul"}
    with torch.no_grad():
        assert_close(result.load()(*given), model(*given), 2e-2)


def test_nesting_that_would_overflow_the_parser_is_refused():
    configs = tuned({"matmul_8x8x8_f32": "default"})
    with pytest.raises(ProfilerError, match="nested more than"):
        profiler.annotate("module {" * 20_000 + "}" * 20_000, configs)


def test_only_a_part_of_a_long_chain_is_fused(tmp_path, compiler):
    names = [f"x{i}" for i in range(301)]
    nodes = [node("MatMul", "x x", "x0"), *(node("Add", f"{a} x", b) for a, b in pairwise(names))]
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": reals(8, 8)}, outputs=names[-1:])
    (site,) = find_sites(builds_of(path, tmp_path, compiler).graph())
    assert 10 < len(site.match.epilogue.steps) < 100


@pytest.mark.slow
def test_a_model_that_only_we_can_build_is_delivered(tmp_path):
    path = onnx_model(tmp_path / "model.onnx", [node("MatMul", "x x")], {"x": (x := reals(32, 32))})
    tools = wrapped_compiler(tmp_path / "bin", 'case "$1" in *stock.mlirbc) exit 1;; esac')
    flags = [f"--iree-bin-dir={tools}", "--device=cpu", "--race-stock", "--json"]
    result = json.loads(cli(tmp_path, "tune-model", path, *flags).stdout)
    assert (result["winner"], result["best_stock"], len(result["problems"])) == ("tuned", "", 3)
    assert_close(profiler.load(tmp_path / "tuned_model")(x), [x @ x])


@pytest.mark.parametrize(
    ("turned", "is_rotary"),
    [
        (lambda x: torch.cat([-x[..., 11:], x[..., :11]], -1), True),
        (lambda x: torch.cat([x[..., 11:], -x[..., :11]], -1), False),
        (lambda x: torch.cat([-x[..., :11], x[..., 11:]], -1), False),
        (lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1), False),
        (lambda x: torch.cat([-x[..., 12:], x[..., :12]], -1), False),
    ],
)
def test_only_a_true_rotary_embedding_is_replaced(tmp_path, turned, is_rotary):
    class Embedding(torch.nn.Module):
        def forward(self, x, cosines, sines):
            x = x[..., 3:].transpose(1, 2)
            return sines * turned(x) + cosines * x

    given = torch.randn(2, 5, 3, 25), torch.randn(5, 22), torch.randn(2, 1, 5, 22)
    result = built(Embedding(), tmp_path, *given)
    assert kinds_in(result) == ({"rotary"} if is_rotary else set())
    assert_close(result.load()(*given), [Embedding()(*given)])
