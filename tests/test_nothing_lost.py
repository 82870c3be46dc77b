"""Outputs, the cache and the store under bad luck, and the machine's limits."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from support import CPU, ROOT, cli, wrapped_compiler

from profiler.backends.cpu.host import timing_cpus
from profiler.core.errors import ProfilerError
from profiler.core.files import temporary_folder
from profiler.core.helper import Helper
from profiler.core.limits import usable_cpu_count, usable_memory
from profiler.operations.base import Operation
from profiler.recipes.config import DEFAULT_CONFIG, Dispatch
from profiler.recipes.programs import program_for
from profiler.toolchain.cache import Build, Cache
from profiler.toolchain.compiler import CompileOptions, Compiler

PROGRAM = program_for(Dispatch(Operation("matmul", 8, 8, 8), DEFAULT_CONFIG), CPU, "main")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/version_1", tmp_path / "copy")


@pytest.mark.parametrize(
    "command",
    [
        "export -o generated/results.sqlite",
        "export -o hard_link",
        "report -o generated/../generated/results.sqlite",
        "profile --export=generated/linalg/serialized_file.pkl",
        "profile --output=soft_link",
        "tune --suite=suite.yaml --export=suite.yaml",
    ],
)
def test_an_output_never_replaces_what_is_read(folder, command):
    store = folder / "generated/results.sqlite"
    (folder / "hard_link").hardlink_to(store)
    (folder / "soft_link").symlink_to(store)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "would be overwritten" in cli(folder, *command.split(), status=2).stderr
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    ("trouble", "is_transient"),
    [
        ("kill -KILL $$", True),
        ("echo 'error: Disk quota exceeded'; exit 1", True),
        ("sleep 60", True),
        ("kill -SEGV $$", False),
        ("echo 'error: no such tile'; exit 1", False),
    ],
)
def test_only_a_program_s_own_failure_is_cached(tmp_path, trouble, is_transient):
    options = CompileOptions(
        bin_dir=wrapped_compiler(tmp_path / "bin", f'[ "$1" = --version ] || {{ {trouble}; }}'),
        timeout=0.6,
    )
    (build,) = Compiler(tmp_path, CPU, options).build([PROGRAM])
    assert (build.failure, build.is_transient) == ("compile_failed", is_transient)
    assert (Compiler(tmp_path, CPU, options).cached(PROGRAM) is None) == is_transient


def test_a_full_temporary_folder_is_an_error_and_no_config_s_failure(tmp_path, monkeypatch):
    options = CompileOptions(bin_dir=wrapped_compiler(tmp_path / "bin", "exit 1"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=4096))
    with pytest.raises(ProfilerError, match="Free some space"):
        Compiler(tmp_path, CPU, options).build([PROGRAM])
    assert Compiler(tmp_path, CPU, options).cached(PROGRAM) is None


def test_a_damaged_module_is_a_miss_and_a_hit_stays_fresh(tmp_path):
    (tmp_path / "module").write_bytes(bytes(100))
    cache = Cache(tmp_path)
    build = Build("main", cache.add_module(tmp_path / "module"))
    cache.put("key", build)
    os.utime(tmp_path / "key.json", (0, 0))
    assert cache.get("key") == build
    assert (tmp_path / "key.json").stat().st_mtime > 0
    cache.path(build).write_bytes(bytes(99) + b"!")
    assert Cache(tmp_path).get("key") is None


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE programs SET mlir = x'00'",
        "DELETE FROM programs",
        "UPDATE measurements SET samples = '[1,'",
        "UPDATE measurements SET status = 'lost'",
        "UPDATE settings SET target = '7'",
    ],
)
def test_a_damaged_row_is_explained(folder, damage):
    with closing(sqlite3.connect(folder / "generated/results.sqlite")) as store, store:
        store.execute(damage)
    assert "is damaged" in cli(folder, "export", status=2).stderr


def test_the_folders_of_killed_runs_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with temporary_folder() as living:
        abandoned = shutil.copytree(living, tmp_path / "dispatch-profiler-killed")
        for each in (living, abandoned):
            os.utime(each / ".owner", (0, 0))
        code = "from profiler.core.files import temporary_folder as t\nwith t(): pass"
        subprocess.run([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(tmp_path)})
        assert list(tmp_path.iterdir()) == [living]


@pytest.mark.parametrize("separator", ";\t")
def test_compare_reads_a_report_that_a_spreadsheet_saved(tmp_path, separator):
    rows = [
        ["Dispatch", "Status", "Hardware", "Times(ms)", "Reference(ms)"],
        ["a", "verified", "x", "1.5 1.5 1.5 1.5", "1 1 1 1"],
    ]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, rows)))
    rows = [list(map(str.upper, rows[0])), [""] * 5, rows[1], ["Total", "", "", "6", ""]]
    (tmp_path / "b.csv").write_text("My results\n" + "\r\n".join(map(separator.join, rows)))
    assert cli(tmp_path, "compare", "a.csv", "b.csv").stdout.startswith("1 same; 0 past")


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/a/b",
            "a/b/memory.max": "max",
            "a/memory.max": "4096",
            "a/cpu.max": "150000 100000",
        },
        {
            "own": "3:cpu,cpuacct:/a\n4:memory:/a/b",
            "memory/a/memory.limit_in_bytes": "4096",
            "cpu/a/cpu.cfs_quota_us": "200000",
            "cpu/a/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_the_limits_of_enclosing_cgroups_hold(tmp_path, monkeypatch, files):
    write_files(tmp_path, files)
    monkeypatch.setattr("profiler.runtime.limits._CGROUPS", tmp_path)
    monkeypatch.setattr("profiler.runtime.limits._MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr("profiler.runtime.limits.usable_cpus", lambda: list(range(64)))
    assert (usable_memory(), usable_cpu_count()) == (4096, 2)


def test_a_hybrid_cpu_is_timed_on_its_performance_cores(tmp_path, monkeypatch):
    write_files(tmp_path, {"atom": "4-7\n"})
    for name, value in (("_CPUS", tmp_path), ("_EFFICIENCY_CORES", tmp_path / "atom")):
        monkeypatch.setattr(f"profiler.backends.cpu.host.{name}", value)
    monkeypatch.setattr("profiler.backends.cpu.host.usable_cpus", lambda: list(range(8)))
    assert timing_cpus(2) == (2, 3)


def test_children_do_not_inherit_dask_s_malloc_setting(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    with Helper() as helper:
        assert helper.call(60, os.getenv, "MALLOC_TRIM_THRESHOLD_") is None
