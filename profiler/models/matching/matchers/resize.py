"""The matcher of images that are resampled along some of their axes, one after another."""

from collections.abc import Container, Iterator
from dataclasses import replace
from math import prod

from ....core.sizes import highest, variables_of
from ....operations.resize import MOST_TAPS, Resize
from ...graph.graph import Graph, View
from ...graph.ir import Op, element_of, integer_attribute, users_of
from ..images import follows_window
from ..interpolations import interpolation_of, is_lookup
from ..match import Match, Reading
from ..regions import fuse

# Fewer channels than this are not worth moving to the end, if they are not there already.
_FEWEST_CHANNELS = 8


def resize_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    first = interpolation_of(graph, op)
    if not first or element_of(op.result) != "f32" or _is_margin(op, first.axis):
        return
    ops, steps = [op], [first]
    while len(users := {user.parent for user in users_of(ops[-1].result)}) == 1:
        step = (
            (user := users.pop()) in graph.places
            and user not in taken
            and interpolation_of(graph, user)
        )
        if not step or step.source != ops[-1].result or step.axis <= steps[-1].axis:
            break
        if prod(each.taps for each in (*steps, step)) > MOST_TAPS:
            break
        ops.append(user)
        steps.append(step)
    rank = len(shape := graph.shape(first.source) or ())
    is_last = first.axis == 1  # Then the model has its channels last too.
    channel, *axes = (rank - 1, *range(1, rank - 1)) if is_last else range(1, rank)
    if (
        rank not in (3, 4, 5)
        or {each.axis for each in steps} - {*axes}
        or variables_of([shape[channel]])
    ):
        return
    if highest(shape[channel]) < _FEWEST_CHANNELS and not (
        is_last or follows_window(graph, first.source)
    ):
        return
    image = graph.dense_view(first.source).layout.grouped([n] for n in (0, *axes, channel))
    whole, taps = graph.dense_view(ops[-1].result).layout, {each.axis: each.taps for each in steps}
    new_size = tuple(whole.shape[axis] for axis in axes)
    operation = Resize.of(image.shape, new_size, [taps.get(axis, 0) for axis in axes])
    fusion = fuse(graph, ops[-1], whole.grouped([[], [0, *axes], [channel]]), "", taken)
    tables = (graph.dense_view(table) for each in steps for table in each.tables)
    match = fusion.match(operation, View(first.source, image), *tables)
    yield replace(match, ops=match.ops.union(ops))


def _is_margin(op: Op, axis: int) -> bool:
    """What pads an image is joined to it along the same axis."""
    users = users_of(op.result)
    return any(u.name == "tensor.concat" and integer_attribute(u, "dim") == axis for u in users)


READINGS = [Reading("resize", 1, is_lookup, resize_matches)]
