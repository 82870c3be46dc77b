"""What all explicit loops on a CPU share: bindings, workgroups, scratch memory and the epilogue."""

import operator
from collections.abc import Callable, Sequence
from math import prod

from ...core.arithmetic import round_up
from ...core.sizes import Shape, Size, count_of
from ...core.target import Target
from ...emitters.activations import fast_ops
from ...emitters.builder import Function, Index, Tensor, signless
from ...emitters.epilogue import Fused, Operands, evaluate, with_reciprocals
from ...emitters.executable import buffer_of, dispatch_loops
from ...emitters.layouts import dense_strides
from ...emitters.loops import Range, Values
from ...emitters.requantizing import with_quick_requantizing
from ...emitters.vectors import Buffer, Vectors
from ..config import Config

# Below this many multiply-adds, waking other threads costs more than they save.
_WORK_OF_A_WORKGROUP = 100_000


def workgroup_counts(target: Target, work: float, pieces: int) -> list[int]:
    """List the counts worth trying, the likeliest first, for work that can be cut into `pieces`."""
    most = max(1, min(target.threads, pieces, int(work // _WORK_OF_A_WORKGROUP)))
    return list(dict.fromkeys([most, 1]))


def grid_knobs(**counts: int) -> dict[str, int]:
    """Leave out the axes that have one workgroup."""
    return {knob: count for knob, count in counts.items() if count > 1}


class LoopKernel:
    def __init__(
        self, code: Vectors, given: Operands, sizes: Shape, element: str, grid: Sequence[int]
    ) -> None:
        """`sizes` are the result's batch, rows and columns. The epilogue is given an `element`."""
        self.code, self.given, self.element = code, given, element
        self.epilogue = with_reciprocals(given.epilogue)
        if code.has_fma:
            self.epilogue = with_quick_requantizing(self.epilogue)
        self._sizes = dict(zip("bmn", sizes, strict=True))
        self.inputs = [buffer_of(f"%input{i}", each) for i, each in enumerate(given.tensors)]
        self.fused = [buffer_of(f"%fused{i}", each) for i, each in enumerate(given.fused)]
        result_type = signless(self.epilogue.result_element(element))
        self.result = Buffer("%result", count_of(sizes), result_type)
        self.grid = [count or 1 for count in grid]
        self.place = code.workgroup_coordinates(self.grid)
        self.number: Index = sum(map(operator.mul, self.place, dense_strides(self.grid)))
        self._scratches: list[Buffer] = []
        self._further: list[Buffer] = []
        self._spills: dict[tuple[int, str], Buffer] = {}

    def bound(self, value: Tensor | int) -> Buffer | int:
        """Return the binding of one of the given tensors. A number stays as it is."""
        return value if isinstance(value, int) else self.inputs[self.given.tensors.index(value)]

    def share(self, total: Size, axis: int | None = None) -> Range:
        """Return this workgroup's part of `total`, shared along one axis of the grid or by all."""
        if axis is None:
            return self.code.share(total, prod(self.grid), self.number)
        return self.code.share(total, self.grid[axis], self.place[axis])

    def scratch(self, count: Size, element: str = "") -> Buffer:
        """Allocate memory of this workgroup's own. Stacks are too small for it."""
        count = round_up(count, 64) if isinstance(count, int) else count
        name, element = f"%scratch{len(self._scratches)}", element or self.code.lane_type
        self._scratches.append(Buffer(name, count * prod(self.grid), element))
        return self._scratches[-1] + self.number * count

    def further_result(self, count: Size, element: str) -> Buffer:
        self._further.append(Buffer(f"%further{len(self._further)}", count, element))
        return self._further[-1]

    def at(self, dims: str, batch: Index, row: Index, column: Index) -> Index:
        """Return the offset in an operand that varies along `dims`."""
        place: Index = 0
        for dim in dims:
            place = place * self._sizes[dim] + (batch, row, column)["bmn".index(dim)]
        return place

    def finisher(self, batch: Index, column: Index, valid: int) -> Callable[[Index, str], None]:
        """Return a function that applies the epilogue to one row's vector of these columns, and
        stores it. What all rows have in common is loaded now."""
        code, operands = self.code, list(zip(self.fused, self.epilogue.operands, strict=True))

        def load(buffer: Buffer, own: Fused, row: Index) -> str:
            source = buffer + self.at(own.dims, batch, row, column)
            return code.operand(source, own.element, valid if "n" in own.dims else None)

        common = {buffer: load(buffer, own, 0) for buffer, own in operands if "m" not in own.dims}

        def finish(row: Index, total: str) -> None:
            values = [total, *(common.get(each) or load(each, own, row) for each, own in operands)]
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
            self._spills[key] = self.scratch(*key)
        for place, total in enumerate(tile):
            self.code.store(total, self._spills[key] + place * self.code.lanes)
        return self._spills[key]

    def call(self, function: Function, shape: Shape, config: Config) -> list[Tensor]:
        """Add the executable to the module and dispatch it. Further results come back flat."""
        tensors = (*self.given.tensors, *self.given.fused)
        inputs = dict(zip([*self.inputs, *self.fused], tensors, strict=True))
        outputs = {self.result: shape} | {b: (b.size,) for b in (*self._further, *self._scratches)}
        tile = config["mr"] or 1, config["nr"] or self.code.lanes, config["kr"]
        results = dispatch_loops(function, self.code, inputs, outputs, prod(self.grid), tile)
        return results[: 1 + len(self._further)]
