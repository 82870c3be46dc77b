"""How linalg ops read their operands, and which values are known ahead of time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import linalg

from .bindings import name_of_producer, producer, static_shape

RESHAPES = ("tensor.collapse_shape", "tensor.expand_shape")
WIDENINGS = ("arith.extf", "arith.extsi")
_PURE_DIALECTS = ("arith", "linalg", "math", "tensor")
_CONSTANTS = ("flow.tensor.constant", "util.unfoldable_constant")


@dataclass(frozen=True)
class Access:
    """A value, and the loop that runs along each of its dimensions; None where the size is 1."""

    value: Any
    loops: tuple[int | None, ...]

    @property
    def order(self) -> list[int]:
        return [loop for loop in self.loops if loop is not None]


def accesses(op: Any) -> list[Access] | None:
    """One for each operand. None unless shapes are static and each index is one loop."""
    found, maps = [], linalg.get_indexing_maps(op)
    for value, attribute in zip(op.operands, maps or (), strict=False):
        shape, loops = static_shape(value), []
        if shape is None:
            return None
        for size, index in zip(shape, attribute.value.results, strict=True):
            if size != 1 and not isinstance(index, ir.AffineDimExpr):
                return None
            loops.append(None if size == 1 else index.position)
        found.append(Access(value, tuple(loops)))
        if len(set(found[-1].order)) < len(found[-1].order):
            return None
    return found or None


def body_of(op: Any) -> list[Any]:
    return [view.operation for view in op.regions[0].blocks[0].operations]


def is_elementwise(op: Any) -> bool:
    """Whether it is a linalg op that writes each element of one result once."""
    if not op.name.startswith("linalg.") or len(op.results) != 1 or not len(op.regions):
        return False
    maps = linalg.get_indexing_maps(op)
    return bool(maps) and bool(maps[len(maps) - 1].value.is_permutation)


def source_of(access: Access, *, through_widening: bool = False) -> Access:
    """Look through the transposes and broadcasts that made a value."""
    while (op := producer(access.value)) and is_elementwise(op) and len(op.operands) == 2:
        *steps, end = body_of(op)
        copied = op.regions[0].blocks[0].arguments[0]
        if through_widening and [step.name for step in steps] in ([name] for name in WIDENINGS):
            if steps[0].operands[0] != copied:
                break
            copied = steps[0].result
        elif steps:
            break
        both = accesses(op)
        if not both or end.operands[0] != copied:
            break
        outer = dict(zip(both[1].loops, access.loops, strict=True))
        access = Access(both[0].value, tuple(outer.get(loop) for loop in both[0].loops))
    return access


def splat_literal(value: Any) -> str | None:
    """The one number in a scalar or tensor constant, as MLIR writes it."""
    op = producer(value)
    if name_of_producer(value) == "linalg.fill":
        same_type = op.operands[0].type == value.type.element_type
        return splat_literal(op.operands[0]) if same_type else None
    if name_of_producer(value) != "arith.constant":
        return None
    attribute = op.attributes["value"]
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
        attribute = attribute.get_splat_value()
    is_number = isinstance(attribute, ir.FloatAttr | ir.IntegerAttr | ir.BoolAttr)
    return str(attribute).partition(" : ")[0] if is_number else None


def is_zero(value: Any) -> bool:
    return splat_literal(value) in ("0", "0.000000e+00", "-0.000000e+00")


def constant_values(module: Any, ops: Iterable[Any]) -> set[Any]:
    """The results of `ops`, which are in program order, that no input affects."""
    frozen = {
        op.attributes["sym_name"].value
        for op in module.body.operations
        if op.operation.name == "util.global" and "is_mutable" not in op.attributes
    }
    constants: set[Any] = set()
    for op in ops:
        if op.name == "util.global.load":
            is_constant = op.attributes["global"].value in frozen
        else:
            is_pure = op.name.partition(".")[0] in _PURE_DIALECTS or op.name in _CONSTANTS
            is_constant = is_pure and all(value in constants for value in _values_read(op))
        if is_constant:
            constants.update(op.results)
    return constants


def _values_read(op: Any) -> Iterable[Any]:
    """Its operands, and what its body takes from outside."""
    yield from op.operands
    for region in op.regions:
        for block in region.blocks:
            own = {*block.arguments, *(r for inner in block.operations for r in inner.results)}
            for inner in block.operations:
                yield from (value for value in _values_read(inner.operation) if value not in own)
