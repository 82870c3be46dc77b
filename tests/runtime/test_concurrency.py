"""Threads, forks and memory, as a server meets them."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import iree.runtime as rt
import numpy as np
import pytest
from runtime_support import FORKING, WEIGHTS, in_new_process, rows

import profiler
from profiler.core.limits import usable_cpu_count
from profiler.runtime.device import Context


@pytest.mark.parametrize("threads", [1, 2])
def test_each_thread_gets_its_own_results(product, threads):
    model, inputs = profiler.load(product, threads=threads), [rows(n, n) for n in range(1, 300)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_array_equal(result, x @ WEIGHTS)


def test_calls_overlap_and_never_share_a_context(product, monkeypatch):
    model, both_inside, contexts = profiler.load(product), threading.Barrier(2, timeout=60), set()
    function = Context.function

    def after_the_other(context, name):
        contexts.add(id(context))
        both_inside.wait()
        return function(context, name)

    monkeypatch.setattr(Context, "function", after_the_other)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(model, [rows(1), rows(2)]))
    assert len(contexts) == 2


def test_calls_of_a_model_with_state_take_turns(counter):
    model = profiler.load(counter)
    with ThreadPoolExecutor(8) as pool:
        totals = [each[0] for each in pool.map(model, [np.ones(16)] * 500)]
    assert sorted(totals) == list(range(1, 501))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_model_works_in_the_child_of_a_fork_which_then_exits(product, threads):
    in_new_process(FORKING, product, threads)


def test_state_is_kept_across_a_fork_or_else_said_to_be_lost(counter):
    script = """
models = [load(folder, threads=threads) for threads in (1, 2)]
[model(np.ones(16)) for model in models]
if not os.fork():
    print(models[0](np.ones(16))[0])
    try:
        models[1](np.ones(16))
    except ProfilerError as error:
        print(error)
    sys.exit()
os.wait()
"""
    assert in_new_process(script, counter).startswith("2\nmain: the state that this model may")


def test_the_threads_are_chosen_at_each_load(product):
    script = """
models = []
for threads in (1, 3, 2, None):
    before = len(os.listdir("/proc/self/task"))
    models.append(load(folder, threads=threads))
    assert (models[-1](rows(99)) == rows(99) @ WEIGHTS).all()
    print(len(os.listdir("/proc/self/task")) - before)
"""
    alone, *started = map(int, in_new_process(script, product).split())
    cores = min(usable_cpu_count(), 64)
    assert [count - alone for count in started] == [3, 2, cores if cores > 1 else 0]
    for threads in (0, 65, 1.5, "2", True):
        with pytest.raises(profiler.ProfilerError, match="threads must be from 1 to 64"):
            profiler.load(product, threads=threads)


def test_memory_is_bounded_by_the_largest_call(product):
    script = """
import psutil
model, x = load(folder, threads=1), rows(ROWS)
model(x)
before, peak = psutil.Process().memory_info().rss, 0
for count in range(ROWS - 1, ROWS // 2, -1000):
    model(x[:count])
    peak = max(peak, psutil.Process().memory_info().rss)
print((peak - before) / x.nbytes)
"""
    # A call holds an input and a result of this size. Keeping every size would give 50.
    assert float(in_new_process(script, product)) < 4


def test_a_module_is_freed_only_after_its_device(product, monkeypatch):
    """A worker that freed it would wait for the GIL, which the device's teardown holds."""
    freed, wrap_buffer = [], rt.VmModule.wrap_buffer

    def watched(instance, code):
        return wrap_buffer(instance, code, destroy_callback=lambda: freed.append("module"))

    monkeypatch.setattr(rt.VmModule, "wrap_buffer", watched)
    result = profiler.load(product, threads=2)(rows(4))  # It keeps the device alive.
    gc.collect()
    assert freed == []
    del result
    gc.collect()
    assert freed == ["module"]
