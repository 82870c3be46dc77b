"""The ops of object detectors."""

from collections.abc import Sequence
from math import inf

from onnx_ir import Value

from ..writer import Writer, rule
from .control import loop
from .indexing import true_places


@rule("NonMaxSuppression")
def non_max_suppression(
    w: Writer,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each trip keeps the best box of every image and class, and drop those that overlap it."""
    first, second = (w.Unsqueeze(w.part(boxes, at, at + 2), [1]) for at in (0, 2))
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    edges = [
        w.at(each, at, -1) for each in (w.Min(first, second), w.Max(first, second)) for at in (0, 1)
    ]
    top, left, bottom, right = edges
    areas, places = (bottom - top) * (right - left), w.indices(scores, 2)
    trips = w.Min(w.reshape(most, 1), w.size(scores, 2)) if most else w.constant([0])

    def trip(w: Writer, _: Value, states: Sequence[Value]) -> list[Value]:
        (remaining,) = states
        best, peak = w.ArgMax(remaining, axis=2), w.reduce("ReduceMax", remaining, [2])

        def chosen(values: Value) -> Value:
            return w.GatherElements(w.Expand(values, w.Shape(remaining)), best, axis=2)

        height = w.Min(bottom, chosen(bottom)) - w.Max(top, chosen(top))
        width = w.Min(right, chosen(right)) - w.Max(left, chosen(left))
        shared = w.Max(height, 0) * w.Max(width, 0)
        overlaps = w.Greater(
            shared / (areas + chosen(areas) - shared), w.reshape(overlap) if overlap else 0
        )
        remaining = w.Where(w.Or(overlaps, w.Equal(places, best)), -inf, remaining)
        return [remaining, w.Where(w.Greater(peak, -inf), best, -1)]

    candidates = w.Where(w.Greater(scores, w.reshape(least)), scores, -inf) if least else scores
    kept = w.reshape(w.moved(loop(w, trips, [candidates], trip)[1], 0, -1), -1)
    found = true_places(w, w.Greater(kept, -1))
    groups, classes = found / w.Max(trips, 1), w.size(scores, 1)
    columns = groups / classes, w.Mod(groups, classes, fmod=1), w.Gather(kept, found)
    return w.Concat(*(w.Unsqueeze(each, [1]) for each in columns), axis=1)
