"""Letting a product of weights in blocks take in the operations that only feed it.

With one row, such a product is over in microseconds, so each dispatch around it counts. It takes in
the product that it gates, then the rounding of its lhs, and then the norm in front of that.
"""

from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import replace

import numpy as np

from ...core.sizes import count_of
from ...emitters.epilogue import CONSTANT, Epilogue, Fused
from ...emitters.layouts import Layout
from ...operations.block_matmul import BlockMatmul
from ...operations.epilogues import nearest_steps
from ...operations.norm import Norm
from ...operations.quantize import Quantize
from ..graph.graph import Graph, View
from ..graph.ir import Op, Value, users_of
from ..graph.sizes import RESHAPES
from .match import Match

_COMMUTING = ("arith.mulf", "arith.maximumf")


def merged(
    graph: Graph, matches: Mapping[int, Match], is_as_good: Callable[[Match, Match], bool]
) -> dict[int, Match]:
    """Return the matches that are left, under their keys."""
    kept = dict(matches)
    makers = {match.result: key for key, match in matches.items()}
    taken = {op for match in matches.values() for op in match.ops}
    for merge in (_gated, _rounding, _normalizing):
        for key in list(kept):
            if not (match := kept.get(key)) or not isinstance(match.operation, BlockMatmul):
                continue
            origins = (each.base for view in match.operands for each in graph.origins(view))
            for maker in [makers[base] for base in origins if makers.get(base) in kept]:
                new = merge(graph, match, match.operation, feeder := kept[maker])
                if new and _only_feeds(graph, feeder, new, taken) and is_as_good(new, match):
                    kept[key] = replace(new, ops=match.ops | feeder.ops)
                    del kept[maker]
                    break
    return kept


def _only_feeds(graph: Graph, feeder: Match, merger: Match, taken: Container[Op]) -> bool:
    """Tell whether nothing needs the feeder's results once the merger has taken it in."""
    read = {view.base for view in merger.operands}
    waiting, seen = [feeder.result, *feeder.further_results], set[Value]()
    while waiting:
        if (value := waiting.pop()) in read:
            return False
        for user in users_of(value):
            if user in merger.ops or user in feeder.ops or user.name == "tensor.dim":
                continue
            if user in taken or not (user.name in RESHAPES or graph.is_elementwise(user)):
                return False
            waiting += {user.result} - seen
            seen.add(user.result)
    return True


def _reads_in_order(graph: Graph, view: View, value: Value) -> bool:
    """Tell whether the view has all the value's elements, as they lie."""
    is_whole = count_of(view.layout.shape) == graph.count(value)
    return is_whole and any(v.base == value and v.layout.is_dense for v in graph.origins(view))


def _gated(graph: Graph, match: Match, product: BlockMatmul, other: Match) -> Match | None:
    """An operand of the epilogue is a product like this one, of the same lhs."""
    second, inputs = other.operation, product.inputs
    if not isinstance(second, BlockMatmul) or product.is_gated:
        return None
    shared = sum(not each.is_constant for each in inputs)
    is_alike = product.plain() == second.plain() and other.result_layout.is_dense
    fused = match.operands[len(inputs) :]
    places = [n for n, view in enumerate(fused) if _reads_in_order(graph, view, other.result)]
    if not is_alike or match.operands[:shared] != other.operands[:shared] or len(places) != 1:
        return None
    if count_of(fused[places[0]].layout.shape) != count_of(product.result_shape):
        return None
    if any(step.element != "f32" for step in other.epilogue.steps[-1:]):
        return None
    steps = [name for name in nearest_steps(match.epilogue, "f32") if name not in ("mul", "scale")]
    scale_type = product.scale_type if product.scale_type == second.scale_type else "f32"
    return replace(
        match,
        operation=replace(product, is_gated=True, tail=tuple(steps), scale_type=scale_type),
        epilogue=_composed(match.epilogue, places[0] + 1, other.epilogue),
        operands=(
            *match.operands[: len(inputs)],
            *other.operands[shared:],
            *(view for number, view in enumerate(fused) if number != places[0]),
        ),
    )


def _composed(outer: Epilogue, operand: int, inner: Epilogue) -> Epilogue:
    """Compute one operand of `outer` by `inner`, whose main value and operands come first."""
    others = [each for number, each in enumerate(outer.operands, 1) if number != operand]
    operands, steps = (Fused("mn", "f32"), *inner.operands, *others), []

    def add(epilogue: Epilogue, numbers: list[int]) -> int:
        for step in epilogue.steps:
            steps.append(replace(step, arguments=tuple(numbers[n] for n in step.arguments)))
            numbers.append(len(operands) + len(steps))
        return numbers[-1] if epilogue.steps else numbers[0]

    first_other = len(inner.operands) + 2
    numbers = [0, *range(first_other, len(operands) + 1)]
    numbers.insert(operand, add(inner, list(range(1, first_other))))
    add(outer, numbers)
    return Epilogue(operands, tuple(steps))


def _rounding(graph: Graph, match: Match, product: BlockMatmul, other: Match) -> Match | None:
    rounding = other.operation
    if not isinstance(rounding, Quantize) or rounding.reduces_all_rows:
        return None
    results = other.result, *other.further_results
    if (product.lhs_type, product.block, len(results)) != ("i8", rounding.length, 2):
        return None
    is_read = all(
        _reads_in_order(graph, *pair) for pair in zip(match.operands, results, strict=False)
    )
    if not is_read or _meaning(other.epilogue) != _meaning(rounding.epilogue):
        return None
    lhs = _as_lhs(other.operands[0], product)
    operation = replace(product, lhs_type="f32", rounds_lhs=True)
    return replace(match, operation=operation, operands=(lhs, *match.operands[2:])) if lhs else None


def _meaning(program: Epilogue) -> Hashable:
    """Write a program's results as trees, in which its steps' order and spelling do not show."""
    trees: list[tuple[object, ...]] = [(n,) for n in range(len(program.operands) + 1)]
    for step in program.steps:
        op, arguments = step.op, [trees[number] for number in step.arguments]
        is_larger = arguments[:1] == [("arith.cmpf", "i1", "ugt", *arguments[1:])]
        if op == "arith.select" and is_larger and arguments[2][0] == CONSTANT:
            op, arguments = "arith.maximumf", arguments[1:]
        arguments = sorted(arguments, key=repr) if op in _COMMUTING else arguments
        is_decimal = (step.op, step.element) == (CONSTANT, "f32") and "x" not in step.attribute
        attribute = np.float32(step.attribute) if is_decimal else step.attribute
        trees.append((op, step.element, attribute, *arguments))
    return trees[-1], *(trees[number] for number in program.further_results)


def _normalizing(graph: Graph, match: Match, product: BlockMatmul, other: Match) -> Match | None:
    norm, program = other.operation, other.epilogue
    if not isinstance(norm, Norm) or (norm.length, product.lhs_type) != (product.k, "f32"):
        return None
    if not other.result_layout.is_dense or {each.dims for each in program.operands} - {"n"}:
        return None
    lhs = _as_lhs(other.operands[0], product)
    if not lhs or not _reads_in_order(graph, match.operands[0], other.result):
        return None
    operation = replace(product, norm=norm.kind, own_norm=program)
    return replace(
        match, operation=operation, operands=(lhs, *other.operands[1:], *match.operands[1:])
    )


def _as_lhs(source: View, product: BlockMatmul) -> View | None:
    layout = Layout.dense(product.inputs[0].shape).through(source.layout)
    return View(source.base, layout) if layout else None
