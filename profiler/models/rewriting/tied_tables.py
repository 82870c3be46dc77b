"""Looking embeddings up in the packed weights of the head that is tied to them.

A table is replaced only where every one of its elements is found there, so nothing is assumed of
the recipe that packed them.
"""

from math import prod

import numpy as np

from ...core.arrays import Array
from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import Op, element_of, static_shape, users_of
from .editor import Editor

_SMALLEST_TABLE = 1 << 16
_PANELS_AT_ONCE = 64
# A table's type has the types that hold it in panels. Bytes are pairs of nibbles.
_PACKED_AS = {"f32": ("f32", "f16", "bf16"), "i8": ("i8",)}


def share_tied_tables(graph: Graph) -> bool:
    """Tell whether any table was replaced."""
    editor, loads = Editor(graph), [op for op in graph.ops if op.name == "util.global.load"]
    packed = {op.attributes["global"].value: op for op in loads if _is_read_by(op, "flow.dispatch")}
    twins: dict[str, Op | None] = {}
    for op in loads:
        shape, symbol = static_shape(op.result) or (), op.attributes["global"].value
        if (
            len(shape) != 2
            or prod(shape) < _SMALLEST_TABLE
            or not _is_read_by(op, "tensor.extract")
        ):
            continue
        if symbol not in twins:
            twins[symbol] = next(
                (each for each in packed.values() if _holds(graph, each, op)), None
            )
        if twin := twins[symbol]:
            reference = {"global": twin.attributes["global"]}
            panels = editor.create("util.global.load", twin.result.type, [], op, **reference)
            for user in users_of(op.result):
                (found,) = editor.splice(_lookup(twin), [panels, *list(user.operands)[1:]], user)
                user.result.replace_all_uses_with(found)
    return any(twins.values())


def _is_read_by(load: Op, name: str) -> bool:
    return {user.name for user in users_of(load.result)} == {name}


def _holds(graph: Graph, packed: Op, table: Op) -> bool:
    """Tell whether panels of [step, row], or of [word, row, byte], hold a table's rows."""
    (rows, width), shape = table.result.type.shape, static_shape(packed.result) or ()
    element = element_of(table.result)
    if element_of(packed.result) not in _PACKED_AS.get(element, ()):
        return False
    if not (graph.is_constant(packed.result) and graph.is_constant(table.result)):
        return False
    if shape[3:] != ((4,) if element == "i8" else ()) or len(shape) < 3:
        return False
    panels, steps, lanes = map(int, packed.result.type.shape[:3])
    if steps * prod(shape[3:]) != width or not 0 <= panels * lanes - rows < 4 * lanes:
        return False
    try:
        stored, wanted = Interpreter(graph).arrays([packed.result, table.result])
    except NotImplementedError:
        return False
    for first in range(0, panels, _PANELS_AT_ONCE):
        own = wanted[first * lanes : (first + _PANELS_AT_ONCE) * lanes]
        found = _rows_of(stored[first : first + _PANELS_AT_ONCE])[: len(own)]
        if found.tobytes() != own.tobytes():
            return False
    return True


def _rows_of(panels: Array) -> Array:
    """A word has four steps in its bytes' low halves and the next four in their high halves."""
    by_row = panels.swapaxes(1, 2).reshape(len(panels) * panels.shape[2], -1)
    if panels.ndim == 3:
        return by_row.astype(np.float32)
    words = by_row.view(np.uint8).reshape(len(by_row), -1, 4)
    nibbles = np.concatenate([words & 15, words >> 4], -1).reshape(len(by_row), -1)
    return np.asarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4)


def _lookup(packed: Op) -> str:
    """Write what `_rows_of` does, for one element."""
    kind, element = packed.result.type, element_of(packed.result)
    read = f"%found = tensor.extract %panels[%panel, %column, %lane] : {kind}"
    if element == "i8":
        read = _NIBBLES.format(kind=kind)
    elif element != "f32":
        read = f"{read.replace('%found', '%half')}\n%found = arith.extf %half : {element} to f32"
    result = "i8" if element == "i8" else "f32"
    return f"""func.func @lookup(%panels: {kind}, %row: index, %column: index) -> {result} {{
      %lanes = arith.constant {kind.shape[2]} : index
      %panel = arith.divui %row, %lanes : index
      %lane = arith.remui %row, %lanes : index
      {read}
      return %found : {result}
    }}"""


_NIBBLES = """%one = arith.constant 1 : index
      %two = arith.constant 2 : index
      %word = arith.shrui %column, %two : index
      %odd = arith.andi %column, %one : index
      %first = arith.shli %odd, %one : index
      %second = arith.addi %first, %one : index
      %a = tensor.extract %panels[%panel, %word, %lane, %first] : {kind}
      %b = tensor.extract %panels[%panel, %word, %lane, %second] : {kind}
      %half = arith.andi %column, %two : index
      %bits = arith.shli %half, %one : index
      %shift = arith.index_cast %bits : index to i8
      %four = arith.constant 4 : i8
      %mask = arith.constant 15 : i8
      %a_moved = arith.shrui %a, %shift : i8
      %b_moved = arith.shrui %b, %shift : i8
      %low = arith.andi %a_moved, %mask : i8
      %high = arith.shli %b_moved, %four : i8
      %found = arith.ori %low, %high : i8"""
