"""The `greedy` recipe: non-maximum suppression among the boxes that pass the threshold."""

from collections.abc import Iterable
from functools import partial

from ...core.sizes import Size, count_of
from ...core.target import Target
from ...emitters.activations import apply, minus_infinity, number
from ...emitters.builder import Function, Index, Tensor, variable
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.suppression import overlap_of
from ...emitters.vectors import Buffer, Vectors
from ...operations.suppression import Suppression
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing


class Greedy(Recipe[Suppression]):
    name = "greedy"
    help = "gathers the boxes that pass, and then takes the best and drops its overlaps, in turn"
    backend = "cpu"
    operation_type = Suppression
    knobs = (Knob("gm", "{} workgroups share the images and classes"),)
    takes_ranges = True

    def space(self, operation: Suppression, target: Target, slices: int) -> Iterable[Candidate]:
        for knobs, time in _sharing(operation, target).options():
            yield Candidate(Config.of(self.name, **knobs), operation.flops * time)

    def emit(
        self, function: Function, dispatch: Dispatch[Suppression], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, code = dispatch.operation, Vectors("f32", target.vector_bytes)
        shape, sharing = operation.outputs[0].shape, _sharing(operation, target)
        kernel = LoopKernel(code, dispatch.config, sharing, given, shape, "i32")
        candidates = _Candidates(kernel, operation.size("boxes"))
        with code.loop("group", *kernel.share(count_of(shape[:2]))) as group:
            count = candidates.gather(group, code.divide(group, shape[1]))
            candidates.choose(count, kernel.result + group * shape[2], shape[2])
        return kernel.call(function, shape)


def _sharing(operation: Suppression, target: Target) -> Sharing:
    return Sharing(target, operation.flops, Axis("gm", count_of(operation.outputs[0].shape[:2])))


class _Candidates:
    """These are one class's boxes that pass. One that is dropped gets the lowest score."""

    def __init__(self, kernel: LoopKernel, boxes: Size) -> None:
        self.code, self.given, self.boxes = kernel.code, kernel.inputs, boxes
        length = boxes + self.code.lanes
        memory = kernel.scratch(6 * length)
        self.scores, self.numbers, *self.corners = (memory + row * length for row in range(6))

    def _holds(self, predicate: str, left: str, right: str) -> str:
        return self.code.op(f"arith.cmpf {predicate},", left, right)

    def _real(self, index: Index) -> str:
        code = self.code
        whole = code.value("s", f"arith.index_cast {code.index(index)} : index to i32")
        return code.spread(code.value("s", f"arith.sitofp {whole} : i32 to f32"), code.lanes, "f32")

    def gather(self, group: Index, image: Index) -> Index:
        """Return their count."""
        code, scores = self.code, self.given[0] + group * self.boxes
        least = code.broadcast(self.given[2] + 1)

        def add_box(box: Index, counts: Values) -> Values:
            """A box that does not pass is overwritten by the next."""
            corners, count = self.given[1] + (image * self.boxes + box) * 4, variable(counts[0])
            score = code.broadcast(scores + box)
            fields = [score, self._real(box), *(code.broadcast(corners + n) for n in range(4))]
            for field, row in zip(fields, [self.scores, self.numbers, *self.corners], strict=True):
                code.store(field, row + count, 1)
            return [
                code.index(count + code.minimum(code.bits_of(self._holds("ogt", score, least)), 1))
            ]

        def add_vector(first: Index, counts: Values) -> Values:
            own = code.operand(
                scores + first, "f32", code.lanes, code.first_lanes(self.boxes - first)
            )
            bounds = first, code.minimum(first + code.lanes, self.boxes), 1
            add_all = partial(code.carry, "box", bounds, counts, "index", add_box)
            passing = code.bits_of(self._holds("ogt", own, least))
            return code.choose((0, passing), "index", add_all, counts)

        bounds = 0, self.boxes, code.lanes
        count = variable(code.carry("first", bounds, [code.index(0)], "index", add_vector)[0])
        code.store(minus_infinity(code), self.scores + count)
        return count

    def choose(self, count: Index, kept: Buffer, width: Size) -> None:
        code = self.code
        limit = code.index_in_first_lane(code.broadcast(self.given[3]))
        with code.loop("place", 0, width) as place:
            code.store(code.repeated(-1, "i32"), kept + place, 1)

        def trip(place: Index, flags: Values) -> Values:
            def keep() -> Values:
                is_left, best = self._best(count)
                with code.when(0, is_left):
                    chosen = code.convert(code.broadcast(self.numbers + best), "f32", "i32")
                    code.store(chosen, kept + place, 1)
                    self._drop_overlaps(count, best)
                return [code.index(is_left)]

            return code.choose((0, variable(flags[0])), "index", keep, flags)

        trips = code.minimum(code.minimum(limit, width), count)
        code.carry("place", (0, trips, 1), [code.index(1)], "index", trip)

    def _best(self, count: Index) -> tuple[Index, Index]:
        """Return a number that is above 0 if any is left, and the place of the first best one."""
        code, lowest = self.code, minus_infinity(self.code)
        lanes = code.constant(
            "lanes", f"dense<{list(map(float, range(code.lanes)))}> : {code.register}"
        )

        def look(first: Index, so_far: Values) -> Values:
            own = code.load(self.scores + first), code.add(self._real(first), lanes)
            is_better = self._holds("ogt", own[0], so_far[0])
            return [code.select(is_better, *pair) for pair in zip(own, so_far, strict=True)]

        peaks, places = code.carry(
            "first", (0, count, code.lanes), [lowest, lanes], code.register, look
        )
        peak = code.reduce_lanes(peaks, partial(apply, code, "arith.maximumf"))
        places = code.select(self._holds("oeq", peaks, peak), places, number(code, 2**30))
        first = code.reduce_lanes(places, partial(apply, code, "arith.minimumf"))
        is_left = code.bits_of(self._holds("ogt", peak, lowest))
        return is_left, code.index_in_first_lane(code.convert(first, "f32", "i32"))

    def _drop_overlaps(self, count: Index, best: Index) -> None:
        code, lowest = self.code, minus_infinity(self.code)
        chosen = [code.broadcast(row + best) for row in self.corners]
        most = code.broadcast(self.given[2])
        code.store(lowest, self.scores + best, 1)
        with code.loop("first", 0, count, code.lanes) as first:
            box = [code.load(row + first) for row in self.corners]
            overlap = overlap_of(partial(apply, code), code.zeros(), box, chosen)
            scores = code.load(self.scores + first)
            code.store(
                code.select(self._holds("ogt", overlap, most), lowest, scores), self.scores + first
            )
