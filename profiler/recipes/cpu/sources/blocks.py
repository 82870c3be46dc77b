"""The source for weights in blocks, which stay packed in memory and are unpacked in registers.

A word holds four bytes of one column. With 4-bit weights, the bytes' low halves are four steps
along K and their high halves the next four. The weights are made unsigned, and a block's zero
point is taken out of its sum afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from ....core.elements import BITS, range_of
from ....emitters.activations import apply, number
from ....emitters.builder import Index
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ..gemm.nest import LhsSource, LoopState, RhsSource, Sink
from ..gemm.tiles import Tiles
from ..microkernels.base import DotProduct
from .block_rows import BlockRows

# So many steps of a micro-kernel on nibbles cannot overflow 16 bits: 8 × 2 × 15 × 128 < 2**15.
_NIBBLE_STEPS = 8


class WeightBlocks(RhsSource):
    """A gated product's tile has the vectors of both its sets of weights in each row."""

    def __init__(self, lhs: BlockRows) -> None:
        super().__init__(lhs.workgroup)
        self.lhs, self.operation, self.buffers = lhs, lhs.operation, lhs.buffers
        self.bits = BITS[self.operation.weight_type]
        self.depth = 32 // self.bits
        self.block_words = self.operation.block // self.depth
        self.streams: list[Index] = []

    def _vectors(self, tile: LoopState) -> list[tuple[str, Index, int]]:
        """List the side, the panel and the first lane of each vector of a tile's row."""
        panels, lanes = self.streams or [tile.panel], range(0, tile.width, self.code.lanes)
        return list(product(self.operation.sides, panels, lanes))

    def columns(self, tile: LoopState, k: Index) -> Values:
        code, words, loaded = self.code, self.operation.k // self.depth, []
        for side, panel, lane in self._vectors(tile):
            source = self.buffers[f"{side}weights"] + 4 * ((panel * words + k) * self.nr + lane)
            self._prefetch(source, 4 * lane, self.config["ahead"])
            loaded.append(code.reinterpret(code.load(source, lanes=4 * code.lanes), "i8", "i32"))
        return loaded

    def _prefetch(self, source: Buffer, offset: int, ahead: int) -> None:
        """Ask once for each line's worth of a step, whose vectors lie at these offsets."""
        if ahead and offset % source.line_length == 0:
            self.code.prefetch(source + ahead, level=1)

    def emit_one_row(self) -> None:
        """Multiply a single row by several panels at once, which lie far apart. Memory serves
        several streams faster than one. The last panel stands in for any past the end."""
        code, workgroup, count = self.code, self.workgroup, self.config["streams"]
        first, stop = workgroup.share(workgroup.panels)
        turns, vectors = code.ceil_divide(stop - first, count), self.nr // code.lanes
        sides, tiles = len(self.operation.sides), Tiles(code, 1, 1)
        row = self.lhs.one_row()
        tile = LoopState(row, 0, 0, tiles, workgroup.k_range, (first, stop), (0, 1))
        tile = replace(tile, height=1, width=self.nr)
        self.lhs.begin_rows(tile)

        def panel_of(stream: Index) -> Index:
            return code.minimum(first + stream * turns + turn, stop - 1)

        def finish(spilled: Buffer, panel: Index, width: int) -> None:
            for at, valid in code.split(width):
                own = (code.load(spilled + side * count * self.nr + at) for side in range(sides))
                workgroup.finisher(0, panel * self.nr + at, valid)(0, *own)

        with code.loop("turn", 0, turns) as turn:
            self.streams = list(map(panel_of, range(count)))
            zeros = [code.zeros(element="f32")] * (sides * count * vectors)
            spilled = workgroup.spill(self.accumulate(tile, self.lhs, zeros, lambda _: None), "f32")
            self.streams = []
            with code.loop("stream", 0, count) as stream:
                own = partial(finish, spilled + stream * self.nr, panel := panel_of(stream))
                code.by_size(panel, workgroup.n, self.nr, own)

    def accumulate(
        self, tile: LoopState, lhs: LhsSource, totals: Values, prefetch: Callable[[Index], None]
    ) -> Values:
        code, operation, vectors = self.code, self.operation, self._vectors(tile)
        multiply = self._floats if operation.factor_type == "f32" else self._integers
        scales_ahead = self.config["ahead"] * 8 // (self.bits * operation.block)

        def one_block(block: Index, totals: Values) -> Values:
            places = [(s, (p * operation.blocks + block) * self.nr + at) for s, p, at in vectors]
            rows = range(tile.height)
            starts = [self._start(tile, row, block) for row in rows for _ in vectors]
            sums, updated = iter(multiply(tile, block * self.block_words, starts)), list[str]()
            scales = []
            for (side, at), (*_, lane) in zip(places, vectors, strict=True):
                source = self.buffers[f"{side}scales"] + at
                self._prefetch(source, lane, scales_ahead)
                scales.append(code.convert(code.load(source), source.element, "f32"))
            for row in rows:
                row_scale = self.lhs.scale(tile, row, block)
                for (side, at), scale in zip(places, scales, strict=True):
                    own = next(sums)
                    if not self.lhs.has_offsets:
                        row_sum = self.lhs.sum(tile, row, block)
                        own = apply(code, "vector.fma", self._minus_zero(side, at), row_sum, own)
                    own = apply(code, "arith.mulf", own, scale) if row_scale else own
                    updated.append(
                        apply(code, "vector.fma", own, row_scale or scale, totals[len(updated)])
                    )
            return updated

        return code.carry("block", (0, operation.blocks, 1), totals, code.type_of("f32"), one_block)

    def _start(self, tile: LoopState, row: int, block: Index) -> str:
        return self.lhs.sum(tile, row, block) if self.lhs.has_offsets else self.code.zeros()

    def _minus_zero(self, side: str, at: Index) -> str:
        code, operation = self.code, self.operation
        lowest = range_of(operation.weight_type)[0]
        if not operation.zero_type:
            return number(code, lowest - operation.zero)
        zeros = code.load(self.buffers[f"{side}zeros"] + at)
        zeros = code.convert(zeros, operation.zero_type, "f32")
        return apply(code, "arith.subf", number(code, lowest), zeros)

    def _rows(self, tile: LoopState, k: Index) -> Iterator[str]:
        rows = (tile.lhs.at(tile.first_row + row, k) for row in range(tile.height))
        return map(self.micro.broadcast, rows)

    def _floats(self, tile: LoopState, first: Index, sums: Values) -> Values:
        """Add the products of the block that starts at word `first`, for an lhs of floats."""
        code = self.code

        def one_word(word: Index, sums: Values) -> Values:
            words = self.columns(tile, word)
            for k in range(self.depth):
                shift, rows = k % 4 * 8 + k // 4 * 4, self._rows(tile, word * self.depth + k)
                mask = 2**self.bits - 1
                if 2 * tile.height <= len(words) and 0 < shift < 32 - self.bits:
                    # Scaling a few rows down takes fewer instructions than shifting the weights.
                    factor = number(code, 2.0**-shift)
                    rows = map(partial(apply, code, "arith.mulf", factor), rows)
                    shift, mask = 0, mask << shift
                weights = [code.convert(code.bits(w, shift, mask), "i32", "f32") for w in words]
                sums = self.micro.update(rows, weights, sums)
            return sums

        bounds = first, first + self.block_words, 1
        return code.carry("word", bounds, sums, code.register, one_word)

    def _integers(self, tile: LoopState, first: Index, sums: Values) -> Values:
        """Do the same for an lhs of bytes, and return floats."""
        code, zeros = self.code, [self.code.zeros()] * len(sums)
        length = min(self.operation.block, 4 * _NIBBLE_STEPS) // self.depth

        def add_words(halves: Sequence[int], start: Index, sums: Values) -> Values:
            for word in (start + each for each in range(length)):
                words = self.columns(tile, word)
                for place, half in enumerate(halves):
                    nibbles = [code.bits(each, 4 * half, 0x0F0F0F0F) for each in words]
                    rows = self._rows(tile, word * self.depth + 4 * place)
                    sums = self.micro.update(rows, nibbles, sums, is_swapped=True)
            return sums

        def one_part(start: Index, sums: Values) -> Values:
            # An 8-bit weight is taken as two nibbles, so that nothing saturates.
            for halves, factor in [((0, 1), 1)] if self.bits == 4 else [((0,), 1), ((1,), 16)]:
                if factor == 1 and isinstance(self.micro, DotProduct):
                    sums = add_words(halves, start, sums)
                else:
                    parts = (self.micro.scaled(p, factor) for p in add_words(halves, start, zeros))
                    sums = list(map(code.add, sums, parts))
            return sums

        bounds = first, first + self.block_words, length
        sums = code.carry("part", bounds, sums, code.register, one_part)
        return [code.convert(each, "i32", "f32") for each in sums]


class GatedSink(Sink):
    """This hands the second half of each row of a tile to the epilogue, as its first operand."""

    def start(self, tile: LoopState) -> Values:
        return 2 * super().start(tile)

    def finish(self, tile: LoopState, totals: Values) -> None:
        code, vectors, column = self.code, self.code.split(tile.width), tile.panel * self.nr
        spilled, half = self.workgroup.spill(totals, "f32", 2 * self.mr * self.nr), len(vectors)
        finishers = [self.workgroup.finisher(tile.batch, column + at, n) for at, n in vectors]
        with code.loop("row", 0, tile.height) as row:
            for place, finish in enumerate(finishers):
                places = ((2 * row + side) * half + place for side in (0, 1))
                pair = (code.load(spilled + each * code.lanes) for each in places)
                finish(tile.origin + tile.first_row + row, *pair)
