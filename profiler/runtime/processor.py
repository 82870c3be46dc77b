"""This machine's processor: its name and the features that change generated code."""

import contextlib
import platform
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .errors import ProfilerError
from .limits import usable_cpu_count

# Other features vary with microcode, and would split the results store.
_FEATURE_PREFIXES = ("avx", "fma", "f16c", "bmi", "amx", "asimd", "sve", "sme", "i8mm", "bf16")


@dataclass(frozen=True)
class Processor:
    model: str
    features: tuple[str, ...]
    """These are spelled as in Linux's /proc/cpuinfo."""


@cache
def processor() -> Processor:
    if platform.system() == "Darwin":
        assumed = ("asimd",) if platform.machine() == "arm64" else ("avx2", "fma")
        return Processor(sysctl("machdep.cpu.brand_string"), assumed)
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            name, _, value = line.partition(":")
            fields.setdefault(name.strip(), value.strip())
    model = fields.get("model name") or f"{platform.machine()} {fields.get('CPU part', '')}"
    if "cpu family" in fields:  # Virtual machines often give only the brand as the name.
        model += f" {fields['cpu family']}/{fields.get('model')}"
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    features = sorted(
        flag for flag in flags if flag.startswith(_FEATURE_PREFIXES) and flag != "smep"
    )
    return Processor(model.strip(), tuple(features))


def sysctl(name: str) -> str:
    return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()


def check_same_processor(model: str, features: Sequence[str]) -> None:
    if Processor(model, tuple(features)) != processor():
        raise ProfilerError(
            f"these configs are for the host CPU {model!r}, and this machine has "
            f"{processor().model!r} with other features. Make them here, or with --cpu-arch."
        )


def check_runnable(arch: str, features: Sequence[str], threads: int) -> None:
    if missing := sorted(set(features) - set(processor().features)):
        raise ProfilerError(
            f"the target is {arch}, and this CPU ({processor().model}) lacks "
            f"{', '.join(missing)}. Profile on a machine that has it, or generate again "
            "without --cpu-arch."
        )
    if threads > usable_cpu_count():
        raise ProfilerError(
            f"the target has {threads} threads, and {usable_cpu_count()} CPUs are "
            "usable here. Use a smaller --threads."
        )
