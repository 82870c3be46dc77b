"""Rewriting the linalg ops that IREE compiles to wrong values."""

from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith

from ..graph.files import parse_file
from ..graph.ir import (
    Module,
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    element_of,
    name_of_producer,
    ops_of_functions,
    predicate_of,
    producer,
    run_passes,
    splat_literal,
    users_of,
)
from ..graph.scalars import scalar_of
from ..graph.sizes import RESHAPES
from ..model import Model
from .scalar_math import Scalar, replacement_for

_DIVISIONS = ("arith.divsi", "arith.divui", "arith.remsi", "arith.remui")
_HALVES = ("f16", "bf16")
_EXPONENTS_THAT_IREE_KNOWS = (-2, -1, 0, 1, 2, 3)


def avoid_miscompilation(module: Module, source: Model, *, keeps_sines: bool = False) -> None:
    """Rewrite a module that was lowered from `source`. Sines of f32 may be kept for recipes, and
    are then left to `mend_sines`."""
    is_from_torch = bool(source.node_types) or any(
        op.name.startswith("torch.") for op in ops_of_functions(parse_file(source.path))
    )
    _avoid_false_rotations(module)
    if any(_is_inexact(op) for op in ops_of_functions(module) if op.name.startswith("math.")):
        run_passes(module, "convert-elementwise-to-linalg")
    with module.context:
        for op in ops_of_functions(module):
            if op.name.startswith("linalg.") and len(op.regions):
                _widen_accumulator(op)
                for inner in body_of(op):
                    with inner.location, ir.InsertionPoint(inner):
                        if is_from_torch and inner.name == "arith.select":
                            _keep_nans(inner)
                        elif inner.name in _DIVISIONS:
                            _avoid_division_by_zero(inner)
                        elif _is_inexact(inner) and not (keeps_sines and _is_sine(inner)):
                            _replace_function(inner)


def mend_sines(module: Module) -> None:
    with module.context:
        for op in ops_of_functions(module):
            is_generic = op.name.startswith("linalg.") and len(op.regions)
            for inner in filter(_is_sine, body_of(op) if is_generic else ()):
                with inner.location, ir.InsertionPoint(inner):
                    _replace_function(inner)


def _is_sine(op: Op) -> bool:
    return op.name == "math.sin" and element_of(op.result) == "f32"


def separate_pads(module: Module) -> None:
    """IREE fuses a pad of a pad into the dispatch before them, which it then cannot compile."""
    for op in [each for each in ops_of_functions(module) if each.name == "tensor.pad"]:
        if name_of_producer(_before_reshapes(op.operands[0])) == "tensor.pad":
            op.operands[0] = _behind_a_barrier(op.operands[0], op)


def separate_loop_states(module: Module) -> None:
    """IREE forgets where in an allocation the first value of a loop's state lies."""
    for loop in [op for op in ops_of_functions(module) if op.name in ("scf.for", "scf.while")]:
        for place, first in enumerate(loop.operands):
            if isinstance(first.type, ir.RankedTensorType) and producer(first) is not None:
                loop.operands[place] = _behind_a_barrier(first, loop)


def separate_strided_tables(module: Module) -> None:
    """IREE cannot compile a gather from a strided slice, which it fuses in."""
    for gather in [each for each in ops_of_functions(module) if each.name == "linalg.generic"]:
        for op in [each for each in body_of(gather) if each.name == "tensor.extract"]:
            table = _before_reshapes(op.operands[0])
            if name_of_producer(table) == "tensor.extract_slice" and _is_strided(table):
                op.operands[0] = _behind_a_barrier(op.operands[0], gather)


def _is_strided(part: Value) -> bool:
    """A slice that keeps one element of the last axis has gaps, whatever its steps."""
    op = defining_op(part)
    last = list(op.attributes["static_sizes"])[-1]
    is_column = last == 1 and op.operands[0].type.shape[-1] != 1
    return is_column or set(op.attributes["static_strides"]) != {1}


def _before_reshapes(value: Value) -> Value:
    while name_of_producer(value) in RESHAPES:
        value = defining_op(value).operands[0]
    return value


def _behind_a_barrier(value: Value, user: Op) -> Any:
    """A barrier hides dynamic sizes too, so they are tied to its result again."""
    kind, create = value.type, ir.Operation.create
    with user.context, user.location, ir.InsertionPoint(user):
        hidden = create("util.optimization_barrier", [kind], [value]).result
        index = ir.IndexType.get()
        axes = [arith.constant(index, n) for n in range(kind.rank) if kind.is_dynamic_dim(n)]
        sizes = [create("tensor.dim", [index], [value, axis]).result for axis in axes]
        return create("flow.tensor.tie_shape", [kind], [hidden, *sizes]).result if axes else hidden


def _number(value: Value, user: Op) -> float | None:
    """Return the constant that a value in the body of a linalg op stands for, if it is one."""
    owner = user.parent
    if owner.name.startswith("linalg.") and value in (arguments := body_arguments(owner)):
        value = owner.operands[arguments.index(value)]
    literal = splat_literal(value)
    return None if literal is None else float(scalar_of(literal, element_of(value)))


