import json

import pytest
from bench_support import write_benchmark
from support import ROOT, cli

from profiler.core.program import Status
from profiler.measure.measurement import WorkloadResult
from profiler.results.comparison import Results, changes
from profiler.workflows.bench.discovery import find_files, unmatched

TROUBLE = """
import os, time
from iree.compiler import ir

def setup_passes(module):
    return str(module).replace("arith.subf", "arith.addf")

def setup_passes_for_own_passes(module):
    assert isinstance(module, ir.Module)

def doubling(op, expected):
    text = f'''func.func @twice(%x: tensor<4xf32>) -> tensor<4xf32> {{
      %y = arith.{op} %x, %x : tensor<4xf32>
      return %y : tensor<4xf32>
    }}'''
    print("noise on stdout")
    return profiler.BenchmarkRunConfig(text, [np.ones(4)], expected=np.full(4, expected))

def benchmark_raises(): raise KeyError("on purpose")
def benchmark_crashes(): os.abort()
def benchmark_hangs(): time.sleep(600)
def benchmark_wrong(): return doubling("mulf", 2.0)
def benchmark_shared_passes(): return doubling("subf", 2.0)
def benchmark_own_passes(): return doubling("subf", 0.0)
def benchmark_bad_flag():
    return profiler.BenchmarkRunConfig(doubling("addf", 2).module, compile_flags=["--iree-nope"])
def benchmark_sparse():
    encoding = "#sparse_tensor.encoding<{map = (i) -> (i : compressed)}>"
    return profiler.BenchmarkRunConfig(f"func.func @f(%x: tensor<4xf32, {encoding}>) {{ return }}")
"""


def test_failures_are_reported_and_the_others_still_run(tmp_path):
    (tmp_path / "benchmark_trouble.py").write_text("import numpy as np, profiler" + TROUBLE)
    (tmp_path / "benchmark_broken.py").write_text("def (")
    done = cli(tmp_path, "bench", "--device=cpu", "--run-timeout=2", "--json", status=1)
    results = {r["name"].split(":benchmark_")[-1]: r for r in json.loads(done.stdout)["results"]}
    for name, cause in {
        "benchmark_broken": "SyntaxError",
        "raises": "KeyError: 'on purpose'",
        "crashes": "crashed",
        "hangs": "timed out",
        "wrong": "4 of 4 elements are wrong",
        "bad_flag": "--iree-nope",
        "sparse": "sparse_tensor dialect, which IREE does not have",
    }.items():
        assert cause in results.pop(name)["reason"]
    assert [(r["status"], len(r["samples_ms"])) for r in results.values()] == [("verified", 10)] * 2
    assert all(r["compile_seconds"] > 0 for r in results.values())


def test_ids_carry_folders_only_between_namesakes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/benchmark_x.py", "a/deep/benchmark_y.py", "b/benchmark_x.py", "b/other.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    files, patterns = find_files(["*:benchmark_f"])
    assert [file.label for file in files] == ["a/benchmark_x", "benchmark_y", "b/benchmark_x"]
    assert patterns == ["*:benchmark_f"]
    (file,), _ = find_files(["a/benchmark_x.py::benchmark_f"])
    assert (file.label, file.selects("benchmark_f"), file.selects("benchmark_f2")) == (
        "benchmark_x",
        True,
        False,
    )
    assert unmatched([file], ["benchmark_x:benchmark_f"]) == []
    assert unmatched([file], ["benchmark_x:benchmark_g"]) == ["benchmark_f"]


def test_a_file_that_stops_importing_breaks_its_benchmarks():
    good = WorkloadResult("", "f:benchmark_a", Status.VERIFIED, samples=(1.0,))
    bad = WorkloadResult("", "f", Status.RUN_FAILED)
    found = changes(*(Results("", frozenset(), {each.name: each}) for each in (good, bad)))
    assert [change.name for change in found if change.is_regression(0.1)] == [good.name]


