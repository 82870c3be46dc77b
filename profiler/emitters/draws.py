"""Random numbers in a model, as a hash of a counter and of each element's place.

A build that is checked has its draws held: they are then the same at each call, and repeat after
`PERIOD` elements, so that the source's runtime can be given them as a table.
"""

from typing import TypeVar

import numpy as np

from ..core.arrays import Array
from ..core.program import HOLD_DRAWS
from .builder import Function, Index, Tensor, variable
from .layouts import dense_strides
from .linalg import indexing_maps

PERIOD = 8191
IS_HELD = "draws_are_held"
STATE = f"""util.global private mutable @draws_so_far = 0 : i32
util.global private mutable @{IS_HELD} = false"""
HOLD = f"""util.func public @{HOLD_DRAWS}() {{
  %true = arith.constant true
  util.global.store %true, @{IS_HELD} : i1
  util.return
}}
{STATE}"""
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""MurmurHash3's finaliser shifts and multiplies by these."""
_BITS = 23
_Words = TypeVar("_Words", Array, "_Word")


class _Word:
    """A word is an i32 in a function, with the operators that numpy's uint32 has."""

    def __init__(self, function: Function, name: str) -> None:
        self.function, self.name = function, name

    def _op(self, op: str, other: "_Word | int") -> "_Word":
        right = self.function.constant("word", f"{other} : i32") if isinstance(other, int) else ""
        text = f"arith.{op} {self.name}, {getattr(other, 'name', right)} : i32"
        return _Word(self.function, self.function.value("word", text))

    def __add__(self, other: "_Word | int") -> "_Word":
        return self._op("addi", other)

    def __mul__(self, other: int) -> "_Word":
        return self._op("muli", other)

    def __xor__(self, other: "_Word | int") -> "_Word":
        return self._op("xori", other)

    def __rshift__(self, other: int) -> "_Word":
        return self._op("shrui", other)


def _mixed(words: _Words) -> _Words:
    for shift, factor in _ROUNDS:
        words = (words ^ (words >> shift)) * factor
    return words


def _odd_numbers(places: _Words, count: _Words, stream: int) -> _Words:
    key = _mixed(_mixed(count + 1) + stream)
    return (_mixed(_mixed(places + key) ^ _mixed(key + 1)) >> 32 - _BITS) * 2 + 1


def held_draws(stream: int) -> Array:
    numbers = _odd_numbers(np.arange(PERIOD, dtype=np.uint32), np.zeros(1, np.uint32), stream)
    return numbers.astype(np.float32) * np.float32(0.5 ** (_BITS + 1))


def uniform(function: Function, like: Tensor, stream: int) -> Tensor:
    """Emit f32 draws strictly between 0 and 1. Each `stream` is independent of the others."""

    def word(text: str) -> _Word:
        return _Word(function, function.value("word", text))

    is_held = function.value("is_held", f"util.global.load @{IS_HELD} : i1")
    so_far = word("util.global.load @draws_so_far : i32")
    function.line(f"util.global.store {(so_far + 1).name}, @draws_so_far : i32")
    count = word(f"arith.select {is_held}, {function.zero('i32')}, {so_far.name} : i32")
    into, result = function.empty(like.shape, "f32"), function.fresh("draws")
    loops = [f"d{axis}" for axis in range(len(like.shape))]
    kinds = ", ".join(['"parallel"'] * len(loops))
    header = (
        f"{result} = linalg.generic {{{indexing_maps(loops, [loops])}, iterator_types = [{kinds}]}}"
        f" outs({into.name} : {into.type}) {{\n^bb0({function.fresh('unused')}: f32):"
    )
    with function.nested(header, f"}} -> {into.type}"):
        flat: Index = sum(
            variable(function.value("i", f"linalg.index {axis} : index")) * stride
            for axis, stride in enumerate(dense_strides(like.shape))
        )
        place = word(f"arith.index_cast {function.index(flat)} : index to i32")
        wrapped = word(
            f"arith.remui {place.name}, {function.constant('word', f'{PERIOD} : i32')} : i32"
        )
        place = word(f"arith.select {is_held}, {wrapped.name}, {place.name} : i32")
        odd = _odd_numbers(place, count, stream)
        real = function.value("real", f"arith.sitofp {odd.name} : i32 to f32")
        unit = function.constant("unit", f"{0.5 ** (_BITS + 1):.17e} : f32")
        function.line(
            f"linalg.yield {function.value('real', f'arith.mulf {real}, {unit} : f32')} : f32"
        )
    return Tensor(result, like.shape, "f32")
