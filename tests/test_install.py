import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_the_wheel_works_in_a_clean_environment_from_an_unrelated_folder(tmp_path):
    def run(*command, cwd=tmp_path):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    # The wheel is made from the sdist, which shows that the sdist is whole.
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,), tools = tmp_path.glob("*.whl"), tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", tools.parent)
    run(
        tools / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", f"{wheel}[report]"
    )
    folder = tmp_path / "mes données à l'été"
    folder.mkdir()
    tuned = run(
        tools / "dispatch-profiler",
        "tune",
        "--suite=smoke",
        "--device=cpu",
        "--budget=1",
        cwd=folder,
    )
    assert tuned.count("verified") == 3
    run(tools / "dispatch-profiler", "report", cwd=folder)
    assert "matmul_splitk_32x32x2048" in (folder / "report.html").read_text()
    (package,) = tools.parent.glob("lib/*/site-packages/profiler")
    assert (package / "py.typed").exists()
    assert (package / "workflows/kernelbench/pipelines/default.yaml").exists()
    missing = subprocess.run(
        [tools / "dispatch-profiler", "kernelbench", "convert"], capture_output=True, text=True
    )
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
    assert "[torch]" in missing.stderr
