"""AArch64 kernels, run for their values under qemu."""

import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from model_support import (
    assert_close,
    built,
    iree_compile,
    kinds_in,
    node,
    onnx_model,
    reals,
    source_outputs,
)

from profiler.backends.cpu.architectures import ARCHITECTURES
from profiler.backends.registry import backend_of, resolve_target
from profiler.generators.configs import candidates
from profiler.measure.verify import mismatch
from profiler.operations.base import Operation
from profiler.recipes.base import RECIPES
from profiler.recipes.config import Dispatch
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions, Compiler

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not shutil.which("qemu-aarch64") and not os.getenv("CI"), reason="needs qemu-user"
    ),
]
ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int32": "i32"}
ELEMENTS |= {"int64": "i64"}
NAMES = [
    "matmul_3x37x50_f32_const_bias_gelu",
    "conv2d_nhwc_1x9x9x8_12x3x3_p1_f32_const_bias_relu",
    "depthwise_conv2d_nhwc_1x9x9x10_3x3_s2_p1_f32",
    "conv2d_nhwc_1x5x7x9_2x3x3_p1_f32_const",
    "attention_1x2x9x13x8_f32_causal",
    "layer_norm_5x37_f32",
    "rotary_5x22_f32",
    "quantized_conv2d_nhwc_1x9x9x3_12x3x3_p1_ui8_i8_ui8_zp_const",
    "block_matmul_3x20x64_i8_ui4_b32",
    "quantized_conv2d_nhwc_1x5x5x9_12x3x3_p1_i8_i8_i32_const",
    "chain_1x5x6x3_f32_pw10_bias_relu_dw3x3_p1_pw5",
    "lstm_3x2x10_f32_bidirectional",
    "channel_sum_2x9x10_f32",
    "resize_1x3x4x6_5x7_t2_f32",
    "free_matmul_2x3x7x5_f32",
    "top_k_2x30_f32_top4",
    "suppression_1x2x20_f32_top5",
]


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    wanted = f"iree-base-runtime=={version('iree-base-runtime')}"
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--quiet", wanted]
    subprocess.run([*download, "--platform=manylinux_2_28_aarch64"], cwd=folder, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        tool = wheel.extract("iree/_runtime_libs/iree-run-module", folder)
    os.chmod(tool, 0o755)

    def run(module, function, arrays, like, results=1):
        command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tool, "--device=local-sync"]
        command += [f"--module={module}", f"--function={function}", f"--output=@{folder}/out.bin"]
        command += ["--output="] * (results - 1)
        for place, array in enumerate(arrays):
            array.tofile(path := folder / f"{place}.bin")
            element = ELEMENTS.get(array.dtype.name, "i8")
            command.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{path}")
        subprocess.run(command, check=True)
        return np.fromfile(
            folder / "out.bin", "f4" if like.dtype.kind == "f" else like.dtype
        ).reshape(like.shape)

    return run


@pytest.mark.parametrize(
    ("arch", "lacked"), [("cortex-a76", {"integer_winograd"}), ("cortex-a72", set())]
)
def test_every_recipe_is_right(tmp_path, on_arm, arch, lacked):
    target = resolve_target(cpu_arch=arch)
    best = {
        c.config.recipe: Dispatch(op, c.config)
        for op in map(Operation.parse, NAMES[::-1])
        for c in candidates(op, target)[::-1]
    }
    assert set(best) | lacked == {
        name for name, recipe in RECIPES.items() if recipe.backend == "cpu"
    }
    assert_right(tmp_path, on_arm, target, list(best.values()))


def assert_right(folder, on_arm, target, dispatches):
    compiler = Compiler(folder, target, CompileOptions())
    programs = [program_for(each, target) for each in dispatches]
    builds = compiler.build(programs)
    for dispatch, program, build in zip(dispatches, programs, builds, strict=True):
        case = dispatch.operation.cases()[-1]
        module, (first, *others) = compiler.cache.path(build), case.expected
        output = on_arm(module, program.function, case.inputs, first, 1 + len(others))
        bound = case.tolerance + program.error_bound * case.sum_size
        assert mismatch(replace(case, expected=[first], tolerance=bound), [output]) == "", (
            dispatch.name
        )


def test_bf16_and_the_matrix_instructions_are_right(tmp_path, on_arm):
    names = {
        "matmul_13x37x51_bf16_f32_const_bias": ("bfdot", "bfmmla"),
        "conv2d_nhwc_1x5x7x6_13x3x3_p1_bf16_f32_const": ("bfmmla",),
        "conv2d_nhwc_1x5x7x3_13x3x3_p1_bf16_f32_const": ("bfdot", "bfmmla"),
        "chain_1x5x6x6_bf16_pw10_bias_relu_dw3x3_p1_pw5": ("bfmmla",),
        "attention_1x2x9x13x10_bf16_f32_causal": ("bfdot", "bfmmla"),
        "quantized_matmul_13x37x51_ui8_ui8_i32_zp_const": ("smmla",),
        "quantized_conv2d_nhwc_1x9x9x3_12x3x3_p1_i8_i8_i32_const": ("smmla",),
    }
    target, dispatches = resolve_target(cpu_arch="neoverse-v1"), []
    for name, micros in names.items():
        operation = Operation.parse(name)
        found = [each.config for each in reversed(candidates(operation, target))]
        best = {(c.word("micro"), c.recipe.startswith("flash_")): c for c in found}
        assert set(micros) <= {micro for micro, _ in best}
        dispatches += [Dispatch(operation, c) for (micro, _), c in best.items() if micro in micros]
    assert_right(tmp_path, on_arm, target, dispatches)


def test_a_decoder_s_kernels_are_right(tmp_path, on_arm):
    names = [
        "cached_attention_1x6x1x21x8_kv2_r8_f16_f32",
        "cached_attention_1x6x5x21x8_kv2_r4_f32",
        "block_matmul_1x20x160_f32_ui4_b32_sbf16_rms_norm_rounded_gated_silu",
    ]
    target = resolve_target(cpu_arch="cortex-a76")
    dispatches = [Dispatch(o, candidates(o, target)[0].config) for o in map(Operation.parse, names)]
    assert_right(tmp_path, on_arm, target, dispatches)


def test_a_model_is_cross_compiled(tmp_path, on_arm):
    nodes, x = [node("MatMul", "x weights", "p"), node("Softmax", "p")], reals(9, 40)
    path = onnx_model(tmp_path / "model.onnx", nodes, {"x": x}, {"weights": reals(40, 50)})
    result = built(path, tmp_path, cpu_arch="cortex-a76")
    assert kinds_in(result) == {"matmul", "softmax"}
    assert "neither verified nor timed" in result.notes[0]
    expected = source_outputs(path, x=x)
    assert_close(on_arm(tmp_path / "out/model.vmfb", "main", [x], expected[0]), expected)


def test_the_compiler_knows_each_processor_as_we_do(tmp_path):
    (tmp_path / "empty.mlir").write_text("module {}")
    spellings = {"asimd": "neon", "asimddp": "dotprod"}
    for name, known in ARCHITECTURES.items():
        target = resolve_target(cpu_arch=name)
        described = iree_compile(
            tmp_path,
            "empty.mlir",
            *backend_of(target).target_flags(target),
            "--compile-to=preprocessing",
        )
        for feature in known.features if name != "neon" else ():
            assert f"+{spellings.get(feature, feature.replace('_', ''))}" in described, name
