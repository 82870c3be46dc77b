"""A model's large constants, kept beside its MLIR as IREE's parameters.

The MLIR stays small, so it is quick to lower and to rewrite, and numpy reads the weights in place.
"""

import hashlib
import re
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.compiler import ir

from ..core.arrays import Array
from ..core.errors import ProfilerError, summary_of
from ..runtime.device import parameter_index

IMPORTED, PREPARED_SCOPE = "imported_weights", "prepared"
"""These are the scopes of the weights that came inside the model, and of those made from them."""
SMALLEST_SET_ASIDE = 4096
_NAMED = re.compile(r'#\w+\.parameter\.named<(?:"((?:[^"\\]|\\.)*)"::)?"((?:[^"\\]|\\.)*)"')


def parameter_global(symbol: str, scope: str, kind: str) -> str:
    """Declare a global that is a parameter, with its symbol as the key."""
    return f'util.global private @{symbol} = #flow.parameter.named<"{scope}"::"{symbol}"> : {kind}'


def write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    index = rt.ParameterIndex()
    for key, array in arrays.items():
        index.add_buffer(key, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    try:
        index.create_archive_file(str(path))
    except (RuntimeError, ValueError) as error:
        raise ProfilerError(f"cannot write {path}: {summary_of(error)}") from None


def read_archive(path: Path) -> dict[str, Array]:
    """Map each parameter's bytes with numpy. IREE's own map would be reported as leaked at exit,
    since a module that embeds a parameter never lets go of it."""
    index = parameter_index(path)
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    return {
        key: mapped[entry.file_storage[1] :][: entry.length]
        if entry.is_file
        else np.resize(np.frombuffer(entry.splat_pattern, np.uint8), entry.length)
        for key, entry in index.items()
    }


def globals_of(module: Any) -> dict[str, Any]:
    ops = (view.operation for view in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "util.global"}


def parameter_of(declaration: Any) -> tuple[str, str] | None:
    """Return the scope and key of a global, if it is a parameter."""
    value = declaration.attributes.get("initial_value")
    is_data = isinstance(value, ir.DenseElementsAttr | ir.DenseResourceElementsAttr)
    match = None if is_data else _NAMED.match(str(value))
    return (match[1] or "", match[2]) if match else None


class Weights:
    def __init__(self, files: Sequence[tuple[str, Path]]) -> None:
        self._files = list(files)
        self._arrays = {
            (scope, key): array
            for scope, path in files
            for key, array in read_archive(path).items()
        }

    def bytes_of(self, scope: str, key: str) -> Array | None:
        return self._arrays.get((scope, key))

    def declare(self, module: Any, array: Array, kind: str) -> str:
        """Add a global that holds the array, unless an equal one is there. Returns its symbol."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        digest = hashlib.sha256(data.data)
        digest.update(kind.encode())
        symbol = f"prepared_{digest.hexdigest()[:24]}"
        if symbol not in ir.SymbolTable(module.operation):
            self._arrays[PREPARED_SCOPE, symbol] = data
            parsed = ir.Module.parse(parameter_global(symbol, PREPARED_SCOPE, kind), module.context)
            parsed.body.operations[0].move_before(module.body.operations[0])
        return symbol

    def used(self, module: Any, scopes: Container[str]) -> dict[Any, Array]:
        """Return the bytes of each global in these scopes."""
        named = {op: parameter_of(op) for op in globals_of(module).values()}
        return {op: self._arrays[key] for op, key in named.items() if key and key[0] in scopes}

    def files_for(self, module: Any, archive: Path) -> tuple[tuple[str, Path], ...]:
        """List the files that a module needs, and write its prepared weights to `archive`."""
        used = self.used(module, [PREPARED_SCOPE])
        if used:
            write_archive(archive, {op.attributes["sym_name"].value: a for op, a in used.items()})
        scopes = {key[0] for op in globals_of(module).values() if (key := parameter_of(op))}
        files = [*self._files, (PREPARED_SCOPE, archive)]
        return tuple((scope, path) for scope, path in files if scope in scopes)

    def embed(self, module: Any) -> None:
        """Put the weights that came inside the model, and those that we made, into the module."""
        for op, data in self.used(module, [IMPORTED, PREPARED_SCOPE]).items():
            op.attributes["initial_value"] = ir.DenseResourceElementsAttr.get_from_buffer(
                data,
                op.attributes["sym_name"].value,
                op.attributes["type"].value,
                alignment=16,
                context=module.context,
            )

    def move_to_prepared(self, module: Any) -> None:
        """Move the imported weights to the prepared scope, so that one file holds them all."""
        for op, data in self.used(module, [IMPORTED]).items():
            symbol = op.attributes["sym_name"].value
            self._arrays[PREPARED_SCOPE, symbol] = data
            named = parameter_global(symbol, PREPARED_SCOPE, str(op.attributes["type"].value))
            attribute = ir.Attribute.parse(named.partition(" = ")[2], module.context)
            op.attributes["initial_value"] = attribute
