"""Reading and writing files of MLIR."""

from pathlib import Path

import numpy as np
from iree.compiler import ir

from ...core.errors import ProfilerError
from ...core.files import read_text
from .ir import Module, first_diagnostic

_MARKS_OF_ENCODING = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
_DEEPEST_NESTING = 200
_NOT_BRACKETS = bytes(set(range(256)) - set(b"{[()]}"))


def parse_file(path: Path) -> Module:
    _refuse_deep_nesting(path)
    try:
        with path.open("rb") as file:
            has_mark = file.read(3).startswith(_MARKS_OF_ENCODING)
        if has_mark:
            return ir.Module.parse(read_text(path, 1 << 40), ir.Context())
        return ir.Module.parseFile(str(path), ir.Context())
    except ir.MLIRError as error:
        raise ProfilerError(f"it is not valid MLIR: {first_diagnostic(error)}") from None


def _refuse_deep_nesting(path: Path) -> None:
    """MLIR's parser recurses, and runs out of stack."""
    with path.open("rb") as file:
        if file.read(4) == b"ML\xefR":
            return
        depth = file.seek(0)
        while chunk := file.read(1 << 24):
            brackets = np.frombuffer(chunk.translate(None, _NOT_BRACKETS), np.uint8)
            depths = depth + np.where(np.isin(brackets, list(b"{[(")), 1, -1).cumsum()
            if depths.max(initial=0) > _DEEPEST_NESTING:
                raise ProfilerError(f"it is nested more than {_DEEPEST_NESTING} deep.")
            depth = depths[-1] if depths.size else depth


def save_bytecode(module: Module, path: Path) -> None:
    with path.open("wb") as file:
        module.operation.write_bytecode(file)
