"""Copying blocks of an input into scratch memory, as words in the order they will be read."""

from collections.abc import Sequence
from functools import partial

from ....core.arithmetic import ceil_div
from ....emitters.builder import Index
from ....emitters.loops import Range
from ....emitters.vectors import CACHE_LINE_BYTES, Buffer
from ..gemm.workgroup import K_GRANULE, Matrix
from ..microkernels.base import MicroKernel


def padded_stride(micro: MicroKernel, words: int) -> int:
    """An odd number of cache lines between rows or panels keeps them in different sets."""
    line = CACHE_LINE_BYTES // micro.word_bytes
    return (ceil_div(words, line) | 1) * line


def copy_line(micro: MicroKernel, line: Buffer, length: int, steps: Range, to: Buffer) -> None:
    """Copy some words of a line of `length` elements that runs along K."""
    code, depth, (start, stop) = micro.code, micro.depth, steps

    def copy(k: Index, lanes: int, valid: int) -> None:
        code.store(micro.words(line + k * depth, valid, lanes), to + (k - start), lanes=lanes)

    vectors = code.divide(code.minimum(stop, length // depth) - start, code.lanes)
    with code.loop("k", start, start + vectors * code.lanes, code.lanes) as k:
        copy(k, code.lanes, code.lanes * depth)
    with code.loop("k", start + vectors * code.lanes, stop) as k:
        code.by_size(k, length, depth, partial(copy, k, 1))


def copy_step(
    micro: MicroKernel, matrix: Matrix, first: Index, count: int, width: int, k: Index, to: Buffer
) -> None:
    """Copy word `k` of `count` lines that lie side by side, padded to at most `width`."""
    code = micro.code

    def copy(depth: int) -> None:
        for lane in range(0, count, code.lanes):
            lanes = min(code.lanes, width - lane)
            steps = [matrix.at(first + lane, k * micro.depth + step) for step in range(depth)]
            words = micro.words_across(steps, min(lanes, count - lane), lanes)
            code.store(words, to + lane, lanes=lanes)

    code.by_size(k, matrix.k, micro.depth, copy)


def transpose_lines(
    micro: MicroKernel, lines: Sequence[Buffer], length: int, steps: Range, to: Buffer, stride: int
) -> None:
    """Turn up to a vector's worth of lines that run along K into one vector for each step."""
    code, side = micro.code, min(K_GRANULE, 16 // micro.word_bytes)

    def copy(k: Index, valid: int) -> None:
        parts = [micro.words(line + k * micro.depth, valid, side) for line in lines]
        parts += [code.zeros(side)] * (code.lanes - len(lines))
        rows = [code.concatenate(parts[row::side], side) for row in range(side)]
        for step, words in enumerate(code.transpose_groups(rows)):
            code.store(words, to + (k - steps[0] + step) * stride)

    with code.loop("k", *steps, side) as k:
        code.by_size(code.divide(k, side), length, side * micro.depth, partial(copy, k))
