"""Time one build of a small residual net on 1, 2, 4… threads. Running it needs no compiler."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import profiler

_SIZE, _WIDTH, _BLOCKS = 112, 48, 6
_TOLERANCE = 1e-4


def build(folder: Path) -> None:
    """Write the model, its build for any x86 server, an input and ONNX Runtime's output."""
    import onnx
    from onnx import helper, numpy_helper

    random, nodes, weights, x = np.random.default_rng(0), [], [], "x"

    def layer(source: str, filters: int, channels: int, size: int) -> str:
        name, shape = f"layer{len(weights)}", (filters, channels, size, size)
        values = random.normal(0, (channels * size * size) ** -0.5, shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"{name}_weights"))
        inputs, pads = [source, weights[-1].name], [size // 2] * 4
        nodes.append(helper.make_node("Conv", inputs, [f"{name}_sums"], pads=pads))
        nodes.append(helper.make_node("Relu", [f"{name}_sums"], [name]))
        return name

    x = layer(x, 2 * _WIDTH, 3, 3)
    for block in range(_BLOCKS):
        narrow = layer(layer(x, _WIDTH, 2 * _WIDTH, 1), _WIDTH, _WIDTH, 3)
        wide = layer(narrow, 2 * _WIDTH, _WIDTH, 1)
        nodes.append(helper.make_node("Add", [x, wide], [f"block{block}"]))
        x = f"block{block}"
    nodes.append(helper.make_node("GlobalAveragePool", [x], ["y"]))
    image = random.random((1, 3, _SIZE, _SIZE), np.float32)
    shapes = {"x": image.shape, "y": (1, 2 * _WIDTH, 1, 1)}
    ends = [
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s)] for n, s in shapes.items()
    ]
    graph = helper.make_graph(nodes, "residual", *ends, weights)
    folder.mkdir(parents=True)
    path, opsets = folder / "model.onnx", [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    np.savez(folder / "values.npz", x=image, y=_onnx_runtime(path, 1, image)())
    places = {"output_dir": folder / "build", "generated_dir": folder}
    profiler.tune_model(path, cpu_arch="avx2,avx512", threads=8, budget=0, **places)


def _onnx_runtime(path: Path, threads: int, image: np.ndarray) -> Callable[[], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": image})[0]


def race(folder: Path, rounds: int) -> None:
    values, cores = dict(np.load(folder / "values.npz")), len(os.sched_getaffinity(0))
    counts = [2**power for power in range(7) if 2**power <= cores]
    calls = {
        (threads, "ours"): partial(profiler.load(folder / "build", threads=threads), values["x"])
        for threads in counts
    }
    if find_spec("onnxruntime"):
        path = folder / "model.onnx"
        calls |= {(n, "ONNX Runtime"): _onnx_runtime(path, n, values["x"]) for n in counts}
    times: dict[tuple[int, str], list[float]] = {rival: [] for rival in calls}
    for _ in range(rounds):
        for rival, call in calls.items():
            if np.abs(call() - values["y"]).max() > _TOLERANCE * np.abs(values["y"]).max():
                raise SystemExit(f"The values are wrong: {rival}")
            for _ in range(5):
                start = time.perf_counter()
                call()
                times[rival].append(time.perf_counter() - start)
    print("| Threads | Runtime | ms | × its one thread |\n|---|---|---|---|")
    for (threads, name), own in sorted(times.items()):
        gain = np.median(times[1, name]) / np.median(own)
        print(f"| {threads} | {name} | {np.median(own) * 1e3:.2f} | {gain:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the model is built here if it does not exist")
    parser.add_argument("--rounds", type=int, default=8, help="0 only builds")
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        build(arguments.folder)
    if arguments.rounds:
        race(arguments.folder, arguments.rounds)
