"""Rewriting the sizes that a model computes as plain formulas of the sizes that they follow from.

IREE would run such arithmetic as kernels, and lose what is static in a shape. A size that depends
on values gets a variable of its own, which is read from the first tensor that has it.
"""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from .....core.arrays import Array
from .....core.sizes import Polynomial, Shape, Size, Variable, lowest
from ....signature import Input
from ..files import fed_inputs
from ..inference import evaluated, folded, infer_node, refine
from ..known import is_random
from ..plain_editor import PlainEditor
from ..writer import INT64, Writer, array_of, discard, dtype_of, nodes_within, static_shape
from .assignments import without_scatter
from .elements import LARGEST, elements_after, numbers_of
from .shapes import Known, Sizes, shape_after

NEVER_CROPS = "never_crops"
"""A Pad has this in its `meta` if none of its computed margins can be negative."""
_SIZE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1),
    "Slice": (1, 2),
    "Resize": (3,),
}
_FINDERS = ("NonZero", "NonMaxSuppression", "Compress")
_KEEP_ELEMENTS = ("Reshape", "Expand", "Tile", "Cast", "Slice")
"""These give their input back, if they keep its type and shape and go forward."""


def spell_out_sizes(model: ir.Model, inputs: Sequence[Input]) -> None:
    """IREE follows the sizes of other models well enough."""
    if _has_hidden_sizes(model.graph):
        follower = _Follower(model, inputs)
        for node in list(model.graph):
            follower.visit(node)


def _has_hidden_sizes(graph: ir.Graph) -> bool:
    """Tell whether a size depends on the inputs' values, or a pad or a resize on their sizes."""
    fed = fed_inputs(graph)
    data, is_dynamic = set(fed), any(static_shape(each) is None for each in fed)
    varying = set(fed)
    for node in graph:
        sizes = [x for place, x in enumerate(node.inputs) if place in _size_inputs(node)]
        if node.op_type in _FINDERS or any(x in data and x not in fed for x in sizes):
            return True
        if node.op_type in ("Pad", "Resize") and is_dynamic and varying.intersection(sizes):
            return True
        if varying.intersection(node.inputs):
            varying.update(node.outputs)
        if data.intersection(node.inputs) and node.op_type not in ("Shape", "Size"):
            data.update(node.outputs)
    return False


def _size_inputs(node: ir.Node) -> tuple[int, ...]:
    return () if node.domain else _SIZE_INPUTS.get(node.op_type, ())


