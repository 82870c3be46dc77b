"""The matcher of attention, as one op or as a product, a softmax and a product."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

import numpy as np

from ....core.arrays import Array
from ....core.sizes import is_at_most, largest, quotient, variables_of
from ....emitters.builder import MINUS_INFINITY
from ....emitters.epilogue import CONSTANT, REDUCE, Fused
from ....operations.attention import MASKED_BELOW, Attention
from ...graph.affine import ATTENTION
from ...graph.expressions import LOAD, Expressions, Node, UnreadableError, epilogue_from
from ...graph.graph import Graph, View
from ...graph.ir import Op, body_of, element_of, producer, splat_literal, users_of
from ...graph.scalars import REDUCERS, apply_scalar_op
from ..factors import factors_of, is_sum_of_products, only_widens, values_of
from ..match import BATCH, COLUMNS, ROWS, Match, Reading, layout_of_value
from ..products import Contraction, is_contraction, is_matmul, product_nest
from ..regions import regions_after


@dataclass(frozen=True)
class _Parts:
    query: View
    key: View
    value: View
    """Query, key and value are [batch and head, position, depth]."""
    product: Node
    scores: Node
    """The softmax's input, as an expression in `product`."""
    is_safe: bool
    result: View
    ops: frozenset[Op]


def attention_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    """`op` is the whole attention, or the product of its queries and keys."""
    if parts := _from_one_op(graph, op) if op.name == ATTENTION else _from_steps(graph, op, taken):
        wide = parts.query, parts.key, parts.value
        query, key, value = (_before_widening(graph, view) for view in wide)
        if query and key and value:
            yield _match(graph, replace(parts, query=query, key=key, value=value), "bf16")
        yield _match(graph, parts, "f32")


def _from_one_op(graph: Graph, op: Op) -> _Parts:
    nest = product_nest(graph, op)
    query, key, value, out = (nest.loops_of(place) for place in (0, 1, 2, -1))
    depth = [loop for loop in query if loop in key and loop not in out]
    keys = [loop for loop in value if loop in key and loop not in out]
    columns = [loop for loop in out if loop not in query]
    rows = [loop for loop in out if loop in query and loop not in key][-1:]
    batch = [loop for loop in out if loop not in rows + columns]
    scale = splat_literal(op.operands[3])
    if (
        len(body_of(op)) > 1
        or scale is None
        or len(op.results) != 1
        or set(nest.reduced) != {*depth, *keys}
    ):
        raise UnreadableError("there is no recipe for it")

    def view(place: int, *groups: list[int]) -> View:
        return View(nest.views[place].base, nest.views[place].layout.grouped([batch, *groups]))

    nodes, element = Expressions(graph, lambda _: False), element_of(op.result)
    products = nodes.accumulator(element)
    scores = nodes.node("arith.mulf", [products, nodes.node(CONSTANT, (), element, scale)], element)
    if len(op.operands) == 6:
        mask = nodes.of(view(4, rows, keys))
        if mask.element == "i1":
            hidden = nodes.node(CONSTANT, (), "f32", MINUS_INFINITY)
            scores = nodes.node("arith.select", [mask, scores, hidden], element)
        else:
            scores = nodes.node("arith.addf", [scores, mask], element)
    inputs = view(0, rows, depth), view(1, keys, depth), view(2, keys, columns)
    result = View(op.result, view(-1, rows, columns).layout)
    return _Parts(*inputs, products, scores, True, result, frozenset([op]))


def _as_product(graph: Graph, op: Op) -> tuple[View, View, View]:
    """Read a plain product that starts from zero: lhs as [b, m, k], rhs as [b, n, k], and the
    result."""
    nest = product_nest(graph, op)
    *factors, _ = factors_of(graph, op, nest.views)
    is_plain = all(factor.op == LOAD for factor in factors) and is_contraction(nest)
    if not is_plain or not graph.is_filled_with(op.operands[2], 0):
        raise UnreadableError
    loops = Contraction.of(nest, nest.views[0].layout, nest.views[1].layout)
    result = View(op.result, nest.views[-1].layout)
    return (
        loops.along(nest.views[0], "bmk"),
        loops.along(nest.views[1], "bnk"),
        loops.along(result, "bmn"),
    )


