"""Finding the values whose last bit can flip a later floor, rounding, cast or comparison."""

from math import isinf

from ..graph.graph import Graph
from ..graph.ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    element_of,
    name_of_producer,
    splat_literal,
    users_of,
    values_read,
)
from ..graph.scalars import scalar_of
from .factors import is_sum_of_products, values_of

STEP_FUNCTIONS = (
    *(f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc")),
    *(f"arith.{name}" for name in ("fptosi", "fptoui", "truncf", "cmpf")),
)
NARROWED_MARK = "narrowed:"
"""This starts the location of the ops that narrow a product, whose roundings may flip freely."""
_SAMPLED_WEIGHTS, _FINEST_EXACT_WEIGHT = 1024, 2**-8


def before_step_functions(graph: Graph) -> set[Value]:
    """Return the values that reach a step function through ops that may keep them exact."""
    values: set[Value] = set()
    for op in reversed(graph.ops):
        # PyTorch's maximum also compares to find an index, which a softmax never reads.
        is_plain_maximum = len(op.results) == 2 and not users_of(op.results[1])
        steps = body_of(op) if graph.nest(op) and not is_plain_maximum else [op]
        if any(map(is_step_function, steps)) and NARROWED_MARK not in str(op.location):
            values.update(op.operands)
        results = op.parent.results if op.name == "scf.yield" else op.results
        if not values.isdisjoint(results) and op.name != "tensor.dim" and not rounds(graph, op):
            values.update(values_read(op))
    return values


def is_step_function(op: Op) -> bool:
    """A test for NaN or infinity makes no step. Nor does an assertion, or a comparison that picks
    between its own operands, as a clamp does."""
    if op.name != "arith.cmpf":
        return op.name in STEP_FUNCTIONS and splat_literal(op.operands[0]) is None
    literals = [text for value in op.operands if (text := splat_literal(value))]
    if any(isinf(scalar_of(text, element_of(op.operands[0]))) for text in literals):
        return False
    tensors = dict(zip(body_arguments(op.parent), op.parent.operands, strict=False))
    if len({tensors.get(value, value) for value in op.operands}) == 1:
        return False
    return not all(
        user.name == "cf.assert"
        or (user.name == "arith.select" and set(list(user.operands)[1:]) == set(op.operands))
        for user in users_of(op.result)
    )


def rounds(graph: Graph, op: Op) -> bool:
    """Tell whether the op is a product whose weights are not all multiples of 2^-8. Its result is
    inexact in any order of summing, so the search for exact values stops here."""
    nest = graph.nest(op) if is_sum_of_products(graph, op) else None
    for view in nest.views[:2] if nest else ():
        base = graph.origins(view)[-1].base
        if not graph.is_constant(base):
            continue
        if name_of_producer(base) not in ("arith.constant", "util.global.load"):
            return True  # Dequantised weights take long to compute, and have scales.
        weights = values_of(graph, graph.dense_view(base))
        if weights is None:
            return True
        sample = weights.flat[:: weights.size // _SAMPLED_WEIGHTS + 1].astype(float)
        if (sample % _FINEST_EXACT_WEIGHT).any():
            return True
    return False
