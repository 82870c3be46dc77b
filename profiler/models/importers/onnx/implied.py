"""The sizes that a graph leaves no choice in, such as an input's width in front of a weight."""

from collections.abc import Iterator, Sequence
from math import prod

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from ...signature import Input
from .files import fed_inputs
from .inference import forget_sizes

Dimension = int | str | None
_PRODUCTS = {"MatMul": 1, "MatMulInteger": 1, "QLinearMatMul": 3}
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
"""Each op has the place of its weights among its inputs."""
_BY_CHANNEL = ("BatchNormalization", "InstanceNormalization", "ConvTranspose")
_BY_LAST_AXIS = ("LayerNormalization", "RMSNormalization")
_BROADCASTING = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "PRelu")


def implied_sizes(model: ir.Model, declared: Sequence[Input]) -> dict[str, int]:
    """Find the inputs' dynamic dimensions that some op needs to equal a static size. One that is
    broadcast against a static size could also be 1, and takes that size."""
    names, found = {name for each in declared for name in each.dims if name}, dict[str, int]()
    while names - set(found):
        for value, each in zip(fed_inputs(model.graph), declared, strict=True):
            pairs = zip(each.shape, each.dims, strict=True)
            value.shape = ir.Shape([found.get(name, name) or size for size, name in pairs])
        forget_sizes(model.graph)
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
        new = {
            name: size
            for node in model.graph
            for pair in _equal_dimensions(node)
            for name, size in (pair, pair[::-1])
            if isinstance(name, str)
            and name in names - set(found)
            and isinstance(size, int)
            and size
        }
        if not new:
            break
        found |= new
    return found


def _shape(value: ir.Value | None) -> list[Dimension]:
    shape = value.shape if value is not None else None
    return [size if isinstance(size, int) else size.value for size in shape or ()]


def _equal_dimensions(node: ir.Node) -> Iterator[tuple[Dimension, Dimension]]:
    op, shapes, attribute = node.op_type, list(map(_shape, node.inputs)), node.attributes.get_int
    if op == "GroupQueryAttention":
        yield from _head_size(node, shapes)
    place = (_PRODUCTS | _CONVOLUTIONS).get(op, 1)
    if len(shapes) <= place or not shapes[0] or not shapes[place]:
        return
    x, weights = shapes[0], shapes[place]
    if op in _PRODUCTS:
        yield x[-1], weights[-min(2, len(weights))]
    elif op == "MatMulNBits":
        yield x[-1], attribute("K")
    elif op == "Gemm":
        yield x[0 if attribute("transA") else -1], weights[-1 if attribute("transB") else 0]
    elif op in _CONVOLUTIONS and x[1:] and weights[1:] and isinstance(weights[1], int):
        yield x[1], weights[1] * (attribute("group") or 1)
    elif op in _BY_CHANNEL and x[1:]:
        yield x[1], weights[0]
    elif op in ("LSTM", "GRU", "RNN"):
        yield x[-1], weights[-1]
    elif op in (*_BROADCASTING, *_BY_LAST_AXIS):
        yield from (pair for pair in zip(x[::-1], weights[::-1], strict=False) if 1 not in pair)
    elif op == "Concat":
        joined = (attribute("axis") or 0) % len(x)
        for other in shapes[1:]:
            yield from (p for axis, p in enumerate(zip(x, other, strict=False)) if axis != joined)
    elif op == "Reshape":
        yield from _reshaped(x, node.inputs[1])


def _head_size(
    node: ir.Node, shapes: Sequence[list[Dimension]]
) -> Iterator[tuple[Dimension, Dimension]]:
    """A cache is as deep as a head of the queries, which a product with weights has made."""
    heads = node.attributes.get_int("num_heads") or 1
    if not node.inputs[1]:
        heads += 2 * (node.attributes.get_int("kv_num_heads") or 0)
    width = _width(node.inputs[0])
    if isinstance(width, int):
        yield from ((cache[-1], width // heads) for cache in shapes[3:5] if cache)


def _width(value: ir.Value | None) -> Dimension:
    """ONNX infers no shape through ONNX Runtime's ops, so look for the product before them."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type == "MatMulNBits":
            return int(node.attributes.get_int("N") or 0)
        if node.op_type == "MatMul":
            return (_shape(node.inputs[1]) or [None])[-1]
        if _shape(value) and isinstance(_shape(value)[-1], int):
            return _shape(value)[-1]
        value = node.inputs[0] if node.op_type in ("Add", "RotaryEmbedding") else None
    return (_shape(value) or [None])[-1]


def _reshaped(shape: list[Dimension], wanted: ir.Value | None) -> Iterator[tuple[Dimension, int]]:
    """A constant shape fixes the number of elements, and so the one dimension that is unknown."""
    tensor = ir.convenience.get_const_tensor(wanted) if wanted else None
    unknown = [size for size in shape if not isinstance(size, int)]
    known = prod(size for size in shape if isinstance(size, int))
    if tensor is not None and len(unknown) == 1 and known and (tensor.numpy() > 0).all():
        yield unknown[0], int(tensor.numpy().prod()) // known
