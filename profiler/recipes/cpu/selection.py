"""The `selection` recipe: a row's largest elements in turn, by the maxima of its blocks."""

from collections.abc import Iterable
from functools import partial

from ...core.sizes import Size, ceil_divided
from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.vectors import Buffer, Vectors
from ...operations.top_k import TopK
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

_BLOCK = 128
_TAKEN, _HIGHEST = -(2**31), 2**31 - 1


class Selection(Recipe[TopK]):
    name = "selection"
    help = "takes the largest element of the block with the largest maximum, in turn"
    backend = "cpu"
    operation_type = TopK
    knobs = (Knob("gm", "{} workgroups share the rows"),)
    takes_ranges = True

    def space(self, operation: TopK, target: Target, slices: int) -> Iterable[Candidate]:
        for knobs, time in _sharing(operation, target).options():
            yield Candidate(Config.of(self.name, **knobs), operation.flops * time)

    def emit(
        self, function: Function, dispatch: Dispatch[TopK], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, code = dispatch.operation, Vectors("i32", target.vector_bytes)
        shape, length = operation.outputs[0].shape, operation.size("length")
        sharing = _sharing(operation, target)
        kernel = LoopKernel(code, dispatch.config, sharing, given, (1, *shape), "i32")
        keys = _Keys(kernel, length)
        with code.loop("row", *kernel.share(shape[0])) as row:
            keys.fill(kernel.inputs[0] + row * length)
            with code.loop("rank", 0, operation.count) as rank:
                code.store(keys.take(), kernel.result + row * operation.count + rank, 1)
        return kernel.call(function, shape)


def _sharing(operation: TopK, target: Target) -> Sharing:
    return Sharing(target, 4 * operation.flops, Axis("gm", operation.size("rows")))


class _Keys:
    """Keys are integers in the order of a row's floats. One that is taken gets the lowest."""

    def __init__(self, kernel: LoopKernel, length: Size) -> None:
        self.code, self.length, self.blocks = kernel.code, length, ceil_divided(length, _BLOCK)
        self.keys = kernel.scratch(self.blocks * (_BLOCK + 1) + self.code.lanes)
        self.peaks = self.keys + self.blocks * _BLOCK

    def fill(self, source: Buffer) -> None:
        code, number = self.code, self.code.repeated
        with code.loop("block", 0, self.blocks) as block:
            with code.loop("first", block * _BLOCK, (block + 1) * _BLOCK, code.lanes) as first:
                mask = code.first_lanes(self.length - first)
                reals = code.operand(source + first, "f32", code.lanes, mask)
                # Adding zero makes its two signs equal.
                reals = code.op("arith.addf", reals, code.zeros(element="f32"), element="f32")
                bits = code.cast("arith.bitcast", reals, (code.lanes, "f32"), (code.lanes, "i32"))
                flips = code.op(
                    "arith.andi", code.op("arith.shrsi", bits, number(31)), number(_HIGHEST)
                )
                key = code.op("arith.maxsi", code.op("arith.xori", bits, flips), number(_TAKEN + 1))
                code.store(code.select(mask, key, number(_TAKEN)), self.keys + first)
            code.store(self._peak(self.keys + block * _BLOCK, _BLOCK), self.peaks + block, 1)
        code.store(number(_TAKEN), self.peaks + self.blocks)

    def take(self) -> str:
        """Return the place of the largest key that is left, in every lane."""
        code = self.code
        peak = self._peak(self.peaks, self.blocks)
        block = self._first(self.peaks, self.blocks, peak)
        start = self.keys + block * _BLOCK
        place = self._first(start, _BLOCK, peak)
        code.store(code.repeated(_TAKEN), start + place, 1)
        code.store(self._peak(start, _BLOCK), self.peaks + block, 1)
        return self._spread(block * _BLOCK + place)

    def _spread(self, index: Index) -> str:
        word = self.code.value("s", f"arith.index_cast {self.code.index(index)} : index to i32")
        return self.code.spread(word, self.code.lanes, "i32")

    def _peak(self, keys: Buffer, count: Size) -> str:
        code, larger = self.code, partial(self.code.op, "arith.maxsi")

        def look(first: Index, peaks: Values) -> Values:
            return [larger(peaks[0], code.load(keys + first))]

        lowest = [code.repeated(_TAKEN)]
        (peaks,) = code.carry("first", (0, count, code.lanes), lowest, code.register, look)
        return code.reduce_lanes(peaks, larger)

    def _first(self, keys: Buffer, count: Size, wanted: str) -> Index:
        code, smaller = self.code, partial(self.code.op, "arith.minsi")
        lanes = code.constant("lanes", f"dense<{list(range(code.lanes))}> : {code.register}")

        def look(first: Index, places: Values) -> Values:
            is_wanted = code.op("arith.cmpi eq,", code.load(keys + first), wanted)
            earlier = smaller(places[0], code.add(self._spread(first), lanes))
            return [code.select(is_wanted, earlier, places[0])]

        none = [code.repeated(_HIGHEST)]
        (places,) = code.carry("first", (0, count, code.lanes), none, code.register, look)
        return code.index_in_first_lane(code.reduce_lanes(places, smaller))
