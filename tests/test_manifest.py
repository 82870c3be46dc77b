import os
import pickle

import pytest
from support import CPU, cli

from profiler import Config, Dispatch, Manifest, Operation, ProfilerError
from profiler.generators.configs import promising

OPERATIONS = ["matmul_8x8x8_f32", "batch_matmul_2x8x8x8_f16", "matmul_splitk_8x8x64_f32"]


@pytest.fixture
def manifest():
    return Manifest(CPU, (d for name in OPERATIONS for d in promising(Operation.parse(name), CPU)))


def test_it_survives_a_dump(manifest, tmp_path):
    assert manifest.dump(tmp_path) == tmp_path / "generated/linalg/serialized_file.pkl"
    loaded = Manifest.load(tmp_path)
    assert (loaded.target, list(loaded)) == (CPU, list(manifest))


def test_kind_and_name_filters_both_hold(manifest):
    assert list(manifest.filter("matmul,matmul_splitk", "8x8x8_").by_kind()) == ["matmul"]
    assert len(manifest.filter("all", "all")) == len(manifest)
    assert len(manifest.filter(dispatches="default,o3", ignore_dispatches="batch*o3")) == 5


def test_a_dispatch_added_from_python_is_profiled(tmp_path):
    cli(tmp_path, "generate", "--device=cpu", "--problem-m=8", "--dispatches=default")
    manifest = Manifest.load(tmp_path)
    (operation,) = manifest.by_operation()
    manifest.extend([Dispatch(operation, Config.of("tiled", mr=2, nr=8, kr=2, mc=8, nc=64))])
    manifest.dump(tmp_path)
    words = cli(tmp_path, "profile").stdout.split()
    assert words[words.index("tile_config_tiled_kr2_mc8_mr2_nc64_nr8") + 1] == "verified"


def test_a_filter_that_matches_nothing_shows_near_names(manifest):
    with pytest.raises(ProfilerError, match="nearest are:\n  matmul_8x8x8_f32t"):
        manifest.filter(dispatches="matmul_8x8x9_f32t_f32t_f32t")


def test_a_foreign_pickle_runs_no_code(manifest, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    manifest.dump(tmp_path).write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ProfilerError, match="not a dispatch-profiler Manifest"):
        Manifest.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_every_truncation_is_refused(manifest, tmp_path):
    path = manifest.dump(tmp_path)
    content = path.read_bytes()
    for length in range(0, len(content), 37):
        path.write_bytes(content[:length])
        with pytest.raises(ProfilerError, match="damaged"):
            Manifest.load(tmp_path)


def test_a_newer_format_is_refused_by_name(manifest, tmp_path):
    path = manifest.dump(tmp_path)
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes()) | {"format_version": 9}))
    with pytest.raises(ProfilerError, match="format version 9"):
        Manifest.load(tmp_path)
