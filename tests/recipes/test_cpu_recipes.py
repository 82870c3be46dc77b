"""Every recipe, through the real compiler and runtime."""

import random
from collections import defaultdict
from dataclasses import replace
from itertools import product

import pytest
from support import CPU, failures

from profiler import Config, Dispatch, Operation
from profiler.backends.registry import resolve_target, runtime_for
from profiler.generators.configs import candidates, promising
from profiler.measure.runner import Runner
from profiler.operations.matmul import LAYOUTS
from profiler.operations.product import TYPE_PAIRS
from profiler.recipes.config import DEFAULT_CONFIG
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions, Compiler

SIZES = [1, 1, 2, 3, 5, 7, 8, 13, 16, 17, 31, 48, 64, 67, 101, 131, 257]


def random_operation(seed):
    chooser = random.Random(seed)
    kind = ("matmul", "batch_matmul", "matmul_splitk")[seed % 3]
    m, n, k = chooser.choices(SIZES, k=3)
    k = max(k, 2) if kind == "matmul_splitk" else k
    batch = chooser.choice([1, 2, 5]) if kind == "batch_matmul" else 1
    pairs = [pair for pair in TYPE_PAIRS.values() if "tf32" not in pair]
    types = pairs[seed % len(pairs)]
    return Operation(kind, m, n, k, batch, *types, chooser.choice(LAYOUTS))


def one_of_each_form(operation, target, seed):
    forms = defaultdict(list)
    for candidate in candidates(operation, target, slices=(2, 3, 7)):
        config = candidate.config
        forms[config.recipe, config.word("pack"), config.word("order")].append(config)
    return [random.Random(seed).choice(configs) for configs in forms.values()]


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_random_shapes_types_and_layouts_verify(threads, tmp_path, runner):
    # Tiny caches give these small shapes several blocks, and three threads several workgroups.
    target = replace(CPU, cache_bytes=(2 << 10, 16 << 10, 128 << 10), threads=threads)
    operations = {seed: random_operation(seed) for seed in range(threads // 2, 24, 2)}
    configs = {
        op: [DEFAULT_CONFIG, *one_of_each_form(op, target, s)] for s, op in operations.items()
    }
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


def test_what_generate_keeps_verifies(compiler, runner):
    names = [
        "matmul_1x1x1_f32",
        "matmul_1x301x77_bf16",
        "matmul_301x1x77_i8n_i8t_i32t",
        "matmul_splitk_9x20x1031_f16",
        "batch_matmul_3x2x75x130_f64t_f64n_f64t",
    ]
    configs = {op: [d.config for d in promising(op, CPU)] for op in map(Operation.parse, names)}
    assert failures(compiler, runner, configs) == {}


@pytest.mark.parametrize("vector_bytes", sorted({16, 64} - {CPU.vector_bytes}))
def test_loops_for_other_vector_widths_verify(vector_bytes, tmp_path, runner):
    target, configs = replace(CPU, vector_bytes=vector_bytes, vector_registers=32), {}
    types = ["f32t_f32n_f32t", "i8n_i8n_i32t", "f64t_f64n_f64t"]
    for parts in product(["matmul"], ["29x83x75", "2x37x75"], types):
        operation = Operation.parse("_".join(parts))
        forms = one_of_each_form(operation, target, 0)
        configs[operation] = [each for each in forms if each.recipe in ("blocked", "dot")]
    assert failures(Compiler(tmp_path, target, CompileOptions(jobs=1)), runner, configs) == {}


def test_strips_of_rows_and_preloading_verify(compiler, runner):
    tile = {"mr": 4, "nr": 16, "kr": 4, "nc": 32, "kc": 24, "pack": "rhs"}
    knobs = {
        "matmul_3..70x50x60_f32_const_bias": {"strip": 13, "gm": 2},
        "batch_matmul_2x41x50x60_f32n_f32t_f32t": {"strip": 16, "preload": 1},
        "matmul_41x50x60_f16t_f16n_f32t": {"preload": 1, "prefetch": 1},
    }
    configs = {Operation.parse(k): [Config.of("blocked", **tile, **v)] for k, v in knobs.items()}
    assert failures(compiler, runner, configs) == {}


def test_two_threads_verify(tmp_path):
    target, operation = resolve_target("cpu", threads=2), Operation.parse("matmul_67x131x1100_f32")
    with Runner(runtime_for(target, None)) as runner:
        compiler = Compiler(tmp_path, target, CompileOptions(jobs=1))
        assert failures(compiler, runner, {operation: one_of_each_form(operation, target, 1)}) == {}


@pytest.mark.parametrize(("arch", "lanes"), [("avx2", 8), ("avx512", 16), ("neon", 4)])
def test_other_architectures_cross_compile(arch, lanes, tmp_path):
    target = resolve_target("cpu", cpu_arch=arch)
    dispatches = promising(Operation.parse("matmul_96x192x64_f32"), target)
    programs = [program_for(dispatch, target) for dispatch in dispatches]
    builds = Compiler(tmp_path, target, CompileOptions(jobs=1)).build(programs)
    assert [build.reason for build in builds if build.failure] == []
    tiles = [(d.config["mr"], d.config["nr"]) for d in dispatches if d.config.recipe == "blocked"]
    assert all(nr % lanes == 0 for _, nr in tiles)
    assert all(0.5 <= mr * nr / lanes / target.vector_registers < 1 for mr, nr in tiles)


def test_split_k_configs_all_split_even_unevenly():
    operation = Operation.parse("matmul_splitk_16x16x1000_f32")
    tuned = [d for d in promising(operation, CPU, (3, 7)) if not d.config.is_stock]
    assert {dispatch.config.slices for dispatch in tuned} == {3, 7}
    for dispatch in tuned:
        program = program_for(dispatch, CPU)
        partial_results = f"tensor<{dispatch.config.slices}x16x16xf32>"
        assert "split_reduction_mapping" in program.evidence or partial_results in program.mlir


def test_only_stock_configs_lack_an_annotation():
    for dispatch in promising(Operation.parse("matmul_64x64x64_f32"), CPU):
        annotated = "#iree_codegen.compilation_info" in program_for(dispatch, CPU).mlir
        assert annotated != dispatch.config.is_stock
    assert Dispatch(dispatch.operation, Config.of("stock", mode="default")).name.endswith(
        "f32t_tile_config_default"
    )
