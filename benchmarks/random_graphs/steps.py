"""The steps that a random graph is made of. Each is continuous, so rounding cannot flip a value."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from .graph import Graph, UnsuitableError, Value

Step = Callable[[Graph, Value], Value]
_WIDTHS = (1, 2, 3, 5, 8, 12, 16, 17, 24, 33, 48, 64, 70)


def random_graph(seed: int, *, of_images: bool = False) -> tuple[Graph, list[Value]]:
    """Return a graph and its outputs. An odd seed gives one with a dynamic size."""
    graph = Graph(seed)
    pick = graph.pick
    shape = (_image_shape if of_images else _any_shape)(graph, bool(seed % 2))
    values, length = [graph.add_input(shape)], pick.randint(2, 6)
    while len(values) <= length:
        steps = VIEWS if pick.random() < 0.35 else pick.choice([PRODUCTS, PRODUCTS, OTHERS])
        operand = values[-1] if pick.random() < 0.85 else pick.choice(values)
        kept = len(graph.nodes)
        try:
            result = pick.choice(LAYERS if of_images else steps)(graph, operand)
            values.append(_finished(graph, result, values) if steps is not VIEWS else result)
        except UnsuitableError:
            del graph.nodes[kept:]
    read = {name for node in graph.nodes for name in node.input}
    return graph, [each for each in values[1:] if each.name not in read or pick.random() < 0.1]


def _image_shape(graph: Graph, is_dynamic: bool) -> list[int | None]:
    pick = graph.pick
    sides: list[int | None] = [pick.choice(_WIDTHS[:7]) for _ in range(pick.choice([1, 2, 2, 3]))]
    if is_dynamic:
        lowest = pick.choice([1, 2, 3, 5, 8])
        highest = lowest + pick.choice([1, 3, 8, 45 // len(sides) ** 2])
        graph.dynamic_sizes = [lowest, pick.randint(lowest, highest), highest]
        for axis in pick.sample(range(len(sides)), pick.randint(1, len(sides))):
            sides[axis] = None
    return [pick.choice([1, 1, 2]), pick.choice(_WIDTHS[:10]), *sides]


def _any_shape(graph: Graph, is_dynamic: bool) -> list[int | None]:
    pick = graph.pick
    rank = pick.choice([2, 3, 3, 4, 4, 4])
    shape: list[int | None] = [pick.choice([1, 1, 2, 3])]
    shape += [pick.choice(_WIDTHS[: 13 if rank < 4 else 10]) for _ in range(rank - 1)]
    if is_dynamic:
        lowest = pick.choice([1, 1, 2, 5])
        highest = lowest + pick.choice([1, 3, 8, 40])
        graph.dynamic_sizes = [lowest, pick.randint(lowest, highest), highest]
        shape[pick.choice([0, 0, 0, 1 if rank == 3 else 0, rank - 2, rank - 1])] = None
    return shape


def _finished(graph: Graph, x: Value, earlier: list[Value]) -> Value:
    """Add what a kernel may take as its epilogue, with operands behind views."""
    pick = graph.pick
    for _ in range(pick.choice([0, 1, 1, 2])):
        match pick.choice(["activation", "constant", "residual", "residual"]):
            case "activation":
                x = activation(graph, x)
            case "constant":
                x = _combined(graph, x, graph.floats(*_broadcast_shape(graph, x)))
            case "residual":
                x = _combined(graph, x, _shaped_like(graph, x, earlier))
    return x


def _combined(graph: Graph, x: Value, other: Any) -> Value:
    op = graph.pick.choice(["Add", "Add", "Mul", "Sub", "Max"])
    return graph(op, *graph.pick.sample([x, other], 2))


def _broadcast_shape(graph: Graph, x: Value) -> list[int]:
    sizes = [size if size and graph.pick.random() < 0.5 else 1 for size in x.shape]
    return sizes[graph.pick.randrange(x.rank + 1) :]


def _shaped_like(graph: Graph, x: Value, earlier: list[Value]) -> Value:
    """Return an earlier value or a new input, seen through a view that gives it this shape."""
    pick, shapes = graph.pick, [each.shape for each in x.samples]
    alike = [v for v in earlier if [each.shape for each in v.samples] == shapes]
    if alike and pick.random() < 0.7:
        other = pick.choice(alike)
        return shuffle(graph, other) if pick.random() < 0.3 else other
    for axis, size in enumerate(x.shape):
        if size is None and [shape[axis] for shape in shapes] != graph.dynamic_sizes:
            raise UnsuitableError
    order = pick.sample(range(x.rank), x.rank) if pick.random() < 0.5 else list(range(x.rank))
    other = graph.add_input([x.shape[axis] for axis in order])
    return graph("Transpose", other, perm=np.argsort(order).tolist()) if x.rank else other


def _axis(graph: Graph, x: Value) -> int:
    if not x.rank:
        raise UnsuitableError
    return graph.pick.randrange(x.rank)


def _reshaped(graph: Graph, x: Value, shape: list[int | None]) -> Value:
    return graph("Reshape", x, [size or -1 for size in shape])


def _factor(graph: Graph, size: int) -> int:
    return graph.pick.choice([each for each in range(1, size + 1) if size % each == 0])


def transpose(graph: Graph, x: Value) -> Value:
    _axis(graph, x)
    return graph("Transpose", x, perm=graph.pick.sample(range(x.rank), x.rank))


def split_axis(graph: Graph, x: Value) -> Value:
    axis = _axis(graph, x)
    if x.rank > 4:
        raise UnsuitableError
    factor, shape = _factor(graph, x.size(axis)), x.shape
    shape[axis : axis + 1] = factor, x.size(axis) // factor
    return _reshaped(graph, x, shape)


def merge_axes(graph: Graph, x: Value) -> Value:
    axis, shape = _axis(graph, x), x.shape
    pair = shape[axis : axis + 2]
    shape[axis : axis + 2] = [None if None in pair else prod(filter(None, pair))]
    return _reshaped(graph, x, shape)


def shuffle(graph: Graph, x: Value) -> Value:
    """Permute the elements along one axis, as ShuffleNet does its channels."""
    axis = _axis(graph, x)
    factor, shape, order = _factor(graph, x.size(axis)), x.shape, list(range(x.rank + 1))
    shape[axis : axis + 1] = factor, x.size(axis) // factor
    order[axis : axis + 2] = axis + 1, axis
    return _reshaped(graph, graph("Transpose", _reshaped(graph, x, shape), perm=order), x.shape)


def slice_axis(graph: Graph, x: Value) -> Value:
    pick, axis = graph.pick, _axis(graph, x)
    start, stop = pick.choice([0, 0, 1, 3, -2]), pick.choice([-1, 1, 4, 999, 999])
    if pick.random() < 0.15:
        return graph("Slice", x, [-1], [-999], [axis], [-pick.choice([1, 2])])
    return graph("Slice", x, [start], [stop], [axis], [pick.choice([1, 1, 1, 2, 3])])


def pad(graph: Graph, x: Value) -> Value:
    pick = graph.pick
    axes = sorted({_axis(graph, x), x.rank - 1})
    amounts = [pick.choice([0, 1, 1, 2]) for _ in 2 * axes]
    mode = pick.choice(["constant", "constant", "reflect", "edge"])
    return graph("Pad", x, amounts, pick.choice([None, None, 0.5]), axes, mode=mode)


def concatenate(graph: Graph, x: Value) -> Value:
    return graph("Concat", *graph.pick.sample([x, activation(graph, x)], 2), axis=_axis(graph, x))


def gather(graph: Graph, x: Value) -> Value:
    pick, axis = graph.pick, _axis(graph, x)
    indices = [pick.randrange(-x.size(axis), x.size(axis)) for _ in range(pick.randint(1, 5))]
    return graph("Gather", x, pick.choice([indices, indices[0]]), axis=axis)


def expand(graph: Graph, x: Value) -> Value:
    if x.rank > 3:
        raise UnsuitableError
    axis = graph.pick.randrange(x.rank + 1)
    shape = [graph.pick.choice([1, 3]) if each == axis else 1 for each in range(x.rank + 1)]
    return graph("Expand", graph("Unsqueeze", x, [axis]), shape)


def depth_to_space(graph: Graph, x: Value) -> Value:
    if graph.pick.random() < 0.5:
        return graph("SpaceToDepth", x, blocksize=2)
    return graph("DepthToSpace", x, blocksize=2, mode=graph.pick.choice(["DCR", "CRD"]))


def _weights(graph: Graph, depth: int, *shape: int) -> np.ndarray:
    return graph.floats(*shape) * np.float32(2 / depth**0.5)


def linear(graph: Graph, x: Value) -> Value:
    pick, depth = graph.pick, x.size(-1)
    width = pick.choice(_WIDTHS)
    if x.rank == 2 and pick.random() < 0.5:
        weights, scales = _weights(graph, depth, width, depth), pick.choice([1.0, 0.5])
        return graph("Gemm", x, weights, graph.floats(width), transB=1, alpha=scales, beta=scales)
    if x.rank > 1 and pick.random() < 0.15:
        return graph("MatMul", _weights(graph, x.size(-2), width, x.size(-2)), x)
    batch = [x.size(-3)] if x.rank > 2 and pick.random() < 0.15 else []
    return graph("MatMul", x, _weights(graph, depth, *batch, depth, width))


def _swapped(graph: Graph, x: Value) -> Value:
    if x.rank < 2:
        raise UnsuitableError
    return graph("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def gram(graph: Graph, x: Value) -> Value:
    bounded = graph("Tanh", x)
    return graph("MatMul", *graph.pick.sample([bounded, _swapped(graph, bounded)], 2))


def attention(graph: Graph, x: Value) -> Value:
    pick, keys = graph.pick, graph("Tanh", x)
    queries = keys if graph.pick.random() < 0.5 else slice_axis(graph, keys)
    scores = graph("MatMul", queries, _swapped(graph, keys))
    scores = graph(pick.choice(["Div", "Mul"]), scores, pick.choice([0.25, 1.5]))
    if pick.random() < 0.5:
        scores = graph("Add", scores, graph.floats(*_broadcast_shape(graph, scores)))
    return graph("MatMul", graph("Softmax", scores), pick.choice([x, keys]))


def _window(graph: Graph, x: Value) -> dict[str, list[int]]:
    if x.rank < 3:
        raise UnsuitableError
    pick, count = graph.pick, x.rank - 2
    if pick.random() < 0.3:
        return {"kernel_shape": [3] * count, "pads": [1] * 2 * count}
    sizes = [pick.choice([1, 1, 2, 3, 3, 4, 5]) for _ in range(count)]
    return {
        "kernel_shape": sizes,
        "pads": [pick.choice([0, pick.randrange(size)]) for size in 2 * sizes],
        "strides": [pick.choice([1, 1, 2, 3, 7]) for _ in sizes],
        "dilations": [pick.choice([1, 1, 1, 2]) for _ in sizes],
    }


def _windowed(graph: Graph, op: str, x: Value, *operands: Any, **attributes: Any) -> Value:
    """ONNX leaves a window that is larger than its padded input undefined."""
    sizes, pads = attributes["kernel_shape"], attributes["pads"]
    for axis, dilation in enumerate(attributes.get("dilations", [1] * len(sizes))):
        length = min(each.shape[2 + axis] for each in x.samples)
        if (sizes[axis] - 1) * dilation >= length + pads[axis] + pads[axis + len(sizes)]:
            raise UnsuitableError
    return graph(op, x, *operands, **attributes)


def convolution(graph: Graph, x: Value) -> Value:
    pick, window, channels = graph.pick, _window(graph, x), x.size(1)
    groups = pick.choice([1, 1, 1, channels, _factor(graph, channels)])
    count = groups * pick.choice(_WIDTHS if groups == 1 else (1, 1, 2, 5))
    shape = channels // groups, *window["kernel_shape"]
    filters = _weights(graph, prod(shape), count, *shape)
    bias = pick.choice([None, graph.floats(count)])
    return _windowed(graph, "Conv", x, filters, bias, group=groups, **window)


def transposed_convolution(graph: Graph, x: Value) -> Value:
    pick, window, channels = graph.pick, _window(graph, x), x.size(1)
    groups = pick.choice([1, 1, _factor(graph, channels)])
    filters = _weights(graph, channels, channels, pick.choice([1, 3, 8]), *window["kernel_shape"])
    extra = [pick.randrange(stride) for stride in window.get("strides", [1] * (x.rank - 2))]
    return graph("ConvTranspose", x, filters, group=groups, output_padding=extra, **window)


def pool(graph: Graph, x: Value) -> Value:
    pick, window = graph.pick, _window(graph, x)
    if pick.random() < 0.2:
        return graph(pick.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    rounds_up = pick.choice([0, 0, 1])
    if pick.random() < 0.5:
        return _windowed(graph, "MaxPool", x, ceil_mode=rounds_up, **window)
    window.pop("dilations", None)
    counts = pick.choice([0, 1])
    return _windowed(
        graph, "AveragePool", x, ceil_mode=rounds_up, count_include_pad=counts, **window
    )


def activation(graph: Graph, x: Value) -> Value:
    ops = ["Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "HardSwish", "LeakyRelu", "Softplus", "Elu"]
    match op := graph.pick.choice([*ops, "Abs", "Neg", "Clip", "PRelu", "silu", "where"]):
        case "Clip":
            return graph(op, x, -0.25, 0.5)
        case "PRelu":
            return graph(op, x, graph.floats(*_broadcast_shape(graph, x)))
        case "silu":
            return graph("Mul", x, graph("Sigmoid", x))
        case "where":
            return graph("Where", graph("Greater", x, 0.0), x, graph("Mul", x, 0.125))
    return graph(op, x)


def softmax(graph: Graph, x: Value) -> Value:
    op = graph.pick.choice(["Softmax", "Softmax", "LogSoftmax"])
    return graph(op, x, axis=graph.pick.choice([-1, _axis(graph, x)]))


def normalization(graph: Graph, x: Value) -> Value:
    """The large epsilon keeps a few nearly equal values from magnifying their rounding."""
    floats, epsilon = graph.floats, 0.05
    match graph.pick.choice(["layer", "layer", "instance", "batch", "rms"]):
        case "layer":
            shape = [x.size(axis) for axis in range(-graph.pick.choice([1, 1, 2]), 0)]
            operands = floats(*shape), floats(*shape)
            return graph("LayerNormalization", x, *operands, axis=-len(shape), epsilon=epsilon)
        case "instance":
            operands = floats(x.size(1)), floats(x.size(1))
            return graph("InstanceNormalization", x, *operands, epsilon=epsilon)
        case "batch":
            scale, bias, mean, variance = (floats(x.size(1)) for _ in range(4))
            return graph("BatchNormalization", x, scale, bias, mean, variance + np.float32(2))
    mean = graph("ReduceMean", graph("Mul", x, x), [-1])
    return graph("Div", x, graph("Sqrt", graph("Add", mean, epsilon)))


def reduction(graph: Graph, x: Value) -> Value:
    pick = graph.pick
    op = pick.choice(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"])
    axes = sorted({_axis(graph, x) for _ in range(pick.choice([1, 2]))})
    reduced = graph(op, x, axes, keepdims=(keeps := pick.choice([0, 1, 1])))
    return _combined(graph, x, reduced) if keeps and pick.random() < 0.6 else reduced


def resize(graph: Graph, x: Value) -> Value:
    if x.rank != 4:
        raise UnsuitableError
    scales = [1.0, 1.0, *(graph.pick.choice([0.5, 1.0, 2.0, 2.0]) for _ in "hw")]
    return graph("Resize", x, None, scales, mode=graph.pick.choice(["nearest", "linear"]))


def bordered_convolution(graph: Graph, x: Value) -> Value:
    pick, axes = graph.pick, list(range(2, x.rank))
    amounts = [pick.choice([0, 1, 1, 2]) for _ in 2 * axes]
    padded = graph("Pad", x, amounts, None, axes, mode=pick.choice(["reflect", "edge", "wrap"]))
    sizes = [pick.choice([1, 3, 3]) for _ in axes]
    filters = _weights(graph, x.size(1) * prod(sizes), pick.choice(_WIDTHS), x.size(1), *sizes)
    return _windowed(graph, "Conv", padded, filters, kernel_shape=sizes, pads=[0] * len(amounts))


def upsampling(graph: Graph, x: Value) -> Value:
    """This transposed convolution has whole vectors of filters."""
    pick, count = graph.pick, x.rank - 2
    strides, sizes = ([pick.randint(1, most) for _ in range(count)] for most in (3, 4))
    filters = _weights(graph, x.size(1), x.size(1), pick.choice([16, 32, 64]), *sizes)
    pads = [pick.randrange(size) for size in 2 * sizes]
    return graph("ConvTranspose", x, filters, strides=strides, pads=pads)


def skip_connection(graph: Graph, x: Value) -> Value:
    width, pick = graph.pick.choice(_WIDTHS), graph.pick
    other = graph("Conv", x, _weights(graph, x.size(1), width, x.size(1), *[1] * (x.rank - 2)))
    half = graph("Slice", other, [width // 2], [width], [1])
    return convolution(graph, graph("Concat", *pick.sample([x, other, half], 2), axis=1))


def group_normalization(graph: Graph, x: Value) -> Value:
    """It is written as PyTorch's exporter writes it."""
    groups = _factor(graph, x.size(1))
    rows, operands = graph("Reshape", x, [0, groups, -1]), (graph.floats(groups) for _ in "ab")
    normal = graph("InstanceNormalization", rows, *operands, epsilon=0.05)
    if x.shape.count(None) > 1:
        return graph("Reshape", normal, graph("Shape", x))
    return _reshaped(graph, normal, x.shape)


def interpolation(graph: Graph, x: Value) -> Value:
    pick = graph.pick
    scales = [1.0, 1.0, *(pick.choice([0.5, 1.0, 1.5, 2.0, 2.0]) for _ in range(x.rank - 2))]
    return graph(
        "Resize",
        x,
        None,
        scales,
        mode=pick.choice(["nearest", "linear", "cubic"]),
        coordinate_transformation_mode=pick.choice(["half_pixel", "asymmetric"]),
    )


VIEWS: list[Step] = [transpose, transpose, split_axis, merge_axes, shuffle, slice_axis, slice_axis]
VIEWS += [pad, concatenate, gather, expand, depth_to_space]
PRODUCTS: list[Step] = [linear, linear, gram, attention, pool, transposed_convolution]
PRODUCTS += [convolution] * 3
OTHERS: list[Step] = [activation, softmax, normalization, normalization, reduction, resize]
LAYERS: list[Step] = [convolution, convolution, bordered_convolution, skip_connection, pool, pool]
LAYERS += [transposed_convolution, upsampling, group_normalization, interpolation, depth_to_space]
