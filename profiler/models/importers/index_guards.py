"""Making a module refuse an index that is outside its table, and name the node.

IREE's gathers and scatters trust their indices. A guard clamps a bad index and sets a flag,
which is read at the end, so a call never waits midway. It is put in before lowering, which
flattens coordinates and narrows indices, and so hides bad ones.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir

from ...core.errors import quoted
from ...emitters import guards
from ..graph.ir import (
    Module,
    Op,
    Value,
    defining_op,
    ops_of_functions,
    producer,
    resource_bytes,
)
from .torch_dialect import insert, kind_of, type_of

_ELEMENTWISE = {"GatherElements", "ScatterElements", "Scatter"}
_ELEMENTWISE |= {"gather", "scatter", "scatter_add", "scatter_reduce"}
_BROADCASTS = ("Expand", "expand", "broadcast_to")
_Flags = dict[Any, dict[Value, str]]
"""Each block has flags to read at its end, and each flag has its message."""


@dataclass(frozen=True)
class _Lookup:
    """An op, or the list that it takes, has indices into some axes of the op's first operand."""

    holder: Op
    operand: int
    axes: Sequence[int]
    allows_negative: bool = True


def guard_indices(module: Module, node_types: Mapping[str, str]) -> None:
    """Guard each gather and scatter of a module in the torch dialect."""
    flags: _Flags = {}
    with module.context:
        for op in ops_of_functions(module):
            for lookup in list(_lookups(op)):
                with ir.InsertionPoint(lookup.holder), op.location:
                    _guard(op, lookup, _label(op, node_types), flags)
        for block, own in flags.items():
            end = block.operations[len(block.operations) - 1]
            with ir.InsertionPoint(end), end.location:
                insert(guards.first_flag(list(own.values())), list(own))


def _label(op: Op, node_types: Mapping[str, str]) -> str:
    if not isinstance(op.location, ir.NameLoc):
        return f"its {kind_of(op)}"
    name = op.location.name_str
    return f"its node {quoted(name, 200)} ({node_types.get(name, kind_of(op))})"


def _lookups(op: Op) -> Iterator[_Lookup]:
    def attribute(name: str) -> int:
        return int(getattr(op.attributes.get(f"torch.onnx.{name}"), "value", 0))

    match kind_of(op):
        case "Gather" | "GatherElements" | "ScatterElements" | "Scatter":
            yield _Lookup(op, 1, [attribute("axis")])
        case "GatherND" | "ScatterND":
            first, count = attribute("batch_dims"), "".join(type_of(op.operands[1])[0][-1:])
            if count.isdigit():  # IREE lowers no others.
                yield _Lookup(op, 1, range(first, first + int(count)))
        case "RoiAlign":
            yield _Lookup(op, 2, [0], allows_negative=False)
        case "embedding" | "embedding_bag" | "_embedding_bag":
            yield _Lookup(op, 1, [0], allows_negative=False)
        case "index_select" | "gather" | "scatter" | "scatter_add" | "scatter_reduce":
            if (axis := producer(op.operands[1])) and axis.name == "torch.constant.int":
                yield _Lookup(op, 2, [axis.attributes["value"].value], allows_negative=False)
        case "index" | "_unsafe_index" | "index_put" | "_index_put_impl" | "_unsafe_index_put":
            # The list is copied, since another op may use it on another table.
            holder = defining_op(op.operands[1]).clone(ir.InsertionPoint(op)).operation
            op.operands[1], next_axis = holder.result, 0
            for place, each in enumerate(holder.operands):
                shape, element = type_of(each)
                if element.startswith("si"):
                    yield _Lookup(holder, place, [next_axis])
                next_axis += len(shape) if element in ("i1", "ui8") else 1  # These are masks.


