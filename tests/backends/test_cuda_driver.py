"""IREE's real CUDA runtime and our real PTX, on the emulated driver in tests/emulator."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from support import ROOT, cli

from profiler import Manifest

EMULATOR = ROOT / "tests" / "emulator"
SMALL = ["--problem-m=32", "--problem-n=32", "--problem-k=32", "--max-configs=1"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """A machine whose driver has only its versioned name."""
    if not shutil.which("cc"):
        pytest.skip("the emulated driver needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    translate = shlex.join([sys.executable, "-IS", str(EMULATOR / "ptx_to_c.py")])
    command = ["cc", "-O2", "-shared", "-fPIC", f"-DTRANSLATE={json.dumps(translate)}"]
    command += [EMULATOR / "driver.c", "-lm", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder)}


@pytest.mark.slow
def test_the_gpu_tests_pass(environment):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.slow
def test_the_bundle_runs_with_no_compiler_and_no_package(environment, tmp_path):
    suite = "operations:\n  - matmul_64x64x64_f16_f32\n  - matmul_1x64x256_bf16\n"
    (tmp_path / "small.yaml").write_text(suite)
    version = f"--python-version={sys.version_info.major}.{sys.version_info.minor}"
    command = [sys.executable, ROOT / "benchmarks/gpu_bundle.py", "bundle", version]
    subprocess.run([*command, "--suite=small.yaml", "--max-configs=2"], cwd=tmp_path, check=True)
    assert sum(file.stat().st_size for file in tmp_path.glob("bundle/**/*")) < 50e6
    bare = {**environment, "PYTHON": f"{sys.executable} -S", "PYTHONPATH": "", "OUT": str(tmp_path)}
    subprocess.run(["sh", "bundle/run.sh", "--rounds=3"], cwd=tmp_path, env=bare, check=True)
    rows = [line.split(" | ") for line in (tmp_path / "gpu.md").read_text().splitlines()]
    verified = [row[1].split(" of ") for row in rows if row[0].startswith("| matmul")]
    assert len(verified) == 2
    assert all(passed == tried != "0" for passed, tried in verified)


def test_a_kernel_that_iree_miscompiles_is_caught(environment, tmp_path):
    shape = ["--problem-m=64", "--problem-n=64", "--problem-k=32", "--dtype=f16:f32"]
    cli(tmp_path, "generate", *shape, "--dispatches=vector_distribute", environment=environment)
    (source,) = tmp_path.rglob("*.mlir")
    source.write_text(source.read_text().replace("[128, 1, 1]", "[64, 1, 1]"))
    flags = ["--profiling-enabled=false", "--output=r.csv"]
    cli(tmp_path, "profile", *flags, environment=environment, status=1)
    assert "wrong" in set(pd.read_csv(tmp_path / "r.csv")["Status"])


@pytest.mark.parametrize(
    ("flags", "arch"), [([], "sm_90"), (["--device=cuda:1"], "sm_86"), (["--threads=1"], "host")]
)
def test_the_gpu_is_the_default_and_gives_the_architecture(flags, arch, environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, *flags, environment=environment)
    assert Manifest.load(tmp_path).target.arch == arch


def test_another_gpu_is_refused_by_name(environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, "--cuda-arch=sm_80")
    refusal = cli(tmp_path, "profile", environment=environment, status=2).stderr
    assert "the target is sm_80, and cuda:0 (Emulator 0) is sm_90" in refusal
    refusal = cli(tmp_path, "profile", "--device=cuda:2", environment=environment, status=2).stderr
    assert "there is no cuda:2" in refusal


def test_tensor_maps_need_a_recent_driver(environment, tmp_path):
    old = {**environment, "DRIVER_VERSION": "12040"}
    cli(tmp_path, "generate", *SMALL, environment=old)
    assert Manifest.load(tmp_path).target.features == ("sm_90a",)
    cli(tmp_path, "generate", *SMALL, environment=environment)
    refusal = cli(tmp_path, "profile", environment=old, status=2).stderr
    assert "needs a driver of CUDA 12.5, and this one has 12.4" in refusal


def test_the_second_gpu_is_timed_cold(environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, "--device=cuda:1", environment=environment)
    cli(
        tmp_path, "profile", "--device=cuda:1", "--cold", "--export=t.json", environment=environment
    )
    assert json.loads((tmp_path / "t.json").read_text())["target"]["model"] == "Emulator 1"


def test_without_a_gpu_the_default_is_the_cpu_and_cuda_is_one_message(environment, tmp_path):
    environment = {**environment, "NO_GPU": "1"}
    cli(tmp_path, "generate", *SMALL, environment=environment)
    assert Manifest.load(tmp_path).target.backend == "cpu"
    done = cli(tmp_path, "tune", "--device=cuda", environment=environment, status=2)
    assert done.stderr.startswith("error: cannot run CUDA kernels")
    assert done.stderr.count("\n") == 1
