"""Adding a twin of `main` that appends to its caches in place, for a session to call.

Where `main` returns concat(past, new), the twin takes storage of a fixed capacity, writes `new`
into it, and computes on the part in use. A last input has the past's length as its size, and a
last result is the new length.
"""

from collections import Counter
from dataclasses import dataclass, replace

from iree.compiler import ir

from ...core.errors import ProfilerError
from ...core.sizes import Polynomial, highest
from ...emitters import caches
from ...runtime.description import IN_PLACE_STEP
from ...runtime.positions import BRANCH_FLAG
from ...runtime.session import state_pairs
from ..graph.cached_attention import CACHED_ATTENTION
from ..graph.files import parse_file, save_bytecode
from ..graph.ir import (
    Op,
    Value,
    body_arguments,
    body_of,
    defining_op,
    functions_of,
    producer,
    users_of,
)
from ..model import MAIN, Model
from ..signature import Input, is_variable
from .torch_dialect import insert, kind_of, type_of

_LENGTH = "!torch.vtensor<[?],si8>"


@dataclass(frozen=True)
class _Cache:
    argument: int
    result: int
    axis: int
    concat: Op
    new: Value
    attended: Value | None = None
    """The result of an attention that writes to the concatenation itself, if there is one."""
    is_halved: bool = False


def with_caches_in_place(model: Model, is_required: bool, in_halves: bool = False) -> Model:
    """Unless it `is_required`, only a cache that is state by its name is kept in place.

    With `in_halves`, a cache whose attention converts it as it reads is stored as f16.
    """
    input_names, output_names = [each.name for each in model.inputs], list(model.outputs)
    pairs = state_pairs(input_names, output_names) | dict(model.state)
    if not (is_required or pairs):
        return model
    module = parse_file(model.path)
    step = functions_of(module)[MAIN].clone(ir.InsertionPoint(module.body)).operation
    ir.SymbolTable.set_symbol_name(step, IN_PLACE_STEP)
    if BRANCH_FLAG in input_names:
        _keep_later_branch(step, body_arguments(step)[input_names.index(BRANCH_FLAG)])
    found = _caches(step, model)
    if not is_required:
        found = [c for c in found if pairs.get(input_names[c.argument]) == output_names[c.result]]
        if not found:
            return model
    if not found:
        raise ProfilerError(
            f"{model.name} has no cache to keep in place: no output is an input with new values "
            "concatenated along a dimension that has a range. Drop --cache-in-place."
        )
    found = [replace(c, is_halved=in_halves and c.attended is not None) for c in found]
    elements = [*model.results[MAIN], "i64"]
    first, inputs, names = found[0], list(model.inputs), list(model.outputs)
    past, dimension = (
        inputs[first.argument].shape[first.axis],
        inputs[first.argument].dims[first.axis],
    )
    others = [s for each in inputs for s in each.shape if is_variable(s) and s != past]
    added = type_of(first.new)[0][first.axis]
    capacity = highest(past) + (
        int(added) if added != "?" else max(map(highest, others), default=1)
    )
    with module.context, ir.Location.unknown():
        _rewrite(step, found, capacity)
    save_bytecode(module, path := model.path.with_name("in_place.mlirbc"))
    for cache in found:
        given = inputs[cache.argument]
        shape, dims = list(given.shape), list(given.dims)
        shape[cache.axis], dims[cache.axis] = capacity, ""
        element = elements[cache.result] = "f16" if cache.is_halved else given.element
        # The storage has its output's name, by which the runtime pairs the two.
        inputs[cache.argument] = Input(names[cache.result], tuple(shape), element, tuple(dims))
    inputs.append(Input(dimension, (past,), "i8", (dimension,)))
    others_now = {**model.others, IN_PLACE_STEP: inputs}
    results = {**model.results, IN_PLACE_STEP: elements}
    return replace(model, path=path, others=others_now, results=results)


def _keep_later_branch(function: Op, flag: Value) -> None:
    """The twin of a merged decoder is its branch with a past. `main` makes the first call."""
    for op in body_of(function):
        if kind_of(op) == "If" and op.operands[0] == flag:
            *body, end = list(op.regions[1].blocks[0].operations)  # `else_branch` comes first.
            for inner in body:
                inner.move_before(op)
            for old, new in zip(op.results, end.operands, strict=True):
                old.replace_all_uses_with(new)
            op.erase()


