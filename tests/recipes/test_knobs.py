import pytest
from support import CPU

import profiler
from profiler.backends.registry import resolve_target
from profiler.core.errors import ProfilerError
from profiler.operations.base import Operation
from profiler.recipes.config import Config, Dispatch
from profiler.recipes.programs import program_for

TILED = Config.of("tiled", mr=4, nr=16, kr=1, mc=16, nc=16)
BLOCKED = Config.of("blocked", mr=4, nr=16, kr=1, kc=16, nc=16)
MMA = Config.of("mma", wm=64, wn=64, sm=32, sn=32, kr=32, promote="both")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (TILED.but(tile_k=3), "no knob tile_k; its knobs are mr, nr, mc, nc, slices, kr"),
        (BLOCKED.but(order="zz"), "order must be nm, not 'zz'"),
        (BLOCKED.but(prefetch=7), "prefetch must be a number up to 1"),
        (BLOCKED.but(mr="wide"), "mr must be a number"),
        (BLOCKED.but(kc=0), "it lacks kc"),
        (MMA.but(pipeline="foo"), "pipeline must be tile_and_fuse or vector_distribute"),
        (Config.of("rows"), "does not compute this operation"),
        (Config.of("stock", mode="o9"), "mode must be default or o3 or data_tiling"),
        (Config.of("fancy"), "unknown recipe"),
    ],
)
def test_what_a_recipe_does_not_declare_is_refused(config, message):
    target = resolve_target(cuda_arch="sm_80") if config.recipe == "mma" else CPU
    with pytest.raises(ProfilerError, match=message):
        program_for(Dispatch(Operation.parse("matmul_64x64x64_f16"), config), target)


def test_a_suite_lists_configs_of_its_own(tmp_path):
    suite = tmp_path / "suite.yaml"
    suite.write_text(
        "configs: [{recipe: Tiled, mr: 4, nr: 16, kr: 1, mc: 16, nc: 16}]\n"
        "operations:\n"
        "  - {shape: 8x8x8, configs: [{recipe: dot, mr: 1, nr: 1, kr: 1}]}\n"
        "  - {kind: softmax, shape: [4x8]}\n"
    )
    manifest = profiler.generate(suite=suite, device="cpu", max_configs=1, generated_dir=tmp_path)
    matmul, softmax = ([d.config for d in group] for group in manifest.by_operation().values())
    assert matmul[-2:] == [Config.of("dot", mr=1, nr=1, kr=1), TILED]
    assert TILED not in softmax
    suite.write_text(suite.read_text().replace("mc:", "tile_m:"))
    with pytest.raises(ProfilerError, match="no knob tile_m"):
        profiler.generate(suite=suite, device="cpu", generated_dir=tmp_path)
