"""Serving from a GPU, or from the emulator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from model_support import built, node, onnx_model
from runtime_support import FORKING, WEIGHTS, in_new_process, rows

import profiler
from profiler.backends.cuda.backend import has_usable_gpu
from profiler.toolchain.installation import find_compiler

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not has_usable_gpu(), reason="no CUDA GPU"),
    pytest.mark.skipif(not find_compiler().path, reason="no IREE compiler"),
]


@pytest.fixture(scope="module")
def on_gpu(build_product):
    return build_product(device="cuda")


def test_each_thread_gets_its_own_results_and_a_dead_process_is_replaced(on_gpu):
    others = set(psutil.Process().children())
    model, inputs = profiler.load(on_gpu), [rows(1 + n % 5, n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_array_equal(result, x @ WEIGHTS)
    (process,) = set(psutil.Process().children()) - others
    process.kill()
    with pytest.raises(profiler.ProfilerError, match="the GPU's process ended"):
        model(inputs[0])
    np.testing.assert_array_equal(model(inputs[0]), inputs[0] @ WEIGHTS)


def test_a_model_works_in_the_child_of_a_fork(on_gpu):
    in_new_process(FORKING, on_gpu, 1)


def test_a_bad_index_is_refused_and_the_process_lives_on(tmp_path):
    nodes, ids = [node("Gather", "table ids", name="lookup")], np.array([63, -1, 0])
    path = onnx_model(tmp_path / "m.onnx", nodes, {"ids": ids}, {"table": WEIGHTS})
    model = built(path, tmp_path, device="cuda").load()
    processes = psutil.Process().children()
    with pytest.raises(profiler.ProfilerError, match="its node 'lookup'"):
        model([0, 10**7, 0])
    np.testing.assert_array_equal(model(ids), WEIGHTS[ids])
    assert set(psutil.Process().children()) <= set(processes)
