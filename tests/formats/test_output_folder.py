"""An output folder as the first release with model.json wrote it. It is never regenerated.

It was built for x86-64-v2 with `--dim rows=1..4 --external-weights`. It multiplies `x` by WEIGHTS,
and casts `level` to uint8. The MLIR and its flags are left out, since loading does not read them.
"""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest

import profiler
from profiler.runtime.folder import read_folder

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it holds x86-64 code")
WEIGHTS = np.arange(64 * 24).reshape(64, 24) % 7 - 3
X = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "version_1/tuned_model", tmp_path / "out")


def test_it_opens_and_runs(folder):
    model = profiler.load(folder)
    assert model.functions == {"main": ["x", "level"]}
    assert [(each.name, each.dtype) for each in model.outputs][1] == ("output1", np.uint8)
    product, narrowed = model(X, level=[7, 200])
    np.testing.assert_array_equal(product, X @ WEIGHTS)
    np.testing.assert_array_equal(narrowed, np.array([7, 200], np.uint8), strict=True)
    with pytest.raises(profiler.ProfilerError, match=r"x is float32 of shape \(1\.\.4, 64\)"):
        model(np.zeros((5, 64)), [0, 0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "has format version 2"),
        ({"target": {}}, "target.backend: field required"),
        ({"functions": {"main": [7]}}, r"functions.main\[0\]: expected an object"),
        ({"ranges": {"rows": [1]}}, "ranges.rows: expected a list of 2"),
        ({"ranges": {}}, "the dimension 'rows' of x has no range"),
        ({"parameters": [["prepared", "other.irpa"]]}, "other.irpa is missing"),
    ],
)
def test_a_damaged_description_is_refused_by_its_cause(folder, change, cause):
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(profiler.ProfilerError, match=cause):
        profiler.load(folder)


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa"])
def test_a_file_that_is_cut_short_is_refused_though_no_size_was_recorded(folder, name):
    content = (folder / name).read_bytes()
    for size in (0, 3, 100, len(content) // 2, len(content) * 3 // 4):
        (folder / name).write_bytes(content[:size])
        with pytest.raises(profiler.ProfilerError, match=name):
            profiler.load(folder)


def test_its_mlir_says_whether_it_has_state(folder):
    assert read_folder(folder).description.has_state is None
    for kind, has_state in (("private", False), ("private mutable", True)):
        (folder / "tuned_model.mlir").write_text(f"util.global {kind} @total : tensor<4xi32>")
        assert read_folder(folder).description.has_state is has_state
