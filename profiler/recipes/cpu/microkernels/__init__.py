"""The registry of micro-kernels: one file for each family of instructions."""

from importlib import import_module

from ....core.errors import ProfilerError
from ....core.target import Target
from ...base import Knob
from ...config import Config
from .base import MicroKernel

# A config that names no micro-kernel gets the first that fits, so a new family goes at the end.
_FAMILIES = (
    "x86",
    "neon",
    "portable",
    "bfloat16",
    "neon_matrices",
)
MICRO_KERNELS: list[type[MicroKernel]] = [
    each for family in _FAMILIES for each in import_module(f"{__name__}.{family}").MICRO_KERNELS
]
MICRO = Knob("micro", words={each.name: each.help for each in MICRO_KERNELS})


def _fitting(operands: str, target: Target) -> list[type[MicroKernel]]:
    return [each for each in MICRO_KERNELS if operands in each.serves and each.runs_on(target)]


def micro_kernel(operands: str, target: Target, config: Config | None = None) -> MicroKernel:
    """Return the micro-kernel that the config names, or the default, with empty code."""
    fitting, name = _fitting(operands, target), config.word("micro") if config else ""
    for each in fitting:
        if name in ("", each.name):
            return each(target, name)
    names = " or ".join(each.name for each in fitting)
    raise ProfilerError(f"micro must be {names} for {operands} on {target.arch}, not {name}.")


def worth_trying(operands: str, target: Target) -> list[MicroKernel]:
    """List the default micro-kernel, and then those that may be faster."""
    default, *others = (each(target, each.name) for each in _fitting(operands, target))
    faster = [each for each in others if each.rate * each.depth > default.rate * default.depth]
    return [micro_kernel(operands, target), *faster]
