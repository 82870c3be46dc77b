"""Writing a grouped convolution in linalg, among the ops of the torch dialect.

IREE's own lowering fails on groups in three dimensions, and on most with a dynamic size.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...core.sizes import floor_divided, largest
from ...emitters import linalg
from ...emitters.builder import Function
from ...emitters.guards import refusal
from ..graph.ir import Value
from .linalg_in_torch import spliced, unbounded_tensor


def write_grouped_convolution(
    operands: Sequence[Value],
    groups: int,
    strides: Sequence[int],
    dilations: Sequence[int],
    like: Value,
) -> Value:
    """The operands are a padded image and the filters, with their channels first."""
    function = Function("convolution")
    given = list(map(unbounded_tensor, ("%image", "%filters"), operands))
    image, filters = given
    (images, _, *size), (count, depth, *kernel) = image.shape, largest(filters.shape)
    given[0] = image = replace(image, shape=(images, groups * depth, *size))
    output = []
    for length, extent, stride, gap in zip(size, kernel, strides, dilations, strict=True):
        room = length - (extent - 1) * gap - 1
        fits = f"arith.cmpi sge, {function.index(room)}, {function.index(0)} : index"
        function.line(refusal(function.value("fits", fits), "an image is smaller than a filter"))
        output.append(floor_divided(room, stride) + 1)
    image = linalg.reshape(function, image, (images, groups, depth, *size))
    filters = linalg.reshape(function, filters, (groups, count // groups, depth, *kernel))
    sums = function.zeros((images, groups, count // groups, *output), image.element)
    pixels, taps = "dhw"[: len(size)], "qrs"[: len(size)]
    axes = zip(pixels, strides, taps, dilations, strict=True)
    read = [f"{at} * {stride} + {tap} * {gap}" for at, stride, tap, gap in axes]
    dims = [*"ngc", *read], f"gfc{taps}", f"ngf{pixels}"
    sums = linalg.contraction(function, f"ngf{pixels}c{taps}", dims, (image, filters, sums), ())
    result = linalg.reshape(function, sums, (images, count, *output))
    return spliced(function, dict(zip(given, operands, strict=True)), result, like)
