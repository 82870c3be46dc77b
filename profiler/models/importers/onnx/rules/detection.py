"""The ops of object detectors."""

from math import inf

from onnx_ir import Shape, TensorType, Value

from ..writer import FLOAT, INT32, INT64, Writer, array_of, rank_of, rule, size_of, static_shape
from .indexing import true_places

_MOST_PLACES = 2**16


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
    first, second = (w.part(boxes, at, at + 2) for at in (0, 2))
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    thresholds = (
        w.reshape(each, 1) if each else w.constant([default], FLOAT)
        for each, default in ((overlap, 0), (least, -inf))
    )
    limit = w.clamp(w.reshape(most, 1), 0, 2**31 - 1) if most else w.constant([0])
    known, (count,) = array_of(limit), static_shape(scores, slice(2, 3)) or [_MOST_PLACES]
    places = max(int(known[0]), 1) if known is not None and known[0] < count else 0
    kept = w.write(
        "KeptWhole",
        scores,
        w.Concat(w.Min(first, second), w.Max(first, second), axis=2),
        w.Concat(*thresholds, axis=0),
        w.cast(limit, INT32),
        form=f"suppression {places}",
        is_final=True,
    )
    images, classes, width = scores.shape
    kept.type, kept.shape = TensorType(INT32), Shape([images, classes, places or width])
    found = true_places(w, w.Greater(kept, -1))
    groups, classes = found / w.size(kept, 2), w.size(scores, 1)
    chosen = w.cast(w.Gather(w.reshape(kept, -1), found), INT64)
    columns = groups / classes, w.Mod(groups, classes, fmod=1), chosen
    return w.Concat(*(w.Unsqueeze(each, [1]) for each in columns), axis=1)


@rule("TopK")
def top_k(
    w: Writer, x: Value, k: Value, *, axis: int = -1, largest: int = 1, **_: object
) -> list[Value] | None:
    known = array_of(k)
    if x.dtype != FLOAT or known is None or (count := int(known.item())) < 1:
        return None
    last = w.moved(x, axis, -1)
    length, sizes = w.size(last, -1), w.Shape(last, end=-1)
    if static_shape(last, slice(-1, None)) is None or size_of(last, -1) < count:
        is_long = w.GreaterOrEqual(w.reshape(length), count)
        last = w.require(is_long, "takes more elements than its input has", last)
    rows = w.Flatten(last if largest else -last, axis=rank_of(x) - 1)
    found = w.write("KeptWhole", rows, form=f"top_k {count}", is_final=True)
    found.type, found.shape = TensorType(INT32), Shape([rows.shape[0], count])
    places = w.Reshape(w.cast(found, INT64), w.sizes(sizes, count), allowzero=1)
    return [w.moved(each, -1, axis) for each in (w.GatherElements(last, places, axis=-1), places)]
