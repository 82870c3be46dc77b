"""The matcher of convolutions, in any layout."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

from ....core.sizes import count_of, highest, is_at_most
from ....emitters.layouts import Layout
from ....operations.conv import Conv
from ....operations.epilogues import nearest_steps
from ....operations.product import NARROW_WEIGHTS
from ...graph.expressions import Expressions
from ...graph.graph import Graph, View
from ...graph.ir import Op, element_of, users_of
from ..factors import factors_of, only_widens, plain_factor, type_fields_of
from ..images import parts_of
from ..match import COLUMNS, Match, Reading
from ..products import is_convolution, product_nest
from ..regions import Fusion, frames_in, fuse
from ..windows import WindowOperands, window_operands


def conv_matches(
    graph: Graph, op: Op, taken: Container[Op], *, splits: bool = True
) -> Iterator[Match]:
    """With `splits`, a concatenated image is read in its parts, which trail the operands."""
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views)
    for factor in factors:
        plain_factor(factor)
    found = window_operands(graph, op, nest, 0, takes_borders=True)
    fusion = fuse(graph, op, found.frame, combiner, taken)
    if (reordered := _for_pixel_shuffle(graph, found, fusion)) is not None:
        found, fusion = reordered, fuse(graph, op, reordered.frame, combiner, taken)
    window = found.sliding.window
    image, *joined = (
        parts_of(graph, found.image) if splits and window.groups == 1 else [found.image]
    )
    filters = [found.filters]
    if not graph.literal(found.filters):
        stored = plain_factor(Expressions(graph, partial(only_widens, graph)).of(found.filters))
        if element_of(found.image.base) == "f32" and stored.element in NARROW_WEIGHTS:
            filters.insert(0, stored.loaded)
    for view in dict.fromkeys(filters):
        operation = Conv.of(
            found.sliding,
            highest(found.frame.shape[COLUMNS]),
            **type_fields_of(*map(element_of, (found.image.base, view.base, op.result))),
            constant_weights=graph.is_constant(view.base),
            tail=nearest_steps(fusion.epilogue, element_of(op.result)),
        )
        match = fusion.match(operation, image, view)
        operands = (*match.operands, *joined)
        strided = frozenset([0, *range(len(match.operands), len(operands))])
        in_place = frozenset() if joined else found.in_place
        yield replace(match, operands=operands, in_place=in_place, strided=strided)


def _for_pixel_shuffle(
    graph: Graph, found: WindowOperands, fusion: Fusion
) -> WindowOperands | None:
    """Order the filters so that the channels which a shuffle leaves to a pixel lie side by side."""
    ops, value = list[Op](), fusion.result
    while len(users := users_of(value)) == 1 and users[0] in graph.places:
        if len(users[0].results) != 1 or not graph.copied_view(users[0].result):
            break
        ops.append(users[0])
        value = users[0].result
    frame = frames_in(graph, ops, View(fusion.result, fusion.frame)).get(value)
    split, columns = (
        frame.axes[COLUMNS] if frame else (),
        [found.frame.axes[-1], found.filters.layout.axes[-1]],
    )
    is_shuffled = len(split) > 1 and split[-1][1] == 1 and is_at_most(split[1][1], split[0][1])
    if not is_shuffled or found.sliding.window.groups > 1 or any(len(own) > 1 for own in columns):
        return None
    channels, cells = split[0][0], count_of(size for size, _ in split[1:])

    def reordered(layout: Layout) -> Layout:
        ((_, stride),) = layout.axes[-1]
        return Layout.of(
            [*layout.axes[:-1], [(cells, stride), (channels, stride * cells)]], layout.offset
        )

    filters = View(found.filters.base, reordered(found.filters.layout))
    return replace(found, filters=filters, frame=reordered(found.frame))


READINGS = [Reading("conv", 1, is_convolution, conv_matches)]
