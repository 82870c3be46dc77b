"""On a GPU. With GPU_GENERATED_DIR naming a compiled folder, one test needs no compiler."""

import json
import os
import random
import shutil
from itertools import product

import numpy as np
import pytest
from support import cli, failures

import profiler
from profiler.backends.cuda.backend import has_usable_gpu
from profiler.backends.registry import resolve_target, runtime_for
from profiler.core.program import Program
from profiler.generators.configs import candidates
from profiler.measure.kernel import Kernel
from profiler.measure.runner import KernelError, Runner
from profiler.measure.verify import OperationWorkload
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.toolchain.installation import find_compiler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_usable_gpu(), reason="no CUDA GPU")]
needs_compiler = pytest.mark.skipif(not find_compiler().path, reason="no IREE compiler")
SHAPES = ["matmul_67x90x131", "batch_matmul_3x64x128x64", "matmul_splitk_1x70x299"]
TYPES = ["f16t_f16n_f16t", "bf16n_bf16t_f32t", "f32", "f64", "i8", "i32"]


@pytest.fixture
def gpu(tmp_path):
    target = resolve_target("cuda")
    with Runner(runtime_for(target, None)) as runner:
        yield Compiler(tmp_path, target, CompileOptions(jobs=1)), runner


def test_a_compiled_folder_verifies_and_exports(tmp_path):
    if compiled := os.getenv("GPU_GENERATED_DIR"):
        shutil.copytree(f"{compiled}/generated", tmp_path / "generated")
    else:
        shape = [f"--problem-{side}=16" for side in "mnk"]
        cli(tmp_path, "generate", "--device=cuda", *shape, "--dtype=f16:f32", "--max-configs=2")
    cli(tmp_path, "profile", "--benchmark-repetitions=2", "--export=tuned.json")
    entries = json.loads((tmp_path / "tuned.json").read_text())["entries"]
    assert {entry["verified"] for entry in entries} == {True}


@needs_compiler
def test_random_configs_verify(gpu):
    configs = {}
    for types, shape in list(product(TYPES, SHAPES))[::2]:
        operation = profiler.Operation.parse(f"{shape}_{types}")
        found = random.Random(0).sample(candidates(operation, gpu[0].target)[:60], 2)
        configs[operation] = [candidate.config for candidate in found]
    assert failures(*gpu, configs) == {}


@needs_compiler
def test_a_fault_kills_only_the_worker(gpu):
    compiler, runner = gpu
    operation = profiler.Operation.parse("matmul_64x64x64_f32")
    right = program_for(profiler.Dispatch(operation, DEFAULT_CONFIG), compiler.target, "main")
    far_read = """
      func.func @main(%lhs: tensor<64x64xf32>, %rhs: tensor<64x64xf32>) -> tensor<64x64xf32> {
        %far = arith.constant 1.0e9 : f32
        %r = linalg.map ins(%rhs : tensor<64x64xf32>) outs(%rhs : tensor<64x64xf32>)
          (%x: f32, %out: f32) {
            %scaled = arith.mulf %x, %far : f32
            %whole = arith.fptosi %scaled : f32 to i64
            %i = arith.index_cast %whole : i64 to index
            %v = tensor.extract %lhs[%i, %i] : tensor<64x64xf32>
            linalg.yield %v : f32
          }
        return %r : tensor<64x64xf32>
      }"""
    builds = compiler.build([Program(far_read, "main", right.flags), right])
    faulty, sound = (Kernel(compiler.cache.path(build), "main") for build in builds)
    runner.use(OperationWorkload(operation))
    runner.timeout = 20
    with pytest.raises(KernelError):
        runner.verify(faulty)
    assert runner.verify(sound) == ""


@needs_compiler
def test_a_tuned_winner_loads(tmp_path):
    (result,) = profiler.tune(
        "matmul_16x16x16_f32", device="cuda", budget=1, generated_dir=tmp_path
    )
    lhs, rhs = np.random.default_rng(0).random((2, 16, 16), np.float32)
    np.testing.assert_allclose(result.load()(lhs, rhs), lhs @ rhs, rtol=1e-4)
