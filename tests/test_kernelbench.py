"""On small kernels of our own, in KernelBench's form."""

import json

import pandas as pd
import pytest
import torch
from model_support import best_config
from support import CPU, cli

import profiler
from profiler import ProfilerError
from profiler.core.files import Workspace
from profiler.executors.local import Executor, RunOptions
from profiler.recipes.config import Dispatch
from profiler.toolchain.compiler import CompileOptions
from profiler.workflows.kernelbench.discovery import Checkout
from profiler.workflows.kernelbench.expressions import parse_arguments, parse_number
from profiler.workflows.kernelbench.kernel_list import CI_LIST, read_list
from profiler.workflows.kernelbench.pipeline import Pipelines, read_pipeline
from profiler.workflows.profile import ProfileOptions, Profiler

KERNEL = """
import os
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.GroupNorm(4, width)

    def forward(self, x):
        {body}

batch_size, width = {size}, {size}

def get_inputs():
    return [torch.rand(batch_size, width)]

def get_init_inputs():
    return [width]
"""
BODIES = {
    "level1/2_Huge": ("return self.norm(self.linear(x)).relu()", 65536),
    "level1/10_Wrong": ("return x + (1 if torch.compiler.is_compiling() else 0)", 8),
    "level1/11_Dies": ("os._exit(9)", 8),
    "level2/1_Small": ("return self.linear(x).tanh()", 32),
}


@pytest.fixture
def folder(tmp_path):
    for name, (body, size) in BODIES.items():
        path = tmp_path / "KernelBench" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(KERNEL.format(body=body, size=size))
    return tmp_path


@pytest.mark.slow
def test_convert_goes_on_past_a_crash_and_caches_by_content(folder):
    report = cli(folder, "kernelbench", "convert", "--output-dir=out", "-j1", status=1).stdout
    assert "FAILED level1/11_Dies: the kernel exited with status 9" in report
    assert "3 of 4 kernels converted" in report
    huge = (folder / "out/level1/2_Huge.mlir").read_text()
    assert "linalg.matmul" in huge
    assert "tensor<65536x65536xf32>" in huge
    assert len(huge) < 100_000
    (folder / "skip.txt").write_text("# It crashes.\nlevel1/11_\n")
    again = cli(folder, "kernelbench", "convert", "--ignore-file=skip.txt", "--ignore=1,10").stdout
    assert "2 cached, 0 failed, 2 ignored" in again


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--no-torch-compile", "--torch-compile"])
def test_run_tells_right_from_wrong_and_survives_a_crash(folder, mode):
    flags = [mode, "--keep-going", "--benchmark", "--nruns=2", "--max-gflop=0.01", "--output=r.csv"]
    report = cli(folder, "kernelbench", "run", "--device=cpu", "-j1", *flags, status=1).stdout
    assert "ok     level1/2_Huge [128x128, scaled down]" in report
    assert "× eager" in report
    table = pd.read_csv(folder / "r.csv")
    assert list(table["Status"]) == ["verified", "wrong", "compile_failed", "verified"]
    assert table["GFLOPs"][0] > 0


@pytest.mark.slow
def test_a_list_gives_sizes_and_a_run_stops_at_its_first_failure(folder):
    (folder / "list.yaml").write_text(
        "- kernel: level2/1_Renamed.py\n  input_shapes: [3x16]\n  initializations: [id]\n"
        "  init_args: (4 * 4,)\n  output_shape: 3x16\n  gflops: (2 * 3 * 16 * 16) / 1e9\n"
        "  pipeline: matmul\n  warning: careful\n"
        "- {kernel: level1/10_Wrong.py}\n- {kernel: level1/2_Huge.py}\n"
    )
    flags = [
        "--kernel-list=list.yaml",
        "--dtype=bf16",
        "--iree-opt-level=O1",
        "--verbose",
        "--json",
    ]
    done = cli(folder, "kernelbench", "run", "--device=cpu", "-j1", *flags, status=1)
    first, second = json.loads(done.stdout)["results"]
    assert (first["inputs"], first["pipeline"], first["warning"]) == (
        "3x16",
        "cpu/matmul-bf16",
        "careful",
    )
    assert (first["status"], second["status"]) == ("verified", "wrong")
    assert "--iree-opt-level=O1" in done.stderr


@pytest.mark.slow
def test_one_file_is_tuned_at_given_sizes(folder):
    sizes = ["--input-shapes=48x64xf32xrnd", "--init-args=64", "--output-shape=48x64xf32x0"]
    file = folder / "KernelBench/level2/1_Small.py"
    report = cli(folder, "kernelbench", "run", file, "--device=cpu", *sizes, "--tune", "--budget=1")
    assert "1 of 1 kernel match" in report.stdout
    (entry,) = json.loads(cli(folder, "export").stdout)["entries"]
    assert entry["operation"] == "matmul_48x64x64_f32t_f32n_f32t_const_bias_tanh"


