"""What matmuls and convolutions share: sums of products, then an epilogue."""

import re
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import log2
from typing import Any, ClassVar, Self

import numpy as np

from ..core.arrays import NUMPY_TYPES, Array
from ..core.elements import is_float
from ..core.errors import ProfilerError, quoted, unknown
from ..core.sizes import Shape, largest, size_label
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands, after
from .base import Operand
from .cases import Case, random_array
from .epilogues import STEPS_PATTERN, apply_steps, check_steps, epilogue_of
from .fusing import Fusing
from .product_cases import bound_after_epilogue, error_bound, exact_operands
from .window import Window

# (inputs, result). The result type is also the accumulator's.
TYPE_PAIRS = {
    "f32": ("f32", "f32"),
    "f64": ("f64", "f64"),
    "f16": ("f16", "f16"),
    "bf16": ("bf16", "bf16"),
    "f16:f32": ("f16", "f32"),
    "bf16:f32": ("bf16", "f32"),
    "tf32:f32": ("tf32", "f32"),
    "i8:i32": ("i8", "i32"),
    "i32": ("i32", "i32"),
}
NARROW_WEIGHTS = ("f16", "bf16")
"""What rhs may be where lhs and the result are f32."""
ENDING_PATTERN = f"_(?P<types>[a-z0-9_:]+?)(?P<const>_const)?{STEPS_PATTERN}"


def parse_type_pair(text: str) -> tuple[str, str]:
    """Read `f32` or `f16:f32`. `i8` and `tf32` have one result type, so they may stand alone."""
    parts = [part.strip() for part in text.lower().split(":")]
    if len(parts) == 2 and parts[0] == parts[1] and parts[0] in TYPE_PAIRS:
        parts.pop()
    key = ":".join(parts)
    key = {"i8": "i8:i32", "tf32": "tf32:f32"}.get(key, key)
    if key not in TYPE_PAIRS:
        raise unknown("type", text, TYPE_PAIRS)
    return TYPE_PAIRS[key]


def type_fields(text: str) -> dict[str, Any]:
    """Read a pair of types, or those of lhs, rhs and the result as in `f32:f16:f32`."""
    parts, weight_type = [part.strip() for part in text.lower().split(":")], ""
    if len(parts) == 3 and parts[::2] == ["f32", "f32"] and parts[1] in NARROW_WEIGHTS:
        text, weight_type = "f32", parts[1]
    input_type, result_type = parse_type_pair(text)
    return {"input_type": input_type, "result_type": result_type, "weight_type": weight_type}


def ending_fields(match: re.Match[str], types: str) -> dict[str, Any]:
    """Read the fields that `ENDING_PATTERN` stands for."""
    return {
        **type_fields(types.replace("_", ":")),
        "constant_weights": bool(match["const"]),
        "tail": tuple(match["steps"].split("_")[1:]),
    }