@pytest.mark.slow
def test_both_examples_verify(tmp_path):
    done = cli(tmp_path, "bench", ROOT / "examples", "--device=cpu", "--runs=1", "--json")
    assert [result["status"] for result in json.loads(done.stdout)["results"]] == ["verified"] * 2


@pytest.mark.slow
def test_compare_flags_a_slower_config_and_passes_the_same_one(tmp_path):
    for revision, tile in (("1", (6, 16)), ("2", (6, 16)), ("3", (1, 1))):
        write_benchmark(tmp_path, *tile)
        cli(tmp_path, "bench", "--device=cpu", f"--revision={revision}", f"--output={revision}.csv")
    # Other tests share the cores, so the threshold is wide. The slow config is ten times slower.
    assert "0 past the threshold" in cli(tmp_path, "compare", "1", "2", "--threshold=150").stdout
    for pair in (["2", "3"], ["2.csv", "3.csv"]):
        done = cli(tmp_path, "compare", *pair, "--threshold=150", status=1)
        assert "slower, a regression" in done.stdout
        assert "warning" not in done.stderr
    assert "faster" in cli(tmp_path, "compare", "3", "1").stdout
    assert "latest revisions are: 3, 2, 1" in cli(tmp_path, "compare", "1", "9", status=2).stderr
    other = (tmp_path / "2.csv").read_text().replace("cpu host (", "cpu host (Other ")
    (tmp_path / "other.csv").write_text(other)
    assert "the machines differ" in cli(tmp_path, "compare", "2.csv", "other.csv").stderr


@pytest.mark.parametrize(
    ("own", "machine", "verdict"),
    [
        (1.5, 1.5, "same"),
        (1.0, 0.7, "slower"),
        (1.02, 1.0, "same"),
        (0.8, 1.0, "faster"),
        (0, 1, "broken"),
    ],
)
def test_compare_takes_the_drift_of_the_machine_out(own, machine, verdict):
    def results(own, machine):
        samples = tuple(own * (1 + 0.002 * i) for i in range(10)) if own else ()
        test = WorkloadResult("", "t", Status.VERIFIED, samples=samples, drift=(machine,) * 10)
        return Results("", frozenset(), {"t": test})

    (change,) = changes(results(1, 1), results(own, machine))
    assert change.verdict == verdict
    assert change.is_regression(0.1) == (verdict in ("slower", "broken"))


WIDE_TYPES = """
import numpy as np, profiler

def one_op(op, given, result, *arrays, expected=None):
    types = given if given == result else f"{given} to {result}"
    operands = "%x, %x" if given == result else "%x"
    text = f'''func.func @f(%x: {given}) -> {result} {{
      %y = arith.{op} {operands} : {types}
      return %y : {result}
    }}'''
    return profiler.BenchmarkRunConfig(text, arrays or None, expected=expected)

F64, F32, I64 = (f"tensor<64x{element}>" for element in ("f64", "f32", "i64"))
fine, large = 1 + np.arange(64) * 2.0**-30, 2**60 + np.arange(64)
def benchmark_f64(): return one_op("addf", F64, F64, fine, expected=2 * fine)
def benchmark_made_up(): return one_op("addf", F64, F64)
def benchmark_only_in(): return one_op("truncf", F64, F32, fine, expected=np.ones(64, 'f4'))
def benchmark_only_out(): return one_op("extf", F32, F64, np.ones(64), expected=np.ones(64))
def benchmark_scalar(): return one_op("addf", *["tensor<f64>"] * 2, fine[1], expected=2 * fine[1])
def benchmark_i64(): return one_op("addi", I64, I64, large, expected=2 * large)
"""


@pytest.mark.slow
def test_arguments_and_results_keep_their_64_bits(tmp_path):
    (tmp_path / "benchmark_wide.py").write_text(WIDE_TYPES)
    results = json.loads(cli(tmp_path, "bench", "--device=cpu", "--runs=1", "--json").stdout)
    assert [each["reason"] for each in results["results"]] == [""] * 6
