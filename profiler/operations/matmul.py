"""Matrix products: plain, batched, and with K split."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

import numpy as np

from ..core.arrays import Array
from ..core.errors import ProfilerError
from ..core.sizes import Shape, Size, count_of, crossed, largest
from ..emitters import linalg
from ..emitters.builder import Function, Tensor
from .names import SHAPE_PATTERN, parse_sizes_of_name
from .product import ENDING_PATTERN, Product, ending_fields, type_fields
from .product_cases import matrix_product

LAYOUTS = ("tt", "tn", "nt", "nn")
DEFAULT_SLICES = (2, 4, 16)
_DEFAULT_SIZE, _DEFAULT_BATCH = 256, 16
_NAME = re.compile(f"(?P<sizes>{SHAPE_PATTERN}){ENDING_PATTERN}", re.ASCII)


@dataclass(frozen=True)
class Matmul(Product):
    """`layout` has a letter for each input: `t` is row-major, `n` column-major, that is, stored
    with its last two dimensions swapped. The result is row-major."""

    is_of_patches: bool = field(default=False, kw_only=True, repr=False, compare=False)
    """If so, lhs is a convolution's windows, which need never be in memory at once."""

    kinds = ("matmul", "batch_matmul", "matmul_splitk")
    aliases: ClassVar = {"bmm": "batch_matmul", "split_k_matmul": "matmul_splitk"}
    example = (
        "matmul_512x512x512_f32, batch_matmul_8x64x64x64_f32 or matmul_512x512x512_f16t_f16n_f32t"
    )
    suite_keys: ClassVar = {
        **dict.fromkeys("mnk", str(_DEFAULT_SIZE)),
        "batch": "",
        "dtype": "f32",
        "layout": "tt",
    }
    layouts = LAYOUTS
    dynamic_fields = ("batch", "m")

    def __post_init__(self) -> None:
        if self.window:
            raise ProfilerError(f"a {self.kind} has no window.")
        super().__post_init__()
        if self.constant_weights and not isinstance(self.size("batch"), int):
            raise ProfilerError("constant weights cannot have a batch that is a range.")

    def check_element_count(self, count: int) -> None:
        if not self.is_of_patches:
            super().check_element_count(count)

    @classmethod
    def from_name(cls, kind: str, rest: str) -> Self | None:
        match = _NAME.fullmatch(rest)
        if not match or match["sizes"].count("x") != (3 if kind == "batch_matmul" else 2):
            return None
        *batch, m, n, k = parse_sizes_of_name(match["sizes"])
        types, layout = match["types"], "tt"
        if full := re.fullmatch(r"(\w+?)([tn])_(\w+?)([tn])_(\w+)t", types):
            distinct = (full[1], full[5]) if full[1] == full[3] else (full[1], full[3], full[5])
            types, layout = ":".join(distinct), full[2] + full[4]
        fields = {"batch": count_of(batch), "layout": layout, **ending_fields(match, types)}
        return cls.sized(kind, m=m, n=n, k=k, **fields)

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> Self:
        batch = int(values["batch"] or (_DEFAULT_BATCH if kind == "batch_matmul" else 1))
        m, n, k = (int(values[key]) for key in "mnk")
        return cls(kind, m, n, k, batch, layout=values["layout"], **type_fields(values["dtype"]))

    @staticmethod
    def implied_kind(*, has_batch: bool, has_slices: bool) -> str:
        return "batch_matmul" if has_batch else "matmul_splitk" if has_slices else "matmul"

    @property
    def name(self) -> str:
        sizes = crossed(self._with_batch(self.size("m"), self.n, self.k))
        return "_".join([self.kind, sizes, *self.operand_labels, *self.name_ending])

    @property
    def operand_labels(self) -> tuple[str, str, str]:
        lhs, rhs = self.input_type + self.layout[0], self.rhs_type + self.layout[1]
        return lhs, rhs, f"{self.result_type}t"

    @property
    def lhs_shape(self) -> Shape:
        m = self.size("m")
        return self._with_batch(*((self.k, m) if self.lhs_transposed else (m, self.k)))

    @property
    def rhs_shape(self) -> Shape:
        return self._with_batch(*((self.n, self.k) if self.rhs_transposed else (self.k, self.n)))

    @property
    def result_shape(self) -> Shape:
        return self._with_batch(self.size("m"), self.n)

    @property
    def result_dims(self) -> str:
        return "bmn" if self.batched else "mn"

    @property
    def operand_dims(self) -> tuple[str, str, str]:
        """Each dimension of lhs, rhs and the result has the letter of its loop."""
        batch = "b" if self.batched else ""
        lhs = "km" if self.lhs_transposed else "mk"
        rhs = "nk" if self.rhs_transposed else "kn"
        return batch + lhs, batch + rhs, batch + "mn"

    def as_matmul(self) -> Self:
        return self

    def named_op(
        self, function: Function, lhs: Tensor, rhs: Tensor, attributes: Sequence[str] = ()
    ) -> Tensor:
        op = "linalg.batch_matmul" if self.batched else "linalg.matmul"
        if self.layout != "tt":
            op += " " + linalg.indexing_maps(self.result_dims + "k", self.operand_dims)
        out = function.zeros(self.result_shape, self.result_type)
        return linalg.named(function, op, lhs, rhs, out, attributes)

    @property
    def reference_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return largest(self._with_batch(self.m, self.k)), largest(self._with_batch(self.k, self.n))

    def as_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        return [lhs.mT if self.lhs_transposed else lhs, rhs.mT if self.rhs_transposed else rhs]

    def from_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        return self.as_stored(lhs, rhs)

    def multiply(self, lhs: Array, rhs: Array) -> Array:
        return matrix_product(lhs, rhs)

    def numpy_rival(self) -> Callable[[], object]:
        stored: list[Array] = [a.astype(self.blas_type) for a in self.sample_arguments()[:2]]
        lhs, rhs = self.from_stored(*stored)
        return partial(
            np.matmul, lhs, rhs, out=np.empty(largest(self.result_shape), self.blas_type)
        )

    def slice_counts(self, asked: Sequence[int]) -> list[int] | None:
        if self.kind != "matmul_splitk":
            return None
        if min(asked, default=1) > self.k:
            raise ProfilerError(
                f"{self.name} cannot be cut into {min(asked)} slices, since K is {self.k}. "
                "Use fewer slices."
            )
        return [count for count in asked or DEFAULT_SLICES if count <= self.k]

    def plain(self) -> Self:
        return replace(super().plain(), kind="batch_matmul" if self.batch > 1 else "matmul")

    def _with_batch(self, *sizes: Size) -> Shape:
        return (self.size("batch"), *sizes) if self.batched else sizes
