import json
import os
import resource
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest
from support import BIN, cli, wait_for, wrapped_compiler

import profiler

NAME = "matmul_96x160x200_f32"
TUNE = ["tune", NAME, "--device=cpu"]


def trials(folder):
    with closing(sqlite3.connect(folder / "generated/results.sqlite", timeout=60)) as store:
        assert store.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return store.execute(
            "SELECT id, config FROM measurements WHERE phase = 'search'"
        ).fetchall()


def start(folder, *arguments, **options):
    command = [BIN / "dispatch-profiler", *TUNE, *arguments]
    return subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def test_the_api_tunes_loads_and_remembers(tmp_path):
    results = profiler.tune(NAME, device="cpu", budget=3, generated_dir=tmp_path)
    (result,) = results
    interval = result.speedup_vs_default
    assert interval.low <= interval.ratio <= interval.high
    assert result.beats_stock == (result.config != result.best_stock)
    assert results.to_dataframe().loc[0, "numpy_ms"] == result.numpy_ms > 0
    lhs, rhs = (np.random.default_rng(0).random(s, np.float32) for s in ((96, 200), (200, 160)))
    kernel = result.load()
    np.testing.assert_allclose(kernel(lhs, rhs), lhs @ rhs, rtol=1e-5)
    with pytest.raises(profiler.ProfilerError, match=r"shape \(96, 200\)"):
        kernel(rhs, lhs)

    done = trials(tmp_path)
    (again,) = profiler.tune(NAME, device="cpu", budget=3, generated_dir=tmp_path)
    assert again.from_store == result.is_conclusive
    assert trials(tmp_path)[: len(done)] == done


def test_a_tiny_budget_still_gives_a_verified_winner_and_tells_the_overrun(tmp_path):
    done = cli(tmp_path, *TUNE, "--budget=0.1", "--export=tuned.json", "--output=r.csv")
    assert "overrun" in done.stdout
    (entry,) = json.loads((tmp_path / "tuned.json").read_text())["entries"]
    assert entry["verified"]
    assert {json.loads(c).get("mode") for _, c in trials(tmp_path)} == {
        "default",
        "o3",
        "data_tiling",
        None,
    }
    (stored,) = json.loads(cli(tmp_path, "export").stdout)["entries"]
    assert (stored["config"], stored["mlir"]) == (entry["config"], entry["mlir"])


@pytest.mark.parametrize(
    "sabotage",
    [
        'if grep -qs -- compilation_info "$1"; then exit 1; fi',
        # Fast and wrong: every loop over K takes far too large a step.
        """if grep -qs -- compilation_info "$1"; then
             grep -q scf.for "$1" && ! grep -q -E "_(packed|tiled)_" "$1" || exit 1
             sed 's/\\(scf.for %k[_0-9]* = .* step\\) %c[0-9]* iter/\\1 %c200 iter/' "$1" > "$1.new"
             mv "$1.new" "$1"
           fi""",
    ],
    ids=["uncompilable", "wrong"],
)
def test_stock_wins_when_nothing_else_works(sabotage, tmp_path):
    bin_dir = wrapped_compiler(tmp_path / "bin", sabotage)
    done = cli(tmp_path, *TUNE, "--budget=1", f"--iree-bin-dir={bin_dir}", "--export=t.json")
    assert "nothing beat" in done.stdout
    assert (
        json.loads((tmp_path / "t.json").read_text())["entries"][0]["config"]["recipe"] == "stock"
    )


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_search_leaves_no_child_and_goes_on(how, status, tmp_path):
    def is_under_way():
        with suppress(sqlite3.Error):
            return len(trials(tmp_path)) >= 7
        return False

    def is_alive(process):
        with suppress(psutil.Error):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    search = start(tmp_path, "--budget=600", preexec_fn=lambda: signal.signal(2, signal.SIG_DFL))
    wait_for(is_under_way)
    wait_for(lambda: len(psutil.Process(search.pid).children(recursive=True)) > 2)
    children = psutil.Process(search.pid).children(recursive=True)
    os.kill(search.pid, how)
    assert "Traceback" not in search.communicate()[1]
    assert search.returncode == status
    wait_for(lambda: not any(map(is_alive, children)), 10)
    before = trials(tmp_path)
    cli(tmp_path, *TUNE, "--budget=1")
    assert [config for _, config in trials(tmp_path)[len(before) :] if "stock" in config] == []


@pytest.mark.slow
def test_two_runs_share_a_folder(tmp_path):
    searches = [start(tmp_path, "--budget=2", f"--seed={seed}") for seed in (1, 2)]
    assert ["winner" in search.communicate()[0] for search in searches] == [True, True]
    assert len(trials(tmp_path)) >= 8


def test_a_disk_that_takes_no_more_is_a_clear_error(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    search = start(tmp_path, "--budget=2", preexec_fn=limit_files)
    message = search.communicate()[1]
    assert search.returncode == 2
    assert "free space" in message
    assert "Traceback" not in message
