"""examples/embedding_service.py, from the small wheel, as an ordinary user, with forked workers.

SERVICE_REQUESTS=100000 makes a soak test of it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil
import pytest
from model_support import built, node, onnx_model, reals
from support import ROOT

REQUESTS, CLIENTS, ROUNDS = int(os.getenv("SERVICE_REQUESTS", 2000)), 4, 10
VOCABULARY, LARGEST_BATCH, LONGEST = 1000, 8, 128
WORDS, TYPES, DENSE = reals(VOCABULARY, 64), reals(2, 64), reals(64, 16)
NOBODY = 65534
# Root's own interpreter may be in a folder that no other user can enter.
PYTHON = "/usr/bin/python3" if os.getuid() == 0 else sys.executable
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path(PYTHON).exists(), reason=f"it needs {PYTHON}"),
]


@pytest.fixture
def place():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def packages(place):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", place, ROOT / "runtime-wheel"], check=True)
    (wheel,) = place.glob("dispatch_profiler_runtime-*.whl")
    options = ["--no-compile", "-c", ROOT / "constraints.txt", "--target", place / "packages"]
    subprocess.run([*pip, "--python", PYTHON, "install", *options, wheel], check=True)
    return place / "packages"


@pytest.fixture
def server(place, packages, tmp_path):
    nodes = [
        node("Gather", "words input_ids", "word", name="words"),
        node("Gather", "types token_type_ids", "type"),
        node("Add", "word type", "embedded"),
        node("MatMul", "embedded dense", "hidden"),
        node("Tanh", "hidden", "last_hidden_state"),
    ]
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = dict.fromkeys(names, (np.int64, ["batch", "length"]))
    weights = {"words": WORDS, "types": TYPES, "dense": DENSE}
    source = onnx_model(tmp_path / "m.onnx", nodes, inputs, weights, ["last_hidden_state"])
    dims = {"batch": (1, LARGEST_BATCH), "length": (1, LONGEST)}
    shutil.copytree(built(source, tmp_path, dims=dims, threads=2).output_dir, place / "model")
    script = shutil.copy(ROOT / "examples/embedding_service.py", place)
    with subprocess.Popen(
        [PYTHON, "-S", script, "model", "--port=0", "--workers=2", "--threads=2"],
        cwd=place,
        env={"PYTHONPATH": str(packages)},
        user=NOBODY if os.getuid() == 0 else None,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield psutil.Process(process.pid), int(process.stdout.readline().split()[-1])
        finally:
            process.terminate()


def malformed(rows, random):
    """Return a bad request and a part of the error that it must get."""
    choices = [
        ([*rows[1:], [VOCABULARY]], "its node 'words'"),
        ([*rows[1:], [1, 10**7]], "its node 'words'"),
        ([*rows[1:], [2**63 - 1]], "its node 'words'"),
        ([*rows[1:], [2**63]], "input_ids"),
        ([*rows[1:], [10**30]], "input_ids"),
        ([[1] * (LONGEST + 1)], "1..128"),
        ([[1]] * (LARGEST_BATCH + 1), "1..8"),
        *((bad, "lists of token ids") for bad in ([], [[]], [[0.5]], [[-1]], [[[1]]], "text")),
    ]
    if (choice := random.integers(len(choices) + 1)) == len(choices):
        return json.dumps({"input_ids": rows})[:-2], "Expecting"
    return json.dumps({"input_ids": choices[choice][0]}), choices[choice][1]


def send_requests(port, seed, count):
    random, states = np.random.default_rng(seed), np.tanh((WORDS + TYPES[0]) @ DENSE)
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        for number in range(count):
            longest = random.integers(1, LONGEST + 1)
            lengths = random.integers(1, longest + 1, random.integers(1, LARGEST_BATCH + 1))
            rows = [random.integers(0, VOCABULARY, length).tolist() for length in lengths]
            body, error = json.dumps({"input_ids": rows}), None
            if number % 10 == 9:
                body, error = malformed(rows, random)
            connection.request("POST", "/", body.encode())
            response = connection.getresponse()
            answer = json.load(response)
            assert response.status == (400 if error else 200), answer
            if error:
                assert error in answer["error"]
                continue
            totals = np.array([states[row].sum(0) for row in rows])
            expected = totals / np.linalg.norm(totals, axis=1, keepdims=True)
            np.testing.assert_allclose(answer["embeddings"], expected, atol=1e-4)


def test_it_answers_rightly_refuses_the_rest_and_keeps_its_memory_flat(server, packages):
    parent, port = server
    installed = {path.name.partition("-")[0] for path in packages.glob("*.dist-info")}
    assert installed == {"dispatch_profiler_runtime", "iree_base_runtime", "ml_dtypes", "numpy"}
    workers, megabytes = parent.children(), []
    assert len(workers) == 2
    assert all(worker.uids().real != 0 for worker in workers)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, ROUNDS * CLIENTS, CLIENTS):
            seeds, count = range(first, first + CLIENTS), REQUESTS // ROUNDS // CLIENTS
            list(pool.map(send_requests, [port] * CLIENTS, seeds, [count] * CLIENTS))
            megabytes.append([worker.memory_info().rss >> 20 for worker in workers])
    print("Each worker's MiB after each round:", megabytes)
    assert parent.children() == workers
    assert np.max(megabytes) < max(megabytes[0]) + 25
