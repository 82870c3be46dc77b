"""Finding the values whose last bit can flip a later floor, rounding, cast or comparison."""

from ..graph.graph import Graph
from ..graph.ir import Op, Value, body_of, name_of_producer, users_of, values_read
from .factors import is_sum_of_products, values_of

STEP_FUNCTIONS = (
    *(f"math.{name}" for name in ("floor", "ceil", "round", "roundeven", "trunc")),
    *(f"arith.{name}" for name in ("fptosi", "fptoui", "truncf", "cmpf")),
)
_SAMPLED_WEIGHTS, _FINEST_EXACT_WEIGHT = 1024, 2**-8


def before_step_functions(graph: Graph) -> set[Value]:
    """Return the values that reach a step function through ops that may keep them exact."""
    values: set[Value] = set()
    for op in reversed(graph.ops):
        if any(map(_is_step_function, body_of(op) if graph.nest(op) else [op])):
            values.update(op.operands)
        results = op.parent.results if op.name == "scf.yield" else op.results
        if not values.isdisjoint(results) and op.name != "tensor.dim" and not _rounds(graph, op):
            values.update(values_read(op))
    return values


def _is_step_function(op: Op) -> bool:
    """A comparison that picks between its own operands, as a clamp does, makes no step."""
    if op.name != "arith.cmpf":
        return op.name in STEP_FUNCTIONS
    return not all(
        user.name == "arith.select" and set(list(user.operands)[1:]) == set(op.operands)
        for user in users_of(op.result)
    )


def _rounds(graph: Graph, op: Op) -> bool:
    """Tell whether the op is a product with weights such as training gives. Its result is then
    rounded differently by each order of summing, so exact operands would not settle a step."""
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