def _is_inexact(op: Op) -> bool:
    if not len(op.results) or not replacement_for(op.name, element_of(op.results[0]) == "f64"):
        return False
    is_f64 = element_of(op.result) == "f64"
    if is_f64 and "f64" not in map(element_of, (*op.parent.operands, *op.parent.results)):
        return isinstance(op.result.type, ir.ShapedType)  # IREE demotes a stray scalar.
    if "pow" in op.name and (exponent := _number(op.operands[1], op)) is not None:
        is_plain = op.name == "math.fpowi" or exponent in _EXPONENTS_THAT_IREE_KNOWS
        return not is_plain and (is_f64 or exponent % 1 == 0)
    return True


def _replace_function(op: Op) -> None:
    element = element_of(op.result)
    compute = replacement_for(op.name, element == "f64")
    assert compute
    operands = (
        Scalar(each).op("arith.extf", to="f32") if element_of(each) in _HALVES else Scalar(each)
        for each in op.operands
    )
    result = compute(*operands)
    narrowed = result.op("arith.truncf", to=element) if element in _HALVES else result
    op.result.replace_all_uses_with(narrowed.value)
    op.erase()


def _avoid_division_by_zero(op: Op) -> None:
    """The unused lanes of a vector hold zeros, and dividing by one would kill the process."""
    divisor = op.operands[1]
    if element_of(divisor) != "index" and not _number(divisor, op):
        zero, one = (arith.constant(divisor.type, number) for number in (0, 1))
        is_zero = arith.cmpi(arith.CmpIPredicate.eq, divisor, zero)
        op.operands[1] = arith.select(is_zero, one, divisor)


def _keep_nans(select: Op) -> None:
    """The torch dialect's clamp, maximum and minimum are lowered to selects that drop a NaN."""
    condition, *choices = select.operands
    compare = producer(condition)
    if compare is None or compare.name != "arith.cmpf" or set(compare.operands) != set(choices):
        return
    order = predicate_of(compare)[1:]
    if order not in ("lt", "gt"):
        return
    are_constant = [_number(each, select) is not None for each in choices]
    if any(are_constant):  # Then a NaN only has to fail the comparison, or to pass it.
        word = ("O" if are_constant[0] else "U") + order.upper()
        select.operands[0] = arith.cmpf(arith.CmpFPredicate[word], *compare.operands)
    else:
        is_maximum = (order == "gt") == (choices[0] == compare.operands[0])
        extreme = arith.maximumf if is_maximum else arith.minimumf
        select.result.replace_all_uses_with(extreme(*choices))
        select.erase()
    if not users_of(condition):
        compare.erase()


def _widen_accumulator(op: Op) -> None:
    """Sum halves in f32. In f16, a sum of ones stops at 2048."""
    if len(op.operands) != 2 or len(op.results) != 1 or element_of(op.result) not in _HALVES:
        return
    total, add = body_arguments(op)[-1], producer(body_of(op)[-1].operands[0])
    if add is None or add.name != "arith.addf" or users_of(total) != [add]:
        return
    narrow, f32 = op.result.type, ir.F32Type.get()
    with op.location, ir.InsertionPoint(op):
        wide = ir.RankedTensorType.get(narrow.shape, f32)
        op.operands[1] = arith.extf(wide, op.operands[1])
        place = 1 - list(add.operands).index(total)
        add.operands[place] = arith.extf(f32, add.operands[place], ip=ir.InsertionPoint(add))
        for value, kind in ((total, f32), (add.result, f32), (op.result, wide)):
            value.set_type(kind)
        rounded = arith.TruncFOp(narrow, op.result, ip=ir.InsertionPoint.after(op))
        op.result.replace_all_uses_except(rounded.result, rounded.operation)


def _avoid_false_rotations(module: Any) -> None:
    """IREE takes `concat(-slice, slice)` of one tensor for a swap of its halves, wherever the
    slices start and whatever their strides. A product with -1 is not taken for that."""
    for op in [each for each in ops_of_functions(module) if each.name == "tensor.concat"]:
        if name_of_producer(op.operands[0]) != "linalg.generic":
            continue
        generic = defining_op(op.operands[0])
        negation, slices = body_of(generic)[0], [generic.operands[0], *list(op.operands)[1:]]
        is_sliced = [name_of_producer(each) for each in slices] == ["tensor.extract_slice"] * 2
        if negation.name != "arith.negf" or not is_sliced or _are_halves(*map(producer, slices)):
            continue
        kind, place = negation.result.type, ir.InsertionPoint(negation)
        with module.context, negation.location, place:
            value = {"value": ir.FloatAttr.get(kind, -1.0)}
            factor = ir.Operation.create("arith.constant", [kind], [], value).result
            product = ir.Operation.create("arith.mulf", [kind], [negation.operands[0], factor])
        negation.result.replace_all_uses_with(product.result)
        negation.erase()


def _are_halves(second: Any, first: Any) -> bool:
    def last(op: Any, name: str) -> int:
        return int(list(op.attributes[f"static_{name}"])[-1])

    starts = last(first, "offsets"), last(second, "offsets")
    is_dense = last(first, "strides") == last(second, "strides") == 1
    return is_dense and starts == (0, last(first, "sizes"))
