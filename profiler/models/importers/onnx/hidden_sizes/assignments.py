"""Assignments to a slice, such as `x[..., 0] = y`, which PyTorch exports as a scatter."""

from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from .....core.sizes import Shape, Size, count_of, lowest
from ..writer import Writer, array_of

ShapeOf = Callable[[Value | None], Shape | None]


def without_scatter(w: Writer, shape_of: ShapeOf) -> Value | None:
    """Write a ScatterND whose indices run over whole axes, but for a fixed part of one."""
    data, indices, updates = w.node.inputs
    shape, joiner = shape_of(data), indices.producer()
    sizes = (shape_of(indices) or ())[:-1]
    if w.node.attributes.get_string("reduction", "none") != "none" or shape is None:
        return None
    if not joiner or joiner.op_type != "Concat" or len(joiner.inputs) != len(sizes):
        return None
    if shape_of(updates) != (*sizes, *shape[len(sizes) :]):
        return None
    starts = []
    for axis, column in enumerate(joiner.inputs):
        if shape_of(column) != (*sizes, 1):
            return None
        starts.append(_start_of_run(column, axis, sizes[axis], shape_of))
    parts = [a for a, start in enumerate(starts) if start != 0 or sizes[a] != shape[a]]
    if None in starts or len(parts) > 1:
        return None
    return (
        _assigned(w, shape, parts[0], starts[parts[0]] or 0, sizes[parts[0]]) if parts else updates
    )


def _assigned(w: Writer, shape: Shape, axis: int, start: int, count: Size) -> Value | None:
    data, _, updates = w.node.inputs
    size = shape[axis]
    if not isinstance(count, int) or start < 0 or start + count > lowest(size):
        return None
    if count == 1:  # This fuses with the ops around it.
        return w.Where(w.Equal(w.indices(data, axis), start), updates, data)
    before = [w.part(data, 0, start, axis)] if start else []
    after = [w.part(data, start + count, 2**62, axis)] if start + count != size else []
    return w.Concat(*before, updates, *after, axis=axis)


def _start_of_run(column: Value, axis: int, count: Size, shape_of: ShapeOf) -> int | None:
    """Return the first index of a column that rises by one along `axis`, and along no other."""
    after = len(shape_of(column) or ()) - 1 - axis
    while (shape := shape_of(column)) is not None and (maker := column.producer()):
        source = shape_of(maker.inputs[0]) if maker.inputs else None
        if maker.op_type == "Unsqueeze" and source == shape[:-1] and after:
            after -= 1
        elif maker.op_type != "Expand":
            break
        column = maker.inputs[0]
    if shape is None or count_of(shape) != count:
        return None
    if count != 1 and (after >= len(shape) or shape[-1 - after] != count):
        return None
    while (maker := column.producer()) and maker.op_type in ("Reshape", "Unsqueeze"):
        column = maker.inputs[0]
    if (array := array_of(column)) is not None:
        return int(array.flat[0]) if array.size and (np.diff(array.ravel()) == 1).all() else None
    if not maker or maker.op_type != "Range":
        return None
    start, step = (array_of(maker.inputs[place]) for place in (0, 2))
    return int(start) if start is not None and step == 1 else None
