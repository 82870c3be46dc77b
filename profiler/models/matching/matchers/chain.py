"""The matcher of chains: pointwise and depthwise layers that feed nothing but each other."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from ....core.sizes import Shape, count_of
from ....operations.chain import ORDERS, Chain, Layer
from ....operations.conv import Conv
from ....operations.matmul import Matmul
from ....operations.product import Product
from ...graph.expressions import UnreadableError
from ...graph.graph import Graph, View
from ...graph.ir import Op, body_of, element_of, users_of
from ..match import Match, Reading
from ..products import is_convolution, is_matmul
from ..step_functions import is_step_function
from .conv import conv_matches
from .matmul import matmul_matches

_TYPES = ("f32", "f32", "f32"), ("bf16", "bf16", "f32")


def is_product(graph: Graph, op: Op) -> bool:
    return is_convolution(graph, op) or is_matmul(graph, op)


def chain_matches(graph: Graph, op: Op, taken: Container[Op]) -> Iterator[Match]:
    """Yield the longest chain first."""
    matches, following = list[Match](), [op]
    while following and len(matches) < len(ORDERS[0]):
        match = _layer_at(graph, following[-1], taken)
        if not match or (matches and not _feeds(graph, matches[-1], match)):
            break
        matches.append(replace(match, ops=match.ops.union(following)))
        following = _up_to_next_product(graph, match) if _can_be_inner(graph, match) else []
    for count in range(len(matches), 1, -1):
        if chain := _joined(matches[:count]):
            yield chain


def _layer_at(graph: Graph, op: Op, taken: Container[Op]) -> Match | None:
    with suppress(UnreadableError):
        for match in (conv_matches if is_convolution(graph, op) else matmul_matches)(
            graph, op, taken
        ):
            return match if op not in taken and _is_layer(match) else None
    return None


def _is_layer(match: Match) -> bool:
    layer = match.operation
    assert isinstance(layer, Product)
    types = layer.input_type, layer.rhs_type, layer.result_type
    if types not in _TYPES or not layer.constant_weights:
        return False
    if element_of(match.result) not in ("f32", layer.input_type):
        return False
    if not isinstance(layer, Conv):
        return not layer.batched and not layer.lhs_transposed
    window = layer.geometry
    is_joined = len(match.operands) > 2 + len(match.epilogue.operands)
    if len(layer.lhs_shape) != 4 or window.is_spread or is_joined:
        return False
    is_pointwise = max(*window.kernel, *window.stride, window.groups) == 1 and not window.is_padded
    return is_pointwise or layer.is_depthwise


def _can_be_inner(graph: Graph, match: Match) -> bool:
    """Its epilogue's operands have to be constants that all pixels share. A step function would
    turn a rounding into an error that no check could tell from a fault. Rounding to the layers'
    own type is within the chain's tolerance."""
    steps = [step for op in match.ops if len(op.regions) for step in body_of(op)]
    if element_of(match.result) == "bf16":
        steps = [s for s in steps if s.name != "arith.truncf" or element_of(s.result) != "bf16"]
    return (
        all("m" not in each.dims for each in match.epilogue.operands)
        and all(graph.is_constant(view.base) for view in match.operands[1:])
        and not any(map(is_step_function, steps))
    )


def _up_to_next_product(graph: Graph, match: Match) -> list[Op]:
    """List the copies and pads that a result goes through, and then the product that reads it."""
    ops, value = list[Op](), match.result
    while len(users := users_of(value)) == 1 and users[0] in graph.places:
        ops.append(op := users[0])
        if is_product(graph, op):
            return ops if op.block == next(iter(match.ops)).block else []
        if len(op.results) != 1 or not (op.name == "tensor.pad" or graph.copied_view(op.result)):
            break
        value = op.result
    return []


def _feeds(graph: Graph, first: Match, second: Match) -> bool:
    """Tell whether the second takes the first's result with its pixels and channels unchanged."""
    given, taken = first.operation.outputs[0].shape, second.operation.inputs[0].shape
    if (count_of(given), given[-1]) != (count_of(taken), taken[-1]):
        return False
    if {each.operation.inputs[0].element for each in (first, second)} != {element_of(first.result)}:
        return False
    views = (view for view in graph.origins(second.operands[0]) if view.base == first.result)
    layouts = (view.layout.through(first.result_layout) for view in views)
    return any(layout and layout.is_dense for layout in layouts)


def _joined(matches: Sequence[Match]) -> Match | None:
    layers, operands, last = list[Layer](), [matches[0].operands[0]], matches[-1]
    first = matches[0].operation.inputs[0].shape
    shape: Shape = count_of(first[:-1]), first[-1]
    for match in matches:
        layer, (_, weights, *fused) = match.operation, match.operands
        assert isinstance(layer, Product)
        window = None
        if isinstance(layer, Conv) and layer.is_depthwise:
            window, shape = replace(layer.geometry, images=1), (*layer.lhs_shape[:-1], first[-1])
        if isinstance(layer, Matmul) and layer.rhs_transposed:
            weights = View(weights.base, weights.layout.grouped([[0], [2], [1]]))
        layers.append(Layer(layer.n, window, layer.tail, None if match is last else match.epilogue))
        operands += weights, *fused
    if "".join("d" if each.window else "p" for each in layers) not in ORDERS:
        return None
    chain = Chain.of(shape, layers, last.operation.inputs[0].element)
    ops = frozenset(op for match in matches for op in match.ops)
    result = last.result, last.result_layout
    return Match(chain, last.epilogue, tuple(operands), *result, ops, is_as_written=False)


READINGS = [Reading("chain", 0.85, is_product, chain_matches)]
