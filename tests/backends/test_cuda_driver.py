"""Finding a GPU, against a stand-in libcuda.so.1 that describes two and runs nothing."""

import os
import shutil
import subprocess

import pytest
from support import cli

from profiler import Manifest

STAND_IN = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return getenv("NO_GPU") ? 100 : 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
  strcpy(name, device ? "Second" : "First");
  return 0;
}
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 75 ? 9 - device : which == 76 ? 6 * device : 1 << 20;
  return 0;
}
"""
SMALL = ["--problem-m=32", "--max-configs=1"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in driver needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("flags", "arch"), [([], "sm_90"), (["--device=cuda:1"], "sm_86"), (["--threads=1"], "host")]
)
def test_the_gpu_is_the_default_and_gives_the_architecture(flags, arch, environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, *flags, environment=environment)
    assert Manifest.load(tmp_path).target.arch == arch


def test_another_gpu_is_refused_by_name(environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, "--cuda-arch=sm_80")
    refusal = cli(tmp_path, "profile", environment=environment, status=2).stderr
    assert "the target is sm_80, and cuda:0 (First) is sm_90" in refusal
    refusal = cli(tmp_path, "profile", "--device=cuda:2", environment=environment, status=2).stderr
    assert "there is no cuda:2" in refusal


def test_the_runtime_finds_a_driver_that_has_only_a_versioned_name(environment, tmp_path):
    cli(tmp_path, "generate", *SMALL, environment=environment)
    message = cli(tmp_path, "profile", environment=environment, status=2).stderr
    # IREE loaded the stand-in, and got as far as missing a function in it.
    assert "cuGetProcAddress" in message


def test_without_a_gpu_the_default_is_the_cpu_and_cuda_is_one_message(environment, tmp_path):
    environment = {**environment, "NO_GPU": "1"}
    cli(tmp_path, "generate", *SMALL, environment=environment)
    assert Manifest.load(tmp_path).target.backend == "cpu"
    done = cli(tmp_path, "tune", "--device=cuda", environment=environment, status=2)
    assert done.stderr.startswith("error: cannot run CUDA kernels")
    assert done.stderr.count("\n") == 1
