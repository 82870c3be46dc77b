"""The matcher of convolutions, in any layout."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial

from ....core.sizes import highest
from ....operations.conv import Conv
from ....operations.epilogues import nearest_steps
from ....operations.product import NARROW_WEIGHTS
from ...graph.expressions import Expressions
from ...graph.graph import Graph
from ...graph.ir import Op, element_of
from ..factors import factors_of, only_widens, plain_factor, type_fields_of
from ..match import COLUMNS, Match, Reading
from ..products import is_convolution, product_nest
from ..regions import fuse
from ..windows import FEW_CHANNELS, holds, sliding_of


def conv_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views)
    for factor in factors:
        plain_factor(factor)
    sliding = sliding_of(graph, op, nest, partial(holds, graph, 0))
    fusion = fuse(graph, op, sliding.frame, combiner, taken)
    filters = [sliding.filters]
    if not graph.literal(sliding.filters):
        stored = plain_factor(Expressions(graph, partial(only_widens, graph)).of(sliding.filters))
        if element_of(sliding.image.base) == "f32" and stored.element in NARROW_WEIGHTS:
            filters.insert(0, stored.loaded)
    for view in dict.fromkeys(filters):
        operation = Conv.of(
            sliding.window,
            highest(sliding.frame.shape[COLUMNS]),
            sliding.images,
            **type_fields_of(*map(element_of, (sliding.image.base, view.base, op.result))),
            constant_weights=graph.is_constant(view.base),
            tail=nearest_steps(fusion.epilogue, element_of(op.result)),
        )
        in_place = [0] if sliding.window.channels <= FEW_CHANNELS else []
        yield replace(fusion.match(operation, sliding.image, view), in_place=frozenset(in_place))


READINGS = [Reading("conv", 1, is_convolution, conv_matches)]
