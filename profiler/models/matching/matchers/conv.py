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
from ..windows import window_operands


def conv_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    nest = product_nest(graph, op)
    *factors, combiner = factors_of(graph, op, nest.views)
    for factor in factors:
        plain_factor(factor)
    found = window_operands(graph, op, nest, 0)
    fusion = fuse(graph, op, found.frame, combiner, taken)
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
        yield replace(fusion.match(operation, found.image, view), in_place=found.in_place)


READINGS = [Reading("conv", 1, is_convolution, conv_matches)]