class _Follower:
    def __init__(self, model: ir.Model, inputs: Sequence[Input]) -> None:
        self._editor = PlainEditor(model, "sizes")
        self._shapes: dict[Value, Shape] = {}
        self._elements: dict[Value, Array] = {}
        self._by_name: dict[str, Size] = {}
        self._origins: dict[Size, tuple[Value, int]] = {}
        self._written: dict[object, Value] = {}
        self._seen: dict[object, ir.Node] = {}
        for value, each in zip(fed_inputs(model.graph), inputs, strict=True):
            if value.shape is not None:
                self._set_shape(value, each.shape)

    def visit(self, node: ir.Node) -> None:
        w = Writer(self._editor, node)
        known = Known(node, [*map(self._shape, node.inputs)], [*map(self._held, node.inputs)])
        if self._is_repeated(known):
            return
        self._infer(known)
        result = node.outputs[0]
        if (elements := self._elements_of(known)) is not None:
            self._elements[result] = elements
            self._set_shape(result, elements.shape)
        if (arrays := self._constants(node, elements)) is not None:
            self._replace(node, list(map(w.constant, arrays)))
        elif self._changes_nothing(known):
            self._replace(node, node.inputs[:1])
        else:
            with w:
                if (simpler := self._simpler(w, known)) is None or result.is_graph_output():
                    self._spell_out_sizes(w, known)
                else:
                    self._set_shape(simpler, self._shapes[result])
                    self._replace(node, [simpler])

    def _simpler(self, w: Writer, known: Known) -> Value | None:
        op, result = "" if known.node.domain else known.node.op_type, known.node.outputs[0]
        if op == "ScatterND":
            return without_scatter(w, self._shape)
        if op != "Range" or dtype_of(result) == INT64:
            return None
        # IREE would count these elements in floats, and lose what the count is.
        bounds = [size for at in range(3) for size in known.sizes(at) or () if size is not None]
        if len(bounds) < 3:
            return None
        whole = w.Range(
            *(
                w.Squeeze(self._size(w, each), [0])
                if isinstance(each, Polynomial)
                else w.constant(each, INT64)
                for each in bounds
            )
        )
        return w.cast(whole, dtype_of(result))

    def _shape(self, value: Value | None) -> Shape | None:
        if value is None or value in self._shapes:
            return self._shapes.get(value)
        return None if (shape := static_shape(value)) is None else tuple(shape)

    def _held(self, value: Value | None) -> Array | None:
        """Return the elements of a small tensor of whole numbers."""
        if value is None or value in self._elements:
            return self._elements.get(value)
        shape = static_shape(value)
        if shape is None or prod(shape) > LARGEST:
            return None
        if (array := array_of(value)) is None:
            return np.full(shape, None) if value.dtype == INT64 else None
        if array.dtype == np.float32 and (abs(array) < 2**24).all() and (array % 1 == 0).all():
            array = array.astype(np.int64)
        return array.astype(object) if array.dtype.kind in "ib" else None

    def _set_shape(self, value: Value, sizes: Sizes) -> None:
        """Each size that is not known gets a new variable."""
        shape = tuple(
            Polynomial.of(Variable(f"{value.name}.{axis}")) if size is None else size
            for axis, size in enumerate(sizes)
        )
        dynamic = [(axis, size) for axis, size in enumerate(shape) if not isinstance(size, int)]
        for axis, size in dynamic:
            self._origins.setdefault(size, (value, axis))
            self._by_name[repr(size)] = size
        self._shapes[value] = shape
        value.shape = ir.Shape([size if isinstance(size, int) else repr(size) for size in shape])

    def _infer(self, known: Known) -> None:
        """ONNX passes on the names of sizes, and `shape_after` computes new ones."""
        node = known.node
        declared = [value.shape for value in node.outputs]
        for value in node.outputs:
            value.shape = None
        infer_node(node, self._editor.opset)
        computed = None if node.domain else shape_after(known)
        for value, old in zip(node.outputs, declared, strict=True):
            if value.shape is None and computed is not None:
                value.shape = ir.Shape([None] * len(computed))
            if value.shape is None and old is not None:
                value.shape = ir.Shape([None] * len(old))
            if value.shape is None:
                continue
            if old is not None and len(old) == len(value.shape):
                refine(value, old)
            sizes = [n if isinstance(n, int) else self._by_name.get(n.value) for n in value.shape]
            if computed is not None and len(computed) == len(sizes):
                pairs = zip(sizes, computed, strict=True)
                sizes = [a if isinstance(a, int) or b is None else b for a, b in pairs]
            self._set_shape(value, sizes)

    def _elements_of(self, known: Known) -> Array | None:
        node, shape = known.node, known.shapes[0] if known.shapes else None
        if node.domain or shape is None:
            return None
        if node.op_type == "Shape":
            axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return np.array(shape[axes], object)
        return elements_after(node, known.elements)

    def _constants(self, node: ir.Node, elements: Array | None) -> list[Array] | None:
        if elements is not None and (numbers := numbers_of(elements)) is not None:
            return [np.array(numbers, dtype_of(node.outputs[0]).numpy()).reshape(elements.shape)]
        if node.op_type == "NonZero" and not node.domain:
            return evaluated(node, self._editor.opset)
        return folded(node, self._editor.opset)

    def _is_repeated(self, known: Known) -> bool:
        """Replace a node that computes what an earlier one did, so that they share their sizes."""
        node = known.node
        if is_random(node) or nodes_within(node) or node.op_type == "Constant":
            return False
        operands = (
            x if held is None or None in held.ravel().tolist() else (x and x.dtype, repr(held))
            for x, held in zip(node.inputs, known.elements, strict=True)
        )
        form = node.domain, node.op_type, len(node.outputs), repr(dict(node.attributes))
        has_tensor = any(a.type == ir.AttributeType.TENSOR for a in node.attributes.values())
        earlier = node if has_tensor else self._seen.setdefault((*form, *operands), node)
        if earlier.graph is None or not all(value.name for value in earlier.outputs):
            return False
        return earlier is not node and self._replace(node, earlier.outputs)

    def _changes_nothing(self, known: Known) -> bool:
        node = known.node
        if node.domain or node.op_type not in _KEEP_ELEMENTS or known.shapes[0] is None:
            return False
        is_forward = node.op_type != "Slice" or min(known.numbers(4, [1]) or [0]) > 0
        (result,), source = node.outputs, node.inputs[0]
        return is_forward and (self._shape(result), result.dtype) == (known.shapes[0], source.dtype)

    def _replace(self, node: ir.Node, values: Sequence[Value]) -> bool:
        if any(value.is_graph_output() for value in node.outputs):
            return False
        for old, new in zip(node.outputs, values, strict=True):
            old.replace_all_uses_with(new)
        discard(node)
        return True

    def _spell_out_sizes(self, w: Writer, known: Known) -> None:
        node = known.node
        for place in (each for each in _size_inputs(node) if each < len(node.inputs)):
            sizes, given = known.sizes(place), node.inputs[place]
            if node.op_type == "Reshape" and None not in (shape := shape_after(known) or [None]):
                sizes = list(shape)
                if not all(isinstance(size, int) for size in sizes):
                    node.attributes.add(ir.AttrInt64("allowzero", 1))
            whole = [size for size in sizes or () if size is not None]
            if all(isinstance(size, int) for size in whole) or whole != sizes:
                continue
            vector = self._vector(w, whole)
            if node.op_type == "Range":
                vector = w.Squeeze(vector, [0])
            node.replace_input_with(place, w.cast(vector, dtype_of(given)))
            node.meta[NEVER_CROPS] = min(map(lowest, whole)) >= 0

    def _vector(self, w: Writer, sizes: Sequence[Size]) -> Value:
        parts = [self._size(w, size) for size in sizes]
        return w.Concat(*parts, axis=0) if parts[1:] else parts[0]

    def _size(self, w: Writer, size: Size) -> Value:
        if isinstance(size, int):
            return w.constant([size], INT64)
        if size not in self._written:
            self._written[size] = self._formula(w, size)
        return self._written[size]

    def _formula(self, w: Writer, size: Polynomial) -> Value:
        (monomial, factor), *others = size.terms
        if others or size.offset:
            first = Polynomial([(monomial, factor)])
            return w.Add(self._size(w, first), self._size(w, size - first))
        if factor != 1 or monomial[1:]:
            factors: list[Size] = list(map(Polynomial.of, monomial))
            factors += [factor] if factor != 1 else []
            return reduce(w.Mul, (self._size(w, each) for each in factors))
        if division := monomial[0].division:
            return w.Div(self._size(w, division[0]), self._size(w, division[1]))
        return w.size(*self._origins[size])
