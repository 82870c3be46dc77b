"""Ops of our own, which decompositions leave in a program and which are then written in linalg."""

from collections.abc import Iterator

import torch
from iree.compiler import ir

from ...graph.ir import Module, Op, Value, defining_op, ops_of_functions

LIBRARY = torch.library.Library("dispatch_profiler", "FRAGMENT")


def own_ops(module: Module, name: str) -> Iterator[Op]:
    """Yield each op of this name with the insertion point before it, and then erase it."""
    for op in ops_of_functions(module):
        if op.name == "torch.operator" and f"profiler.{name}" in op.attributes["name"].value:
            with module.context, op.location, ir.InsertionPoint(op):
                yield op
            op.erase()


def integer_of(constant: Value) -> int:
    return int(defining_op(constant).attributes["value"].value)
