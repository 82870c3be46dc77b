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
from ...emitters.loops import Values
from ...emitters.requantizing import with_quick_requantizing
from ...emitters.vectors import Buffer, Vectors

# Below this many multiply-adds, waking other threads costs more than they save.
_WORK_OF_A_WORKGROUP = 100_000


def workgroup_counts(target: Target, work: float, pieces: int) -> list[int]:
    """Those worth trying, the likeliest first, for work that can be cut into `pieces`."""
    most = max(1, min(target.threads, pieces, int(work // _WORK_OF_A_WORKGROUP)))
    return list(dict.fromkeys([most, 1]))


def if_several(count: int) -> int:
    """As a knob, which is absent for 1."""
    return count if count > 1 else 0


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
        self.result = Buffer(
            "%result", count_of(sizes), signless(self.epilogue.result_element(element))
        )
        self.grid = [count or 1 for count in grid]
        self.place = code.workgroup_coordinates(self.grid)
        self.number: Index = sum(map(operator.mul, self.place, dense_strides(self.grid)))
        self._scratches: list[Buffer] = []
        self._further: list[Buffer] = []
        self._spills: dict[tuple[int, str], tuple[Buffer, Index]] = {}

    def share(self, total: Size, axis: int = 0) -> tuple[Index, Index]:
        """This workgroup's range of `total`, which is shared along one axis of the grid."""
        return self.code.share(total, self.grid[axis], self.place[axis])

    def scratch(self, count: Size, element: str = "") -> tuple[Buffer, Index]:
        """Memory of this workgroup's own, and where it starts. Stacks are too small for it."""
        count = round_up(count, 64) if isinstance(count, int) else count
        name = f"%scratch{len(self._scratches)}"
        self._scratches.append(
            Buffer(name, count * prod(self.grid), element or self.code.word.element)
        )
        return self._scratches[-1], self.number * count

    def further_result(self, count: Size, element: str) -> Buffer:
        self._further.append(Buffer(f"%further{len(self._further)}", count, element))
        return self._further[-1]

    def at(self, dims: str, batch: Index, row: Index, column: Index) -> Index:
        """The place in an operand that varies along `dims`."""
        place: Index = 0
        for dim in dims:
            place = place * self._sizes[dim] + (batch, row, column)["bmn".index(dim)]
        return place

    def finisher(self, batch: Index, column: Index, valid: int) -> Callable[[Index, str], None]:
        """It stores a row's vector of these columns, with the epilogue applied. What all rows have
        in common is loaded now."""
        code, operands = self.code, list(zip(self.fused, self.epilogue.operands, strict=True))

        def load(buffer: Buffer, own: Fused, row: Index) -> str:
            at = self.at(own.dims, batch, row, column)
            return code.operand(buffer, own.element, at, valid if "n" in own.dims else None)

        common = {buffer: load(buffer, own, 0) for buffer, own in operands if "m" not in own.dims}

        def finish(row: Index, sums: str) -> None:
            values = [sums, *(common.get(each) or load(each, own, row) for each, own in operands)]
            vector = evaluate(code, self.epilogue, values, self.element, code.lanes, fast_ops(code))
            code.store(vector, self.result, self.at("bmn", batch, row, column), valid, code.lanes)

        return finish

    def finish(self, batch: Index, row: Index, column: Index, valid: int, sums: str) -> None:
        self.finisher(batch, column, valid)(row, sums)

    def spilled(self, sums: Values, element: str, capacity: int = 0) -> Callable[[Index], str]:
        """Store sums, since an activation needs their registers, and get each back by its place.

        Sums of the same `capacity` share their memory.
        """
        code, key = self.code, (capacity or len(sums) * self.code.lanes, element)
        if key not in self._spills:
            self._spills[key] = self.scratch(*key)
        spill, start = self._spills[key]
        for place, total in enumerate(sums):
            code.store(total, spill, start + place * code.lanes, code.lanes, code.lanes)
        return lambda place: code.load(spill, start + place * code.lanes, code.lanes, code.lanes)

    def finish_tile(
        self, corner: tuple[Index, Index, Index], width: int, sums: Values, capacity: int
    ) -> None:
        """Its sums are row after row."""
        vectors, (batch, first_row, column) = self.vectors(width), corner
        sum_at = self.spilled(sums, self.element, capacity)
        finishers = [self.finisher(batch, column + lane, valid) for lane, valid in vectors]
        with self.code.loop("row", 0, len(sums) // len(vectors)) as row:
            for place, finish in enumerate(finishers):
                finish(first_row + row, sum_at(row * len(vectors) + place))

    def call(self, function: Function, shape: Shape, tile: tuple[int, int, int]) -> Tensor:
        """Add the executable to the module and dispatch it."""
        return self.call_for_all(function, shape, tile)[0]

    def call_for_all(
        self, function: Function, shape: Shape, tile: tuple[int, int, int]
    ) -> list[Tensor]:
        """With the further results too, which are flat."""
        tensors = (*self.given.tensors, *self.given.fused)
        inputs = dict(zip([*self.inputs, *self.fused], tensors, strict=True))
        outputs = {self.result: shape} | {b: (b.size,) for b in (*self._further, *self._scratches)}
        results = dispatch_loops(function, self.code, inputs, outputs, prod(self.grid), tile)
        return results[: 1 + len(self._further)]

    def vectors(self, width: int) -> list[tuple[int, int]]:
        """The first lane of each vector of `width` columns, and how many of its lanes there are."""
        lanes = self.code.lanes
        return [(lane, min(lanes, width - lane)) for lane in range(0, width, lanes)]

    def each_vector(self, length: int, emit: Callable[[Index, int], None], lanes: int = 0) -> None:
        """The same in a loop."""
        lanes = lanes or self.code.lanes
        whole = length // lanes * lanes
        if whole:
            with self.code.loop("lane", 0, whole, lanes) as first:
                emit(first, lanes)
        if whole < length:
            emit(whole, length - whole)
