"""The time of each dispatch inside a model, as IREE's runtime counts it."""

import importlib.util
import json
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from ..core.arrays import NUMPY_TYPES, Array
from ..core.child import Child, ChildError
from ..core.files import temporary_folder
from ..core.target import Runtime
from .kernel import Kernel

_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_ROW = re.compile(r"(?m)^\s*\w+_execute\s+(\S+)\s+count=(\d+)\s+total=([\d.]+) (\w+)")
_WORKGROUPS = re.compile(r"(?m)^\s*\w+_execute\s+(\S+)\s+count=(\d+) .* tiles=(\d+)")
_FEWEST_CALLS, _MOST_CALLS = 3, 300
_TIMEOUT_SECONDS = 900


@dataclass(frozen=True)
class DispatchTimes:
    seconds: float
    """This is the median time of a call."""
    dispatches: Mapping[str, tuple[int, float]]
    """Each dispatch has its count and its seconds in one call, if the driver reports them."""
    workgroups: Mapping[str, int]
    """One run of each dispatch has this many, if the driver reports them."""


def dispatch_times(
    kernel: Kernel, arrays: Sequence[Array], runtime: Runtime, seconds: float
) -> DispatchTimes:
    """Profile as many calls as take about `seconds` in all."""
    with temporary_folder() as folder:
        command = [_benchmark_tool(), f"--module={kernel.module}", f"--function={kernel.function}"]
        command += [
            *runtime.device_flags,
            *(f"--parameters={scope}={path}" for scope, path in kernel.parameters),
        ]
        for place, array in enumerate(arrays):
            element = next(name for name, dtype in NUMPY_TYPES.items() if dtype == array.dtype)
            array.tofile(folder / f"{place}.bin")
            data = f"=@{folder}/{place}.bin" if array.size else ""
            kind = "x".join([*map(str, array.shape), element])
            command.append(f"--input={kind}{data}")
        command += [
            "--print_device_statistics=true",
            "--benchmark_min_time=1x",
            f"--benchmark_out={folder / 'times.json'}",
        ]
        times, log = _run(command, _FEWEST_CALLS, folder, runtime)
        calls = min(_MOST_CALLS, int(seconds / min(times)))
        if calls > _FEWEST_CALLS:
            times, log = _run(command, calls, folder, runtime)
    # The first call, and any that was interrupted, weigh on the totals and not on the median.
    scale = median(times) / sum(times)
    rows = {
        name: (int(count) // len(times), float(total) * _UNITS[unit] * scale)
        for name, count, total, unit in _ROW.findall(log)
        if int(count) >= len(times) and not name.startswith("_initializer")
    }
    groups = {name: int(tiles) // int(count) for name, count, tiles in _WORKGROUPS.findall(log)}
    return DispatchTimes(median(times), rows, groups)


def _benchmark_tool() -> str:
    package = importlib.util.find_spec("iree._runtime_libs")
    folders = (package and package.submodule_search_locations) or []
    return (
        shutil.which("iree-benchmark-module", path=os.pathsep.join(folders))
        or "iree-benchmark-module"
    )


def _run(
    command: Sequence[str], calls: int, folder: Path, runtime: Runtime
) -> tuple[list[float], str]:
    with closing(
        Child([*command, f"--benchmark_repetitions={calls}"], runtime.memory_bytes)
    ) as child:
        child.wait_until(child.has_exited, _TIMEOUT_SECONDS)
        log = child.output()
        if not child.succeeded:
            raise ChildError(
                next((line for line in log.splitlines() if "; " in line), child.fate)[:400]
            )
    runs = json.loads((folder / "times.json").read_text())["benchmarks"]
    return [
        r["real_time"] * _UNITS[r["time_unit"]] for r in runs if r["run_type"] == "iteration"
    ], log
