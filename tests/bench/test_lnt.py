"""Against a real LNT server, and stand-ins for the ways that a server fails."""

import json
import os
import socket
import subprocess
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from bench_support import write_benchmark
from support import ROOT, cli, free_port, wait_for

from profiler.results.lnt import SubmissionError, submit

LNT = ROOT / ".venv-lnt/bin/lnt"
needs_lnt = pytest.mark.skipif(
    not LNT.exists() and not os.getenv("CI"), reason="`make test-slow` installs LNT"
)


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    instance, port = tmp_path_factory.mktemp("lnt") / "instance", free_port()
    subprocess.run([LNT, "create", instance], check=True, capture_output=True)
    command = [LNT, "runserver", instance, "--hostname=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_open(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def submitted(server, machine):
    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{server}/api/db_default/v4/nts/{path}") as answer:
            return json.load(answer)

    (number,) = (each["id"] for each in get("machines")["machines"] if each["name"] == machine)
    return [get(f"runs/{run['id']}") for run in get(f"machines/{number}")["runs"]]


@pytest.mark.slow
@needs_lnt
def test_samples_are_read_back_and_a_duplicate_is_kept_to_send_again(tmp_path, server):
    write_benchmark(tmp_path)
    url = f"--url={server}/db_default/v4/nts/submitRun"
    flags = ["bench", "--device=cpu", "--machine=box", "--revision=7", url, "--runs=3"]
    (result,) = json.loads(cli(tmp_path, *flags, "--json").stdout)["results"]
    (run,) = submitted(server, "box")
    assert run["run"]["llvm_project_revision"] == "7"
    assert {test["name"] for test in run["tests"]} == {"benchmark_tiles:benchmark_matmul"}
    times = sorted(test["execution_time"] * 1e3 for test in run["tests"])
    assert times == pytest.approx(sorted(result["samples_ms"]))
    assert result["compile_seconds"] in [test.get("compile_time") for test in run["tests"]]
    assert not list(tmp_path.glob("generated/lnt/*"))

    assert "Duplicate" in cli(tmp_path, *flags, status=1).stderr
    (kept,) = tmp_path.glob("generated/lnt/*")
    cli(tmp_path, "submit", kept, url, "--merge=append")
    assert len(submitted(server, "box")) == 2


@pytest.mark.slow
@needs_lnt
def test_profile_submits_too_and_error_pages_are_no_success(tmp_path, server):
    cli(tmp_path, "generate", "matmul_32x32x32_f32", "--device=cpu", "--max-configs=1")
    flags = ["--dispatches=default", "--machine=other", "--revision=8", "--result-stdout"]
    text = cli(tmp_path, "profile", *flags).stdout
    report = json.loads(text)
    assert list(report) == ["format_version", "machine", "run", "tests"]
    url = f"{server}/db_default/v4/nts/submitRun"
    for address, content, cause in (
        (url, "", "status 200 and no LNT result"),
        (f"{server}/nowhere", text, "status 40[45] and no LNT result"),
    ):
        with pytest.raises(SubmissionError, match=cause):
            submit(content, address, "reject", 30)
    submit(text, url, "reject", 30)
    (run,) = submitted(server, "other")
    assert run["tests"][0]["name"] == "matmul_32x32x32_f32t_f32t_f32t_tile_config_default"


def test_a_closed_port_keeps_the_report(tmp_path):
    write_benchmark(tmp_path)
    flags = ["--machine=box", "--revision=1", f"--url=http://127.0.0.1:{free_port()}/", "--runs=1"]
    assert "Connection refused" in cli(tmp_path, "bench", "--device=cpu", *flags, status=1).stderr
    (kept,) = tmp_path.glob("generated/lnt/*")
    assert json.loads(kept.read_text())["format_version"] == "2"


def test_a_slow_server_is_given_up_on():
    done = threading.Event()

    class Slow(BaseHTTPRequestHandler):
        def do_POST(self):
            done.wait(30)

    with HTTPServer(("127.0.0.1", 0), Slow) as slow:
        threading.Thread(target=slow.handle_request, daemon=True).start()
        with pytest.raises(SubmissionError, match="did not answer within"):
            submit("{}", f"http://127.0.0.1:{slow.server_port}/", "reject", 0.3)
        done.set()
