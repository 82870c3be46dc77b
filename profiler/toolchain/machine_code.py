"""The kernels inside what the compiler built."""

import importlib.util
import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..core.child import Child, ChildError
from ..core.limits import usable_memory

_PTXAS_SECONDS = 600


@dataclass(frozen=True)
class KernelCode:
    code: bytes
    facts: dict[str, int] = field(default_factory=dict)


def elf_kernels(content: bytes) -> dict[str, KernelCode]:
    """By the debug information, since IREE strips the kernels' symbols."""
    from elftools.elf.elffile import ELFFile

    elf, kernels = ELFFile(io.BytesIO(content)), {}
    text = elf.get_section_by_name(".text")
    if text is None or not elf.has_dwarf_info():
        return {}
    for unit in elf.get_dwarf_info().iter_CUs():
        for entry in unit.get_top_DIE().iter_children():
            known = {name: attribute.value for name, attribute in entry.attributes.items()}
            if entry.tag == "DW_TAG_subprogram" and {"DW_AT_name", "DW_AT_low_pc"} <= set(known):
                start = known["DW_AT_low_pc"] - text["sh_addr"] + text["sh_offset"]
                code = content[start : start + known["DW_AT_high_pc"]]
                kernels[known["DW_AT_name"].decode()] = KernelCode(code)
    return kernels


def cuda_kernels(module: bytes, ptx_files: list[Path]) -> dict[str, KernelCode]:
    launches, kernels = dict(_launches(module)), {}
    for file in ptx_files:
        resources = _assemble(file)
        for name, body in re.findall(r"\.entry (\w+)(.*?\n\})", file.read_text(), re.DOTALL):
            # Names and labels say where a kernel stands in its batch, not what it does.
            code = re.sub(r"//.*|(?<=\$L__BB)\d+|(?<=__local_depot)\d+", "", body.replace(name, ""))
            facts = {**launches[name], **resources.get(name, {})}
            facts |= {"mma": body.count("mma.sync"), "wgmma": body.count("wgmma.mma_async")}
            kernels[name] = KernelCode(code.encode(), facts)
    return kernels


def _launches(module: bytes) -> Iterator[tuple[str, dict[str, int]]]:
    """Each kernel's launch sizes, as the runtime reads them (IREE's cuda_executable_def.fbs)."""
    from flatbuffers.number_types import Uint32Flags
    from flatbuffers.table import Table

    def place(table: Any, index: int) -> int:
        return int(table.Offset(4 + 2 * index))

    # The identifier opens a 64-byte header, and stands again 4 bytes into the flatbuffer.
    for header in re.finditer(rb"CDA1.{64}CDA1", module, re.DOTALL):
        root = Table(module, Table(module, 0).Indirect(header.start() + 64))
        for index in range(root.VectorLen(place(root, 0))):
            export = Table(module, root.Indirect(root.Vector(place(root, 0)) + 4 * index))
            x, y, z = (
                export.Get(Uint32Flags, export.Pos + place(export, 2) + 4 * i) for i in range(3)
            )
            shared = export.GetSlot(4 + 2 * 3, 0, Uint32Flags)
            name = export.String(export.Pos + place(export, 1)).decode()
            yield name, {"threads": x * y * z, "shared_bytes": shared}


@cache
def find_ptxas() -> str | None:
    """From the nvidia-cuda-nvcc package, on PATH, or in a CUDA toolkit."""
    package = importlib.util.find_spec("nvidia")
    roots = (package and package.submodule_search_locations) or []
    places = [str(file) for root in roots for file in Path(root).glob("*/bin/ptxas")]
    places += ["ptxas", os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin/ptxas"]
    return next(filter(None, map(shutil.which, places)), None)


def _assemble(ptx: Path) -> dict[str, dict[str, int]]:
    """Each kernel's registers and spills; nothing without a ptxas that accepts the file."""
    ptxas, log = find_ptxas(), ""
    if ptxas:
        arch = re.findall(r"\.target (\w+)", ptx.read_text())[0]
        command = [ptxas, "-v", f"-arch={arch}", str(ptx), "-o", str(ptx.with_suffix(".cubin"))]
        with closing(Child(command, usable_memory() // 4)) as child, suppress(ChildError):
            child.wait_until(child.has_exited, _PTXAS_SECONDS)
            log = child.output() if child.succeeded else ""
    report = (
        r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
        r".*?Used (\d+) registers"
    )
    names = "stack_bytes", "spill_bytes", "registers"
    found = re.findall(report, log, re.DOTALL)
    return {name: dict(zip(names, map(int, counts), strict=True)) for name, *counts in found}
