"""Branches and loops. IREE's loops carry values of fixed types, and cannot stack their results."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from ..inference import contradicts
from ..writer import UnsupportedError, Writer, array_of, dtype_of, rank_of, rule
from .functions import inline

Body = Callable[[Writer, Value, Sequence[Value]], Sequence[Value]]
"""A loop's body takes a writer, the trip's number and the states. It returns the next states, and
then the rows of any stacked results."""
_FOREVER = 2**63 - 1


@rule("If")
def decided_branch(w: Writer, condition: Value, **branches: ir.Graph) -> list[Value] | None:
    if (known := array_of(condition)) is None:
        return None
    return inline(w, branches["then_branch" if known.item() else "else_branch"], [])


def _carrying_loop(
    w: Writer, trips: Value, states: Sequence[Value], body: Body, *, stops: bool = False
) -> Sequence[Value]:
    """Write a Loop that only carries states. If it `stops`, the first says whether to go on,
    and IREE ignores `trips` and does not number them."""

    def argument(first: Value, second: Value) -> Value:
        """A size is static if the first trip leaves it as it was."""
        if rank_of(first) != rank_of(second):
            raise UnsupportedError("a value that it carries changes its rank between trips")
        pairs = zip(first.shape or (), second.shape or (), strict=True)
        shape = [a if isinstance(a, int) and a == b else None for a, b in pairs]
        return Value(name=w.editor.new_name(), type=first.type, shape=ir.Shape(shape))

    zero, true = w.constant(0), w.constant(True)
    end = ir.node("Identity", [], name=w.node.name, num_outputs=0)
    arguments = list(map(argument, (zero, true, *states), (zero, true, *body(w, zero, states))))
    number, condition, *carried = arguments
    graph = ir.Graph(arguments, [], nodes=[end], name=w.editor.new_name())
    with Writer(w.editor, end) as inner:
        results = body(inner, number, carried)
        pairs = zip(
            (condition, *carried), (results[0] if stops else condition, *results), strict=True
        )
        for old, new in pairs:
            if contradicts(old.shape, new.shape) or rank_of(old) != rank_of(new):
                raise UnsupportedError("a value that it carries changes its shape between trips")
            graph.outputs.append(inner.copy(new, like=old))
    graph.remove(end)
    first = states[0] if stops else true
    finals = w.write_many(len(states), "Loop", trips, first, *states, body=graph, is_final=True)
    for final, like in zip(finals, carried, strict=True):
        final.type, final.shape = like.type, like.shape
    return finals


def row_of(w: Writer, x: Value, number: Value) -> Value:
    """Read the row of a trip, which needs no guard and no copy."""
    result = w.write("ReadRow", x, number, is_final=True)
    result.type, result.shape = x.type, ir.Shape((x.shape or ())[1:])
    return result


def _with_row(w: Writer, x: Value, number: Value, row: Value) -> Value:
    result = w.write("WriteRow", x, number, row, is_final=True)
    result.type, result.shape = x.type, x.shape
    return result


def loop(w: Writer, trips: Value, states: Sequence[Value], body: Body) -> Sequence[Value]:
    """Write a loop, and return its last states and its stacked rows."""
    count, trips = len(states), w.Max(w.reshape(trips), 0)
    # Of a first trip outside the loop, only what gives the rows their shapes is kept.
    rows = body(w, w.constant(0), states)[count:]
    stacks = [w.full(w.sizes(w.reshape(trips, 1), w.Shape(row)), 0, dtype_of(row)) for row in rows]
    if array_of(trips) == 0:
        return [*states, *stacks]

    def stacking(w: Writer, number: Value, carried: Sequence[Value]) -> list[Value]:
        results = body(w, number, carried[:count])
        pairs = zip(carried[count:], results[count:], strict=True)
        return [*results[:count], *(_with_row(w, stack, number, row) for stack, row in pairs)]

    return _carrying_loop(w, trips, [*states, *stacks], stacking)


@rule("Loop")
def general_loop(
    w: Writer, trips: Value | None, condition: Value | None, *states: Value, body: ir.Graph
) -> Sequence[Value] | None:
    """A loop that stops by itself and stacks its results is run once more, to count its trips."""
    maker, has_rows = body.outputs[0].producer(), len(body.outputs) > len(states) + 1
    is_passed_on = maker and maker.op_type == "Identity" and maker.inputs[0] is body.inputs[1]
    if trips and is_passed_on and array_of(condition) and not has_rows:
        return None
    limit = w.reshape(trips) if trips else w.constant(_FOREVER)
    condition = w.reshape(condition) if condition else w.constant(True)

    def trip(w: Writer, number: Value, carried: Sequence[Value]) -> list[Value]:
        return inline(w, body, [number, w.constant(True), *carried])

    def counting(w: Writer, _: Value, carried: Sequence[Value]) -> list[Value]:
        _, number, *own = carried
        again, *results = trip(w, number, own)
        return [
            w.And(w.reshape(again), w.Less(number + 1, limit)),
            number + 1,
            *results[: len(own)],
        ]

    if is_passed_on or array_of(body.outputs[0]):
        trips = w.Where(condition, limit, 0)
    else:
        starts = [w.And(condition, w.Greater(limit, 0)), w.constant(0), *states]
        _, trips, *finals = _carrying_loop(w, limit, starts, counting, stops=True)
        if not has_rows:
            return finals
    return loop(w, trips, states, lambda *given: trip(*given)[1:])


def flipped(w: Writer, x: Value, axis: int = 0) -> Value:
    return w.Slice(x, [-1], [-_FOREVER], [axis], [-1])


@rule("Scan")
def scan(
    w: Writer, *inputs: Value, body: ir.Graph, num_scan_inputs: int, **ways: Any
) -> list[Value]:
    if w.opset < 9:
        raise UnsupportedError("its form is that of opset 8", "Export the model with a later opset")
    states, count = inputs[:-num_scan_inputs], len(inputs) - num_scan_inputs

    def way(name: str, place: int) -> int:
        return int(ways[name][place]) if name in ways else 0

    sources = []
    for place, x in enumerate(inputs[count:]):
        x = w.moved(x, way("scan_input_axes", place), 0)
        sources.append(flipped(w, x) if way("scan_input_directions", place) else x)

    def trip(w: Writer, number: Value, carried: Sequence[Value]) -> list[Value]:
        return inline(w, body, [*carried, *(row_of(w, x, number) for x in sources)])

    results = list(loop(w, w.size(sources[0], 0), states, trip))
    for place, x in enumerate(results[count:]):
        x = flipped(w, x) if way("scan_output_directions", place) else x
        results[count + place] = w.moved(x, 0, way("scan_output_axes", place))
    return results
