import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from model_support import (
    best_config,
    build_and_run,
    configured,
    literal,
    reals,
    tuned,
    two_products,
    write_json,
)
from support import CPU, cli

import profiler
from profiler import Config, ProfilerError
from profiler.backends.registry import resolve_target

FIRST, SECOND = "matmul_64x128x128_f32", "matmul_64x256x128_f32"
TILED = Config.of("tiled", mc=32, nc=64, mr=4, nr=16, kr=2)
WEIGHTS, BIAS = reals(128, 40), reals(128)
LINEAR_RELU = f"""
func.func @main(%x: tensor<30x40xf32>) -> tensor<30x128xf32> {{
  %w = arith.constant {literal(WEIGHTS)}
  %b = arith.constant {literal(BIAS)}
  %zero = arith.constant 0.0 : f32
  %we = tensor.empty() : tensor<40x128xf32>
  %wt = linalg.transpose ins(%w : tensor<128x40xf32>) outs(%we : tensor<40x128xf32>)
      permutation = [1, 0]
  %e = tensor.empty() : tensor<30x128xf32>
  %start = linalg.broadcast ins(%b : tensor<128xf32>) outs(%e : tensor<30x128xf32>) dimensions = [0]
  %m = linalg.matmul ins(%x, %wt : tensor<30x40xf32>, tensor<40x128xf32>)
      outs(%start : tensor<30x128xf32>) -> tensor<30x128xf32>
  %r = linalg.map ins(%m : tensor<30x128xf32>) outs(%e : tensor<30x128xf32>) (%v: f32, %o: f32) {{
    %t = arith.maximumf %v, %zero : f32
    linalg.yield %t : f32
  }}
  return %r : tensor<30x128xf32>
}}"""
STABLEHLO = """
func.func @main(%x: tensor<64x128xf32>, %w: tensor<128x128xf32>, %q: tensor<4x16x32xf32>,
    %image: tensor<1x9x9x4xf32>, %f: tensor<3x3x4x16xf32>)
    -> (tensor<64x128xf32>, tensor<4x16x16xf32>, tensor<1x9x9x16xf32>) {
  %a = stablehlo.dot %x, %w : (tensor<64x128xf32>, tensor<128x128xf32>) -> tensor<64x128xf32>
  %b = stablehlo.dot_general %q, %q, batching_dims = [0] x [0], contracting_dims = [2] x [2]
      : (tensor<4x16x32xf32>, tensor<4x16x32xf32>) -> tensor<4x16x16xf32>
  %c = stablehlo.convolution(%image, %f) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
      window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
      : (tensor<1x9x9x4xf32>, tensor<3x3x4x16xf32>) -> tensor<1x9x9x16xf32>
  return %a, %b, %c : tensor<64x128xf32>, tensor<4x16x16xf32>, tensor<1x9x9x16xf32>
}"""
BATCH, CONV = "batch_matmul_4x16x16x32_f32t_f32n_f32t", "conv2d_nhwc_1x9x9x4_16x3x3_p1_f32"


