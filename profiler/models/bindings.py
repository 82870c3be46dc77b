"""Small conveniences over the MLIR bindings."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iree.compiler import ir, passmanager

from ..core.errors import ProfilerError
from ..core.files import read_text

_BYTECODE_MAGIC = b"ML\xefR"
_MARKS_OF_ENCODING = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")


def parse_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            has_mark = file.read(3).startswith(_MARKS_OF_ENCODING)
        if has_mark:
            return ir.Module.parse(read_text(path, 1 << 40), ir.Context())
        return ir.Module.parseFile(str(path), ir.Context())
    except ir.MLIRError as error:
        raise ProfilerError(f"it is not valid MLIR: {first_diagnostic(error)}") from None


def first_diagnostic(error: Any) -> str:
    for diagnostic in error.error_diagnostics:
        place = re.search(r":(\d+):\d+", str(diagnostic.location))
        return (f"line {place[1]}: " if place else "") + str(diagnostic.message)[:300]
    return str(error)[:300]


def run_passes(module: Any, pipeline: str) -> None:
    try:
        with module.context:
            passmanager.PassManager.parse(f"builtin.module({pipeline})").run(module.operation)
    except ir.MLIRError as error:
        raise ProfilerError(first_diagnostic(error)) from None


def functions_of(module: Any) -> dict[str, Any]:
    """Those that have a body, by name."""
    return {
        op.attributes["sym_name"].value: op.operation
        for op in module.body.operations
        if op.operation.name in ("func.func", "util.func") and len(op.regions[0].blocks)
    }


def ops_of_functions(module: Any) -> list[Any]:
    return [op for function in functions_of(module).values() for op in _ops_within(function)]


def _ops_within(op: Any) -> Iterator[Any]:
    """In program order, less the scalar bodies of linalg ops."""
    for region in op.regions:
        for block in region.blocks:
            for view in block.operations:
                yield view.operation
                if not view.operation.name.startswith("linalg."):
                    yield from _ops_within(view.operation)


def producer(value: Any) -> Any:
    """The op that defines a value; None for a block's argument."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def name_of_producer(value: Any) -> str:
    op = producer(value)
    return str(op.name) if op else ""


def static_shape(value: Any) -> tuple[int, ...] | None:
    kind = value.type
    is_static = isinstance(kind, ir.RankedTensorType) and kind.has_static_shape
    return tuple(kind.shape) if is_static else None


def element_of(value: Any) -> str:
    return str(getattr(value.type, "element_type", value.type))
