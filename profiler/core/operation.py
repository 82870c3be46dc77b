"""What is computed, never how."""

import re
from dataclasses import dataclass, replace
from math import prod

from .dtypes import BYTES, TYPE_PAIRS, parse_type_pair
from .errors import ProfilerError, quoted, unknown

KINDS = ("matmul", "batch_matmul", "matmul_splitk")
LAYOUTS = ("tt", "tn", "nt", "nn")

# IREE's code generators index some buffers with 32 bits.
MAX_OPERAND_ELEMENTS = 2**31 - 1

_KIND_ALIASES = {"bmm": "batch_matmul", "split_k_matmul": "matmul_splitk"}
_NAME = re.compile(
    r"(?P<kind>[a-z_]+)_(?P<sizes>\d{1,18}(?:x\d{1,18}){2,3})_(?P<types>[a-z0-9_:]+)", re.ASCII
)


def parse_kind(text: str) -> str:
    kind = text.strip().lower().replace("-", "_")
    kind = _KIND_ALIASES.get(kind, kind)
    if kind not in KINDS:
        raise unknown("operation kind", text, KINDS)
    return kind


@dataclass(frozen=True)
class Operation:
    """`result[batch, m, n] = lhs[batch, m, k] @ rhs[batch, k, n]`.

    `layout` has a letter for each input: `t` is row-major, `n` column-major, that is, stored
    with its last two dimensions swapped. The result is row-major.
    """

    kind: str
    m: int
    n: int
    k: int
    batch: int = 1
    input_type: str = "f32"
    result_type: str = "f32"
    layout: str = "tt"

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
        if self.layout not in LAYOUTS:
            raise unknown("layout", self.layout, LAYOUTS)
        largest = max(map(prod, (self.lhs_shape, self.rhs_shape, self.result_shape)))
        if largest > MAX_OPERAND_ELEMENTS:
            raise ProfilerError(
                f"{self.name} has an operand of {largest:,} elements; the limit is "
                f"{MAX_OPERAND_ELEMENTS:,}. Use a smaller shape."
            )

    @classmethod
    def parse(cls, name: str) -> "Operation":
        """Read a full name, or a short one such as `matmul_512x512x512_f32`."""
        malformed = ProfilerError(
            f"{quoted(name)} is not an operation name. Write it as matmul_512x512x512_f32, "
            "batch_matmul_8x64x64x64_f32 or matmul_512x512x512_f16t_f16n_f32t."
        )
        match = _NAME.fullmatch(name.strip().lower())
        if not match:
            raise malformed
        kind = parse_kind(match["kind"])
        *batch, m, n, k = map(int, match["sizes"].split("x"))
        if bool(batch) != (kind == "batch_matmul"):
            raise malformed
        if full := re.fullmatch(r"(\w+?)([tn])_\1([tn])_(\w+)t", match["types"]):
            types, layout = f"{full[1]}:{full[4]}", full[2] + full[3]
        elif match["types"].count("_") < 2:
            types, layout = match["types"].replace("_", ":"), "tt"
        else:
            raise malformed
        return cls(kind, m, n, k, prod(batch), *parse_type_pair(types), layout)

    @property
    def batched(self) -> bool:
        return self.kind == "batch_matmul"

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, self._with_batch(self.m, self.n, self.k)))
        lhs, rhs = (self.input_type + letter for letter in self.layout)
        return f"{self.kind}_{sizes}_{lhs}_{rhs}_{self.result_type}t"

    @property
    def lhs_transposed(self) -> bool:
        return self.layout[0] == "n"

    @property
    def rhs_transposed(self) -> bool:
        return self.layout[1] == "n"

    @property
    def is_transposed_vector_product(self) -> bool:
        """A column-major matrix times a vector, whose long side runs along the result."""
        return self.n == 1 and self.m > 1 and self.lhs_transposed

    @property
    def lhs_shape(self) -> tuple[int, ...]:
        """The shape as stored."""
        return self._with_batch(*((self.k, self.m) if self.lhs_transposed else (self.m, self.k)))

    @property
    def rhs_shape(self) -> tuple[int, ...]:
        """The shape as stored."""
        return self._with_batch(*((self.n, self.k) if self.rhs_transposed else (self.k, self.n)))

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self._with_batch(self.m, self.n)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> int:
        """The size of both inputs and the result."""
        inputs = prod(self.lhs_shape) + prod(self.rhs_shape)
        return inputs * BYTES[self.input_type] + prod(self.result_shape) * BYTES[self.result_type]

    def flipped(self) -> "Operation":
        """A transposed vector product as `rhs' @ lhs'`, which reads and writes the same bytes."""
        return replace(self, m=1, n=self.m, layout="tt")

    def gflops(self, seconds: float) -> float:
        return self.flops / seconds / 1e9

    def _with_batch(self, *sizes: int) -> tuple[int, ...]:
        return (self.batch, *sizes) if self.batched else sizes
