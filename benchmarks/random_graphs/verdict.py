"""Building one random graph, and judging its values."""

import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
from iree import _runtime_libs

import profiler

from .graph import DYNAMIC, Feed, feeds_of, run_source
from .steps import random_graph

RIGHT = "right"
_RUN_MODULE = Path(_runtime_libs.__file__).with_name("iree-run-module")
_TOLERANCE = 1e-4
_SMALLEST_SCALE = 0.05
"""An output whose terms cancel is judged as if its largest element were this large."""


def verdict_of(
    seed: int, folder: Path, has_guard_pages: bool = False, of_images: bool = False
) -> str:
    graph, outputs = random_graph(seed, of_images=of_images)
    model, feeds, sizes = graph.model(outputs), feeds_of(graph.inputs), graph.dynamic_sizes
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    try:
        result = profiler.tune_model(
            folder / "model.onnx",
            dims={DYNAMIC: f"{sizes[0]}..{sizes[-1]}"} if sizes else {},
            device="cpu",
            threads=1 + seed // 2 % 2,
            budget=0,
            generated_dir=folder,
            output_dir=folder / "out",
        )
    except profiler.ProfilerError as error:
        return f"refused: {' '.join(str(error).split())[:300]}"
    built = result.load()
    for feed, expected in zip(feeds, run_source(model, feeds), strict=True):
        try:
            actual = built.run(feed)
        except profiler.ProfilerError as error:
            return f"refused: when called: {' '.join(str(error).split())[:300]}"
        for output, wanted in zip(outputs, expected, strict=True):
            if difference := _difference(actual[output.name], wanted):
                return f"wrong: {output.name} {difference}"
        if has_guard_pages and (status := _status_with_guard_pages(folder, feed)):
            return f"crashed: status {status} with guard pages"
    return RIGHT


def _difference(actual: np.ndarray, wanted: np.ndarray) -> str:
    if actual.shape != wanted.shape:
        return f"has the shape {actual.shape}, not {wanted.shape}"
    error = abs(actual - wanted).max() / max(abs(wanted).max(), _SMALLEST_SCALE)
    return "" if error <= _TOLERANCE else f"of {wanted.shape} is off by {error:.2g}"


def _status_with_guard_pages(folder: Path, feed: Feed) -> int:
    allocator = folder.absolute() / "guard_pages.so"
    source = Path(__file__).with_name("guard_pages.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", allocator], check=True)
    command = [str(_RUN_MODULE), "--device=local-sync", "--function=main"]
    command += [f"--module={folder / 'out/model.vmfb'}"]
    for name, array in feed.items():
        np.save(folder / name, array)
        command.append(f"--input=@{folder / name}.npy")
    environment = os.environ | {"LD_PRELOAD": str(allocator)}
    return subprocess.run(command, env=environment, capture_output=True).returncode