def check_two_products(folder):
    x, a, b = reals(64, 128), reals(128, 128), reals(128, 256)
    for actual, expected in zip(build_and_run(folder, x, a, b), (x @ a, x @ b), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_command_applies_tiles_and_split_k_and_leaves_its_input_alone(tmp_path):
    (tmp_path / "model.mlir").write_text(two_products())
    entries = {
        FIRST: TILED,
        SECOND: [(TILED, 2)],
        "matmul_splitk_64x256x128_f32": [(TILED.but(mc=16, slices=4), 1)],
    }
    write_json(tmp_path / "tuned.json", tuned(entries))
    report = cli(tmp_path, "annotate", "model.mlir", "tuned.json").stdout
    assert "Reached code generation" in report
    assert "slices4" in report
    seen = configured(tmp_path, "tuned_model.mlir", "@tuned_model.flags")
    assert "distribution = [32, 64, 0]" in seen
    assert "split_reduction_mapping" in seen
    check_two_products(tmp_path)
    assert (tmp_path / "model.mlir").read_text() == two_products()


@pytest.mark.parametrize(("layout", "recipe"), [("f32t_f32n_f32t", "blocked"), ("f32", "packed")])
def test_constant_weights_are_packed_ahead_and_the_tail_stays_fused(tmp_path, layout, recipe):
    name = f"matmul_30x128x40_{layout}"
    result = profiler.annotate(
        LINEAR_RELU, tuned({name: best_config(name, recipe)}), output=tmp_path / "tuned_model.mlir"
    )
    assert [(op.name.endswith("_const_bias_relu"), op.applied) for op in result.ops] == [
        (True, True)
    ]
    assert configured(tmp_path, "tuned_model.mlir", "@tuned_model.flags").count("cmd.dispatch") == 1
    x = reals(30, 40)
    expected = np.maximum(x @ WEIGHTS.T + BIAS, 0)
    np.testing.assert_allclose(build_and_run(tmp_path, x)[0], expected, atol=1e-5)


def test_an_only_config_gets_the_flag_that_it_needs():
    both = Config.of("packed", mc=32, nc=64, mr=4, nr=16, pack="both")
    result = profiler.annotate(two_products(), tuned({FIRST: both}))
    assert [op.config for op in result.ops if not op.origin] == [both]
    assert result.ops[1].origin.startswith(f"from the nearest shape, {FIRST}")
    assert "--iree-llvmcpu-enable-ukernels=none" in result.compile_flags


def test_one_set_of_flags_gives_the_best_total():
    def flags_and_configs(second_default_ms):
        entries = {
            FIRST: [("data_tiling", 1), (TILED, 3), ("default", 9)],
            SECOND: [("default", second_default_ms), ("data_tiling", 6)],
        }
        result = profiler.annotate(two_products(), tuned(entries))
        labels = [op.config.label for op in result.ops]
        return "--iree-opt-data-tiling" in result.compile_flags, labels

    assert flags_and_configs(5) == (True, ["data_tiling", "data_tiling"])
    assert flags_and_configs(2) == (False, [TILED.label, "default"])


def test_stablehlo_ops_of_each_kind_are_found_and_can_be_selected(tmp_path):
    recipes = {FIRST: "tiled", BATCH: "blocked", CONV: "direct"}
    configs = tuned({name: best_config(name, recipe) for name, recipe in recipes.items()})
    everything = profiler.annotate(STABLEHLO, configs, output=tmp_path / "tuned_model.mlir")
    assert [op.config.recipe for op in everything.ops if op.applied] == list(recipes.values())
    x, w, q, image, f = (
        reals(64, 128),
        reals(128, 128),
        reals(4, 16, 32),
        reals(1, 9, 9, 4),
        reals(3, 3, 4, 16),
    )
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    conv = sum(padded[:, r : r + 9, s : s + 9] @ f[r, s] for r in range(3) for s in range(3))
    for actual, expected in zip(
        build_and_run(tmp_path, x, w, q, image, f), (x @ w, q @ q.mT, conv), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    only = profiler.annotate(STABLEHLO, configs, search_op="bmm")
    assert [op.name for op in only.ops] == [BATCH]
    assert only.mlir.count("compilation_info =") == 1


def test_cuda_configs_reach_the_ptx(tmp_path):
    target = resolve_target(cuda_arch="sm_90")
    names = {f"{FIRST[:-3]}f16_f32": "mma", f"{SECOND[:-3]}f16_f32": "simt"}
    configs = tuned({n: best_config(n, recipe, target) for n, recipe in names.items()}, target)
    profiler.annotate(two_products("f16"), configs, output=tmp_path / "gpu.mlir")
    seen = configured(tmp_path, "gpu.mlir", "@gpu.flags")
    assert "NV_MMA_SYNC_F32_16x8x16_F16>, promote_operands" in seen
    assert "thread = [" in seen
    assert 'arch = "sm_90"' in seen


def test_legacy_cpu_options_go_on_ops_in_order(tmp_path):
    options = [
        {
            "pipeline": "CPUDoubleTilingExpert",
            "work_group_tile_sizes": [16, 64, 0],
            "l1_tile_sizes": [2, 16, 0],
            "vector_tile_sizes": [0, 0, 4],
        },
        {
            "pipeline": "CPUTileFuseAndVectorize",
            "work_group_tile_sizes": [32, 128],
            "l1_tile_sizes": [16, 16, 16],
            "vector_tile_sizes": [4, 8, 2],
        },
        {"pipeline": "CPUDoubleTilingExpert"},
    ]
    (tmp_path / "model.mlir").write_text(two_products())
    write_json(tmp_path / "old.json", {"options": options})
    report = cli(tmp_path, "annotate", "model.mlir", "old.json").stdout
    assert "the file has 3 and the model 2" in report
    seen = configured(tmp_path, "tuned_model.mlir", "@tuned_model.flags")
    first, second = seen.split("hal.executable private")[1:]
    assert "[16, 64, 0], vector_common_parallel = [2, 16, 0], vector_reduction = [0, 0, 4]" in first
    assert (
        "[32, 128, 0], vector_common_parallel = [4, 8, 0], vector_reduction = [0, 0, 2]" in second
    )
    check_two_products(tmp_path)


def test_legacy_gpu_options_are_translated(tmp_path):
    sizes = {"work_group_tile_sizes": [32, 64, 32]}
    options = [
        {
            "pipeline": "GPU_TENSORCORE",
            **sizes,
            "work_group_sizes": [64, 2, 1],
            "pipeline_depth": 3,
        },
        {"pipeline": "GPU", **sizes, "work_group_sizes": [16, 8, 1], "split_k": 2},
    ]
    result = profiler.annotate(
        two_products("f16"), {"options": options}, output=tmp_path / "g.mlir"
    )
    assert result.notes == ()
    assert result.ops[0].config.label == "pipelined_kr32_sm16_sn32_stages3_wm32_wn64"
    whole = configured(tmp_path, "g.mlir", "@g.flags").split("hal.executable private")
    assert sum("cp.async.wait_group 1" in each for each in whole) == 1
    (second,) = (each for each in whole if "thread = [4" in each)
    assert "thread = [4, 4, 0], workgroup = [32, 64, 0]" in second
    assert "split_reduction_mapping" in second
    with pytest.raises(ProfilerError, match="for cuda, not for cpu"):
        profiler.annotate(two_products("f16"), {"options": options}, device="cpu")


def set_default_s_time(folder, seconds):
    """The real times are so close that noise would decide the winner."""
    with closing(sqlite3.connect(folder / "generated/results.sqlite")) as store, store:
        update = "UPDATE measurements SET samples = ? WHERE config LIKE '%default%'"
        assert store.execute(update, [json.dumps([seconds])]).rowcount


def test_specs_and_options_are_exported_from_the_store(tmp_path):
    (tmp_path / "model.mlir").write_text(two_products())
    cli(tmp_path, "generate", FIRST, "--device=cpu", "--max-configs=4")
    cli(tmp_path, "profile", "--dispatches=tiled,blocked", "--benchmark-repetitions=2")
    set_default_s_time(tmp_path, 1e-9)
    assert "default beats every" in cli(tmp_path, "export", "--format=spec", status=2).stderr
    set_default_s_time(tmp_path, 1.0)
    assert "the time of" in cli(tmp_path, "export", "--format=spec", "-o", "spec.mlir").stderr
    (option,) = json.loads(cli(tmp_path, "export", "--format=options").stdout)["options"]
    tiles = f"distribution = {option['work_group_tile_sizes']}"
    tiles += f", vector_common_parallel = {option['l1_tile_sizes']}"
    result = profiler.annotate(two_products(), {"options": [option]})
    assert tiles in result.mlir
    flags = [*result.compile_flags, "--iree-codegen-tuning-spec-path=spec.mlir"]
    first, second = configured(tmp_path, "model.mlir", *flags).split("hal.executable private")[1:]
    assert "#iree_cpu.lowering_config<" + tiles in first
    assert tiles not in second


OTHER_CPU = {**CPU.to_dict(), "model": "Another CPU"}
BAD = {
    "model.mlir: it is not valid MLIR: line 2": ("\nfunc.func @", tuned({FIRST: TILED})),
    "IREE cannot compile it": (
        two_products() + "func.func private @elsewhere()\nfunc.func @f() {\n"
        "  %m = memref.alloc() : memref<4xf32>\n  memref.dealloc %m : memref<4xf32>\n"
        '  "llvm.intr.trap"() : () -> ()\n  return\n}',
        tuned({FIRST: TILED}),
    ),
    "tuned.json, line 1: not valid JSON": (two_products(), '{"entries": ['),
    "tuned.json: target: field required": (two_products(), {"format_version": 1}),
    "format version 2": (two_products(), {**tuned({}), "format_version": 2}),
    "'Another CPU'": (two_products(), {**tuned({FIRST: TILED}), "target": OTHER_CPU}),
    "it lacks mr": (two_products(), tuned({FIRST: Config.of("packed")})),
    "no config matches it": (two_products(), tuned({"matmul_8x8x8_f32": TILED})),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_its_cause_and_writes_nothing(tmp_path, cause):
    model, configs = BAD[cause]
    (tmp_path / "model.mlir").write_text(model)
    (tmp_path / "tuned.json").write_text(configs if type(configs) is str else json.dumps(configs))
    assert cause in cli(tmp_path, "annotate", "model.mlir", "tuned.json", status=2).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.mlir", "tuned.json"]


def test_another_target_and_an_output_over_the_input_are_refused(tmp_path):
    (tmp_path / "m.mlir").write_text(two_products())
    write_json(tmp_path / "t.json", tuned({FIRST: TILED}))
    assert (
        "contradicts"
        in cli(tmp_path, "annotate", "m.mlir", "t.json", "--device=cuda", status=2).stderr
    )
    assert (
        "is an input"
        in cli(tmp_path, "annotate", "m.mlir", "t.json", "-o", "m.mlir", status=2).stderr
    )
    assert (tmp_path / "m.mlir").read_text() == two_products()
