"""The arithmetic of non-maximum suppression, and a loop of plain linalg that does it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..core.sizes import Size
from . import linalg
from .builder import MINUS_INFINITY, Function, Index, Tensor, variable

Apply = Callable[..., str]
"""Emits an op of the arith dialect, on tensors or on vectors."""


def overlap_of(apply: Apply, zero: str, box: Sequence[str], other: Sequence[str]) -> str:
    """Emit the intersection over the union."""

    def area(sides: Sequence[str]) -> str:
        return apply("arith.mulf", *sides)

    def sides_of(corners: Sequence[str]) -> list[str]:
        return [apply("arith.subf", corners[axis + 2], corners[axis]) for axis in (0, 1)]

    ops = ["arith.maximumf"] * 2 + ["arith.minimumf"] * 2
    inner = sides_of(list(map(apply, ops, box, other)))
    shared = area([apply("arith.maximumf", side, zero) for side in inner])
    both = apply("arith.addf", area(sides_of(box)), area(sides_of(other)))
    return apply("arith.divf", shared, apply("arith.subf", both, shared))


def suppression_loop(function: Function, given: Sequence[Tensor], width: Size) -> Tensor:
    """Each trip keeps the best box of every image and class, and drops those that overlap it."""
    scores, corners, thresholds, limit = given
    shape, lowest = scores.shape, function.constant("lowest", f"{MINUS_INFINITY} : f32")

    def apply(op: str, *operands: str) -> str:
        return function.value("all", f"{op} {', '.join(operands)} : {scores.type}")

    def where(predicate: str, left: str, right: str, chosen: str, otherwise: str) -> str:
        mask = apply(f"arith.cmpf {predicate},", left, right)
        return linalg.select(function, scores, mask, chosen, otherwise)

    def greatest(name: str) -> Tensor:
        return linalg.reduce(function, replace(scores, name=name), 2, "arith.maximumf", lowest)

    def spread(source: Tensor, along: str = "b, c") -> str:
        return linalg.gather(function, source, shape, "b, c, n", along).name

    def element(source: Tensor, place: int) -> str:
        return function.value(
            "s", f"tensor.extract {source.name}[{function.index(place)}] : {source.type}"
        )

    def threshold(place: int) -> str:
        return spread(
            linalg.reshape(function, linalg.crop(function, thresholds, (1,), [place]), []), ""
        )

    def corner(place: int) -> str:
        column = linalg.crop(function, corners, (shape[0], shape[2], 1), (0, 0, place))
        return spread(linalg.reshape(function, column, column.shape[:2]), "b, n")

    dropped, zero = (function.filled(shape, "f32", each).name for each in (lowest, ""))
    box, numbers = list(map(corner, range(4))), spread(linalg.iota(function, shape[2], "f32"), "n")
    negated, overlap = apply("arith.negf", numbers), threshold(0)
    none = function.filled(shape, "f32", function.constant("one", "1.0 : f32")).name

    def trip(number: Index, carried: Sequence[Tensor]) -> list[str]:
        remaining, kept = carried[0].name, carried[1]
        peak = spread(greatest(remaining))
        first = greatest(
            where("oeq", peak, dropped, none, where("oeq", remaining, peak, negated, dropped))
        )
        best = spread(first)
        chosen = [spread(greatest(where("oeq", negated, best, each, dropped))) for each in box]
        remaining = where("ogt", overlap_of(apply, zero, box, chosen), overlap, dropped, remaining)
        index = function.tensor("index", f"arith.negf {first.name} :", first.shape, "f32")
        index = function.tensor(
            "index", f"arith.fptosi {index.name} : {index.type} to", first.shape, "i32"
        )
        column = linalg.reshape(function, index, (*shape[:2], 1))
        kept = linalg.insert(function, column, kept, (0, 0, number), (1, 1, 1))
        return [where("oeq", negated, best, dropped, remaining), kept.name]

    most = function.value("most", f"arith.index_cast {element(limit, 0)} : i32 to index")
    trips = variable(
        function.value("trips", f"arith.minsi {most}, {function.index(width)} : index")
    )
    passing = replace(scores, name=where("ogt", scores.name, threshold(1), scores.name, dropped))
    empty = function.filled((*shape[:2], width), "i32", function.constant("none", "-1 : i32"))
    return linalg.carrying_loop(function, trips, [passing, empty], trip)[1]
