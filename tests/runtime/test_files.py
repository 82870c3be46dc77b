"""Loading from a folder that is read-only, damaged, or being replaced."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from model_support import built
from runtime_support import WEIGHTS, in_new_process, rows

import profiler
from profiler import ProfilerError
from profiler.models.weights import write_archive
from profiler.runtime.placement import best_build
from profiler.runtime.replacing import replace_files

X = rows(3)
KEPT_OUTSIDE = """
util.global private @weights = #flow.parameter.named<"model"::"weights"> : tensor<64x64xf32>
func.func @main(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %weights = util.global.load @weights : tensor<64x64xf32>
  %sum = arith.addf %x, %weights : tensor<64x64xf32>
  return %sum : tensor<64x64xf32>
}"""


@pytest.fixture(scope="module")
def negated(build_product):
    """It differs from `product` only in its weights."""
    return build_product(-WEIGHTS, threads=64)


def files_of(folder):
    return {path.name: path for path in folder.iterdir() if not path.name.startswith(".")}


def test_a_read_only_folder_loads(product):
    script = """
x = rows(3)
load(folder)  # Another user may not be able to import what this needs.
if not os.getuid():  # Root may write anywhere.
    os.setuid(65534)
assert (load(folder)(x) == x @ WEIGHTS).all()
"""
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(product, name, dirs_exist_ok=True)
        for path in (*Path(name).iterdir(), Path(name)):
            path.chmod(0o555)
        in_new_process(script, name)


def test_everything_is_opened_at_load(copied):
    script = """
import shutil
model = load(folder, threads=2)
shutil.rmtree(folder)
child = os.fork()
assert (model(rows(3)) == rows(3) @ WEIGHTS).all()
assert not child or os.wait()[1] == 0
"""
    in_new_process(script, copied)


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa"])
def test_a_file_that_is_cut_short_damaged_or_missing_is_refused(copied, name):
    path, content = copied / name, (copied / name).read_bytes()
    for damaged, cause in (
        (content[:-1], "it is cut short"),
        (b"", "it is cut short"),
        (content[:-1] + bytes([content[-1] ^ 1]), "it is damaged"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(ProfilerError, match=f"{name}.*{cause}"):
            profiler.load(copied)
    path.unlink()
    with pytest.raises(ProfilerError, match=f"{name} is missing"):
        profiler.load(copied)


@pytest.mark.parametrize("name", ["model.vmfb", "weights.irpa", "model.json"])
def test_a_file_of_another_build_is_refused(copied, negated, name):
    shutil.copy(negated / name, copied)
    with pytest.raises(ProfilerError, match="from another build"):
        profiler.load(copied)


class Killed(BaseException):
    pass


def replace_until_killed(folder, source, steps, monkeypatch):
    """After so many changes to the file system, no other gets through, as after kill -9."""
    counter = itertools.count()

    def stopping(function):
        def change(*arguments, **named):
            if next(counter) >= steps:
                raise Killed
            return function(*arguments, **named)

        return change

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "link", "unlink", "rmdir"):
            patch.setattr(os, name, stopping(getattr(os, name)))
        try:
            replace_files(folder, files_of(source))
        except Killed:
            return True
    return False


def test_a_kill_at_any_step_leaves_one_whole_model(product, negated, tmp_path, monkeypatch):
    builds = [{n: p.read_bytes() for n, p in files_of(each).items()} for each in (product, negated)]
    signs = []
    for steps in itertools.count():
        folder = shutil.copytree(product, tmp_path / str(steps))
        was_killed = replace_until_killed(folder, negated, steps, monkeypatch)
        result = profiler.load(folder, threads=1)(X)
        signs.append(1 if (result == X @ WEIGHTS).all() else -1)
        np.testing.assert_array_equal(result, signs[-1] * X @ WEIGHTS)
        visible = {name: path.read_bytes() for name, path in files_of(folder).items()}
        assert any(visible.items() <= build.items() for build in builds)

        replace_files(folder, files_of(product))
        assert {path.name: path.read_bytes() for path in folder.iterdir()} == builds[0]
        if not was_killed:
            break
    assert signs == sorted(signs, reverse=True)
    assert set(signs) == {1, -1}


def test_replacing_drops_stale_files_and_spares_others_and_loaded_models(copied, counter):
    (copied / "notes.txt").write_text("mine")
    model = profiler.load(copied)
    replace_files(copied, files_of(counter))
    assert set(os.listdir(copied)) == {*files_of(counter), "notes.txt"}
    np.testing.assert_array_equal(model(X), X @ WEIGHTS)


def test_a_load_that_overlaps_a_replacement_gets_the_new_model(copied, negated, monkeypatch):
    pending = [negated]

    def after_replacing(folder):
        if pending:
            replace_files(copied, files_of(pending.pop()))
        return best_build(folder)

    monkeypatch.setattr("profiler.runtime.model.best_build", after_replacing)
    np.testing.assert_array_equal(profiler.load(copied)(X), -X @ WEIGHTS)


def test_a_parameter_file_may_be_shipped_in_the_folder(tmp_path):
    (tmp_path / "model.mlir").write_text(KEPT_OUTSIDE)
    own = tmp_path / "own.irpa"
    write_archive(own, {"weights": WEIGHTS})
    folder = built(tmp_path / "model.mlir", tmp_path, parameters={"model": own}).output_dir
    own.rename(folder / own.name)
    np.testing.assert_array_equal(profiler.load(folder)(WEIGHTS), 2 * WEIGHTS)
