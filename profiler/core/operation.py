"""What is computed, never how."""

from dataclasses import dataclass, replace
from math import prod

from .dtypes import BYTES, TYPE_PAIRS
from .errors import ProfilerError, quoted, unknown
from .operation_names import KINDS, fields_of
from .tails import OPERAND_DIMS, check_tail
from .window import Window, image_shape

LAYOUTS = ("tt", "tn", "nt", "nn")
CONV_LAYOUTS = ("nhwc", "nchw")

# IREE's code generators index some buffers with 32 bits.
MAX_OPERAND_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Operation:
    """`result[batch, m, n] = lhs[batch, m, k] @ rhs[batch, k, n]`, then the steps of `tail`.

    `layout` has a letter for each input: `t` is row-major, `n` column-major, that is, stored
    with its last two dimensions swapped. The result is row-major.

    In a conv2d, lhs is the image and rhs the filters: HWCF for `nhwc`, FCHW for `nchw`. Its m
    counts the result's pixels, n the filters, and k the terms of each sum.
    """

    kind: str
    m: int
    n: int
    k: int
    batch: int = 1
    input_type: str = "f32"
    result_type: str = "f32"
    layout: str = "tt"
    window: Window | None = None
    constant_weights: bool = False
    """Whether rhs is known ahead of time, so that packing it is not part of the work."""
    tail: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise unknown("operation kind", self.kind, KINDS)
        for label in ("m", "n", "k", "batch"):
            size = getattr(self, label)
            if type(size) is not int or size < 1:
                raise ProfilerError(f"{label} must be a positive whole number, not {quoted(size)}.")
        if self.batch != 1 and not self.batched:
            raise ProfilerError(f"{self.kind} has no batch dimension; use batch_matmul.")
        if (self.input_type, self.result_type) not in TYPE_PAIRS.values():
            raise unknown("type", f"{self.input_type}:{self.result_type}", TYPE_PAIRS)
        window = self.window
        if (self.kind == "conv2d") != bool(
            window and (window.pixels, window.depth) == (self.m, self.k)
        ):
            raise ProfilerError(
                "a conv2d is given by its name, such as conv2d_nhwc_1x56x56x64_64x3x3_s1_p1_f32, "
                "and not by M, N and K."
            )
        if self.layout not in self.layouts:
            raise unknown("layout", self.layout, self.layouts)
        check_tail(self.tail, self.result_type)
        padded = window.images * prod(window.padded) * window.channels if window else 0
        rows = self.batch * self.m * self.k
        largest = max(rows, padded, prod(self.rhs_shape), prod(self.result_shape))
        if largest > MAX_OPERAND_ELEMENTS:
            raise ProfilerError(
                f"{self.name} has an operand of {largest:,} elements; the limit is "
                f"{MAX_OPERAND_ELEMENTS:,}. Use a smaller shape."
            )

    @classmethod
    def parse(cls, name: str) -> "Operation":
        """Read a full name, or a short one such as `matmul_512x512x512_f32`."""
        return cls(**fields_of(name))

    @property
    def batched(self) -> bool:
        return self.kind == "batch_matmul"

    @property
    def layouts(self) -> tuple[str, ...]:
        """Those that its kind can have."""
        return CONV_LAYOUTS if self.window else LAYOUTS

    @property
    def name(self) -> str:
        if window := self.window:
            image, filters = map(_crossed, (self.lhs_shape, (self.n, *window.kernel)))
            parts = [self.layout, image, filters, window.label, self.input_type, self.result_type]
        else:
            parts = [_crossed(self._with_batch(self.m, self.n, self.k)), *self.operand_labels]
        return "_".join([self.kind, *parts, *["const"] * self.constant_weights, *self.tail])

    @property
    def operand_labels(self) -> tuple[str, str, str]:
        """The type and layout of lhs, rhs and result."""
        layouts = {"nhwc": ["_nhwc", "_hwcf", "_nhwc"], "nchw": ["_nchw", "_fchw", "_nchw"]}
        lhs, rhs, result = layouts.get(self.layout) or [*self.layout, "t"]
        return self.input_type + lhs, self.input_type + rhs, self.result_type + result

    @property
    def lhs_transposed(self) -> bool:
        return self.layout in ("nt", "nn")

    @property
    def rhs_transposed(self) -> bool:
        return self.layout in ("tn", "nn")

    @property
    def is_transposed_vector_product(self) -> bool:
        """A column-major matrix times a vector, whose long side runs along the result."""
        return self.n == 1 and self.m > 1 and self.lhs_transposed

    @property
    def lhs_shape(self) -> tuple[int, ...]:
        """The shape as stored."""
        if window := self.window:
            return image_shape(self.layout, window.images, window.size, window.channels)
        return self._with_batch(*((self.k, self.m) if self.lhs_transposed else (self.m, self.k)))

    @property
    def rhs_shape(self) -> tuple[int, ...]:
        """The shape as stored."""
        if window := self.window:
            if self.layout == "nhwc":
                return (*window.kernel, window.channels, self.n)
            return (self.n, window.channels, *window.kernel)
        return self._with_batch(*((self.n, self.k) if self.rhs_transposed else (self.k, self.n)))

    @property
    def result_shape(self) -> tuple[int, ...]:
        if window := self.window:
            return image_shape(self.layout, window.images, window.output, self.n)
        return self._with_batch(self.m, self.n)

    @property
    def result_dims(self) -> str:
        """For each dimension of the result, whether it is part of the batch, of m or of n."""
        return {"nhwc": "mmmn", "nchw": "mnmm"}.get(self.layout, "b" * self.batched + "mn")

    def shape_along(self, dims: str) -> tuple[int, ...]:
        """The shape of a fused operand that varies along these of `result_dims`."""
        sizes = zip(self.result_shape, self.result_dims, strict=True)
        return tuple(size for size, dim in sizes if dim in dims)

    @property
    def operands(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and type of lhs, rhs, and the operands of the tail."""
        fused = [self.shape_along(OPERAND_DIMS[s]) for s in self.tail if s in OPERAND_DIMS]
        inputs = [(shape, self.input_type) for shape in (self.lhs_shape, self.rhs_shape)]
        return inputs + [(shape, self.result_type) for shape in fused]

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """The size of the operands and the result."""
        arrays = [*self.operands, (self.result_shape, self.result_type)]
        return sum(prod(shape) * BYTES[element] for shape, element in arrays)

    def flipped(self) -> "Operation":
        """A transposed vector product as `rhs' @ lhs'`, which reads and writes the same bytes."""
        return replace(self, m=1, n=self.m, layout="tt", constant_weights=False, tail=())

    def as_matmul(self) -> "Operation":
        """A convolution as the product of its image's patches and its filters."""
        return replace(self, kind="matmul", layout="tt", window=None) if self.window else self

    def plain(self) -> "Operation":
        """Only the sizes, types and layout, by which a model's ops are matched."""
        kind = "batch_matmul" if self.batch > 1 else "conv2d" if self.window else "matmul"
        return replace(self, kind=kind, constant_weights=False, tail=())

    def gflops(self, seconds: float) -> float:
        return self.flops / seconds / 1e9

    def _with_batch(self, *sizes: int) -> tuple[int, ...]:
        return (self.batch, *sizes) if self.batched else sizes


def _crossed(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))
