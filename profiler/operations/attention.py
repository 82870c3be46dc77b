"""Scaled dot-product attention."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError, unknown
from ..core.sizes import Shape, Size, crossed, highest
from ..emitters import linalg
from ..emitters.builder import MINUS_INFINITY, Function, Tensor, variable
from ..emitters.epilogue import (
    Epilogue,
    EpilogueWriter,
    Fused,
    Operands,
    after,
    converted,
    elementwise,
)
from ..emitters.layouts import Layout
from .base import LARGEST_TILE, Operand, Operation
from .cases import Case
from .names import RANGE_PATTERN, SIZE_PATTERN, parse_sizes_of_name

_NAME = re.compile(
    f"(?P<sizes>{RANGE_PATTERN}(?:x{RANGE_PATTERN}){{4}})(?:_kv(?P<kv>{SIZE_PATTERN}))?"
    f"(?:_v(?P<v>{SIZE_PATTERN}))?(?P<bf16>_bf16)?_f32"
    "(?P<causal>_causal)?(?P<mask>_mask)?(?P<safe>_safe)?",
    re.ASCII,
)
_REFERENCE_ROWS = 256
MASKED_BELOW = -1e30
"""Beside any score that is not below this, one that is has no weight."""


@dataclass(frozen=True)
class Attention(Operation):
    """Query, key, value and result are [batch, position, head, depth], as a Linear leaves them.

    Its epilogue works on the scores, whose batch has the heads in it.
    """

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    key_heads: int
    """Each key head serves a group of heads that follow each other."""
    value_depth: int
    is_causal: bool = False
    """If so, the last query sees all keys, and each query before it one fewer."""
    has_mask: bool = False
    """A mask is a further operand, [batch, query, key], that is added to the scores."""
    is_safe: bool = False
    """If so, a query that sees no key gives zeros. A NaN among its scores still gives NaNs."""
    element: str = "f32"
    """The query, key and value have this type. With bf16, the softmax may be rounded to it too."""

    kinds = ("attention",)
    example = (
        "attention_1x12x128x128x64_f32: batch, heads, queries, keys and depth. _kv4 before the "
        "type gives the key heads, and _causal or _mask may follow it. The type is f32, or bf16_f32"
    )
    suite_keys: ClassVar = {"shape": None, "key_heads": "", "mask": "none"}
    default_suite = "bert"
    dynamic_fields = ("batch", "keys", "queries")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.key_heads:
            raise ProfilerError(f"{self.heads} heads cannot share {self.key_heads} key heads.")

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = _NAME.fullmatch(rest)
        if not match:
            return None
        names = ("batch", "heads", "queries", "keys", "depth")
        sizes = dict(zip(names, parse_sizes_of_name(match["sizes"]), strict=True))
        return cls.sized(
            kind,
            **sizes,
            key_heads=int(match["kv"]) if match["kv"] else sizes["heads"],
            value_depth=int(match["v"]) if match["v"] else sizes["depth"],
            is_causal=bool(match["causal"]),
            has_mask=bool(match["mask"]),
            is_safe=bool(match["safe"]),
            element="bf16" if match["bf16"] else "f32",
        )

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Operation:
        endings = {"none": "", "causal": "_causal", "added": "_mask"}
        if values["mask"] not in endings:
            raise unknown("mask", values["mask"], endings)
        heads = f"_kv{values['key_heads']}" if values["key_heads"] else ""
        return cls.parse(f"{kind}_{values['shape']}{heads}_f32{endings[values['mask']]}")

    @property
    def name(self) -> str:
        optional = {
            f"kv{self.key_heads}": self.key_heads != self.heads,
            f"v{self.value_depth}": self.value_depth != self.depth,
            "bf16": self.element == "bf16",
            "f32": True,
            "causal": self.is_causal,
            "mask": self.has_mask,
            "safe": self.is_safe,
        }
        sizes = crossed(map(self.size, ("batch", "heads", "queries", "keys", "depth")))
        return "_".join([self.kind, sizes, *(word for word, holds in optional.items() if holds)])

    @property
    def rounds_to_bf16(self) -> bool:
        return self.element == "bf16"

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    def _shape(self, *fields: str) -> Shape:
        return tuple(map(self.size, ("batch", *fields)))

    @property
    def inputs(self) -> list[Operand]:
        return [
            Operand("query", self._shape("queries", "heads", "depth"), self.element),
            Operand("key", self._shape("keys", "key_heads", "depth"), self.element),
            Operand("value", self._shape("keys", "key_heads", "value_depth"), self.element),
        ]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self._shape("queries", "heads", "value_depth"), "f32")]

    def fused_inputs(self, epilogue: Epilogue) -> list[Operand]:
        return [
            Operand("mask", self._shape("queries", "keys"), e.element) for e in epilogue.operands
        ]

    def by_head(self, operand: Operand) -> Layout:
        """Return how a dense operand is read as [batch and head, position, depth or key]."""
        batch, positions, *heads, last = Layout.dense(operand.shape).axes
        shared = self.heads // highest(operand.shape[2]) if heads else self.heads
        return Layout.of([[*batch, *chain(*heads), (shared, 0)], positions, last])

    @property
    def epilogue(self) -> Epilogue:
        writer = EpilogueWriter([Fused("bmn", "f32")] if self.has_mask else [], "f32")
        scaled = writer.do("arith.mulf", 0, writer.number(self.depth**-0.5))
        if self.has_mask:
            writer.do("arith.addf", scaled, 1)
        return writer.epilogue

    @property
    def flops(self) -> int:
        """A causal mask spares the scores that it hides."""
        hidden = min(self.queries, self.keys) if self.is_causal else 0
        scores = self.queries * self.keys - hidden * (hidden - 1) // 2
        return 2 * self.batch * self.heads * scores * (self.depth + self.value_depth)

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        """This takes a few rows at a time, so that it too needs memory linear in the lengths."""
        query, key, value = (array.swapaxes(1, 2) for array in arrays[:3])
        key, value = (np.repeat(array, self.group, 1) for array in (key, value))
        parts = []
        for start in range(0, self.queries, _REFERENCE_ROWS):
            rows = np.arange(start, min(start + _REFERENCE_ROWS, self.queries))
            scores = query[:, :, rows] @ key.mT * self.depth**-0.5
            scores = scores + arrays[3][:, None, rows] if self.has_mask else scores
            if self.is_causal:
                is_hidden = np.arange(self.keys) > rows[:, None] + self.keys - self.queries
                scores = np.where(is_hidden, -np.inf, scores)
            with np.errstate(invalid="ignore"):
                powers = np.exp(scores - scores.max(-1, keepdims=True))
                weights = powers / powers.sum(-1, keepdims=True)
            if self.is_safe:
                weights = np.where(scores == -np.inf, 0, weights)
            parts.append(weights @ value)
        return [np.concatenate(parts, 2).swapaxes(1, 2)]

    def cases(self) -> list[Case]:
        """In the second case, a few keys have nearly all the weight, and a mask hides some."""
        query, key, value, *masks = arrays = self.sample_arguments()
        masks = [np.where(mask > 0.5, np.float32(-np.inf), mask) for mask in masks]
        for mask in masks:  # Kernels may skip the keys that end a row, if they are masked.
            rows, keys = np.ogrid[: self.queries, : self.keys]
            mask[:, keys > (rows + 1) * self.keys // (self.queries + 1)] = np.finfo(np.float32).min
        sharp = self.case_of("sharp scores", [(24 * query).astype(query.dtype), key, value, *masks])
        # Each weight is rounded by up to 2**-9 of itself, and the values are below 1.
        tolerance = 2e-5 + (2**-8 if self.element == "bf16" else 0)
        cases = self.case_of("random inputs", arrays), sharp
        return [replace(each, tolerance=tolerance) for each in cases]

    def cases_in_range(self) -> list[Case]:
        """A causal query that comes before every key has no result, unless it is safe. So each
        number of queries is checked with as many keys too."""
        points = self.edge_sizes(LARGEST_TILE)
        if self.is_causal and "keys" in points[0]:
            points += [
                each | {"keys": min(self.keys, max(each["keys"], self.at(each).queries))}
                for each in points
            ]
        smaller = list(dict.fromkeys(map(self.at, points)))
        defined = [a for a in smaller if a.queries <= a.keys or a.is_safe or not a.is_causal]
        return [
            replace(case, label=f"{case.label} at {own.name}")
            for own in defined or smaller
            for case in own.cases()[-1:]
        ]

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        layouts = [self.by_head(operand) for operand in self.arguments]
        query, key, value, *masks = (
            linalg.laid_out(function, converted(function, tensor, "f32"), layout, layout.shape)
            for tensor, layout in zip((*given.tensors, *given.fused), layouts, strict=True)
        )
        batch, queries, keys = *query.shape[:2], key.shape[1]
        out = function.zeros((batch, queries, keys), "f32")
        scores = linalg.contraction(function, "bmnk", ("bmk", "bnk", "bmn"), (query, key, out), ())
        scores = after(function, scores, "bmn", replace(given, fused=tuple(masks)))
        if self.is_causal:
            scores = _each(function, scores, partial(_hide_later, function, keys - queries))
        weights = linalg.softmax(function, scores)
        if self.is_safe:
            inputs = [(each, range(3)) for each in (weights, scores)]
            body = partial(_unless_hidden, function)
            weights = elementwise(function, inputs, weights.shape, "f32", body)
        out = function.zeros((batch, queries, self.value_depth), "f32")
        sums = linalg.named(function, "linalg.batch_matmul", weights, value, out, ())
        (result,) = self.outputs
        return [linalg.laid_out(function, sums, self.by_head(result).inverse(), result.shape)]

    def spread_sizes(self, count: int = 5) -> list[dict[str, int]]:
        """Add a step of decoding. The batch stays at its lowest, since it only repeats the work."""
        points = super().spread_sizes(count)
        if {"queries", "keys"} <= set(points[0]):
            points.insert(1, points[-1] | {"queries": points[0]["queries"]})
        lowest_batch = {"batch": points[0]["batch"]} if "batch" in points[0] else {}
        return [point | lowest_batch for point in points[:-1]] + points[-1:]

    def with_types(self, text: str) -> Self:
        elements = {"f32": "f32", "bf16:f32": "bf16"}
        if text.lower() not in elements:
            raise unknown("type for attention", text, elements)
        return replace(self, element=elements[text.lower()])

    def plain(self) -> Self:
        return replace(self, has_mask=False, is_safe=False)

    def without_epilogue(self) -> Self:
        return self.plain()

    @property
    def family(self) -> Hashable:
        return self.kind, self.depth, self.value_depth, self.element


def _each(function: Function, source: Tensor, change: Callable[[str], str]) -> Tensor:
    inputs = [(source, range(len(source.shape)))]
    return elementwise(function, inputs, source.shape, source.element, lambda x: change(x[0]))


def _hide_later(function: Function, past: Size, score: str) -> str:
    query, key = (variable(function.value("at", f"linalg.index {loop} : index")) for loop in (1, 2))
    places = ", ".join(map(function.index, (key, query + past)))
    is_later = function.value("later", f"arith.cmpi sgt, {places} : index")
    hidden = function.constant("lowest", f"{MINUS_INFINITY} : f32")
    return function.value("score", f"arith.select {is_later}, {hidden}, {score} : f32")


def _unless_hidden(function: Function, weight_and_score: list[str]) -> str:
    weight, score = weight_and_score
    hidden, zero = function.constant("lowest", f"{MINUS_INFINITY} : f32"), function.zero("f32")
    is_hidden = function.value("hidden", f"arith.cmpf oeq, {score}, {hidden} : f32")
    return function.value("weight", f"arith.select {is_hidden}, {zero}, {weight} : f32")
