"""Keeping a table that is only looked up in as narrow a type as holds it."""

from math import prod

import numpy as np

from ...emitters.builder import tensor_type
from ..graph.graph import Graph
from ..graph.interpreter import Interpreter
from ..graph.ir import element_of, static_shape, users_of
from ..weights import IMPORTED, parameter_of
from .editor import Editor

_SMALLEST_TABLE = 1 << 20


def narrow_tables(graph: Graph) -> None:
    """Store f32 embeddings that are exact in bf16 as 16 bits."""
    editor = Editor(graph)
    for op in graph.ops:
        if op.name != "util.global.load" or element_of(op.result) != "f32":
            continue
        shape, users = static_shape(op.result) or (), users_of(op.result)
        scope, _ = parameter_of(graph.globals[op.attributes["global"].value]) or ("", "")
        is_looked_up = {user.name for user in users} == {"tensor.extract"}
        if scope != IMPORTED or not is_looked_up or prod(shape) < _SMALLEST_TABLE:
            continue
        halves = Interpreter(graph).array(op.result).view(np.uint16).reshape(-1, 2)
        if halves[:, 0].any():
            continue
        table = editor.load(halves[:, 1], tensor_type(shape, "i16"), op)
        indices = [f"%i{axis}" for axis in range(len(shape))]
        parameters = ", ".join(f"{each}: index" for each in indices)
        lookup = f"""func.func @lookup(%table: {table.type}, {parameters}) -> f32 {{
          %half = tensor.extract %table[{", ".join(indices)}] : {table.type}
          %low = arith.extui %half : i16 to i32
          %shift = arith.constant 16 : i32
          %bits = arith.shli %low, %shift : i32
          %float = arith.bitcast %bits : i32 to f32
          return %float : f32
        }}"""
        for user in users:
            (wide,) = editor.splice(lookup, [table, *list(user.operands)[1:]], user)
            user.result.replace_all_uses_with(wide)
