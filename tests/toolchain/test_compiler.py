from dataclasses import replace

import pytest
from support import CPU, wrapped_compiler

from profiler import Config, Dispatch, Operation
from profiler.recipes.programs import program_for
from profiler.toolchain.compiler import CompileOptions, Compiler

OPERATION = Operation.parse("matmul_16x16x16_f32")


def tiled(mr, symbol=None):
    config = Config.of("tiled", mr=mr, nr=8, kr=1, mc=16, nc=16)
    return program_for(Dispatch(OPERATION, config), CPU, symbol)


def test_programs_share_a_run_and_are_cached_by_content(tmp_path):
    commands = []
    compiler = Compiler(tmp_path, CPU, CompileOptions(jobs=1, on_command=commands.append))
    programs = [tiled(1), tiled(2), tiled(4)]
    builds = compiler.build(programs)
    assert compiler.build(programs) == builds
    assert len(commands) == 1
    compiler.build([replace(programs[0], flags=(*programs[0].flags, "--iree-opt-level=O1"))])
    assert len(commands) == 2
    compiler.cache.path(builds[0]).write_bytes(b"cut short")
    assert not compiler.build(programs[:1])[0].failure
    assert len(commands) == 3


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        ("echo 'x.mlir:1: error: no such tile' >&2; exit 1", "no such tile"),
        ("kill -SEGV $$", "crashed"),
        ("sleep 600", "timed out"),
    ],
)
def test_one_bad_config_costs_the_others_nothing(trouble, reason, tmp_path):
    bin_dir = wrapped_compiler(tmp_path / "bin", f'if grep -qs -- _mr2_ "$1"; then {trouble}; fi')
    options = CompileOptions(jobs=1, bin_dir=bin_dir, timeout=4)
    good, bad = Compiler(tmp_path, CPU, options).build([tiled(1), tiled(2)])
    assert (good.failure, bad.failure) == (None, "compile_failed")
    assert reason in bad.reason


def test_a_config_that_iree_drops_is_noticed(compiler):
    program = tiled(4)
    misspelled = replace(
        program, mlir=program.mlir.replace("{compilation_info", "{compilation_inf")
    )
    assert compiler.build([misspelled])[0].failure == "not_applied"


def test_equal_machine_code_has_one_fingerprint(compiler):
    first, twin, other = compiler.build([tiled(4, "a"), tiled(4, "b"), tiled(2, "c")], alone=True)
    assert first.fingerprint == twin.fingerprint != other.fingerprint