@pytest.mark.slow
def test_the_torch_backend_applies_stored_winners_and_follows_its_weights(tmp_path):
    operation = profiler.Operation.parse("matmul_64x96x128_f32t_f32n_f32t")
    executor = Executor(Workspace.under(tmp_path), CPU, CompileOptions(), None)
    with executor.session(RunOptions("test")) as session:
        # With no rival, it is the winner whatever its time.
        alone = [Dispatch(operation, best_config(operation.name, "blocked"))]
        Profiler(executor.workspace, session, ProfileOptions(repetitions=1)).profile(alone)
    model, x = torch.nn.Linear(128, 96), torch.randn(64, 128)
    options = {"generated_dir": str(tmp_path), "device": "cpu"}
    compiled = torch.compile(model, backend="dispatch_profiler", options=options)
    torch.testing.assert_close(compiled(x), model(x), atol=1e-5, rtol=1e-5)
    with torch.no_grad():
        model.weight.mul_(2)
    torch.testing.assert_close(compiled(x), model(x), atol=1e-5, rtol=1e-5)
    with pytest.raises(RuntimeError, match="for inference"):
        compiled(x).sum().backward()
    modules = (tmp_path / "generated/cache").glob("*.vmfb")
    assert any(b"_const_bias_" in module.read_bytes() for module in modules)


def test_kernels_are_found_by_number(folder):
    checkout = Checkout(folder)
    assert [k.name for k in checkout.select([], [1])] == list(BODIES)[:3]
    assert [k.name for k in checkout.select(["1,2", "level1/10"], [])] == list(BODIES)[:2]
    path = str(folder / "KernelBench/level1/10_Wrong.py")
    assert [k.name for k in checkout.kernels if k.matches(path)] == ["level1/10_Wrong"]
    assert len(read_list(CI_LIST)) == 6
    with pytest.raises(ProfilerError, match="matches '1,1'"):
        checkout.select(["1,1"], [])


def test_pipelines_are_found_by_feature_then_target_then_class_and_type(tmp_path):
    names = ["avx2/conv", "x86_64/conv-f16", "x86_64/matmul-f16", "x86_64/matmul", "default"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text("flags: [--iree-a]\npasses: [cse, canonicalize]")
    pipelines = Pipelines(["avx2", "x86_64"], tmp_path)
    asked = [("conv", "f16"), ("matmul", "f16"), ("matmul", "f32"), ("../x", "f32")]
    found = [pipelines.find(*each) for each in asked]
    assert found == [tmp_path / f"{name}.yaml" for name in (names[0], *names[2:])]
    passes = "--iree-preprocessing-pass-pipeline=builtin.module(cse,canonicalize)"
    assert read_pipeline(found[0]) == ["--iree-a", passes]


def test_expressions_are_parsed_and_never_run():
    assert parse_number("(2 * 64 + 2**7) / 1e3") == 0.256
    assert parse_arguments("(128,[64, 2*16],True)") == (128, [64, 32], True)
    for text in ("__import__('os').getpid()", "9**9**9", "[0] * 10**9", "1 / 0", "().__class__"):
        with pytest.raises(ProfilerError, match="not plain arithmetic"):
            parse_arguments(text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--ci", "--smoke-test"], "cannot be combined"),
        (["--benchmrk"], "no such option"),
        (["2,1", "--input-shapes=4xxf32"], "is not a shape"),
        (["--kernelbench-dir=nowhere"], "holds no level1"),
    ],
)
def test_bad_flags_are_explained(folder, flags, cause):
    assert cause in cli(folder, "kernelbench", "run", *flags, status=2).stderr


def test_the_ops_that_are_rewritten_for_iree_keep_their_values(tmp_path):
    class Awkward(torch.nn.Module):
        def forward(self, image, filters, long):
            strided = torch.conv2d(image, filters, stride=2, padding=1)
            rolled = image.roll((1, -3), (1, 2)).roll(5)
            norms = torch.layer_norm(long, long.shape[1:]), torch.group_norm(long, 2)
            sums = long.sum(), long.flatten().mean()
            pools = torch.max_pool2d(-image, 3, 2, 1), torch.nn.functional.avg_pool2d(filters, 2)
            return strided.squeeze((2, 3)), rolled, *sums, *norms, *pools

    inputs = torch.rand(2, 4, 2, 2), torch.rand(8, 4, 3, 3), torch.rand(2, 512, 2048)
    options = {"generated_dir": str(tmp_path), "device": "cpu"}
    compiled = torch.compile(Awkward(), backend="dispatch_profiler", options=options)
    torch.testing.assert_close(compiled(*inputs), Awkward()(*inputs), atol=2e-5, rtol=2e-5)
