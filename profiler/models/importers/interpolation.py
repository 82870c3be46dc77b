"""Writing a resampling along one axis in linalg, among the ops of the torch dialect.

IREE's own resizes are right in few modes, and its gathers need guards, which this does not.
"""

from collections.abc import Sequence

from ...emitters.builder import Function
from ...emitters.guards import refusal
from ...emitters.interpolation import interpolated
from ..graph.ir import Value
from .linalg_in_torch import spliced, unbounded_tensor


def write_interpolation(operands: Sequence[Value], axis: int, like: Value) -> Value:
    """The operands are the source, the indices and any weights, as torch tensors."""
    function = Function("interpolation")
    tensors = list(map(unbounded_tensor, ("%source", "%indices", "%weights"), operands))
    old, new = (function.index(size) for size in (tensors[0].shape[axis], tensors[1].shape[1]))
    needed = function.value("needed", f"arith.minsi {new}, {function.index(1)} : index")
    has_pixels = function.value("has_pixels", f"arith.cmpi sle, {needed}, {old} : index")
    function.line(refusal(has_pixels, "an empty axis cannot be resized, or padded with its own"))
    result = interpolated(function, tensors[0], axis, *tensors[1:])
    return spliced(function, dict(zip(tensors, operands, strict=True)), result, like)
