"""What this machine has, and whether the CPU path works."""

import platform
from importlib import metadata
from pathlib import Path

from ..backends.registry import resolve_target, runtime_for
from ..core.errors import ProfilerError
from ..core.files import Workspace, temporary_folder
from ..core.limits import usable_cpu_count, usable_memory
from ..executors.local import Executor, RunOptions
from ..generators.configs import candidates
from ..measure.evaluation import Rounds
from ..measure.measurement import Measurement
from ..measure.trial import measurement_of
from ..measure.verify import OperationWorkload
from ..operations.base import Operation
from ..recipes.config import Dispatch
from ..recipes.programs import program_for
from ..runtime.cuda import driver
from ..toolchain.compiler import CompileOptions
from ..toolchain.installation import PACKAGES, check_versions
from ..toolchain.machine_code import find_ptxas

_EXTRAS = {
    "torch": ["torch"],
    "onnx": ["onnx"],
    "report": ["jinja2", "plotly"],
    "cluster": ["distributed"],
}
_ROUNDS = 100


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def inventory() -> dict[str, dict[str, str]]:
    cpu, cuda = resolve_target("cpu"), driver()
    packages = ("dispatch-profiler", *PACKAGES, "numpy")
    gpus = {f"cuda:{index}": f"{gpu.name}, {gpu.arch}" for index, gpu in enumerate(cuda.gpus)}
    return {
        "versions": {
            "python": f"{platform.python_version()} on {platform.platform()}",
            **{name: _version(name) or "missing" for name in packages},
        },
        "cpu": {
            "model": cpu.model,
            "usable": f"{usable_cpu_count()} CPUs, {usable_memory() / 2**30:.1f} GiB",
            "features": " ".join(cpu.features),
            "vectors": f"{cpu.vector_registers} registers of {8 * cpu.vector_bytes} bits",
            "caches": ", ".join(
                f"L{n} {size >> 10:,} KiB" for n, size in enumerate(cpu.cache_bytes, 1)
            ),
        },
        "gpus": {
            "cuda driver": cuda.problem or cuda.library or "found",
            **gpus,
            "ptxas": find_ptxas() or "not found",
            "vulkan": _vulkan_device(),
        },
        "extras": {
            extra: ", ".join(f"{name} {_version(name) or 'missing'}" for name in names)
            for extra, names in _EXTRAS.items()
        },
    }


def _vulkan_device() -> str:
    try:
        check_versions()
        return runtime_for(resolve_target("vulkan"), None).device_name
    except (ProfilerError, ImportError):
        return "no device"


def trial_run(bin_dir: Path | None) -> Measurement:
    """Compile, verify and time one small kernel, for about two seconds."""
    check_versions()
    target, operation = resolve_target("cpu"), Operation.parse("matmul_256x256x256_f32")
    dispatch = Dispatch(operation, candidates(operation, target)[0].config)
    with temporary_folder() as folder:
        executor = Executor(Workspace.under(folder), target, CompileOptions(bin_dir=bin_dir), None)
        with executor.session(RunOptions("doctor")) as session:
            (trial,) = session.build({dispatch: program_for(dispatch, target)})
            session.evaluate([trial], OperationWorkload(operation), Rounds(_ROUNDS))
            return measurement_of(trial)
