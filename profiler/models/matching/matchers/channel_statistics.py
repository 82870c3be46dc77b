"""The matchers of group norms, instance norms and global pools, on images [image, channel, ...]."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ....core.sizes import Size, count_of, highest, quotient, variables_of
from ....emitters.epilogue import IDENTITIES, REDUCE
from ....emitters.layouts import Layout
from ....operations.channel_statistics import GlobalPool, GroupNorm
from ....operations.epilogues import nearest_steps
from ...graph.expressions import SIZE, Expressions, Node, UnreadableError, reduction_of
from ...graph.graph import Graph, LoopNest, View
from ...graph.ir import Op, Value, body_arguments, body_of, defining_op, element_of, users_of
from ...graph.sizes import RESHAPES
from ..images import follows_window
from ..match import Match, Reading
from ..regions import fuse, regions_after

_SUM, _MAXIMUM = "arith.addf", "arith.maximumf"
# Where a norm's length is dynamic, it is worth moving this many channels to the end.
_FEWEST_CHANNELS = 4


def _combiner_of(graph: Graph, op: Op) -> str:
    """If the op just sums the last axes of its operand, or takes their maximum, say which."""
    is_plain = op.name.startswith("linalg.") and (len(op.operands), len(op.results)) == (2, 1)
    nest = graph.nest(op) if is_plain and element_of(op.operands[0]) == "f32" else None
    if nest is None or not nest.reduced or not nest.over_result(-1).is_dense:
        return ""
    if not nest.views[0].layout.grouped([nest.loops_of(-1), nest.reduced]).is_dense:
        return ""
    with suppress(UnreadableError):
        term, combiner = reduction_of(op, body_of(op)[-1].operands[0], 1)
        is_bare = term == body_arguments(op)[0] and graph.is_whole(nest.views[0])
        if is_bare and graph.is_filled_with(op.operands[1], IDENTITIES[combiner]):
            return combiner if combiner in (_SUM, _MAXIMUM) else ""
    return ""


def _stages(graph: Graph, op: Op) -> list[Op]:
    """List a reduction, and those that go on with it: importers take a long sum in stages."""
    ops, passed = [op], list[Op]()
    while len(users := users_of((passed or ops)[-1].result)) == 1 and users[0] in graph.places:
        passed.append(users[0])
        if _combiner_of(graph, users[0]) == _combiner_of(graph, op):
            ops, passed = ops + passed, []
        elif users[0].name not in RESHAPES:
            break
    return ops


def _as_image(graph: Graph, value: Value, rows: Size) -> tuple[View, int] | None:
    """See a value as [image, pixel, channel], with the groups of channels that are its `rows`."""
    for view in reversed(graph.origins(graph.dense_view(value))):
        shape = graph.shape(view.base) or ()
        if len(shape) < 3 or not view.layout.is_dense or not graph.is_whole(view):
            continue
        groups = quotient(rows, shape[0])
        if isinstance(groups, int) and isinstance(shape[1], int) and shape[1] % groups == 0:
            layout = Layout.dense([*shape[:2], count_of(shape[2:])])
            return View(view.base, layout.grouped([[0], [2], [1]])), groups
    return None


def _reduced_image(graph: Graph, stages: Sequence[Op]) -> tuple[View, int] | None:
    rows = graph.count(stages[-1].result)
    found = rows and _as_image(graph, stages[0].operands[0], rows)
    if not found:
        return None
    _, pixels, channels = found[0].layout.shape
    is_dynamic = not isinstance(pixels, int) and highest(channels) >= _FEWEST_CHANNELS
    return found if is_dynamic or follows_window(graph, found[0].base) else None


def _sizes_of(image: View) -> dict[str, Size]:
    return dict(zip(("images", "pixels", "channels"), image.layout.shape, strict=True))


def global_pool_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    stages, shape = _stages(graph, op), graph.shape(op.operands[0]) or ()
    image, groups = _reduced_image(graph, stages) or (None, 0)
    is_window = len(stages) == 1 and len(shape) == 4 and not variables_of(shape[1:])
    if image and groups == image.layout.shape[-1] and not is_window:  # That is an `avg_pool2d`.
        kind = GlobalPool.kinds[_combiner_of(graph, op) == _MAXIMUM]
        operation = GlobalPool.sized(kind, **_sizes_of(image))
        frame = Layout.dense([1, *operation.result_shape])
        match = fuse(graph, stages[-1], frame, "", taken).match(operation, image)
        yield replace(match, ops=match.ops.union(stages))


class _StagedSums(Expressions):
    """This reads a sum that is taken in stages as one, along the last axis of `rows`."""

    def __init__(self, graph: Graph, ops: frozenset[Op], rows: Layout) -> None:
        super().__init__(graph, ops.__contains__)
        self._rows = rows
        firsts = (
            op
            for op in sorted(ops, key=graph.places.__getitem__)
            if _combiner_of(graph, op) == _SUM
        )
        self._sources: dict[Value, Value] = {}
        for op in firsts:
            self._sources.setdefault(_stages(graph, op)[-1].result, op.operands[0])

    def _reduction(
        self, op: Op, nest: LoopNest, views: list[View], yielded: Value, own: View
    ) -> Node:
        source, (_, rows, length) = self._sources.get(own.base), self._rows.shape
        is_by_row = own.layout == Layout.of([[], [(rows, 1)], [(length, 0)]])
        if source is None or not is_by_row or self._graph.count(source) != rows * length:
            return super()._reduction(op, nest, views, yielded, own)
        return self.node(REDUCE, [self.of(View(source, self._rows))], "f32", _SUM)


def _arguments(node: Node, op: str) -> tuple[Node, ...]:
    if node.op != op or node.element != "f32":
        raise UnreadableError
    return node.arguments


def _averaged(mean: Node, length: Size) -> Node:
    total, count = _arguments(mean, "arith.divf")
    is_length = count.attribute == repr(length) if count.op == SIZE else count.number == length
    if not is_length or total.attribute != _SUM:
        raise UnreadableError
    return _arguments(total, REDUCE)[0]


def _epsilon_of(result: Node, source: Node, length: Size) -> float:
    """Read `(x - mean) / sqrt(variance + epsilon)`, in any of the ways that it is written."""
    if result.op == "arith.divf":
        centred, root = result.arguments
        (padded,) = _arguments(root, "math.sqrt")
    else:
        centred, scale = sorted(
            _arguments(result, "arith.mulf"), key=lambda n: n.op != "arith.subf"
        )
        is_inverse = scale.op == "arith.divf" and scale.arguments[0].number == 1
        (padded,) = _arguments(
            *(scale.arguments[1], "math.sqrt") if is_inverse else (scale, "math.rsqrt")
        )
    x, mean = _arguments(centred, "arith.subf")
    variance, epsilon = sorted(_arguments(padded, _SUM), key=lambda node: node.number is not None)
    squares = _arguments(_averaged(variance, length), "arith.mulf")
    if (x, _averaged(mean, length), *squares) != (source, source, centred, centred):
        raise UnreadableError
    if epsilon.number is None or not 0 <= epsilon.number < 1:
        raise UnreadableError
    return epsilon.number


def group_norm_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    image, groups = _reduced_image(graph, _stages(graph, op)) or (None, 0)
    if image is None:
        return
    images, pixels, channels = image.layout.shape
    length = pixels * (highest(channels) // groups)
    rows = Layout.dense([1, images * groups, length])
    for region in reversed(regions_after(graph, op, taken, reduces=True)):
        if graph.count(region.result) != count_of(rows.shape):
            continue
        try:
            nodes = _StagedSums(graph, region.ops, rows)
            result, source = (nodes.of(View(v, rows)) for v in (region.result, op.operands[0]))
            epsilon = _epsilon_of(result, source, length)
        except UnreadableError:
            continue
        fusion = fuse(graph, defining_op(region.result), image.layout, "", taken)
        fields = {"groups": groups, "tail": nearest_steps(fusion.epilogue, "f32")}
        operation = GroupNorm.sized("group_norm", **_sizes_of(image), **fields, epsilon=epsilon)
        match = fusion.match(operation, image)
        yield replace(match, ops=match.ops | region.ops)
        return


def _reduces_last_axes(graph: Graph, op: Op) -> bool:
    return bool(_combiner_of(graph, op))


READINGS = [
    Reading("group_norm", 0.4, _reduces_last_axes, group_norm_matches),
    Reading("global_pool", 0.9, _reduces_last_axes, global_pool_matches),
]
