"""On a real Dask cluster of two workers, each in a folder of its own."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest
from model_support import two_products
from support import BIN, cli, free_port, wait_for

from profiler.executors.cluster.connection import Connection
from profiler.executors.cluster.tasks import SessionLostError

OPERATION = "matmul_96x96x96_f32"


class Cluster:
    def __init__(self, folder):
        self.address, self.folder, self.processes = f"tcp://127.0.0.1:{free_port()}", folder, {}
        self.start_scheduler()

    def _start(self, name, *arguments, ready, environment=None):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        settings = {"TMPDIR": str(home), "DISPATCH_PROFILER_LOCK_DIR": str(self.folder / "lock")}
        local = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with (home / "log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [BIN / "dask", *arguments, *local],
                cwd=home,
                env={**os.environ, **settings, **(environment or {})},
                stdout=log,
                stderr=log,
            )
        wait_for(lambda: ready in (home / "log").read_text())

    def start_scheduler(self):
        self._start("scheduler", "scheduler", f"--host={self.address}", ready="Scheduler at")

    def start_worker(self, name, environment=None):
        flags = ["--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--resources=device=1"]
        self._start(
            name, "worker", self.address, *flags, ready="Registered to", environment=environment
        )

    def measuring(self):
        """The worker that holds the modules of a session."""
        return next(
            (
                n
                for n in self.processes
                if any((self.folder / n).glob("dispatch-profiler-*/" + "?" * 32 + ".vmfb"))
            ),
            None,
        )

    def kill(self, *names):
        for name in names:
            self.processes[name].kill()
            self.processes.pop(name).wait()


@pytest.fixture
def cluster(tmp_path):
    made = Cluster(tmp_path)
    try:
        made.start_worker("first")
        made.start_worker("second")
        made.client = tmp_path / "client"
        made.client.mkdir()
        yield made
    finally:
        made.kill(*made.processes)


def trials(folder):
    with (
        suppress(sqlite3.Error),
        closing(
            sqlite3.connect(f"file:{folder}/generated/results.sqlite?mode=ro", uri=True)
        ) as store,
    ):
        return [row[0] for row in store.execute("SELECT id FROM measurements")]
    return []


def start_tuning(cluster, budget):
    command = [BIN / "dispatch-profiler", "tune", OPERATION, "--device=cpu", f"--budget={budget}"]
    process = subprocess.Popen(
        [*command, f"--scheduler={cluster.address}"],
        cwd=cluster.client,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    wait_for(lambda: trials(cluster.client) or process.poll() is not None)
    return process


@pytest.mark.slow
def test_every_command_runs_there_and_a_foreign_worker_is_left_out(cluster):
    other = cluster.folder / "site" / "dispatch_profiler-9.9.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: dispatch-profiler\nVersion: 9.9\n")
    cluster.start_worker("foreign", {"PYTHONPATH": str(other.parent)})
    folder, there = cluster.client, f"--scheduler={cluster.address}"
    cli(folder, "generate", OPERATION, "--device=cpu", "--max-configs=2")
    source = next(folder.glob("generated/linalg/*/*/*.mlir"))
    crash = "      %bad = arith.constant 4000000000000 : index\n"
    crash += "      %z = arith.constant 0.0 : f32\n"
    crash += "      memref.store %z, %result[%bad] : memref<9216xf32>\n      return\n"
    source.write_text(source.read_text().replace("      return\n", crash, 1))
    compiled = cli(folder, "compile", there)
    assert "5 compiled" in compiled.stdout
    assert "left out: it has dispatch-profiler 9.9" in compiled.stderr
    results = json.loads(cli(folder, "profile", there, "--json", status=1).stdout)["results"]
    assert [result["status"] for result in results] == ["verified"] * 4 + ["run_failed"]
    (folder / "model.mlir").write_text(two_products())
    assert "outputs match" in cli(folder, "tune-model", "model.mlir", "--budget=1", there).stdout
    assert all(process.poll() is None for process in cluster.processes.values())
    assert list(cluster.folder.glob("*/generated")) == [folder / "generated"]


@pytest.mark.slow
def test_a_killed_worker_costs_only_its_work_in_flight(cluster):
    process = start_tuning(cluster, 12)
    before = trials(cluster.client)
    cluster.kill(cluster.measuring())
    stdout, stderr = process.communicate(timeout=200)
    assert process.returncode == 0, stderr
    assert "A worker was lost" in stderr
    assert "Traceback" not in stderr
    assert "verified" in stdout
    assert set(before) < set(trials(cluster.client))


@pytest.mark.slow
def test_a_worker_that_dies_with_a_finished_result_is_not_waited_for(cluster):
    dies_when_sent = "type('Result', (), {'__reduce__': lambda _: __import__('os')._exit(1)})()"
    with closing(Connection(cluster.address)) as connection:
        doomed, other = connection.workers()
        start = time.monotonic()
        with pytest.raises(SessionLostError):
            connection.call([doomed], eval, dies_when_sent, on_device=True)
        assert time.monotonic() - start < 50
        assert connection.call([other], abs, -1, on_device=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_scheduler_is_told_and_a_rerun_resumes(cluster, how):
    process = start_tuning(cluster, 600)
    cluster.processes["scheduler"].send_signal(how)
    stderr = process.communicate(timeout=120)[1]  # It may be in a survey, which has a minute.
    assert (process.returncode, "Traceback" in stderr) == (2, False), stderr
    assert "is lost" in stderr
    before = trials(cluster.client)
    cluster.kill(*cluster.processes)
    again = [
        "tune",
        OPERATION,
        "--device=cpu",
        "--budget=1",
        f"--scheduler={cluster.address}",
        "--json",
    ]
    if how == signal.SIGKILL:
        assert "cannot reach the scheduler" in cli(cluster.client, *again, status=2).stderr
        cluster.start_scheduler()
        cluster.start_worker("third")
        (result,) = json.loads(cli(cluster.client, *again).stdout)["results"]
        assert result["search"]["trials"] >= len(before)


def test_dask_is_not_imported_without_a_scheduler(tmp_path):
    code = (
        "import sys, profiler; profiler.tune('matmul_8x8x8_f32', device='cpu', budget=0.1); "
        "assert not {'dask', 'distributed'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
