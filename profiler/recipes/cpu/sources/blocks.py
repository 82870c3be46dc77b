"""The source for weights in blocks, which stay packed in memory and are unpacked in registers.

A word holds four bytes of one column. With 4-bit weights, the bytes' low halves are four steps
along K and their high halves the next four. The weights are made unsigned, and a block's zero
point is taken out of its sum afterwards.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import product

from ....core.elements import BITS, range_of
from ....emitters.activations import apply, number
from ....emitters.builder import Index
from ....emitters.loops import Values
from ....emitters.vectors import Buffer
from ....operations.block_matmul import BlockMatmul
from ..gemm.nest import LhsSource, LoopState, RhsSource
from ..gemm.workgroup import Workgroup

# So many steps of a micro-kernel on nibbles cannot overflow 16 bits: 8 × 2 × 15 × 128 < 2**15.
_NIBBLE_STEPS = 8


class WeightBlocks(RhsSource):
    def __init__(
        self, workgroup: Workgroup, operation: BlockMatmul, buffers: Mapping[str, Buffer]
    ) -> None:
        super().__init__(workgroup)
        self.operation, self.buffers = operation, buffers
        self.bits = BITS[operation.weight_type]
        self.depth = 32 // self.bits
        self.block_words = operation.block // self.depth
        self.block_sums = workgroup.scratch(self.mr * operation.blocks, "f32")

    def begin_rows(self, tile: LoopState) -> None:
        """Sum each block of each row, for the zero points to be multiplied by."""
        code, operation, add = self.code, self.operation, partial(apply, self.code, "arith.addf")
        with code.loop("block", 0, tile.height * operation.blocks) as block:
            start = tile.lhs.at(tile.first_row, block * operation.block)
            parts = (code.load(start + at) for at in range(0, operation.block, code.lanes))
            total = reduce(add, (code.convert(each, operation.lhs_type, "f32") for each in parts))
            code.store(code.reduce_lanes(total, add, "f32"), self.block_sums + block, 1)

    def columns(self, tile: LoopState, k: Index) -> Values:
        code, word = self.code, tile.panel * (self.operation.k // self.depth) + k
        source = self.buffers["weights"] + word * (4 * self.nr)
        if self.config["ahead"]:
            code.prefetch(source + self.config["ahead"], level=1, count=4 * self.nr)
        vectors = code.split(tile.width)
        loaded = (code.load(source + 4 * at, lanes=4 * code.lanes) for at, _ in vectors)
        return [code.reinterpret(each, "i8", "i32") for each in loaded]

    def accumulate(
        self, tile: LoopState, lhs: LhsSource, totals: Values, prefetch: Callable[[Index], None]
    ) -> Values:
        code, buffers, blocks = self.code, self.buffers, self.operation.blocks
        places = list(product(range(tile.height), range(0, tile.width, code.lanes)))
        multiply = self._floats if self.operation.lhs_type == "f32" else self._integers

        def one_block(block: Index, totals: Values) -> Values:
            at = (tile.panel * blocks + block) * self.nr
            if self.config["ahead"]:
                code.prefetch(buffers["scales"] + at + self.config["ahead"] // 8, level=1)
            sums, updated = multiply(tile, block * self.block_words, len(places)), []
            for (row, lane), own, total in zip(places, sums, totals, strict=True):
                row_sum = code.broadcast(self.block_sums + row * blocks + block)
                scale = code.load(buffers["scales"] + at + lane)
                if "lhs_scales" in buffers:
                    lhs_scale = buffers["lhs_scales"] + (tile.first_row + row) * blocks + block
                    scale = apply(code, "arith.mulf", scale, code.broadcast(lhs_scale))
                own = apply(code, "vector.fma", self._minus_zero(at + lane), row_sum, own)
                updated.append(apply(code, "vector.fma", own, scale, total))
            return updated

        return code.carry("block", (0, blocks, 1), totals, code.type_of("f32"), one_block)

    def _minus_zero(self, at: Index) -> str:
        code, operation = self.code, self.operation
        lowest = range_of(operation.weight_type)[0]
        if not operation.zero_type:
            return number(code, lowest - operation.zero)
        zeros = code.convert(code.load(self.buffers["zeros"] + at), operation.zero_type, "f32")
        return apply(code, "arith.subf", number(code, lowest), zeros)

    def _rows(self, tile: LoopState, k: Index) -> Iterator[str]:
        rows = (tile.lhs.at(tile.first_row + row, k) for row in range(tile.height))
        return map(self.micro.broadcast, rows)

    def _floats(self, tile: LoopState, first: Index, count: int) -> Values:
        """Return the sums of the block that starts at word `first`, for an lhs of floats."""
        code = self.code

        def one_word(word: Index, sums: Values) -> Values:
            words = self.columns(tile, word)
            for k in range(self.depth):
                fields = (code.bits(w, k % 4 * 8 + k // 4 * 4, 2**self.bits - 1) for w in words)
                weights = [code.convert(each, "i32", "f32") for each in fields]
                sums = self.micro.update(self._rows(tile, word * self.depth + k), weights, sums)
            return sums

        bounds = first, first + self.block_words, 1
        return code.carry("word", bounds, [code.zeros()] * count, code.register, one_word)

    def _integers(self, tile: LoopState, first: Index, count: int) -> Values:
        """Return the same sums for an lhs of bytes."""
        code, zeros = self.code, [self.code.zeros()] * count
        length = min(self.operation.block, 4 * _NIBBLE_STEPS) // self.depth

        def one_word(halves: Sequence[int], word: Index, sums: Values) -> Values:
            words = self.columns(tile, word)
            for place, half in enumerate(halves):
                nibbles = [code.bits(each, 4 * half, 0x0F0F0F0F) for each in words]
                rows = self._rows(tile, word * self.depth + 4 * place)
                sums = self.micro.update(rows, nibbles, sums, is_swapped=True)
            return sums

        def one_part(start: Index, sums: Values) -> Values:
            # An 8-bit weight is taken as two nibbles, so that nothing saturates.
            for halves, factor in [((0, 1), 1)] if self.bits == 4 else [((0,), 1), ((1,), 16)]:
                step = partial(one_word, halves)
                part = code.carry("word", (start, start + length, 1), zeros, code.register, step)
                sums = list(map(code.add, sums, (self.micro.scaled(each, factor) for each in part)))
            return sums

        bounds = first, first + self.block_words, length
        sums = code.carry("part", bounds, zeros, code.register, one_part)
        return [code.convert(each, "i32", "f32") for each in sums]
