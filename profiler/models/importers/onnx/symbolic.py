"""Following the inputs' sizes through the ops with which a traced model computes its shapes.

ONNX's inference loses a size at each sum and each -1, and then not even the heads are static.
Here sizes are polynomials, and whatever reads one gets it straight from the inputs' shapes.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import count, zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from ....core.arrays import Array
from ....core.sizes import Polynomial, Size, count_of, highest, is_at_most, lowest, quotient
from ...signature import Input, Limit, is_variable
from .files import fed_inputs
from .inference import infer_node

_MOST_ELEMENTS = 16
_Shape = list[Size | None]


class _UnknownError(Exception):
    """A size does not follow from those of the inputs."""


def _known(size: Size | None) -> Size:
    if size is None:
        raise _UnknownError
    return size


def _is_equal(left: Size, right: Size) -> bool:
    if left != right and not (is_at_most(left + 1, right) or is_at_most(right + 1, left)):
        raise _UnknownError
    return left == right


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda left, right: _known(quotient(left, right)),
    "Equal": _is_equal,
    "Where": lambda condition, left, right: left if condition else right,
}


def follow_sizes(model: ir.Model, inputs: Sequence[Input]) -> list[Limit]:
    """Rewrite the model in place. Return the limits that the lengths of its tables set."""
    follower = _Follower(model, inputs)
    for node in list(model.graph.all_nodes()):
        follower.visit(node)
    return list(dict.fromkeys(follower.limits))


class _Follower:
    def __init__(self, model: ir.Model, inputs: Sequence[Input]) -> None:
        self._opset, self._numbers = model.opset_imports.get("", 0), count()
        self.limits: list[Limit] = []
        self._names: dict[Size, str] = {}
        self._sizes: dict[str | None, Size] = {}
        self._axes: dict[Size, tuple[Value, int]] = {}
        self._elements: dict[Value, Array] = {}
        """Small tensors of sizes are arrays of objects here, with None for an unknown size."""
        self._written: dict[object, Value] = {}
        for value, each in zip(fed_inputs(model.graph), inputs, strict=False):
            for axis, (size, name) in enumerate(zip(each.shape, each.dims, strict=True)):
                if isinstance(size, Polynomial):
                    self._names[size], self._sizes[name] = name, size
                if is_variable(size):
                    self._axes.setdefault(size, (value, axis))

    def visit(self, node: ir.Node) -> None:
        if node.op_type == "Constant" and "sparse_value" not in node.attributes:
            node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
        self._infer(node)
        if node.domain or not node.outputs:
            return
        try:
            self._elements[node.outputs[0]] = elements = np.array(self._computed(node), object)
            self._set_shape(node.outputs[0], list(elements.shape))
            return
        except (_UnknownError, IndexError, ValueError):  # The model's own runtime names a fault.
            pass
        for place, value in enumerate(node.inputs):
            if value in self._elements and None not in self._elements[value].ravel().tolist():
                node.replace_input_with(place, self._tensor(self._elements[value], value, node))
        self._infer(node)
        try:
            self._set_shape(node.outputs[0], self._result_shape(node))
        except _UnknownError:
            return

    def _infer(self, node: ir.Node) -> None:
        """Ranks stay where nothing is inferred, as past an op of another domain."""
        before = [value.shape for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        infer_node(node, self._opset)
        for value, shape in zip(node.outputs, before, strict=True):
            if value.shape is None:
                value.shape = shape and ir.Shape([s if isinstance(s, int) else None for s in shape])

    def _shape(self, value: Value | None) -> _Shape:
        if value is None or value.shape is None:
            raise _UnknownError
        return [s if isinstance(s, int) else self._sizes.get(s.value) for s in value.shape]

    def _set_shape(self, value: Value, shape: _Shape) -> None:
        for size in shape:
            if isinstance(size, Polynomial):
                self._sizes[self._names.setdefault(size, f"size{len(self._names)}.followed")] = size
        value.shape = ir.Shape([self._names[s] if isinstance(s, Polynomial) else s for s in shape])

    def _array(self, value: Value | None) -> Array:
        tensor = value.const_value if value else None
        if (
            tensor is not None
            and tensor.size <= _MOST_ELEMENTS
            and tensor.dtype == ir.DataType.INT64
        ):
            return np.asarray(tensor.numpy().astype(object))
        if value not in self._elements:
            raise _UnknownError
        return self._elements[value]

    def _integers(self, value: Value | None) -> list[int]:
        elements = self._array(value).ravel().tolist()
        if not all(isinstance(each, int) for each in elements):
            raise _UnknownError
        return list(elements)

    def _computed(self, node: ir.Node) -> Any:
        """Return the elements of a node's result, if they are sizes."""
        op, inputs, attribute = node.op_type, node.inputs, node.attributes.get_int
        if op == "Shape":
            return self._shape(inputs[0])[attribute("start") : attribute("end")]
        first = self._array(inputs[0] if inputs else None)
        if op in _ELEMENTWISE:
            compute = np.frompyfunc(lambda *x: _ELEMENTWISE[op](*map(_known, x)), len(inputs), 1)
            return compute(*map(self._array, inputs))
        if op == "Identity" or (op == "Cast" and node.outputs[0].dtype == inputs[0].dtype):
            return first
        if op == "Concat":
            return np.concatenate(list(map(self._array, inputs)), attribute("axis"))
        if op == "ConstantOfShape" and node.outputs[0].dtype == ir.DataType.INT64:
            shape = self._integers(inputs[0])
            if np.prod(shape) <= _MOST_ELEMENTS:
                return np.full(shape, node.attributes["value"].value.numpy().item(), object)
        if op not in ("Gather", "Unsqueeze", "Squeeze", "Reshape", "Slice") or not inputs[1:]:
            raise _UnknownError
        given = self._integers(inputs[1])
        if op == "Gather":
            return np.take(first, self._array(inputs[1]).astype(np.int64), attribute("axis") or 0)
        if op == "Slice":
            steps = self._integers(inputs[4]) if any(inputs[4:]) else [1]
            if first.ndim != 1 or steps != [1]:
                raise _UnknownError
            return first[given[0] : self._integers(inputs[2])[0]]
        move = {"Unsqueeze": np.expand_dims, "Squeeze": np.squeeze, "Reshape": np.reshape}[op]
        return move(first, tuple(given))  # type: ignore[operator]

    def _result_shape(self, node: ir.Node) -> _Shape:
        inputs = node.inputs
        match node.op_type:
            case "Reshape":
                return self._reshaped(node)
            case "ConstantOfShape":
                return list(self._array(inputs[0]))
            case "Expand":
                shapes = self._shape(inputs[0]), list(self._array(inputs[1]))
                pairs = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
                return [a if b in (1, a) else b if a == 1 else None for a, b in pairs][::-1]
            case "Range" if self._integers(inputs[2]) == [1]:
                length = _known(self._array(inputs[1]).item()) - _known(
                    self._array(inputs[0]).item()
                )
                return [length if lowest(length) >= 0 else None]
            case "Concat":
                shape, axis = self._shape(node.outputs[0]), node.attributes.get_int("axis")
                shape[axis] = sum(_known(self._shape(each)[axis]) for each in inputs)
                return shape
            case "Flatten":
                shape, axis = self._shape(inputs[0]), node.attributes.get_int("axis", 1)
                return [count_of(map(_known, part)) for part in (shape[:axis], shape[axis:])]
            case "Slice":
                return self._sliced(node)
        raise _UnknownError

    def _reshaped(self, node: ir.Node) -> _Shape:
        """Also write the size that a -1 stands for in its place, unless it may be 0."""
        own, wanted = self._shape(node.inputs[0]), self._array(node.inputs[1]).tolist()
        copies_zeros = not node.attributes.get_int("allowzero")
        shape: _Shape = [own[n] if s == 0 and copies_zeros else s for n, s in enumerate(wanted)]
        if any(isinstance(s, Polynomial) and lowest(s) < 1 for s in wanted):
            return [s if isinstance(s, int) and s > 0 else None for s in shape]
        if -1 in shape:
            place = shape.index(-1)
            is_known = None not in (*own, *shape)
            others = count_of(s for s in shape if s is not None and s != -1)
            shape[place] = size = quotient(count_of(map(_known, own)), others) if is_known else None
            if size is not None and lowest(size) > 0:
                elements = np.array([*wanted[:place], size, *wanted[place + 1 :]], object)
                node.replace_input_with(1, self._tensor(elements, node.inputs[1], node))
        return shape

    def _sliced(self, node: ir.Node) -> _Shape:
        x, starts, ends, axes, steps = (*node.inputs, None, None)[:5]
        shape, inferred = self._shape(x), self._shape(node.outputs[0])
        places = self._integers(axes) if axes else range(len(self._array(starts)))
        if steps and set(self._integers(steps)) != {1}:
            raise _UnknownError
        for axis, *bounds in zip(places, self._array(starts), self._array(ends), strict=True):
            size = _known(shape[axis])
            start, end = (b + size if highest(b) < 0 else b for b in map(_known, bounds))
            end = size if is_at_most(size, end) else end
            is_ordered = lowest(start) >= 0 and is_at_most(start, end)
            if is_ordered and isinstance(size, int) and lowest(end) <= size < highest(end):
                self.limits.append((end, size))
                if len(places) == 1:
                    self._as_gather(node, axis, start, end)
                    size = end
            shape[axis] = end - start if is_ordered and is_at_most(end, size) else inferred[axis]
        return shape

    def _as_gather(self, node: ir.Node, axis: int, start: Size, end: Size) -> None:
        """A slice past a table's end would be cut short. This has one length, and is refused."""
        bounds = (self._tensor(np.array(each, object), None, node) for each in (start, end, 1))
        places = self._write(node, "Range", *bounds)
        self._set_shape(places, [end - start])
        node.op_type = "Gather"
        node.resize_inputs(2)
        node.replace_input_with(1, places)
        node.attributes.add(ir.AttrInt64("axis", axis))

    def _tensor(self, elements: Array, like: Value | None, before: ir.Node) -> Value:
        """Write nodes that compute these sizes from the inputs' shapes."""
        if not any(isinstance(each, Polynomial) for each in elements.flat):
            dtype = like.dtype.numpy() if like and like.dtype else np.int64
            return self._constant(elements.astype(dtype), before)
        parts = [self._vector(each, before) for each in elements.flat]
        result = self._write(before, "Concat", *parts, axis=0) if parts[1:] else parts[0]
        if elements.ndim != 1:
            shape = self._constant(np.array(elements.shape, np.int64), before)
            result = self._write(before, "Reshape", result, shape)
        self._elements[result] = elements
        return result

    def _vector(self, size: Size, before: ir.Node) -> Value:
        if isinstance(size, int):
            return self._constant(np.array([size], np.int64), before)
        if size in self._axes:
            value, axis = self._axes[size]
            return self._write(before, "Shape", value, start=axis, end=axis + 1)

        def joined(op: str, values: Sequence[Value]) -> Value:
            return reduce(lambda a, b: self._write(before, op, a, b), values)

        terms: list[list[Size]] = [
            [*map(Polynomial.of, monomial), *([] if factor == 1 else [factor])]
            for monomial, factor in size.terms
        ]
        terms += [[size.offset]] if size.offset else []
        return joined("Add", [joined("Mul", [self._vector(s, before) for s in t]) for t in terms])

    def _constant(self, array: Array, before: ir.Node) -> Value:
        result = self._write(before, "Constant", value=(tensor := ir.tensor(array)))
        result.const_value = tensor
        return result

    def _write(self, before: ir.Node, op: str, *inputs: Value, **attributes: Any) -> Value:
        form = [
            (a.dtype, a.shape.numpy(), a.tobytes()) if op == "Constant" else a
            for a in attributes.values()
        ]
        key = (before.graph, op, *inputs, *form)
        if key not in self._written:
            node = ir.node(op, inputs, attributes, name=before.name)
            node.outputs[0].name = f"followed/{next(self._numbers)}"
            before.prepend(node)
            infer_node(node, self._opset)
            self._written[key] = node.outputs[0]
        return self._written[key]
