"""Pipelines: small YAML descriptors of compiler flags and preprocessing passes."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...backends.cpu.host import host
from ...backends.registry import resolve_target
from ...core.errors import ProfilerError, quoted, unknown
from ...core.target import Target
from ...core.yaml_text import read_yaml

_BUILT_IN = Path(__file__).with_name("pipelines")
_KEYS = ("description", "flags", "passes")
_WORD = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,63}", re.ASCII)
_MACHINES = {"amd64": "x86_64", "x86": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}
_VECTOR_FEATURES = {64: "avx512", 32: "avx2", 16: "neon"}


def read_pipeline(path: Path) -> list[str]:
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise ProfilerError(f"{path} is not a pipeline. Give it the keys flags and passes.")
    for key, value in document.items():
        if key not in _KEYS:
            raise ProfilerError(f"{path}: {unknown('key', key, _KEYS)}")
        if (
            key != "description"
            and value
            and not (isinstance(value, list) and all(type(v) is str for v in value))
        ):
            raise ProfilerError(f"{path}: {key} must be a list of strings.")
    flags, passes = list(document.get("flags") or ()), document.get("passes")
    for flag in flags:
        if not flag.startswith("--iree-"):
            raise ProfilerError(f"{path}: {quoted(flag)} is not an --iree- flag.")
    if passes:
        flags.append(f"--iree-preprocessing-pass-pipeline=builtin.module({','.join(passes)})")
    return flags


def is_built_in(path: Path) -> bool:
    return path.is_relative_to(_BUILT_IN)


@dataclass(frozen=True)
class Pipelines:
    scopes: Sequence[str]
    """These folders are searched in order: the feature's, the target's and the backend's."""
    given: Path | None = None
    """This is a file that overrides all others, or a folder to search before the built-in one."""

    def __post_init__(self) -> None:
        if self.given and not self.given.is_dir():
            read_pipeline(self.given)

    def find(self, kernel_class: str, dtype: str) -> Path:
        if self.given and not self.given.is_dir():
            return self.given
        classes = [f"{kernel_class}-{dtype}", kernel_class] if _WORD.fullmatch(kernel_class) else []
        places = (
            root / scope / f"{name}.yaml"
            for root in filter(None, (self.given, _BUILT_IN))
            for scope in (*self.scopes, "")
            for name in (*classes, "default")
        )
        return next(place for place in places if place.is_file())


def resolve(
    device: str | None, target_name: str | None, feature: str | None, threads: int | None
) -> tuple[Target, list[str]]:
    """Return the target and its scopes. This machine must be able to run what is named."""
    machine = _MACHINES.get(platform.machine().lower(), platform.machine().lower())
    name = (target_name or "").strip().lower()
    name, feature = _MACHINES.get(name, name), (feature or "").strip().lower()
    if name not in ("", "cpu", "cuda", "vulkan", machine):
        raise unknown("--target for this machine", target_name, [machine, "cuda", "vulkan"])
    backend = "cpu" if name == machine or (feature and not name) else name or None
    arch = feature if feature in _VECTOR_FEATURES.values() else None
    target = resolve_target(device or backend, cpu_arch=arch, threads=threads)
    if backend not in (None, target.backend):
        raise ProfilerError(f"--target and --feature are not for --device={device}. Drop one.")
    if target.backend != "cpu":
        if feature not in ("", target.arch):
            raise unknown("--feature for this device", feature, [target.arch])
        return target, [target.arch, target.backend]
    if feature and not arch and not any(own.startswith(feature) for own in host().features):
        raise unknown("--feature for this processor", feature, host().features)
    return target, [feature or _VECTOR_FEATURES[target.vector_bytes], machine, "cpu"]
