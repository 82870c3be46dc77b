"""The `resampling` recipe: a new pixel's taps are looked up once, for all its channels."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from ...core.sizes import count_of
from ...core.target import Target
from ...emitters.builder import Function, Index, Tensor, variable
from ...emitters.epilogue import Operands
from ...emitters.layouts import dense_strides
from ...emitters.vectors import Buffer, Vectors
from ...operations.resize import Resize
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

_Taps = Sequence[tuple[Index, str]]
"""Each tap along an axis has its offset in the image, and its weight unless it is the only one."""


class Resampling(Recipe[Resize]):
    name = "resampling"
    help = "explicit loops over the new pixels, with vectors along the channels"
    backend = "cpu"
    operation_type = Resize
    knobs = (Knob("gm", "{} workgroups share the rows"),)
    takes_ranges = True

    def space(self, operation: Resize, target: Target, slices: int) -> Iterable[Candidate]:
        for knobs, time in _sharing(operation, target).options():
            yield Candidate(Config.of(self.name, **knobs), operation.flops * time)

    def emit(
        self, function: Function, dispatch: Dispatch[Resize], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, code = dispatch.operation, Vectors("f32", target.vector_bytes, target.features)
        (images, *new_size, _), channels = operation.result_shape, operation.image[-1]
        sizes = 1, count_of([images, *new_size]), channels
        kernel = LoopKernel(code, dispatch.config, _sharing(operation, target), given, sizes, "f32")
        tables = list(operation.by_axis(kernel.inputs))
        strides = dense_strides(operation.image_shape)

        def taps_at(axis: int, at: Index) -> _Taps:
            stride, last = strides[1 + axis], operation.image_shape[1 + axis] - 1
            found = []
            for entry in (tap * new_size[axis] + at for tap in range(operation.taps[axis])):
                indices, *weights = (table + entry for table in tables[axis])
                place = code.maximum(code.minimum(_index_at(code, indices), last), 0)
                found.append((place * stride, code.broadcast(weights[0]) if weights else ""))
            return found or [(at * stride, "")]

        def each_pixel(image: Buffer, pixel: Index, taps: Sequence[_Taps]) -> None:
            def finish(lane: Index, valid: int) -> None:
                kernel.finish(0, pixel, lane, valid, _weighted(code, image + lane, taps, valid))

            if (axis := len(taps)) == len(new_size):
                code.each_vector(channels, finish)
                return
            with code.loop("place", 0, new_size[axis]) as at:
                each_pixel(image, pixel * new_size[axis] + at, [*taps, taps_at(axis, at)])

        with code.loop("row", *kernel.share(images * new_size[0])) as row:
            image, at = code.digits(row, [images, new_size[0]]) if images != 1 else (0, row)
            each_pixel(kernel.inputs[0] + image * strides[0], row, [taps_at(0, at)])
        return kernel.call(function, operation.result_shape)


def _sharing(operation: Resize, target: Target) -> Sharing:
    rows = Axis("gm", count_of(operation.result_shape[:2]))
    return Sharing(target, 2 * operation.flops + 4 * operation.outputs[0].count, rows)


def _index_at(code: Vectors, table: Buffer) -> Index:
    entry = code.value(
        "s", f"vector.extract {code.load(table, lanes=1)}[0] : i64 from vector<1xi64>"
    )
    return variable(code.value("i", f"arith.index_cast {entry} : i64 to index"))


def _weighted(code: Vectors, source: Buffer, taps: Sequence[_Taps], valid: int) -> str:
    """The first axis is summed first, and with the roundings that a model's own ops have."""
    if not taps:
        return code.load(source, valid)
    terms = ((_weighted(code, source + at, taps[:-1], valid), weight) for at, weight in taps[-1])
    times = partial(code.op, "arith.mulf")
    return reduce(code.add, (times(value, weight) if weight else value for value, weight in terms))