def _from_steps(graph: Graph, op: Op, taken: Container[Op]) -> _Parts | None:
    regions = regions_after(graph, op, taken, reduces=True)
    users = users_of(regions[0].result) if regions else []
    if len(users) != 1 or not is_sum_of_products(graph, users[0]) or users[0] in taken:
        return None
    query, key, root = _as_product(graph, op)
    weights, values, result = _as_product(graph, users[0])
    if weights.base != regions[0].result or weights.layout.shape != root.layout.shape:
        return None
    nodes = Expressions(graph, (regions[0].ops - {op}).__contains__)
    scaled = products = nodes.accumulator(element_of(op.result))
    (query, first), (key, second) = (_unscaled(graph, each, taken) for each in (query, key))
    if first * second != 1:
        factor = nodes.constant(first * second, products.element)
        scaled = nodes.node("arith.mulf", [products, factor], products.element)
    nodes.define(root, scaled)
    powers, is_safe = _without_guard(nodes.of(weights))
    scores, ops = _softmax_input(powers), regions[0].ops | {users[0]}
    if any(
        n.op == REDUCE or (n.op == LOAD and producer(n.loaded.base) in ops) for n in scores.walk()
    ):
        return None
    value = View(values.base, values.layout.grouped([[0], [2], [1]]))
    return _Parts(query, key, value, products, scores, is_safe, result, ops)


def _unscaled(graph: Graph, view: View, taken: Container[Op]) -> tuple[View, float]:
    """Return a view from before it was multiplied by a number, and that number."""
    origin = graph.origins(view)[-1]
    op = producer(origin.base)
    if op is not None and op not in taken and graph.is_elementwise(op):
        with suppress(UnreadableError):
            node = Expressions(graph, lambda each: each == op).of(origin)
            loads = [each for each in node.arguments if each.op == LOAD]
            numbers = [each.number for each in node.arguments if each.number]
            if loads and _before_widening(graph, loads[0].loaded):  # PyTorch's scale is an f64.
                rounded = (each for each in node.arguments if each.op == "arith.truncf")
                numbers += filter(None, (each.arguments[0].number for each in rounded))
            if node.op == "arith.mulf" and loads and numbers and 1e-6 < abs(numbers[0]) < 1e6:
                return loads[0].loaded, numbers[0]
    return view, 1.0


def _softmax_input(weights: Node) -> Node:
    match weights:
        case Node(
            "arith.divf",
            (Node("math.exp", (Node("arith.subf", (scores, peak)),)) as powers, total),
        ) if (
            (total.op, total.arguments, total.attribute) == (REDUCE, (powers,), "arith.addf")
            and (peak.op, peak.arguments) == (REDUCE, (scores,))
            and peak.attribute in ("arith.maximumf", "arith.maxnumf")
        ):
            return scores
    raise UnreadableError


def _without_guard(weights: Node) -> tuple[Node, bool]:
    """Strip the select by which exporters give zeros for a fully masked row, and tell whether there
    was one. They detect such a row by its NaNs or by its scores."""
    if weights.op != "arith.select" or weights.arguments[1].number != 0:
        return weights, False
    condition, _, inner = weights.arguments
    scores = _softmax_input(inner)
    if condition.op == "arith.cmpf" and set(condition.arguments) == {inner}:
        is_guard = condition.attribute in ("une", "uno")
    else:
        rows = np.array([[-inf, -inf], [-inf, 0], [-3e38, -3e38], [1, 2]], np.float32)
        found = _in_numpy(condition, {scores: rows})
        is_guard = bool((found == np.array([[True], [False], [False], [False]])).all())
    if not is_guard:
        raise UnreadableError
    return inner, True


def _in_numpy(node: Node, given: Mapping[Node, Array]) -> Array:
    if node in given:
        return given[node]
    arguments = [_in_numpy(each, given) for each in node.arguments]
    if node.op == REDUCE and node.attribute in REDUCERS:
        return np.asarray(REDUCERS[node.attribute].reduce(arguments[0], -1, keepdims=True))
    try:
        return apply_scalar_op(node.op, arguments, node.element, node.attribute)
    except NotImplementedError:
        raise UnreadableError from None