def _literal(value: Value) -> list[int] | None:
    op = producer(value)
    if op is None or not (kind_of(op) == "Constant" or op.name == "torch.vtensor.literal"):
        return None
    attribute = op.attributes.get("torch.onnx.value", op.attributes.get("value"))
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return list(map(int, attribute))
    data = resource_bytes(op)
    return np.frombuffer(data, f"int{type_of(value)[1][2:]}").tolist() if data else None


def _guard(op: Op, lookup: _Lookup, label: str, flags: _Flags) -> None:
    table, holder, operand = op.operands[0], lookup.holder, lookup.operand
    shape = type_of(table)[0]
    if not shape or not lookup.axes or not type_of(holder.operands[operand])[1].startswith("si"):
        return
    axes = [axis % len(shape) for axis in lookup.axes]
    bounds = " by ".join(shape[axis] for axis in axes)
    message = f"{label} was given an index outside its table"
    message += "" if "?" in bounds else f" of {bounds}"
    indices = holder.operands[operand]
    for axis in set(range(len(type_of(indices)[0]))) - set(axes):
        if kind_of(op) in _ELEMENTWISE:
            extent = f"{label} has more indices than its table has elements along axis {axis}"
            _require(_size(indices, axis), table, axis, extent)
    # Checking before a broadcast gives the same answer for less work.
    while len(axes) == 1 and kind_of(source := producer(indices)) in _BROADCASTS:
        assert source is not None
        copy = source.clone(ir.InsertionPoint(holder)).operation
        holder.operands[operand] = copy.result
        holder, operand, indices = copy, 0, copy.operands[0]
    values = _literal(indices)
    if values is not None and (lookup.allows_negative or min(values, default=0) >= 0):
        # Constant indices stay as they are, since they often pick sizes out of a shape.
        for place, axis in enumerate(axes):
            needed = max((max(n + 1, -n) for n in values[place :: len(axes)]), default=0)
            _require(_integer(needed), table, axis, message)
        return
    with ir.InsertionPoint(holder):
        holder.operands[operand], flag = _safe(indices, table, axes, lookup, message)
    flags.setdefault(op.block, {})[flag] = message


def _safe(
    indices: Value, table: Value, axes: Sequence[int], lookup: _Lookup, message: str
) -> tuple[Value, Value]:
    """Return indices that are safe to use, and the flag that says whether any was replaced."""
    shape, element = type_of(indices)
    element = element.removeprefix("s")
    # An empty table has no index that is safe, so it may only be given none.
    is_given = _integer(1)
    for axis in range(len(shape)):
        is_given = _create("arith.minsi", is_given.type, is_given, _size(indices, axis))
    for axis in axes:
        _require(is_given, table, axis, message)
    text = guards.safe_indices(shape, element, len(axes), lookup.allows_negative)
    safe, flag = insert(text, [indices, *(_size(table, axis) for axis in axes)])
    return safe, flag


def _require(needed: Value, table: Value, axis: int, message: str) -> None:
    """Refuse a table that is shorter than needed. Where sizes are known, this folds away."""
    size, constant = type_of(table)[0][axis], defining_op(needed).attributes.get("value")
    if size == "?" or constant is None or constant.value > int(size):
        insert(guards.at_most(message), [needed, _size(table, axis)])


def _integer(number: int) -> Value:
    kind = ir.IntegerType.get_signless(64)
    return _create("arith.constant", kind, value=ir.IntegerAttr.get(kind, min(number, 1 << 62)))


def _size(tensor: Value, axis: int) -> Value:
    if (size := type_of(tensor)[0][axis]) != "?":
        return _integer(int(size))
    integer = ir.Type.parse("!torch.int")
    along = _create("torch_c.from_i64", integer, _integer(axis))
    found = _create("torch.aten.size.int", integer, tensor, along)
    return _create("torch_c.to_i64", ir.IntegerType.get_signless(64), found)


def _create(name: str, kind: Any, *operands: Value, **attributes: Any) -> Value:
    result: Value = ir.Operation.create(name, [kind], operands, attributes).result
    return result