def _caches(function: Op, model: Model) -> list[_Cache]:
    """Find the caches in program order. Of several growing dimensions, take the commonest."""
    arguments, ops, found = body_arguments(function), body_of(function), dict[int, _Cache]()
    for place, value in enumerate(ops[-1].operands):
        while kind_of(op := producer(value)) == "Identity":
            value = defining_op(value).operands[0]
        attended = value if kind_of(op) == CACHED_ATTENTION and _is_only_returned(value) else None
        if attended is not None:
            op = producer(defining_op(value).operands[value.result_number])
        if op is not None and kind_of(op) == "Concat":
            parts, axis = list(op.operands), op.attributes["torch.onnx.axis"].value
        elif op is not None and kind_of(op) == "cat":
            parts = list(defining_op(op.operands[0]).operands)
            axis = defining_op(op.operands[1]).attributes["value"].value
        else:
            continue
        if len(parts) == 2 and parts[0] in arguments:
            argument = arguments.index(parts[0])
            shape = model.inputs[argument].shape
            is_alike = type_of(parts[0])[1] == type_of(parts[1])[1] == type_of(value)[1]
            if is_alike and isinstance(shape[axis], Polynomial):
                cache = _Cache(argument, place, axis % len(shape), op, parts[1], attended)
                found.setdefault(argument, cache)
    sizes = {each: model.inputs[each].shape[cache.axis] for each, cache in found.items()}
    commonest = [size for size, _ in Counter(sizes.values()).most_common(1)]
    kept = [cache for each, cache in found.items() if sizes[each] in commonest]
    return sorted(kept, key=lambda cache: ops.index(cache.concat))


def _is_only_returned(value: Value) -> bool:
    return all(
        _is_only_returned(user.result) if kind_of(user) == "Identity" else "return" in user.name
        for user in users_of(value)
    )


def _rewrite(function: Op, found: list[_Cache], capacity: int) -> None:
    block, (start, *_, end) = function.regions[0].blocks[0], body_of(function)
    holder = block.add_argument(ir.Type.parse(_LENGTH), function.location)
    with ir.InsertionPoint(start):
        (length,) = insert(caches.positions(_LENGTH, 0), [holder])
        for cache in found:
            storage = block.arguments[cache.argument]
            uses = [(use.owner, use.operand_number) for use in storage.uses]
            past, (shape, element) = str(storage.type), type_of(storage)
            shape[cache.axis], element = str(capacity), "f16" if cache.is_halved else element
            storage.set_type(ir.Type.parse(f"!torch.vtensor<[{','.join(shape)}],{element}>"))
            (used,) = insert(caches.prefix(str(storage.type), cache.axis, past), [storage, length])
            for user, operand in uses:
                user.operands[operand] = used
    grown, presents = list[Value](), []
    for cache in found:
        storage, concat = block.arguments[cache.argument], cache.concat
        # It is read again, since it may be another cache, whose value has been replaced.
        new = list(
            (concat if kind_of(concat) == "Concat" else defining_op(concat.operands[0])).operands
        )[1]
        kinds = str(storage.type), str(new.type)
        with ir.InsertionPoint(concat):
            if not grown:
                (count,) = insert(caches.positions(kinds[1], cache.axis), [new])
                grown = insert(caches.GROWN_LENGTH, [length, count])
            insert(caches.room(kinds[1], cache.axis, capacity), [new, length, grown[0]])
            if (updated := cache.attended) is not None:
                defining_op(updated).operands[updated.result_number] = storage
                updated.set_type(storage.type)
            else:
                text = caches.append(*kinds, cache.axis)
                (updated,) = insert(text, [storage, new, length, grown[0]])
            text = caches.prefix(kinds[0], cache.axis, str(concat.result.type))
            written = updated if cache.attended is None else storage  # Then only its size is read.
            concat.result.replace_all_uses_with(insert(text, [written, grown[0]])[0])
        presents.append((cache.result, updated))
    results = [*end.operands, grown[1]]
    for place, updated in presents:
        results[place] = updated
    ir.Operation.create(end.name, [], results, ip=ir.InsertionPoint(end))
    for op in (end, *(cache.concat for cache in found)):
        op.erase()
    for op in reversed(body_of(function)):  # These have the types that the results had.
        if kind_of(op) == "Identity" and not users_of(op.result):
            op.erase()
    kind = ir.FunctionType.get([each.type for each in block.arguments], [r.type for r in results])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]
