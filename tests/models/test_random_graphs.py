"""Seeded graphs of the ops that we replace and of the views between them, against their source."""

import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("first", "count", "flags"),
    [
        (0, 2, []),
        pytest.param(2, 16, [], marks=pytest.mark.slow),
        pytest.param(18, 16, ["--guard-pages"], marks=pytest.mark.slow),
    ],
)
def test_random_graphs_give_their_source_s_values(first, count, flags):
    command = [sys.executable, "-m", "benchmarks.random_graphs", "--jobs=1", *flags]
    command += [f"--first={first}", f"--count={count}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == f"{count} right\n", done.stderr