@dataclass(frozen=True)
class Product(Fusing):
    """`result[batch, m, n] = lhs[batch, m, k] @ rhs[batch, k, n]`, then the steps of `tail`."""

    m: int
    n: int
    k: int
    batch: int = 1
    input_type: str = "f32"
    result_type: str = "f32"
    layout: str = "tt"
    window: Window | None = None
    constant_weights: bool = False
    """If so, rhs is known ahead of time, and packing it is not part of the work."""
    tail: tuple[str, ...] = ()
    """These name the epilogue's steps."""

    weight_type: str = ""
    """rhs has this type where it is narrower than lhs."""

    layouts: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for label in ("m", "n", "k", "batch"):
            size = getattr(self, label)
            if type(size) is not int or size < 1:
                raise ProfilerError(f"{label} must be a positive whole number, not {quoted(size)}.")
        if self.batch != 1 and not self.batched:
            raise ProfilerError(f"{self.kind} has no batch dimension; use batch_matmul.")
        if (self.input_type, self.result_type) not in TYPE_PAIRS.values():
            raise unknown("type", f"{self.input_type}:{self.result_type}", TYPE_PAIRS)
        if self.weight_type:
            type_fields(f"{self.input_type}:{self.weight_type}:{self.result_type}")
        if self.layout not in self.layouts:
            raise unknown("layout", self.layout, self.layouts)
        check_steps(self.tail, self.result_type)
        super().__post_init__()

    @property
    @abstractmethod
    def lhs_shape(self) -> Shape:
        """Return the shape that lhs is stored in."""

    @property
    @abstractmethod
    def rhs_shape(self) -> Shape:
        """Return the shape that rhs is stored in."""

    @property
    @abstractmethod
    def operand_labels(self) -> tuple[str, str, str]:
        """Name the type and layout of lhs, rhs and the result."""

    @abstractmethod
    def as_matmul(self) -> "Product":
        """Return the matmul that does the same sums."""

    @abstractmethod
    def named_op(
        self, function: Function, lhs: Tensor, rhs: Tensor, attributes: Sequence[str] = ()
    ) -> Tensor:
        """Emit the product as one linalg op."""

    @property
    @abstractmethod
    def reference_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes that `multiply` takes: lhs ends in K, and rhs in K and N."""

    @abstractmethod
    def as_stored(self, lhs: Array, rhs: Array) -> list[Array]:
        """Rearrange arrays from `reference_shapes` to the operation's own."""

    @abstractmethod
    def from_stored(self, lhs: Array, rhs: Array) -> list[Array]: ...

    @abstractmethod
    def multiply(self, lhs: Array, rhs: Array) -> Array: ...

    @property
    def batched(self) -> bool:
        return self.kind == "batch_matmul"

    @property
    def groups(self) -> int:
        return self.window.groups if self.window else 1

    @property
    def lhs_transposed(self) -> bool:
        return self.layout in ("nt", "nn")

    @property
    def rhs_transposed(self) -> bool:
        return self.layout in ("tn", "nn")

    @property
    def is_transposed_vector_product(self) -> bool:
        """In a column-major matrix times a vector, the long side runs along the result."""
        return self.n == 1 and self.m > 1 and self.lhs_transposed and not self.ranges

    def flipped(self) -> Self:
        """Write a transposed vector product as `rhs' @ lhs'`, which has the same bytes."""
        return replace(self, m=1, n=self.m, layout="tt", constant_weights=False, tail=())

    @property
    def rhs_type(self) -> str:
        return self.weight_type or self.input_type

    @property
    def name_ending(self) -> list[str]:
        return ["const", *self.tail] if self.constant_weights else list(self.tail)

    @property
    def inputs(self) -> list[Operand]:
        return [
            Operand("lhs", self.lhs_shape, self.input_type),
            Operand("rhs", self.rhs_shape, self.rhs_type, self.constant_weights),
        ]

    @property
    def outputs(self) -> list[Operand]:
        return [Operand("result", self.result_shape, self.result_type)]

    @property
    def epilogue(self) -> Epilogue:
        return epilogue_of(self.tail, self.result_type)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        product = self.named_op(function, given.lhs, given.rhs)
        return [after(function, product, self.result_dims, given)]

    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        product = self.multiply(*self.from_stored(*arrays[:2]))
        return [apply_steps(self.tail, product, self.result_dims, arrays[2:])]

    def sample_arguments(self) -> list[Array]:
        return self._arguments_with(*self._random_operands())

    def cases(self) -> list[Case]:
        """One case has small integers, whose sums are exact, and one random values."""
        lhs, rhs = exact_operands(*self.reference_shapes, self.k, self.result_type)
        exact = self.multiply(lhs.astype(np.float32), rhs.astype(np.float32))
        return [self._case("small integers", lhs, rhs, exact, 0), self._random_case()]

    def _random_case(self) -> Case:
        lhs, rhs = self._random_operands()
        if self.input_type == "i32":
            return self._case("random integers", lhs, rhs, self.multiply(lhs, rhs), 0)
        expected = self.multiply(lhs.astype(np.float64), rhs.astype(np.float64))
        if not is_float(self.input_type):
            wrapped = expected.astype(np.int64).astype(np.int32)
            return self._case("random integers", lhs, rhs, wrapped, 0)
        bound = error_bound(self.k, self.input_type, self.result_type)
        return self._case("random floats", lhs, rhs, expected, bound)

    def _random_operands(self) -> list[Array]:
        random = np.random.default_rng(2)
        types = self.input_type, self.rhs_type
        return list(map(partial(random_array, random), self.reference_shapes, types))

    def _arguments_with(self, lhs: Array, rhs: Array) -> list[Array]:
        random, scale = np.random.default_rng(3), 1 if is_float(self.result_type) else 100
        fused = [scale * random.uniform(-1, 1, largest(each.shape)) for each in self.arguments[2:]]
        return [
            np.ascontiguousarray(array, NUMPY_TYPES[operand.element])
            for array, operand in zip(
                [*self.as_stored(lhs, rhs), *fused], self.arguments, strict=True
            )
        ]

    def _case(self, label: str, lhs: Array, rhs: Array, product: Array, bound: float) -> Case:
        arguments, size = self._arguments_with(lhs, rhs), float(product.std())
        if self.tail:
            if is_float(self.result_type):
                bound = bound_after_epilogue(bound, product, len(self.tail), self.result_type)
            product = product.astype(np.float64 if is_float(self.result_type) else np.int32)
            product = apply_steps(self.tail, product, self.result_dims, arguments[2:])
        return Case(label, arguments, [product], bound, sum_size=size)

    @property
    def blas_type(self) -> type:
        """numpy is timed at its best: on a type that BLAS has, and with no epilogue."""
        return np.float64 if self.input_type == "f64" else np.float32

    def with_types(self, text: str) -> Self:
        return replace(self, **type_fields(text))

    def with_layout(self, layout: str) -> Self:
        return replace(self, layout=layout)

    def plain(self) -> Self:
        return replace(self, constant_weights=False, tail=())

    def without_epilogue(self) -> Self:
        return replace(self, tail=())

    @property
    def family(self) -> Hashable:
        return self.input_type, self.rhs_type, self.result_type, self.layout

    @property
    def position(self) -> list[float]:
        return [log2(size) for size in (self.m, self.n, self.k)]

    @property
    def description(self) -> str:
        lhs, rhs = (
            "×".join(map(size_label, shape)) + (" transposed" if is_transposed else "")
            for shape, is_transposed in (
                (self.lhs_shape, self.lhs_transposed),
                (self.rhs_shape, self.rhs_transposed),
            )
        )
        parts = [f"{lhs} {'convolved with' if self.window else 'times'} {rhs}"]
        parts.append(f"{self.input_type} summed in {self.result_type}")
        if self.constant_weights:
            parts.append("constant weights")
        if self.tail:
            parts.append(f"then {', '.join(self.tail)}")
        return "; ".join([*parts, f"{self.flops / 1e9:.3g} GFLOP"])

    @property
    def csv_cells(self) -> dict[str, object]:
        labels = dict(zip(("lhs", "rhs", "result"), self.operand_labels, strict=True))
        batch, m = (size_label(self.size(name)) for name in ("batch", "m"))
        return {
            "batch_count": batch if self.ranges else self.batch,
            "m": m if self.ranges else self.m,
            "n": self.n,
            "k": self.k,
            **labels,
        }
