"""The explicit CUDA kernels, on a GPU or on the emulator."""

import random
import re
from dataclasses import replace

import numpy as np
import pytest
from model_support import built, kinds_in, node, onnx_model
from support import failures

from profiler.backends.cuda.backend import has_usable_gpu
from profiler.backends.registry import resolve_target, runtime_for
from profiler.generators.configs import candidates
from profiler.measure.evaluation import Evaluator
from profiler.measure.runner import Runner
from profiler.measure.verify import OperationWorkload
from profiler.operations.base import Operation
from profiler.recipes.base import RECIPES
from profiler.recipes.config import Config, Dispatch
from profiler.recipes.programs import program_for
from profiler.runtime.cuda import driver
from profiler.toolchain.compiler import CompileOptions, Compiler
from profiler.toolchain.installation import find_compiler

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not has_usable_gpu(), reason="no CUDA GPU"),
    pytest.mark.skipif(not find_compiler().path, reason="no IREE compiler"),
]
TYPES = {
    "pipelined": ["f16:f16", "f16:f32", "bf16:f32", "bf16:bf16", "i8:i32", "tf32:f32"],
    "wgmma": ["f16:f32", "bf16:bf16"],
    "tma": ["f16:f16", "bf16:f32", "i8:i32"],
    "gemv": ["f16:f32", "f32:f32", "bf16:bf16"],
}
HALF = Operation.parse("matmul_128x128x320_f16_f32")
FEW_ROWS = Operation.parse("matmul_1x64x320_f16_f32")
STAGED = [
    Config.of("pipelined", wm=64, wn=64, sm=32, sn=32, kr=32, stages=3),
    Config.of("wgmma", wm=64, wn=64, kr=64, stages=3),
    Config.of("tma", wm=64, wn=64, kr=64, stages=2, grid=2, cluster=2),
]


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    target = resolve_target("cuda")
    with Runner(runtime_for(target, None)) as runner:
        yield Compiler(tmp_path_factory.mktemp("cache"), target, CompileOptions()), runner