def _match(graph: Graph, parts: _Parts, element: str) -> Match:
    inputs = [parts.query, parts.key, parts.value]
    masks = parts.scores.loads()
    (count, queries, depth), (_, keys, value_depth) = (inputs[i].layout.shape for i in (0, 2))
    if {element_of(view.base) for view in inputs} != {element} or element_of(
        parts.result.base
    ) != "f32":
        raise UnreadableError("there is a recipe for attention only in f32")
    if variables_of([depth, value_depth]) or not all(_has_rows(mask.loaded, 0) for mask in masks):
        raise UnreadableError("its depth is dynamic, or its mask is transposed")
    heads = _heads(graph, parts.query)
    row_major = [[view for view in graph.origins(each) if _has_rows(view)][-1:] for each in inputs]
    shared = {view.layout.axes[0][-1:] for own in row_major[1:] for view in own}
    # Heads share their keys and values if the innermost factor of the batch is a broadcast.
    innermost = shared.pop() if len(shared) == 1 and all(row_major) else ()
    group, stride = innermost[0] if innermost else (1, 1)
    is_grouped = stride == 0 and isinstance(group, int) and heads % group == 0
    operation = Attention.sized(
        Attention.kinds[0],
        batch=quotient(count, heads),
        heads=heads,
        queries=queries,
        keys=keys,
        depth=depth,
        key_heads=quotient(heads, group) if is_grouped else heads,
        value_depth=value_depth,
        is_causal=_is_causal(graph, parts, masks),
        has_mask=bool(masks),
        is_safe=parts.is_safe,
        element=element,
    )
    operands = [
        own[0] if own else View(view.base, layout_of_value(operation.by_head(operand), view.layout))
        for own, view, operand in zip(row_major, inputs, operation.inputs, strict=True)
    ]
    operands += [mask.loaded for mask in masks]
    epilogue = epilogue_from(
        parts.scores, parts.product, {m: Fused("bmn", m.element) for m in masks}
    )
    layout = layout_of_value(parts.result.layout, operation.by_head(operation.outputs[0]))
    in_place = frozenset(place for place in range(len(operands)) if place > 2 or row_major[place])
    return Match(
        operation, epilogue, tuple(operands), parts.result.base, layout, parts.ops, in_place
    )


def _before_widening(graph: Graph, view: View) -> View | None:
    """Return a view of the bf16 values that these were widened from, if they were."""
    origin = graph.origins(view)[-1]
    op = producer(origin.base)
    if op is None or not only_widens(graph, op) or element_of(op.operands[0]) != "bf16":
        return None
    nest = graph.nest(op)
    layout = origin.layout.through(nest.over_result(0)) if nest else None
    narrow = View(op.operands[0], layout) if layout else None
    return narrow if narrow and any(map(_has_rows, graph.origins(narrow))) else None


def _heads(graph: Graph, query: View) -> int:
    """Split the batch into heads. Any count is right, but the model's own saves a transpose."""
    origins, count = graph.origins(query), query.layout.shape[BATCH]
    batch, positions, _ = origins[-1].layout.axes
    if (
        batch
        and positions
        and isinstance(batch[-1][0], int)
        and is_at_most(batch[-1][1] + 1, positions[-1][1])
    ):
        return batch[-1][0]
    shapes = (graph.shape(view.base) or () for view in origins)
    whole = [shape[1] for shape in shapes if len(shape) == 4 and shape[0] * shape[1] == count]
    if not positions:
        whole.append(count)
    return next((size for size in whole if isinstance(size, int)), 1)


def _has_rows(view: View, *other_strides: int) -> bool:
    """Tell whether the view's last axis is contiguous, or has one of the other strides."""
    strides = [stride for _, stride in view.layout.axes[-1]]
    return not strides or (len(strides) == 1 and strides[0] in (1, *other_strides))


def _is_causal(graph: Graph, parts: _Parts, masks: Sequence[Node]) -> bool:
    """Tell whether a constant mask hides every later key. It is still applied to the others."""
    if len(masks) != 1 or masks[0].loaded.layout.varies_along(BATCH):
        return False
    view = masks[0].loaded
    square = view.layout.grouped([[ROWS], [COLUMNS]])
    mask = None if square.is_broadcast else values_of(graph, View(view.base, square))
    queries, keys = largest(square.shape)
    if mask is None or not 1 < queries <= keys:
        return False
    given = {
        masks[0]: mask.reshape(queries, keys),
        parts.product: np.array([[[-1e4]], [[1e4]]], np.float32),
    }
    is_hidden = _in_numpy(parts.scores, given) < MASKED_BELOW
    return bool((is_hidden == ~np.tri(queries, keys, keys - queries, bool)).all())


def may_attend(graph: Graph, op: Op) -> bool:
    return op.name == ATTENTION or is_matmul(graph, op)


READINGS = [Reading("attention", 0.7, may_attend, attention_matches)]
