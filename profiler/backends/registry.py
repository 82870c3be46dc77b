"""Choosing a backend and a target."""

from ..core.config import Dispatch
from ..core.errors import unknown
from ..core.program import Program
from ..core.target import Target
from ..emitters.recipes import emit
from .base import Backend
from .cpu.backend import CpuBackend

BACKENDS: dict[str, Backend] = {"cpu": CpuBackend()}

_ALIASES = {"llvm-cpu": "cpu", "local": "cpu", "local-sync": "cpu", "local-task": "cpu"}


def backend_of(target: Target) -> Backend:
    if target.backend not in BACKENDS:
        raise unknown("device", target.backend, BACKENDS)
    return BACKENDS[target.backend]


def parse_device(device: str) -> tuple[str, int]:
    """Split `cuda:1` into a backend's name and an index."""
    name, colon, index = device.strip().lower().partition(":")
    name = _ALIASES.get(name, name)
    has_index = name != "cpu" and index.isascii() and index.isdigit() and len(index) < 5
    if name not in BACKENDS or (colon and not has_index):
        raise unknown("device", device, BACKENDS)
    return name, int(index or 0)


def resolve_target(
    device: str | None = None, *, cpu_arch: str | None = None, threads: int | None = None
) -> Target:
    name, index = parse_device(device or "cpu")
    return BACKENDS[name].target(cpu_arch, threads, index)


def program_for(dispatch: Dispatch, target: Target, symbol: str | None = None) -> Program:
    flags = backend_of(target).flags(target, dispatch)
    if dispatch.operation.input_type == "f64":
        flags.append("--iree-input-demote-f64-to-f32=false")
    return emit(dispatch, target, symbol or dispatch.name, flags)