def random_dispatch(recipe, seed, target):
    pick, (given, result) = (
        random.Random(seed),
        TYPES[recipe][seed // 4 % len(TYPES[recipe])].split(":"),
    )
    multiple = pick.choice({"wgmma": [4, 8], "tma": [16]}.get(recipe, [1, 2, 4, 16, 16]))
    m, n, k = (
        multiple * pick.randint(1, limit // multiple)
        for limit in (16 if recipe == "gemv" else 150, 150, 300)
    )
    layout = "tn" if (recipe, given) == ("tma", "i8") else "tn"[seed % 2] + "tn"[seed // 2 % 2]
    if recipe == "tma":  # Only the operands' rows need be whole chunks.
        m -= pick.randrange(16) if layout[0] == "t" else 0
        n -= pick.choice([0, 3, 8]) if layout[1] == "n" else 0
    kind = pick.choice(["matmul_", "matmul_", "batch_matmul_2x"])
    rows = f"{max(1, m - 2)}..{m}" if pick.random() < 0.2 else m
    rows = m if recipe == "tma" and layout[0] == "n" else rows
    steps = pick.sample(["bias", "add", "relu", *["gelu"] * (given != "i8")], pick.randint(0, 2))
    types = f"{given}{layout[0]}_{given}{layout[1]}_{result}t"
    operation = Operation.parse("_".join([f"{kind}{rows}x{n}x{k}_{types}", *steps]))
    config = pick.choice(
        [each.config for each in candidates(operation, target) if each.config.recipe == recipe]
    )
    config = config.split(pick.choice([1, 1, 3]))
    config = config if recipe == "gemv" else config.but(group=pick.choice([0, 2]))
    if recipe == "wgmma":
        config = config.but(grid=pick.choice([0, 2]))
    if recipe == "tma":
        config = config.but(grid=pick.choice([2, 6]), stages=pick.choice([2, 3]))
    return Dispatch(operation, config)


@pytest.mark.parametrize("recipe", TYPES)
def test_shapes_types_layouts_stages_and_epilogues(gpu, recipe):
    target = gpu[0].target
    if not RECIPES[recipe].applies_to(HALF if recipe != "gemv" else FEW_ROWS, target):
        pytest.skip("it needs a Hopper with a recent driver")
    dispatches = [random_dispatch(recipe, seed, target) for seed in range(4 * len(TYPES[recipe]))]
    assert failures(*gpu, {each.operation: [each.config] for each in dispatches}) == {}


def test_ops_in_the_middle_of_a_model(tmp_path):
    random = np.random.default_rng(0)
    x, a, b = (
        random.integers(-1, 2, shape).astype(np.float16) for shape in ((40, 32), (32, 72), (72, 24))
    )
    nodes = [node("Neg", "x", "n"), node("MatMul", "n a", "p"), node("Relu", "p", "r")]
    nodes += [node("MatMul", "r b", "q"), node("Concat", "q n", axis=1)]
    path = onnx_model(
        tmp_path / "model.onnx", nodes, {"x": (np.float16, ["rows", 32])}, {"a": a, "b": b}
    )
    result = built(path, tmp_path, device="cuda", dims={"rows": "1..40"})
    assert {op.config.recipe for op in result.ops if op.applied} <= {"pipelined", "wgmma", "tma"}
    assert kinds_in(result) == {"matmul"}
    for own in (x[:1], x):
        np.testing.assert_array_equal(
            result.load()(own), np.hstack([np.maximum(-own @ a, 0) @ b, -own])
        )


def test_a_result_that_lands_at_an_odd_place_in_a_concatenation(tmp_path):
    random = np.random.default_rng(0)
    x, a, b = (random.integers(-1, 2, s).astype(np.float16) for s in ((1, 64), (64, 3), (64, 64)))
    nodes = [node("MatMul", "x a", "p"), node("MatMul", "x b", "q"), node("Concat", "p q", axis=1)]
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": (np.float16, [1, 64])}, {"a": a, "b": b})
    result = built(path, tmp_path, device="cuda")
    assert kinds_in(result) == {"matmul"}
    np.testing.assert_array_equal(result.load()(x), np.hstack([x @ a, x @ b]))


def test_operands_that_start_at_an_odd_place_in_another_tensor(tmp_path):
    random = np.random.default_rng(0)
    x, b = (random.integers(-1, 2, s).astype(np.float16) for s in (16387, (256, 256)))
    x = np.diff(x, prepend=np.float16(0))
    nodes = [node("CumSum", "x axis", "sums"), node("Slice", "sums three end", "s")]
    nodes += [node("Reshape", "s shape", "lhs"), node("MatMul", "lhs b")]
    numbers = {"axis": 0, "three": [3], "end": [x.size], "shape": [64, 256]}
    weights = {"b": b, **{name: np.array(each) for name, each in numbers.items()}}
    path = onnx_model(tmp_path / "m.onnx", nodes, {"x": (np.float16, [x.size])}, weights)
    result = built(path, tmp_path, device="cuda")
    assert kinds_in(result) == {"matmul"}
    np.testing.assert_array_equal(result.load()(x), x.cumsum()[3:].reshape(64, 256) @ b)


@pytest.mark.skipif(
    "Emulator" not in "".join(gpu.name for gpu in driver().gpus), reason="a race may not show"
)
def test_a_missing_wait_or_barrier_is_caught(gpu):
    evaluator, programs = Evaluator(*gpu), {}
    for config in STAGED:
        program = program_for(Dispatch(HALF, config), evaluator.target)
        waits = (
            r'nvvm.barrier|llvm.inline_asm \w+ "(cp.async.wait|wgmma.wait\S+ 1|{ .reg .pred|'
            r"barrier.cluster|cp.async.bulk.wait\S+ 0).*"
        )
        # The last ones of cp.async guard only against zeros that are still on their way.
        needed = {"pipelined": 4, "wgmma": 3}.get(config.recipe)
        for place, found in enumerate(list(re.finditer(waits, program.mlir))[:needed]):
            text = program.mlir[: found.start()] + program.mlir[found.end() :]
            programs[config.recipe, place] = replace(program, mlir=text)
        programs[config.recipe, "whole"] = program
    trials = evaluator.build(programs)
    evaluator.runner.use(OperationWorkload(HALF))
    evaluator.verify(trials)
    assert {trial.label[1] for trial in trials if trial.is_running} == {"whole"}
    assert not [trial.label for trial in trials if trial.build.failure]


@pytest.mark.skipif(
    "Emulator" not in "".join(gpu.name for gpu in driver().gpus), reason="it needs a slow driver"
)
def test_loading_does_not_count_against_a_kernel_s_limit(gpu, monkeypatch):
    monkeypatch.setenv("LOAD_SECONDS", "7")
    with Runner(gpu[1].runtime, timeout=3) as runner:
        assert failures(gpu[0], runner, {HALF: STAGED[:1]}) == {}
