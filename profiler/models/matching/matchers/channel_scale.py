"""The matcher of an NCHW image times factors that the model computes for each channel."""

from collections.abc import Container, Iterator

from ....core.sizes import variables_of
from ....operations.channel_scale import ChannelScale
from ...graph.graph import Graph, View
from ...graph.ir import Op, body_of, element_of
from ..match import Match, Reading
from ..row_programs import row_program


def channel_scale_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    nest = graph.nest(op)
    if not nest or len(nest.sizes) != 4:
        return
    if [each.name for each in body_of(op)[:-1]] != ["arith.mulf"]:
        return
    frame = graph.dense_view(op.result).layout.grouped([[0], [2, 3], [1]])
    images, rows, length = frame.shape
    if variables_of([length]) or 1 in (rows, length):
        return
    operation = ChannelScale.sized(ChannelScale.kinds[0], images=images, rows=rows, length=length)
    match = row_program(graph, frozenset([op]), View(op.result, frame), lambda _: operation)
    is_by_channel = [each.dims.removeprefix("b") for each in match.epilogue.operands] == ["n"]
    if is_by_channel and not graph.is_constant(match.operands[1].base):
        yield match


def _is_float_elementwise(graph: Graph, op: Op) -> bool:
    return graph.is_elementwise(op) and element_of(op.result) == "f32"


READINGS = [Reading("channel_scale", 1, _is_float_elementwise, channel_scale_matches)]
