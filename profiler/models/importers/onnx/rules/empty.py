"""Tensors with no elements, on which most of IREE's lowerings fail."""

from typing import Any

import numpy as np
from onnx_ir import Value

from ..writer import EVERY_OP, Writer, dtype_of, rule, static_shape


def is_empty(x: Value | None) -> bool:
    return x is not None and x.shape is not None and 0 in x.shape


@rule(EVERY_OP)
def with_empty_results(w: Writer, *_inputs: Value, **_attributes: Any) -> list[Value] | None:
    shapes = [static_shape(each) for each in w.node.outputs]
    if not all(shape and 0 in shape for shape in shapes):
        return None
    pairs = zip(shapes, w.node.outputs, strict=True)
    return [w.constant(np.zeros(shape or ()), dtype_of(each)) for shape, each in pairs]


@rule("Concat")
def concat(w: Writer, *parts: Value, axis: int) -> Value | None:
    kept = [part for part in parts if not is_empty(part)]
    return w.Concat(*kept, axis=axis) if 0 < len(kept) < len(parts) else None


@rule("MatMul")
def product_of_no_terms(w: Writer, a: Value, b: Value) -> Value | None:
    shape = w.declared_shape
    return w.full(shape, 0, dtype_of(a)) if is_empty(a) and shape is not None else None


@rule("ScatterND ScatterElements")
def scatter_of_nothing(w: Writer, x: Value, _: Value, updates: Value, **__: Any) -> Value | None:
    return x if is_empty(updates) else None
