"""Reading what the compiler dumped about a batch of programs."""

import hashlib
import re
from functools import cached_property
from pathlib import Path

from ..core.program import PREPARED, Program
from .machine_code import KernelCode, cuda_kernels, elf_kernels

# Locations point into the dumps, whose temporary path would make each model's bytes differ.
_WITHOUT_PATHS = (
    "--iree-vm-bytecode-module-strip-source-map=true",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-hal-executable-debug-level=0",
)


class Dumps:
    def __init__(self, folder: Path) -> None:
        self.module = folder / "module.vmfb"
        self._configurations = folder / "configurations"
        self._binaries = folder / "binaries"

    def flags(self, program: Program) -> list[str]:
        flags = [f"--iree-hal-dump-executable-configurations-to={self._configurations}"]
        if program.file:  # Only the machine code of single operations is read.
            given = {flag.partition("=")[0] for flag in program.flags}
            flags += [flag for flag in _WITHOUT_PATHS if flag.partition("=")[0] not in given]
            return [*flags, "--mlir-print-debuginfo"]
        return [*flags, f"--iree-hal-dump-executable-binaries-to={self._binaries}"]

    def configured(self, program: Program) -> str:
        """Return the IR of the program's executables, just before code generation."""
        names = ["*"] if program.file else [f"*_{prefix}*" for prefix in _prefixes(program)]
        files = [file for name in names for file in self._configurations.glob(f"{name}.mlir")]
        return "\n".join(file.read_text(errors="replace") for file in sorted(files))

    def missing_evidence(self, program: Program) -> list[str]:
        configured = self.configured(program)
        # IREE takes a config out of this wrapper when it applies it.
        configured = re.sub(r"(?m)#iree_codegen.compilation_info<.*$", "", configured)
        return [text for text in program.evidence if text not in configured]

    def names(self) -> dict[str, list[str]]:
        found = {}
        for file in sorted(self._configurations.glob("*.mlir")):
            text = file.read_text(errors="replace")
            names = re.findall(
                r'(?:dispatch_profiler = |loc\(|callsite\()"((?:[^"\\]|\\.)+)"(?!:)', text
            )
            for dispatch in re.findall(r"hal\.executable\.export public @([\w$.]+)", text):
                found[dispatch] = list(dict.fromkeys(names))
        return found

    def facts(self, program: Program) -> dict[str, int]:
        """Return the figures of the main kernel: the one on tensor cores, or else the longest."""
        kernels = [
            each for each in self._own(program) if each.facts.get("mma") or each.facts.get("wgmma")
        ]
        return max(
            kernels or self._own(program), key=lambda k: len(k.code), default=KernelCode(b"")
        ).facts

    def fingerprint(self, program: Program) -> str:
        # IREE merges equal executables of a batch, so a program's own may be only a part of it.
        # The part with the config tells programs apart; stock ones have no such part.
        code = b"".join(kernel.code for kernel in self._own(program))
        if not code or not program.evidence:
            return ""
        counts = re.findall(r"%count = arith.constant \d+", program.mlir)
        return hashlib.sha256(code + repr(counts).encode()).hexdigest()[:32]

    def _own(self, program: Program) -> list[KernelCode]:
        kernels = sorted(self._kernels.items())
        return [kernel for name, kernel in kernels if name.startswith(_prefixes(program))]

    @cached_property
    def _kernels(self) -> dict[str, KernelCode]:
        if ptx := list(self._binaries.glob("*.ptx")):
            return cuda_kernels(self.module.read_bytes(), ptx)
        kernels: dict[str, KernelCode] = {}
        for file in self._binaries.glob("*.so"):
            kernels |= elf_kernels(file.read_bytes())
        return kernels


def _prefixes(program: Program) -> tuple[str, ...]:
    return tuple(f"{program.function}{suffix}_dispatch_" for suffix in ("", PREPARED))


def first_error(log: str) -> str:
    """Pick the line of a compiler's log that best says what went wrong."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line.split("error:", 1)[1].strip() for line in lines if "error:" in line]
    return (errors or lines or [""])[0][:300]
