"""Compile here, profile there."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from support import ROOT, cli, needs_vulkan

DEVICES = ["cpu", pytest.param("vulkan", marks=[needs_vulkan, pytest.mark.slow])]
SHAPE = ["--problem-m=40", "--problem-n=64", "--problem-k=96", "--problem-batch=2", "--op-kind=all"]


def without_compiler(folder):
    """An environment in which no process, the worker included, can import the compiler."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text("import sys\nsys.modules['iree.compiler'] = None\n")
    environment = {**os.environ, "PYTHONPATH": str(folder)}
    probe = subprocess.run([sys.executable, "-c", "import iree.compiler"], env=environment)
    assert probe.returncode == 1
    return environment


@pytest.mark.parametrize("device", DEVICES)
def test_a_moved_folder_needs_no_compiler_and_its_results_merge_back(device, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    here.mkdir()
    cli(here, "generate", f"--device={device}", *SHAPE, "--split-k-slices=5", "--max-configs=2")
    assert " 0 failed" in cli(here, "compile").stdout
    shutil.move(here, there)
    here.mkdir()

    bare = without_compiler(tmp_path / "site")
    flags = ["--benchmark-repetitions=2", "--output=r.csv", "--export=tuned.json"]
    cli(there, "profile", *flags, environment=bare)
    assert set(pd.read_csv(there / "r.csv")["Verification"]) == {"SUCCESS"}
    tuned = json.loads((there / "tuned.json").read_text())
    assert (tuned["target"]["backend"], len(tuned["entries"])) == (device, 3)
    assert "repeat-count" not in json.dumps(tuned)
    refusal = cli(there, "profile", "--force-compile", environment=bare, status=2)
    assert "compiler is not installed" in refusal.stderr

    assert ": 0 new" not in cli(here, "merge", there).stdout
    assert ": 0 new" in cli(here, "merge", there / "generated").stdout
    assert json.loads(cli(here, "export").stdout) == tuned

    script = [sys.executable, ROOT / "benchmarks/gpu_matmul.py", there, "--rounds=2"]
    assert "× default" in subprocess.check_output(script, env=bare, text=True)


def test_a_target_that_this_cpu_cannot_run_is_refused_by_name(tmp_path):
    other = "avx2" if os.uname().machine in ("aarch64", "arm64") else "neon"
    cli(tmp_path, "generate", f"--cpu-arch={other}", "--problem-m=8")
    assert f"the target is {other}" in cli(tmp_path, "profile", status=2).stderr
