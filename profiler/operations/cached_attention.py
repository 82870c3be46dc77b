"""Causal attention that first appends its keys and values to a cache, in place."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.errors import ProfilerError, unknown
from ..core.sizes import crossed
from ..emitters.builder import Function, Tensor
from ..emitters.cached_attention import CacheWriter, with_added_mask
from ..emitters.epilogue import Epilogue, EpilogueWriter, Operands
from ..emitters.layouts import Layout
from ..emitters.linalg import reshape
from .attention import Attention
from .base import LARGEST_TILE, Operand, Operation
from .cases import Case
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name

CACHE_ELEMENTS = ("f32", "f16", "bf16")
_NAME = re.compile(
    f"(?P<sizes>{RANGE_PATTERN}(?:x{RANGE_PATTERN}){{4}})(?:_kv(?P<kv>{SIZE_PATTERN}))?"
    f"(?:_r(?P<rotated>{SIZE_PATTERN}))?(?:_w(?P<window>{SIZE_PATTERN}))?"
    "(?:_(?P<cache>b?f16))?_f32(?P<capped>_capped)?",
    re.ASCII,
)
_USUAL_CAP = 50.0
_REFERENCE_ROWS = 256


@dataclass(frozen=True)
class CachedAttention(Attention):
    """`keys` is the capacity of the caches, which are [batch, key head, position, depth].

    `lengths` says how many positions each sequence has with the new ones, and is clamped to the
    capacity. A sequence that is shorter than the queries starts at 0 and ends in padding.
    """

    is_causal: bool = True
    is_safe: bool = True
    cache_element: str = "f32"
    rotated: int = 0
    """So many elements of each query and new key turn by their position, half with half."""
    window: int = 0
    """If it is set, a query sees only so many keys, with its own."""
    soft_cap: float = 0
    scale: float = 0
    table_rows: int = 0
    """The name has neither this, nor the scale, nor the cap's value."""

    kinds = ("cached_attention",)
    example = (
        "cached_attention_1x9x1x2048x64_kv3_r64_f32: batch, heads, queries, the cache's capacity "
        "and depth, then any of the key heads, the rotated depth and a window such as _w512. "
        "f16_f32 or bf16_f32 gives the cache 16 bits, and _capped may follow"
    )
    suite_keys: ClassVar = {"shape": None, "key_heads": ""}
    default_suite = ""

    def __post_init__(self) -> None:
        if self.rotated % 2 or self.rotated > self.depth:
            raise ProfilerError("the rotated depth must be even, and at most the whole depth.")
        super().__post_init__()

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        if not (match := _NAME.fullmatch(rest)):
            return None
        names = ("batch", "heads", "queries", "keys", "depth")
        sizes = dict(zip(names, parse_sizes_of_name(match["sizes"]), strict=True))
        return cls.sized(
            kind,
            **sizes,
            key_heads=int(match["kv"]) if match["kv"] else sizes["heads"],
            value_depth=sizes["depth"],
            cache_element=match["cache"] or "f32",
            rotated=int(match["rotated"] or 0),
            window=int(match["window"] or 0),
            soft_cap=_USUAL_CAP if match["capped"] else 0,
        )

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        return super().from_suite(kind, {**values, "mask": "none"})

    @property
    def name(self) -> str:
        optional = {
            f"kv{self.key_heads}": self.key_heads != self.heads,
            f"r{self.rotated}": self.rotated,
            f"w{self.window}": self.window,
            self.cache_element: True,
            "f32": True,
            "capped": self.soft_cap,
        }
        sizes = crossed(map(self.size, ("batch", "heads", "queries", "keys", "depth")))
        return "_".join([self.kind, sizes, *(word for word, holds in optional.items() if holds)])

    def canonical(self) -> Self:
        cap = _USUAL_CAP if self.soft_cap else 0
        return replace(super().canonical(), soft_cap=cap, scale=0, table_rows=0)

    def at(self, sizes: Mapping[str, int]) -> Self:
        """The tables keep their size."""
        return replace(super().at(sizes), table_rows=self.table_rows or self.keys)

    @property
    def inputs(self) -> list[Operand]:
        cache, rows = self._shape("key_heads", "keys", "depth"), self._shape("queries")
        table = self.table_rows or self.keys, self.rotated // 2
        return [
            Operand("query", (*rows, self.heads * self.depth), "f32"),
            *(Operand(f"{name}_cache", cache, self.cache_element) for name in ("key", "value")),
            *(Operand(n, (*rows, self.key_heads * self.depth), "f32") for n in ("key", "value")),
            Operand("lengths", self._shape(), "i32"),
            *(Operand(name, table, "f32") for name in ("cosines", "sines") if self.rotated),
        ]

    @property
    def outputs(self) -> list[Operand]:
        query, *caches = self.inputs[:3]
        return [replace(query, name="result"), *caches]

    @property
    def bytes(self) -> int:
        """The caches are read, and hardly written."""
        return sum(each.bytes for each in (*self.inputs[:6], self.outputs[0]))

    def by_head(self, operand: Operand, stored: Layout | None = None) -> Layout:
        layout = stored or Layout.dense(operand.shape)
        if operand.name.endswith("cache"):
            batch, key_heads, positions, depth = layout.axes
            return Layout.of([[*batch, *key_heads, (self.group, 0)], positions, depth])
        batch, positions, _ = layout.axes
        heads = (self.heads, self.depth), (1, 0)
        if operand.name in ("key", "value"):
            heads = (self.key_heads, self.depth), (self.group, 0)
        return Layout.of([[*batch, *heads], positions, [(self.depth, 1)]], layout.offset)

    @property
    def epilogue(self) -> Epilogue:
        writer = EpilogueWriter([], "f32")
        scaled = writer.do("arith.mulf", 0, writer.number(self.scale or self.depth**-0.5))
        if self.soft_cap:
            bounded = writer.do("arith.divf", scaled, writer.number(self.soft_cap))
            writer.do("arith.mulf", writer.do("math.tanh", bounded), writer.number(self.soft_cap))
        return writer.epilogue

    @property
    def flops(self) -> int:
        in_windows = 4 * self.batch * self.heads * self.queries * self.window * self.depth
        return min(super().flops, in_windows) if self.window else super().flops

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        query, key_cache, value_cache, key, value, lengths, *tables = arrays
        caches, result = [key_cache.copy(), value_cache.copy()], np.empty_like(query)
        for batch, length in enumerate(np.clip(lengths, 1, self.keys)):
            places = max(length - self.queries, 0) + np.arange(self.queries)
            heads = [x[batch].reshape(self.queries, -1, self.depth) for x in (query, key, value)]
            heads[:2] = (self._turned(each, places, tables) for each in heads[:2])
            for cache, new in zip(caches, heads[1:], strict=True):
                fitting = new[: self.keys].astype(NUMPY_TYPES[self.cache_element])
                cache[batch][:, places[: self.keys]] = fitting.swapaxes(0, 1)
            used = [each[batch, :, :length].astype(query.dtype) for each in caches]
            keys, values = (np.repeat(each, self.group, 0) for each in used)
            for start in range(0, self.queries, _REFERENCE_ROWS):
                rows = slice(start, start + _REFERENCE_ROWS)
                sums = self._weights(heads[0][rows].swapaxes(0, 1) @ keys.mT, places[rows]) @ values
                result[batch, rows] = sums.swapaxes(0, 1).reshape(-1, query.shape[2])
        return [result, *caches]

    def _turned(self, heads: Array, places: Array, tables: Sequence[Array]) -> Array:
        if not tables:
            return heads
        cosines, sines = (each[np.minimum(places, len(each) - 1), None] for each in tables)
        first, second, rest = np.split(heads, [self.rotated // 2, self.rotated], -1)
        halves = first * cosines - second * sines, second * cosines + first * sines
        return np.concatenate([*halves, rest], -1)

    def _weights(self, products: Array, places: Array) -> Array:
        scores = products * (self.scale or self.depth**-0.5)
        scores = np.tanh(scores / self.soft_cap) * self.soft_cap if self.soft_cap else scores
        ages = places[:, None] - np.arange(scores.shape[-1])
        is_seen = (ages >= 0) & (ages < (self.window or np.inf))
        scores = np.where(is_seen, scores, -np.inf)
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max(-1, keepdims=True))
            return np.where(is_seen, powers / powers.sum(-1, keepdims=True), 0)

    def sample_arguments(self) -> list[Array]:
        """The caches are full. Keys and tables have so few bits that turning rounds nothing."""
        arrays = super().sample_arguments()
        for place, each in enumerate(self.inputs):
            if each.name in ("key", "cosines", "sines"):
                arrays[place] = np.rint(arrays[place] * 512) / 512
            elif each.name == "lengths":
                arrays[place] = np.full(self.batch, self.keys, np.int32)
        return arrays

    def cases(self) -> list[Case]:
        """In the later cases the sequences are shorter, and a few keys have most of the weight."""
        query, *middle, full = (arrays := self.sample_arguments())[:6]
        shorter = np.maximum(full * 2 // 3 - np.arange(self.batch, dtype=np.int32), 1)
        lengths = {"padding": np.minimum(full, (self.queries + 1) // 2), "sharp scores": shorter}
        cases = [self.case_of("full caches", arrays)]
        for label, own in lengths.items():
            cases.append(self.case_of(label, [24 * query, *middle, own, *arrays[6:]]))
        return [replace(each, tolerance=2e-5, is_consumed=True) for each in cases]

    def cases_in_range(self) -> list[Case]:
        points = self.edge_sizes(LARGEST_TILE)
        points += [each | {"keys": self.keys} for each in points if "keys" in each]
        return [
            replace(case, label=f"{case.label} at {own.name}")
            for own in dict.fromkeys(map(self.at, points))
            for case in own.cases()[-1:]
        ]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        query, key_cache, value_cache, key, value, lengths, *tables = given.tensors
        writer = CacheWriter(function, lengths, self.size("queries"), self.size("keys"))
        query, key, value = (
            reshape(function, x, (*x.shape[:2], count, self.depth))
            for x, count in ((query, self.heads), (key, self.key_heads), (value, self.key_heads))
        )
        if tables:
            query, key = (writer.turned(each, tables) for each in (query, key))
        caches = [writer.appended(key_cache, key), writer.appended(value_cache, value)]
        fields = ("batch", "heads", "queries", "keys", "depth", "key_heads", "value_depth")
        sizes = {name: self.size(name) for name in fields}
        masked = Attention.sized(Attention.kinds[0], **sizes, has_mask=True, is_safe=True)
        tensors, mask = (query, *map(writer.in_use, caches)), writer.mask(self.window)
        operands = Operands(tensors, with_added_mask(given.epilogue), (mask,))
        (result,) = masked.in_linalg(function, operands)
        return [reshape(function, result, self.outputs[0].shape), *caches]

    def with_types(self, text: str) -> Self:
        elements = {each if each == "f32" else f"{each}:f32": each for each in CACHE_ELEMENTS}
        if text.lower() not in elements:
            raise unknown("type for cached_attention", text, elements)
        return replace(self, cache_element=elements[text.lower()])

    def plain(self) -> Self:
        return self

    @property
    def family(self) -> Hashable:
        return self.kind, self.depth, self.cache_element
