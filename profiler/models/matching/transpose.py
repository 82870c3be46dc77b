"""Transposes of a product's result, such as those of attention's heads.

IREE cannot fuse them into explicit loops, and is slow at them alone.
"""

from collections.abc import Container
from typing import Any

from ...operations.base import Operation
from ...operations.transpose import Transpose
from ..bindings import element_of, static_shape
from .softmax import SHORTEST_ROW, reshapes_of


def match_transpose(op: Any, products: Container[Any]) -> tuple[Operation, Any] | None:
    if op.name != "linalg.transpose" or element_of(op.result) != "f32":
        return None
    source, order = op.operands[0], tuple(op.attributes["permutation"])
    shape = static_shape(source)
    if not shape or shape[-1] < SHORTEST_ROW or order[-1] != len(order) - 1:
        return None
    if list(order) == sorted(order) or not any(each in products for each in reshapes_of(source)):
        return None
    return Transpose("transpose", shape, order), source
