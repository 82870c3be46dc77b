"""show, doctor, clean, and what all commands share."""

import json
import os
import subprocess
import time

import pytest
import typer
from support import BIN, cli

from profiler.cli.groups import as_command
from profiler.cli.main import COMMANDS
from profiler.toolchain.cache import CAP_VARIABLE, Cache

OPERATION = "matmul_48x48x48_f32"


def run_script(folder, name):
    (script,) = folder.glob(f"generated/linalg/*/*/commands/*{name}*.sh")
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(["sh", script], env=environment, capture_output=True, text=True)


def test_show_explains_a_winner_and_reproduces_a_failure_and_clean_keeps_results(tmp_path):
    cli(
        tmp_path,
        "generate",
        OPERATION,
        "--device=cpu",
        "--dispatches=blocked,tiled",
        "--max-configs=4",
    )
    source = next(tmp_path.glob("generated/linalg/*/*/*.mlir"))
    sections = source.read_text().split("// dispatch: ")
    spoilt = [s.replace("constant 0.0", "constant 1.0") if "_tiled_" in s else s for s in sections]
    source.write_text("// dispatch: ".join(spoilt))
    cli(tmp_path, "profile", "--benchmark-repetitions=2", status=1)
    winner = json.loads(cli(tmp_path, "show", OPERATION, "--json").stdout)
    assert winner["result"]["status"] == "verified"
    assert "fma" in winner["inner_loop"] or "fmla" in winner["inner_loop"]
    assert "roundf:" not in winner["assembly"]
    assert run_script(tmp_path, winner["name"].partition("tile_config_")[2]).returncode == 0
    failure = cli(tmp_path, "show", "tiled").stdout
    assert "the register tile has" in failure
    assert "wrong: on small integers" in failure
    assert "does not match the expected" in run_script(tmp_path, "tiled").stdout
    assert "Name one" in cli(tmp_path, "show", "tile_config", status=2).stderr

    exported = cli(tmp_path, "export").stdout
    assert json.loads(cli(tmp_path, "clean", "--json").stdout)["bytes"] > 0
    assert not list(tmp_path.glob("generated/cache/*.vmfb"))
    assert cli(tmp_path, "export").stdout == exported


def test_show_prints_ptx_without_a_gpu(tmp_path):
    cli(tmp_path, "generate", "matmul_512x512x512_f16_f32", "--cuda-arch=sm_80", "--max-configs=1")
    assert (
        "mma.sync.aligned"
        in json.loads(cli(tmp_path, "show", "pipelined", "--json").stdout)["inner_loop"]
    )


def test_doctor_checks_the_cpu_path(tmp_path):
    findings = json.loads(cli(tmp_path, "doctor", "--json").stdout)
    assert findings["ok"]
    assert findings["versions"]["iree-base-runtime"].startswith("3.14")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["doctor", "generate", "export"])
def test_an_unsupported_iree_is_named_first(tmp_path, command):
    other = tmp_path / "iree_base_compiler-3.2.0.dist-info"
    other.mkdir()
    (other / "METADATA").write_text("Name: iree-base-compiler\nVersion: 3.2.0\n")
    done = cli(tmp_path, command, status=2, environment={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert "iree-base-compiler 3.2.0 is installed, and only IREE 3.14" in done.stderr


def test_the_cache_drops_what_was_used_least_lately(tmp_path, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, "0.000001")
    ages = {
        "a" * 32 + ".vmfb": 9000,
        "b" * 32 + ".vmfb": 8000,
        "c" * 32 + ".vmfb": 0,
        "notes": 9999,
    }
    for name, age in ages.items():
        (tmp_path / name).write_bytes(bytes(500))
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    Cache(tmp_path).trim()
    assert sorted(path.name for path in tmp_path.iterdir()) == list(ages)[1:]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_and_json(name):
    app = typer.Typer()
    app.command()(as_command(COMMANDS[name]))
    command = typer.main.get_command(app)
    assert f"Example: dispatch-profiler {name}" in command.help
    assert any("--json" in parameter.opts for parameter in command.params)


def test_a_pipe_gets_no_escapes_and_may_close_early(tmp_path):
    command = [BIN / "dispatch-profiler", "generate", "--device=cpu", "--verbose"]
    assert (
        "\x1b" not in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    )
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as early:
        early.stdout.close()
        assert early.stderr.read() == b""
