"""Reading what the compiler dumped about a batch of programs."""

import hashlib
import io
import re
from functools import cached_property
from pathlib import Path

from ..core.program import Program


class Dumps:
    def __init__(self, folder: Path) -> None:
        self._configurations = folder / "configurations"
        self._binaries = folder / "binaries"

    @property
    def flags(self) -> list[str]:
        return [
            f"--iree-hal-dump-executable-configurations-to={self._configurations}",
            f"--iree-hal-dump-executable-binaries-to={self._binaries}",
        ]

    def configured(self, program: Program) -> str:
        """The program's executables, just before code generation."""
        files = self._configurations.glob(f"*_{program.function}_dispatch_*.mlir")
        return "\n".join(file.read_text(errors="replace") for file in sorted(files))

    def missing_evidence(self, program: Program) -> list[str]:
        configured = self.configured(program)
        return [text for text in program.evidence if text not in configured]

    def code(self, program: Program) -> list[bytes]:
        prefix = f"{program.function}_dispatch_"
        return [code for name, code in sorted(self._code.items()) if name.startswith(prefix)]

    def fingerprint(self, program: Program) -> str:
        # IREE merges equal executables of a batch, so a program's own may be only a part of it.
        # The part with the config tells programs apart; stock ones have no such part.
        code = self.code(program)
        if not code or not program.evidence:
            return ""
        counts = re.findall(r"%count = arith.constant \d+", program.mlir)
        return hashlib.sha256(b"".join(code) + repr(counts).encode()).hexdigest()[:32]

    @cached_property
    def _code(self) -> dict[str, bytes]:
        code: dict[str, bytes] = {}
        for file in self._binaries.glob("*.so"):
            code |= _elf_functions(file.read_bytes())
        return code


def _elf_functions(content: bytes) -> dict[str, bytes]:
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    elf = ELFFile(io.BytesIO(content))
    symbols, text = elf.get_section_by_name(".symtab"), elf.get_section_by_name(".text")
    if not isinstance(symbols, SymbolTableSection) or text is None:
        return {}
    shift = text["sh_offset"] - text["sh_addr"]
    return {
        symbol.name: content[symbol["st_value"] + shift :][: symbol["st_size"]]
        for symbol in symbols.iter_symbols()
        if symbol["st_info"]["type"] == "STT_FUNC"
    }


def first_error(log: str) -> str:
    """The line of a compiler's log that best says what went wrong."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line.split("error:", 1)[1].strip() for line in lines if "error:" in line]
    return (errors or lines or [""])[0][:300]
