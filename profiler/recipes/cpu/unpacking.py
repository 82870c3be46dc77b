"""The `unpacking` recipe: weights in blocks stay packed in memory, and are unpacked in registers.

A word holds four bytes of one column. With 4-bit weights, the bytes' low halves are four steps
along K and their high halves the next four. The weights are made unsigned, and a block's zero
point is taken out of its sum afterwards.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod

from ...core.arithmetic import ceil_div, even_block
from ...core.elements import BITS, bytes_of, range_of
from ...core.sizes import highest, largest, lowest
from ...core.target import Target
from ...emitters import linalg
from ...emitters.activations import number
from ...emitters.builder import Function, Index, Tensor
from ...emitters.bytes import NIBBLE_STEPS, ByteVectors
from ...emitters.epilogue import EpilogueWriter, Fused, Operands, converted, mapped
from ...emitters.loops import Values
from ...emitters.vectors import vector_type
from ...emitters.words import CACHE_LINE_BYTES
from ...operations.block_matmul import BlockMatmul
from ...operations.matmul import Matmul
from ..base import Candidate, Knob, Recipe
from ..config import Config, Dispatch
from .gemm.base import GRID, MR, NR, problem_of_tile
from .gemm.machine import FIXED_CYCLES, Machine, grid_knobs
from .gemm.streaming import AHEAD
from .gemm.tiles import Tiles
from .loop_kernel import LoopKernel

_REALS = "f32"


class Unpacking(Recipe[BlockMatmul]):
    name = "unpacking"
    help = "explicit loops that unpack each block of weights in registers"
    backend = "cpu"
    operation_type = BlockMatmul
    knobs = (MR, NR, Knob("nc", "a block has {} columns", is_required=True), AHEAD, *GRID[1:])
    takes_ranges = True

    def space(self, operation: BlockMatmul, target: Target, slices: int) -> Iterable[Candidate]:
        rows, n, k = operation.size("m"), operation.n, operation.k
        machine = Machine(Matmul.sized("matmul", m=rows, n=n, k=k), target)
        m, registers = machine.operation.m, target.vector_registers
        column_bytes = bytes_of(k, operation.weight_type) + 4 * operation.blocks
        steps, unpacking = (k / 4, 1.5) if operation.lhs_type == "i8" else (k / 2, 3)
        for vectors, height in product((1, 2, 4), (2, 3, 4, 5, 6, 8)):
            mr = even_block(rows, height) if isinstance(rows, int) else min(height, highest(rows))
            if vectors * (mr + 2) + 3 > registers or (vectors - 1) * machine.lanes >= n:
                continue
            nr, tiles = vectors * machine.lanes, ceil_div(m, mr)
            panels = ceil_div(n, nr)
            # Four vector ops in a cycle, and two broadcasts.
            step = max(vectors * (2.5 * m / tiles + unpacking) / 4, m / tiles / 1.5) + 0.3
            for grid in machine.grids(tiles, panels, 1):
                nc = even_block(
                    ceil_div(panels, grid[2]) * nr, max(nr, machine.l2 // 2 // column_bytes), nr
                )
                cycles = (tiles * panels * steps * step + n * column_bytes / 10) / prod(grid)
                for rank, ahead in enumerate(
                    (1024, 2048, 0) if lowest(rows) <= 8 * mr else (0, 1024)
                ):
                    config = Config.of(
                        self.name, mr=mr, nr=nr, nc=nc, ahead=ahead, **grid_knobs(grid)
                    )
                    cost = cycles * prod(grid) / min(prod(grid), target.threads) + 500 * prod(grid)
                    yield Candidate(config, FIXED_CYCLES + cost * (1 + 0.01 * rank))

    def problem(self, dispatch: Dispatch[BlockMatmul], target: Target) -> str:
        config = dispatch.config.but(kr=dispatch.operation.block)
        return problem_of_tile(Dispatch(Matmul("matmul", 1, 1, 1), config), target)

    def emit(
        self, function: Function, dispatch: Dispatch[BlockMatmul], target: Target, given: Operands
    ) -> list[Tensor]:
        operation, nr, ahead = dispatch.operation, dispatch.config["nr"], function.weights
        named = dict(zip((each.name for each in operation.inputs), given.tensors, strict=True))
        shift = {"i4": 8, "i8": -128}.get(operation.weight_type, 0)
        weights = converted(ahead, named["weights"], "i8", shift)
        if BITS[operation.weight_type] == 4:
            weights = _two_to_a_byte(ahead, weights)
        named["weights"] = linalg.pack(ahead, weights, "nk", "nk", {"n": nr, "k": 4})
        for name in filter(named.__contains__, ("scales", "zeros")):
            named[name] = linalg.pack(ahead, named[name], "nk", "nk", {"n": nr})
        kernel = _Kernel(
            dispatch, target, replace(given, tensors=tuple(named.values())), list(named)
        )
        return [kernel.call(function)]


def _two_to_a_byte(function: Function, weights: Tensor) -> Tensor:
    n, k = largest(weights.shape)
    words = linalg.reshape(function, weights, (n * k // 8, 8))
    low, high = (linalg.crop(function, words, (n * k // 8, 4), (0, start)) for start in (0, 4))
    writer = EpilogueWriter([Fused("", "i8")], "i8")
    writer.do("arith.addi", 0, writer.do("arith.muli", 1, writer.number(16)))
    return linalg.reshape(function, mapped(function, low, writer.epilogue, high), (n, k // 2))


class _Kernel:
    def __init__(
        self, dispatch: Dispatch[BlockMatmul], target: Target, given: Operands, names: Sequence[str]
    ) -> None:
        self.operation, self.config = operation, config = dispatch.operation, dispatch.config
        self.code, self.bits, self.nr = (
            ByteVectors(target),
            BITS[operation.weight_type],
            config["nr"],
        )
        self.reals = vector_type(self.code.lanes, _REALS)
        sizes = (1, *operation.result_shape)
        self.kernel = LoopKernel(self.code, given, sizes, _REALS, [config["gm"], config["gn"]])
        self.buffers = dict(zip(names, self.kernel.inputs, strict=True))
        self.block_sums = self.kernel.scratch(config["mr"] * operation.blocks, _REALS)

    def call(self, function: Function) -> Tensor:
        code, operation, nr = self.code, self.operation, self.nr
        tiles, all_panels = (
            Tiles(code, operation.size("m"), self.config["mr"]),
            ceil_div(operation.n, nr),
        )

        def one_tile(_: Index, first: Index, height: int) -> None:
            self._sum_blocks(first, height)
            with code.loop("panel", *panels) as panel:
                code.by_size(panel, operation.n, nr, partial(self._tile, first, height, panel))

        with code.blocks(
            "nc", *self.kernel.share(all_panels, 1), ceil_div(self.config["nc"], nr)
        ) as panels:
            tiles.each(self.kernel.share(tiles.count), one_tile)
        return self.kernel.call(
            function, operation.result_shape, (self.config["mr"], nr, operation.block)
        )

    def _sum_blocks(self, first: Index, height: int) -> None:
        code, operation, lanes = self.code, self.operation, self.code.lanes
        add = partial(code.on, "arith.addf", self.reals)
        with code.loop("block", 0, height * operation.blocks) as block:
            start = first * operation.k + block * operation.block
            parts = (
                code.load(self.buffers["lhs"], start + at, lanes, lanes)
                for at in range(0, operation.block, lanes)
            )
            total = reduce(
                add, (code.convert(each, lanes, operation.lhs_type, _REALS) for each in parts)
            )
            code.store(
                code.across(total, add, _REALS),
                self.block_sums[0],
                self.block_sums[1] + block,
                1,
                lanes,
            )

    def _tile(self, first: Index, height: int, panel: Index, width: int) -> None:
        code, operation, buffers, lanes = self.code, self.operation, self.buffers, self.code.lanes
        columns = [lane for lane, _ in self.kernel.vectors(width)]
        fma, zeros = partial(code.on, "vector.fma", self.reals), code.zeros(lanes, _REALS)

        def one_block(block: Index, totals: Values) -> Values:
            at = (panel * operation.blocks + block) * self.nr
            if self.config["ahead"]:
                code.prefetch(buffers["scales"], at + self.config["ahead"] // 8, level=1)
            starts = [
                (first + row) * operation.k + block * operation.block for row in range(height)
            ]
            sums = self._block(
                starts, at * bytes_of(operation.block, operation.weight_type), columns
            )
            updated = []
            for place, (row, lane) in enumerate(product(range(height), columns)):
                row_sum = code.broadcast(
                    self.block_sums[0], self.block_sums[1] + row * operation.blocks + block
                )
                scale = code.load(buffers["scales"], at + lane, lanes, lanes)
                if "lhs_scales" in buffers:
                    own = code.broadcast(
                        buffers["lhs_scales"], (first + row) * operation.blocks + block
                    )
                    scale = code.on("arith.mulf", self.reals, scale, own)
                updated.append(
                    fma(
                        fma(self._minus_zero(at + lane), row_sum, sums[place]), scale, totals[place]
                    )
                )
            return updated

        totals = code.carry(
            "block",
            (0, operation.blocks, 1),
            [zeros] * (height * len(columns)),
            self.reals,
            one_block,
        )
        self.kernel.finish_tile(
            (0, first, panel * self.nr), width, totals, self.config["mr"] * self.nr
        )

    def _minus_zero(self, at: Index) -> str:
        code, operation, lanes = self.code, self.operation, self.code.lanes
        lowest_weight = range_of(operation.weight_type)[0]
        if not operation.zero_type:
            return number(code, lowest_weight - operation.zero)
        zeros = code.convert(
            code.load(self.buffers["zeros"], at, lanes, lanes), lanes, operation.zero_type, _REALS
        )
        return code.on("arith.subf", self.reals, number(code, lowest_weight), zeros)

    def _words(self, at: Index, word: Index, columns: Sequence[int]) -> Values:
        code, weights, at = self.code, self.buffers["weights"], at + word * (4 * self.nr)
        for line in range(0, 4 * self.nr if self.config["ahead"] else 0, CACHE_LINE_BYTES):
            code.prefetch(weights, at + line + self.config["ahead"], level=1)
        return [code.words_at(weights, at + 4 * lane) for lane in columns]

    def _block(self, starts: Sequence[Index], at: Index, columns: Sequence[int]) -> Values:
        """The sums of one block, row after row, as reals."""
        code, lhs, count = self.code, self.buffers["lhs"], len(starts) * len(columns)
        depth = 32 // self.bits
        if lhs.element == _REALS:

            def one_word(word: Index, sums: Values) -> Values:
                words, sums = self._words(at, word, columns), list(sums)
                for k in range(depth):
                    shift = k % 4 * 8 + k // 4 * 4
                    right = [
                        code.convert(
                            code.bits(each, shift, (1 << self.bits) - 1), code.lanes, "i32", _REALS
                        )
                        for each in words
                    ]
                    left = (code.broadcast(lhs, start + word * depth + k) for start in starts)
                    pairs = ((x, y) for x in left for y in right)
                    sums = [
                        code.on("vector.fma", self.reals, *pair, total)
                        for pair, total in zip(pairs, sums, strict=True)
                    ]
                return sums

            bounds = (0, self.operation.block // depth, 1)
            return code.carry(
                "word", bounds, [code.zeros(code.lanes, _REALS)] * count, self.reals, one_word
            )
        length = min(self.operation.block, 4 * NIBBLE_STEPS)

        def nibbles(first: Index, halves: Sequence[int]) -> Values:
            """Over `length` steps along K, from those halves of each byte."""

            def one_word(word: Index, sums: Values) -> Values:
                words = self._words(at, word, columns)
                for place, half in enumerate(halves):
                    right = [code.bits(each, 4 * half, 0x0F0F0F0F) for each in words]
                    left = (code.word_at(lhs, start + word * depth + 4 * place) for start in starts)
                    pairs = ((y, x) for x in left for y in right)
                    sums = [
                        code.add_nibbles(total, *pair)
                        for pair, total in zip(pairs, sums, strict=True)
                    ]
                return sums

            bounds = (first, first + length // depth, 1)
            return code.carry("word", bounds, [code.repeated(0)] * count, code.register, one_word)

        def part(first: Index, sums: Values) -> Values:
            # An 8-bit weight is two nibbles, so that nothing saturates.
            for halves, factor in [((0, 1), 1)] if self.bits == 4 else [((0,), 1), ((1,), 16)]:
                sums = list(
                    map(
                        code.add,
                        sums,
                        (code.widened_nibbles(each, factor) for each in nibbles(first, halves)),
                    )
                )
            return sums

        bounds = (0, self.operation.block // depth, length // depth)
        sums = code.carry("part", bounds, [code.repeated(0)] * count, code.register, part)
        return [code.convert(each, code.lanes, "i32", _REALS) for each in sums]
