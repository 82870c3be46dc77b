"""Reading the op that importers write to resample or to pad along one axis."""

from dataclasses import dataclass

from ...core.sizes import Size
from ..graph.graph import Graph
from ..graph.ir import Op, Value, body_of, integer_attribute, name_of_producer, producer


@dataclass(frozen=True)
class Interpolation:
    """See `emitters.interpolation`."""

    source: Value
    axis: int
    taps: int
    tables: tuple[Value, ...]
    """The indices, and any weights."""


def is_lookup(graph: Graph, op: Op) -> bool:
    """Tell whether the op computes each element from ones that it extracts itself."""
    is_bare = op.name == "linalg.generic" and len(op.operands) == 1 and graph.is_elementwise(op)
    return is_bare and any(inner.name == "tensor.extract" for inner in body_of(op))


def _operands(value: Value, name: str) -> list[Value]:
    op = producer(value)
    return list(op.operands) if op and op.name == name else []


def _is_loop(graph: Graph, op: Op, value: Value, loop: int) -> bool:
    if (inner := producer(value)) and inner.name == "linalg.index":
        return integer_attribute(inner, "dim") == loop
    return (graph.shape(op.result) or ())[loop] == 1 and graph.sizes.integer(value) == 0


def _read_along(graph: Graph, op: Op, read: Value) -> tuple[Value, int, Value] | None:
    """Return the tensor, the axis and the index of an element that is in place on other axes."""
    source, *place = _operands(read, "tensor.extract") or [read]
    old, new = graph.shape(source) or (), graph.shape(op.result) or ()
    if not place or len(old) != len(new):
        return None
    moved = [n for n, at in enumerate(place) if old[n] != new[n] or not _is_loop(graph, op, at, n)]
    return (source, moved[0], place[moved[0]]) if len(moved) == 1 else None


def interpolation_of(graph: Graph, op: Op) -> Interpolation | None:
    if not is_lookup(graph, op):
        return None
    terms = [body_of(op)[-1].operands[0]]
    while pair := _operands(terms[0], "arith.addf"):
        terms[:1] = pair
    found = set()
    for tap, term in enumerate(terms):
        read, *weights = _operands(term, "arith.mulf") or [term]
        if not (along := _read_along(graph, op, read)) or bool(weights) != (len(terms) > 1):
            return None
        source, axis, at = along
        clamped = _operands((_operands(at, "arith.index_cast") or [at])[0], "arith.maxsi")
        lowered = _operands(clamped[0], "arith.minsi") if clamped else []
        ends = [graph.sizes.integer(pair[1]) for pair in (clamped, lowered) if pair]
        if ends != [0, (graph.shape(source) or ())[axis] - 1]:
            return None
        entries = [_operands(each, "tensor.extract") for each in (lowered[0], *weights)]
        shape = len(terms), (graph.shape(op.result) or ())[axis]
        if not all(
            len(entry) == 3
            and (graph.shape(entry[0]), graph.sizes.integer(entry[1])) == (shape, tap)
            and _is_loop(graph, op, entry[2], axis)
            for entry in entries
        ):
            return None
        found.add(Interpolation(source, axis, len(terms), tuple(entry[0] for entry in entries)))
    return found.pop() if len(found) == 1 else None


def repeated_along(graph: Graph, value: Value, source: Value, axis: int) -> list[Size] | None:
    """If a value is just a few of the source's slices along an axis, list their places."""
    op, shape = producer(value), graph.shape(value) or ()
    if op is None or not is_lookup(graph, op) or not isinstance(count := shape[axis], int):
        return None
    read = body_of(op)[-1].operands[0]
    along = name_of_producer(read) == "tensor.extract" and _read_along(graph, op, read)
    if not along or along[:2] != (source, axis):
        return None
    # Only the loop along the axis may take part in the index.
    waiting, places = [along[2]], []
    while waiting:
        if (inner := producer(waiting.pop())) and inner.parent == op:
            if inner.name == "linalg.index" and integer_attribute(inner, "dim") != axis:
                return None
            waiting += inner.operands
    for step in range(count):
        known = graph.sizes.within(op, [step if n == axis else 0 for n in range(len(shape))])
        at = known.get(along[2], graph.sizes.integer(along[2]))
        if not isinstance(at, Size):
            return None
        places.append(at)
    return places
