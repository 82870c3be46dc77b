"""A build loads exactly where the CPU has what LLVM enabled for it."""

import json
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from runtime_support import WEIGHTS, in_new_process, rows

import profiler
from profiler.runtime.cpu_features import InstructionSet, needed_by, this_cpu

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86-64")


@pytest.fixture(scope="module")
def arrowlake(build_product):
    return build_product(cpu_arch="arrowlake")


def test_cpuid_agrees_with_llvm_about_this_cpu(product):
    assert needed_by((product / "model.vmfb").read_bytes()) == this_cpu()


def test_a_host_build_loads_where_only_the_name_of_the_cpu_differs(copied):
    description = json.loads((copied / "model.json").read_text())
    description["target"]["model"] = "Another brand 9/99"
    (copied / "model.json").write_text(json.dumps(description))
    np.testing.assert_array_equal(profiler.load(copied)(rows(2)), rows(2) @ WEIGHTS)


def test_features_that_linux_does_not_list_are_checked(arrowlake, monkeypatch):
    needed = needed_by((arrowlake / "model.vmfb").read_bytes()).features
    zen5 = InstructionSet("x86_64", needed - {"avxifma", "avxneconvert", "avxvnniint8"})
    monkeypatch.setattr("profiler.runtime.placement.this_cpu", lambda: zen5)
    with pytest.raises(profiler.ProfilerError, match="lacks avxifma, avxneconvert, avxvnniint8 f"):
        profiler.load(arrowlake)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="it needs qemu-user")
def test_an_older_cpu_refuses_a_newer_build_and_runs_its_own(arrowlake):
    script = """
print(load(sys.argv[2])(np.ones((1, 64)), [1, 2])[1])
try:
    load(folder)
except ProfilerError as error:
    print(error)
"""
    oldest = Path(__file__).parents[1] / "formats/version_1/tuned_model"
    # That variable would make NumPy use the host's instructions.
    launcher = ["qemu-x86_64", "-cpu", "Nehalem", "-U", "OPENBLAS_CORETYPE"]
    printed = in_new_process(script, arrowlake, oldest, launcher=launcher)
    assert printed.startswith("[1 2]")
    assert "this CPU lacks adx, avx, avx2, avxifma" in printed
