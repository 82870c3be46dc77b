"""generate, compile, profile and export, as a user runs them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from support import BIN, ROOT, cli, wrapped_compiler

OLD_COLUMNS = [
    *("Provider", "op_kind", "Operation", "bytes", "flops", "batch_count", "m", "n", "k", "lhs"),
    *("rhs", "result", "split_k_mode", "split_k_slices", "Tile config", "Core class"),
    *("Instruction class", "Verification", "Runtime(ms)", "GFLOPs"),
]
MATMUL = "matmul_24x40x56_f32t_f32t_f32t"
QUICK = ["--op-kind=matmul", "--benchmark-repetitions=2"]


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("été 1")
    shape = ["--problem-m=24", "--problem-n=40", "--problem-k=56", "--problem-batch=2"]
    steps = {
        "generator.py": [
            *shape,
            "--device=cpu",
            "--op-kind=all",
            "--split-k-slices=3",
            "--max-configs=4",
        ],
        "compile.py": ["-j", "2", "--mlir-dialect=linalg", "--default-config"],
        "profile.py": ["--output=r.csv", "--export=tuned.json", "--tags=who:=1+1,=key:a:b"],
    }
    for script, arguments in steps.items():
        subprocess.run([sys.executable, ROOT / script, *arguments], cwd=folder, check=True)
    return folder


@pytest.fixture
def folder(profiled, tmp_path):
    return shutil.copytree(profiled, tmp_path / "moved")


def test_the_csv_has_the_old_columns_and_inert_tags(profiled):
    table = pd.read_csv(profiled / "r.csv")
    assert list(table.columns[:22]) == ["who", "'=key", *OLD_COLUMNS]
    assert set(table["who"]) == {"'=1+1"}
    assert set(table["op_kind"]) == {"matmul", "batch_matmul", "matmul_splitk"}
    assert set(table["Verification"]) == {"SUCCESS"}
    np.testing.assert_allclose(table["GFLOPs"], table["flops"] / table["Runtime(ms)"] / 1e6, 1e-4)


def test_the_export_is_the_head_of_the_ranking_and_rebuilds_with_plain_tools(profiled, tmp_path):
    tuned = json.loads((profiled / "tuned.json").read_text())
    assert (tuned["format_version"], tuned["target"]["driver"]) == (1, "local-sync")
    fastest = pd.read_csv(profiled / "r.csv").groupby("Operation")["Runtime(ms)"].first()
    times = {entry["operation"]: entry["runtime_ms"] for entry in tuned["entries"]}
    assert times == pytest.approx(fastest.to_dict(), rel=1e-4)
    assert json.loads(cli(profiled, "export").stdout) == tuned
    entry = tuned["entries"][0]
    assert (
        len({entry["config"]["recipe"], *(a["config"]["recipe"] for a in entry["alternatives"])})
        == 4
    )
    module = tmp_path / "winner.vmfb"
    command = [BIN / "iree-compile", "-", *entry["compile_flags"], "-o", module]
    subprocess.run(command, input=entry["mlir"], text=True, check=True)
    command = [BIN / "iree-run-module", f"--module={module}", f"--function={entry['function']}"]
    command += ["--input=24x56xf32=1", "--input=56x40xf32=2", "--expected_output=24x40xf32=112"]
    subprocess.run(command, check=True)


def test_a_moved_folder_is_measured_afresh_and_appended(folder):
    before = (folder / "r.csv").read_text()
    flags = ["--dispatches=blocked", "--cold", "--batch-size=3", "--output=r.csv", "--append"]
    assert "0 compiled" in cli(folder, "profile", *QUICK, *flags).stderr
    assert (folder / "r.csv").read_text().startswith(before)
    added = pd.read_csv(folder / "r.csv")[before.count("\n") - 1 :]
    assert set(added["Recipe"]) == {"stock", "blocked"}
    assert set(zip(added["Samples"], added["Batch size"], strict=True)) == {(2, 3)}


def test_an_unverified_dispatch_is_not_exported_as_verified(folder):
    cli(folder, "profile", *QUICK, "--verification-enabled=false", "--export=u.json")
    assert json.loads((folder / "u.json").read_text())["entries"][0]["verified"] is False


def test_verifying_alone_reports_no_time(folder):
    cli(folder, "profile", *QUICK, "--profiling-enabled=false", "--output=v.csv")
    table = pd.read_csv(folder / "v.csv")
    assert table["Runtime(ms)"].isna().all()
    assert set(table["Verification"]) == {"SUCCESS"}


def test_an_edited_source_is_measured_and_a_wrong_kernel_never_wins(folder):
    source = folder / f"generated/linalg/matmul/{MATMUL}/{MATMUL}.mlir"
    source.write_text(source.read_text().replace("dense<0.0", "dense<1.0"))
    done = cli(folder, "profile", *QUICK, "--export=e.json", "--output=e.csv", status=1)
    assert "elements are wrong" in done.stdout
    assert set(pd.read_csv(folder / "e.csv").query("Verification == 'FAILED'")["Recipe"]) == {
        "blocked"
    }
    assert (
        json.loads((folder / "e.json").read_text())["entries"][0]["config"]["recipe"] != "blocked"
    )


def test_saved_commands_run(folder):
    cli(folder, "profile", *QUICK, "--dispatches=default", "--save-cmds")
    (script,) = folder.rglob("*.sh")
    done = subprocess.run(["sh", script], env={"PATH": f"{BIN}:/usr/bin:/bin"}, capture_output=True)
    assert b"BM_main" in done.stdout


def test_compile_flags(folder, tmp_path):
    only = ["compile", "--op-kind=matmul", "--dispatches=default"]
    assert "0 compiled, 1 cached" in cli(folder, *only).stdout
    done = cli(folder, *only, "--force-compile", "--verbose")
    assert "1 compiled" in done.stdout
    assert "iree-compile" in done.stderr
    cli(folder, *only, "--mlir-print-ir-after-all")
    assert "IR Dump After" in next(folder.rglob("*.ir.log")).read_text()
    broken = wrapped_compiler(tmp_path / "bin", "exit 3")
    assert str(broken) in cli(folder, *only, "--dry-run", f"--iree-bin-dir={broken}").stdout
    assert "status 3" in cli(folder, *only, f"--iree-bin-dir={broken}", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate --problem-m=0", "not a size"),
        ("generate --problem-m=-4", "not a size"),
        ("generate --problem-k=big", "not a size"),
        ("generate --problem-n=512:128:8", "empty"),
        ("generate --problem-m=1:999999999999", "the limit is"),
        ("generate --problem-m=99999 --problem-n=99999", "the limit is"),
        ("generate --op-kind=sorting", "unknown operation kind"),
        ("generate --dtype=f32:f16", "unknown type"),
        ("generate --device=tpu", "unknown device"),
        ("generate --suite=brt", "'bert'"),
        ("generate --threads=0", "--threads"),
        ("generate --problem-k=3 --split-k-slices=4", "cannot be cut"),
        ("generate --dispatches=nothing", "nearest"),
        ("compile --generated-dir=elsewhere", "no Manifest"),
        ("compile --threads=2", "contradicts"),
        ("profile --dispatches=matmul_24x40x57 --output=r.csv", MATMUL),
        ("profile --tags=oops --output=r.csv", "key:value"),
        ("profile --output=tuned.json --append", "cannot append"),
        ("profile --export=generated", "is a folder"),
        ("profile --verification-enabled=maybe", "true, false"),
        ("export --threads=7 -o tuned.json", "no results for that target"),
        ("tune matmul_8x8_f32", "not an operation name"),
        ("tune --budget=-1", "positive"),
        ("tune --strategy=best", "unknown strategy"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(arguments, message, folder):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    before = contents()
    assert message in cli(folder, *arguments.split(), status=2).stderr
    assert contents() == before


def test_the_launcher_does_not_hide_the_standard_profile_module():
    code = "import cProfile, profile; cProfile.run('1'); profile.Profile().run('1')"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_help_imports_nothing_heavy():
    code = "import sys, profiler.cli.main; print({'numpy', 'pandas', 'iree'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
