"""What all explicit loops on a CPU share: bindings, workgroups, scratch memory and the epilogue."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Self

from ...core.elements import BYTES
from ...core.sizes import Shape, Size, ceil_divided, count_of, highest
from ...emitters.activations import fast_ops
from ...emitters.builder import Function, Index, Tensor, signless, variable
from ...emitters.epilogue import Epilogue, Fused, Operands, evaluate, with_reciprocals
from ...emitters.executable import Part, buffer_of, dispatch_loops
from ...emitters.layouts import Layout, dense_strides
from ...emitters.loops import Range, Values
from ...emitters.requantizing import with_quick_requantizing
from ...emitters.vectors import Buffer, Vectors
from ..config import Config
from .sharing import Sharing

# Up to this size, scratch memory is set aside for the most workgroups that there may be.
_SMALL_SCRATCH_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Nested(Operands):
    """With these operands, a kernel is a part of one workgroup of its host's code."""

    host: "LoopKernel"
    source: Buffer
    """This takes the place of the first tensor. The host binds the others."""
    result: Buffer


class LoopKernel:
    pools_scratch = False
    """If so, all scratch memory has static sizes and shares its bindings. The host takes time over
    each binding, which shows in a kernel of a few microseconds."""
    known: Shape = ()
    """The code may use these sizes, though no operand's shape shows them."""

    def __init__(
        self,
        code: Vectors,
        config: Config,
        sharing: Sharing,
        given: Operands,
        sizes: Shape,
        element: str,
    ) -> None:
        """`sizes` are the result's batch, rows and columns. The epilogue is given an `element`."""
        self.config, self._sharing = config, sharing
        self.code, self.given, self.element = code, given, element
        self.epilogue = with_reciprocals(given.epilogue)
        if code.has_fma:
            self.epilogue = with_quick_requantizing(self.epilogue)
        self._sizes = dict(zip("bmn", sizes, strict=True))
        self._spills: dict[tuple[int, str], Buffer] = {}
        self._joined = [buffer_of(f"%joined{i}", each) for i, (each, _) in enumerate(given.joined)]
        if isinstance(given, Nested):
            self._nest(given)
            return
        self.inputs = [buffer_of(f"%input{i}", each) for i, each in enumerate(given.tensors)]
        self.fused = [buffer_of(f"%fused{i}", each) for i, each in enumerate(given.fused)]
        result_type = signless(self.epilogue.result_element(element))
        self.result = Buffer("%result", count_of(sizes), result_type)
        self.grid = sharing.emit_grid(code, config)
        self.place = code.workgroup_coordinates(self.grid)
        steps = zip(self.place, dense_strides(self.grid), strict=True)
        self._number: Index = sum(place * stride for place, stride in steps)
        count = count_of(self.grid)
        self._count = count if isinstance(count, int) else code.workgroup_count()
        self._own_count = sharing.own_count(config)
        self._most = count if isinstance(count, int) else sharing.most
        self._scratches: list[Buffer] = []
        self._overflows: dict[Buffer, Size] = {}
        self._further: list[Buffer] = []
        self.updated: list[Buffer] = []
        """The inputs that the kernel writes to."""

    def _nest(self, given: Nested) -> None:
        host, axes = given.host, len(self._sharing.axes)
        bindings = dict(host.bindings)
        self.code, self.result = host.code, given.result
        self.inputs = [given.source, *(bindings[each] for each in given.tensors[1:])]
        self.fused = [bindings[each] for each in given.fused]
        self.grid, self.place, self._count, self._number = [1] * axes, [0] * axes, 1, 0

    @property
    def bindings(self) -> list[tuple[Tensor, Buffer]]:
        tensors = *self.given.tensors, *self.given.fused, *(each for each, _ in self.given.joined)
        return list(zip(tensors, [*self.inputs, *self.fused, *self._joined], strict=True))

    def parts_of_lhs(self, shape: Shape) -> list[tuple[Buffer, Layout]]:
        """List the images whose channels, one after another, are those of an lhs of this shape."""
        layouts = self.given.layout(0, shape), *(layout for _, layout in self.given.joined)
        return list(zip([self.inputs[0], *self._joined], layouts, strict=True))

    def bound(self, value: Tensor | int) -> Buffer | int:
        """Return the binding of one of the given tensors. A number stays as it is."""
        return value if isinstance(value, int) else self.inputs[self.given.tensors.index(value)]

    def share(self, total: Size, axis: int | None = None) -> Range:
        """Return this workgroup's part of `total`, shared along one axis of the grid or by all."""
        if axis is None:
            return self.code.share(total, self._count, self._number)
        return self.code.share(total, self.grid[axis], self.place[axis])

    def scratch(self, count: Size, element: str = "", *, is_small: bool = False) -> Buffer:
        """Allocate memory of this workgroup's own. Stacks are too small for it.

        Unless it is small, workgroups beyond the config's own get theirs from a second buffer that
        is sized at run time. Without them it is empty, and pushes no tensor out of the caches.
        """
        if isinstance(self.given, Nested):
            return self.given.host.scratch(count, element, is_small=is_small)
        code, element, own = self.code, element or self.code.lane_type, self._own_count
        count = 64 * ceil_divided(count, 64)
        is_small = is_small or highest(count) * BYTES[element] <= _SMALL_SCRATCH_BYTES
        served = max(own, self._most) if is_small else own
        first = Buffer(f"%scratch{len(self._scratches)}", count * served, element)
        self._scratches.append(first)
        if served >= self._most:
            return first + self._number * count
        second = Buffer(f"{first.name}_overflow", count * self._count, element)
        self._overflows[second] = count
        start = (self._number - code.minimum(code.divide(self._number, own), 1) * own) * count
        either = code.either((self._number, own), first, second)
        return Buffer(either, start + count, element, start)

    def on_one_row(
        self, program: Epilogue, row: Buffer, operands: list[Buffer], to: Buffer
    ) -> Self:
        """Return a view of this kernel in which a program turns its first row into `to`."""
        view = copy(self)
        view.epilogue, view.inputs, view.fused, view.result = program, [row], operands, to
        return view

    def further_result(self, count: Size, element: str) -> Buffer:
        self._further.append(Buffer(f"%further{len(self._further)}", count, element))
        return self._further[-1]

    def at(self, dims: str, batch: Index, row: Index, column: Index) -> Index:
        """Return the offset in an operand that varies along `dims`."""
        place: Index = 0
        for dim in dims:
            place = place * self._sizes[dim] + (batch, row, column)["bmn".index(dim)]
        return place

    def finisher(self, batch: Index, column: Index, valid: int) -> Callable[..., None]:
        """Return a function that applies the epilogue to one row's vector of these columns, and
        stores it. What all rows have in common is loaded now. After the row and the vector, it
        takes any first operands of the epilogue that the kernel computes itself."""
        bound = self.epilogue.operands[len(self.epilogue.operands) - len(self.fused) :]
        code, operands = self.code, list(zip(self.fused, bound, strict=True))

        def load(buffer: Buffer, own: Fused, row: Index) -> str:
            source = buffer + self.at(own.dims, batch, row, column)
            return code.operand(source, own.element, valid if "n" in own.dims else None)

        common = {buffer: load(buffer, own, 0) for buffer, own in operands if "m" not in own.dims}

        def finish(row: Index, *totals: str) -> None:
            values = [
                *totals,
                *(common.get(each) or load(each, own, row) for each, own in operands),
            ]
            vector = evaluate(code, self.epilogue, values, self.element, code.lanes, fast_ops(code))
            code.store(vector, self.result + self.at("bmn", batch, row, column), valid)

        return finish

    def finish(self, batch: Index, row: Index, column: Index, valid: int, total: str) -> None:
        self.finisher(batch, column, valid)(row, total)

    def spill(self, tile: Values, element: str, capacity: int = 0) -> Buffer:
        """Store accumulators one after another, because an activation needs their registers.
        Tiles of the same `capacity` share their memory."""
        key = capacity or len(tile) * self.code.lanes, element
        if key not in self._spills:
            self._spills[key] = self.scratch(*key, is_small=True)
        for place, total in enumerate(tile):
            self.code.store(total, self._spills[key] + place * self.code.lanes)
        return self._spills[key]

    def call(self, function: Function, shape: Shape, tile: Config | None = None) -> list[Tensor]:
        """Add the executable to the module and dispatch it. Further results come back flat, and
        then the updated inputs."""
        inputs = {buffer: tensor for tensor, buffer in self.bindings}
        outputs = {self.result: shape} | {b: (b.size,) for b in (*self._further, *self._scratches)}
        counter = partial(self._sharing.emit_count, self.config)
        parts = (
            _pooled(outputs, "%pool", {b: b.size for b in self._scratches}, 1, 1)
            if self.pools_scratch
            else []
        )
        if self._overflows:
            count, own = function.index(counter(function)), function.index(self._own_count)
            more = function.value("more_workgroups", f"arith.maxui {count}, {own} : index")
            for each, size in self._overflows.items():
                outputs[each] = (size * (variable(more) - self._own_count),)
            if self.pools_scratch:
                is_more = function.value("is_more", f"arith.cmpi ugt, {more}, {own} : index")
                choice = f"arith.select {is_more}, {more}, {function.index(0)} : index"
                served = variable(function.value("served", choice))
                parts += _pooled(outputs, "%pool_overflow", self._overflows, self._count, served)
        workgroups = self._count if isinstance(self._count, int) else counter
        tile = tile or self.config
        described = tile["mr"] or 1, tile["nr"] or self.code.lanes, tile["kr"]
        results = dispatch_loops(
            function,
            self.code,
            inputs,
            outputs,
            workgroups,
            described,
            self.updated,
            parts,
            self.known,
        )
        return results[: 1 + len(self._further)] + results[len(outputs) :]


def _pooled(
    outputs: dict[Buffer, Shape],
    name: str,
    counts: Mapping[Buffer, Size],
    copies: Index,
    served: Size,
) -> list[Part]:
    """Replace buffers among the outputs by one of bytes. The kernel sees `copies` of each count,
    and memory is allocated for `served`."""
    parts, total = [], 0
    for buffer, count in counts.items():
        del outputs[buffer]
        parts.append(Part(buffer, name, total * copies))
        total += highest(count) * BYTES[buffer.element]
    if parts:
        outputs[Buffer(name, total * copies, "i8")] = (total * served,)
    return parts
