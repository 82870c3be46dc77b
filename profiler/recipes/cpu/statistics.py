"""The `statistics` recipe, for group norms and global pools: vectors run along the channels.

A norm is two dispatches. The first takes the mean and the squared deviations of each block of
pixels. The second merges those, and then applies them with the epilogue.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ...core.arithmetic import ceil_div
from ...core.sizes import Shape, Size, ceil_divided, highest, lowest, ranged
from ...core.target import Target
from ...emitters.activations import larger, minus_infinity
from ...emitters.builder import Function, Index, Tensor
from ...emitters.epilogue import Operands
from ...emitters.loops import Values
from ...emitters.vectors import Buffer, Vectors
from ...operations.channel_statistics import ChannelStatistic, GlobalPool, GroupNorm
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .loop_kernel import LoopKernel
from .sharing import Axis, Sharing

_BLOCK_PIXELS = 64
_Vectors = Sequence[tuple[Index, int]]
"""Each vector of channels has its first, and its count of lanes."""


class Statistics(Recipe[ChannelStatistic]):
    name = "statistics"
    help = "explicit loops that reduce each channel over the pixels, a few vectors at a time"
    backend = "cpu"
    operation_type = ChannelStatistic
    knobs = (
        Knob("vectors", "{} vectors of channels are taken at a time", is_required=True, highest=16),
        Knob("gm", "{} workgroups share the work"),
    )
    takes_ranges = True

    def space(
        self, operation: ChannelStatistic, target: Target, slices: int
    ) -> Iterable[Candidate]:
        most = ceil_div(operation.channels, target.vector_bytes // 4)
        counts = (min(most, target.vector_registers // share) for share in (4, 8, 16))
        for rank, vectors in enumerate(dict.fromkeys(counts)):
            for knobs, time in _sharing(operation, target, vectors).options():
                cost = operation.flops * time * (1 + 0.01 * rank)
                yield Candidate(Config.of(self.name, vectors=vectors, **knobs), cost)

    def emit(
        self,
        function: Function,
        dispatch: Dispatch[ChannelStatistic],
        target: Target,
        given: Operands,
    ) -> list[Tensor]:
        operation = dispatch.operation
        if isinstance(operation, GlobalPool):
            return _Kernel(dispatch, target, given, operation.result_shape).pool(
                function, operation
            )
        assert isinstance(operation, GroupNorm)
        shape = operation.size("images") * _blocks(operation) * 2, operation.channels
        moments = _Kernel(dispatch, target, Operands(given.tensors), shape).measure(function)
        given = given.with_tensors(given.lhs, moments)
        return _Kernel(dispatch, target, given, operation.result_shape).norm(function, operation)


def _blocks(operation: ChannelStatistic) -> Size:
    return ceil_divided(operation.size("pixels"), _BLOCK_PIXELS)


def _sharing(operation: ChannelStatistic, target: Target, vectors: int) -> Sharing:
    parts: Size = ceil_div(operation.channels, vectors * target.vector_bytes // 4)
    if isinstance(operation, GroupNorm):
        pixels = operation.size("pixels")
        parts = ranged(
            "%blocks", *(ceil_div(end(pixels), _BLOCK_PIXELS) for end in (lowest, highest))
        )
    return Sharing(
        target, 6 * operation.inputs[0].count, Axis("gm", operation.size("images") * parts)
    )


class _Kernel(LoopKernel):
    def __init__(
        self, dispatch: Dispatch[ChannelStatistic], target: Target, given: Operands, shape: Shape
    ) -> None:
        operation, config, self._shape = dispatch.operation, dispatch.config, shape
        code, sharing = (
            Vectors("f32", target.vector_bytes, target.features),
            _sharing(operation, target, config["vectors"]),
        )
        super().__init__(code, config, sharing, given, (1, *shape)[-3:], "f32")
        self.images, self.pixels, _ = operation.image_shape
        self.channels, self.blocks = operation.channels, _blocks(operation)
        self.step = config["vectors"] * code.lanes

    def _pixel(self, image: Index, pixel: Index) -> Buffer:
        return self.inputs[0] + (image * self.pixels + pixel) * self.channels

    def _part(self, part: Index, emit: Callable[[_Vectors], None]) -> None:
        def of_width(width: int) -> None:
            emit([(part * self.step + lane, valid) for lane, valid in self.code.split(width)])

        self.code.by_size(part, self.channels, self.step, of_width)

    def _each_part(self, emit: Callable[[_Vectors], None]) -> None:
        with self.code.loop("channels", 0, ceil_div(self.channels, self.step)) as part:
            self._part(part, emit)

    def _loads(self, source: Buffer, vectors: _Vectors) -> Values:
        return [self.code.load(source + lane, valid) for lane, valid in vectors]

    def _store(self, values: Values, to: Buffer, vectors: _Vectors) -> None:
        for value, (lane, valid) in zip(values, vectors, strict=True):
            self.code.store(value, to + lane, valid)

    def _as_floats(self, count: Index) -> str:
        code = self.code
        whole = code.value("count", f"arith.index_cast {code.index(count)} : index to i64")
        real = code.value("count", f"arith.sitofp {whole} : i64 to f32")
        return code.spread(real, code.lanes, "f32")

    def _length_of(self, block: Index) -> Index:
        return self.code.minimum(self.pixels - block * _BLOCK_PIXELS, _BLOCK_PIXELS)

    def pool(self, function: Function, operation: GlobalPool) -> list[Tensor]:
        code, parts = self.code, ceil_div(self.channels, self.step)
        combine = partial(larger, code) if operation.takes_maximum else code.add

        def reduce(image: Index, vectors: _Vectors) -> None:
            def step(pixel: Index, totals: Values) -> Values:
                return list(map(combine, totals, self._loads(self._pixel(image, pixel), vectors)))

            bounds, count = (0, self.pixels, 1), len(vectors)
            if operation.takes_maximum:
                totals = code.carry(
                    "pixel", bounds, [minus_infinity(code)] * count, code.register, step
                )
            else:
                totals = code.summed(
                    "pixel", bounds, operation.pixels, [code.zeros()] * count, step
                )
            for total, vector in zip(totals, vectors, strict=True):
                self.finish(0, image, *vector, total)

        with code.loop("unit", *self.share(self.images * parts)) as unit:
            image, part = code.digits(unit, [self.images, parts])
            self._part(part, partial(reduce, image))
        return self.call(function, self._shape)

    def measure(self, function: Function) -> Tensor:
        """Store each block's means, and then its sums of squared deviations from them."""
        code, minus = self.code, partial(self.code.op, "arith.subf")

        def measure(unit: Index, first: Buffer, length: Index, vectors: _Vectors) -> None:
            # Measured from a pixel of its own, a block's squares do not cancel.
            origins, count, size = (
                self._loads(first, vectors),
                len(vectors),
                self._as_floats(length),
            )

            def step(pixel: Index, totals: Values) -> Values:
                gaps = list(
                    map(minus, self._loads(first + pixel * self.channels, vectors), origins)
                )
                squares = map(code.multiply_add, gaps, gaps, totals[count:])
                return [*map(code.add, totals[:count], gaps), *squares]

            totals = code.carry(
                "pixel", (1, length, 1), [code.zeros()] * 2 * count, code.register, step
            )
            shifts = [code.op("arith.divf", total, size) for total in totals[:count]]
            excess = map(partial(code.op, "arith.mulf"), shifts, totals[:count])
            to = self.result + 2 * unit * self.channels
            self._store(list(map(code.add, origins, shifts)), to, vectors)
            self._store(list(map(minus, totals[count:], excess)), to + self.channels, vectors)

        with code.loop("unit", *self.share(self.images * self.blocks)) as unit:
            image, block = code.digits(unit, [self.images, self.blocks])
            first = self._pixel(image, block * _BLOCK_PIXELS)
            self._each_part(partial(measure, unit, first, self._length_of(block)))
        return self.call(function, self._shape)[0]

    def norm(self, function: Function, operation: GroupNorm) -> list[Tensor]:
        code, minus = self.code, partial(self.code.op, "arith.subf")
        means, scales = (self.scratch(self.channels, is_small=True) for _ in range(2))
        size = self._as_floats(self.pixels * (self.channels // operation.groups))

        def merge(image: Index, to: Buffer, vectors: _Vectors) -> None:
            """Sum the blocks' means or, given those, their deviations."""
            centres = self._loads(means, vectors) if to is scales else []

            def step(block: Index, totals: Values) -> Values:
                source = self.inputs[1] + 2 * (image * self.blocks + block) * self.channels
                terms, length = (
                    self._loads(source, vectors),
                    self._as_floats(self._length_of(block)),
                )
                if centres:
                    terms = [code.op("arith.mulf", gap, gap) for gap in map(minus, terms, centres)]
                    totals = list(
                        map(code.add, totals, self._loads(source + self.channels, vectors))
                    )
                return list(map(partial(code.multiply_add, length), terms, totals))

            bounds, zeros = (0, self.blocks, 1), [code.zeros()] * len(vectors)
            self._store(
                code.summed("block", bounds, highest(self.blocks), zeros, step), to, vectors
            )

        def scale_of(variance: str) -> str:
            root = code.op("math.sqrt", code.add(variance, code.repeated(operation.epsilon)))
            return code.op("arith.divf", code.repeated(1), root)

        def apply(image: Index, pixels: tuple[Index, Index], vectors: _Vectors) -> None:
            known = zip(self._loads(means, vectors), self._loads(scales, vectors), strict=True)
            own = list(zip(known, (self.finisher(image, *each) for each in vectors), strict=True))
            with code.loop("pixel", *pixels) as pixel:
                values = self._loads(self._pixel(image, pixel), vectors)
                for value, ((mean, scale), finish) in zip(values, own, strict=True):
                    finish(pixel, code.op("arith.mulf", minus(value, mean), scale))

        start, stop = self.share(self.images * self.pixels)
        per_image = code.maximum(self.pixels, 1)
        images = code.divide(start, per_image), code.divide(stop + per_image - 1, per_image)
        with code.loop("image", *images) as image:
            for to, finish in ((means, lambda mean: mean), (scales, scale_of)):
                self._each_part(partial(merge, image, to))
                self._by_group(to, operation.groups, size, finish)
            before = image * self.pixels
            own = code.maximum(start - before, 0), code.minimum(stop - before, self.pixels)
            with code.blocks("block", *own, _BLOCK_PIXELS) as pixels:
                self._each_part(partial(apply, image, pixels))
        return self.call(function, self._shape)

    def _by_group(self, sums: Buffer, groups: int, size: str, finish: Callable[[str], str]) -> None:
        """Replace each channel's sum by a function of its group's mean."""
        code, width = self.code, self.channels // groups

        def of_lanes(lane: Index, valid: int) -> None:
            mean = code.op("arith.divf", code.load(sums + lane, valid), size)
            code.store(finish(mean), sums + lane, valid)

        if width == 1:
            code.each_vector(self.channels, of_lanes)
            return
        with code.loop("group", 0, self.channels, width) as first:
            (total,) = code.summed(
                "channel",
                (first, first + width, 1),
                width,
                [code.zeros()],
                lambda channel, totals: [code.add(totals[0], code.broadcast(sums + channel))],
            )
            value = finish(code.op("arith.divf", total, size))
            code.each_vector(
                width, lambda lane, valid: code.store(value, sums + first + lane, valid)
            )
