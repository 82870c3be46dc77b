"""What every kind of operation provides, and the registry of kinds."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import log2, prod
from typing import Any, ClassVar

import numpy as np

from ..core.arrays import Array
from ..core.elements import bytes_of
from ..core.errors import ProfilerError, quoted, unknown
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands
from .cases import Case, random_array

# IREE's code generators index some buffers with 32 bits.
MAX_OPERAND_ELEMENTS = 2**31 - 1
SIZE_PATTERN = r"\d{1,18}"
SHAPE_PATTERN = f"{SIZE_PATTERN}(?:x{SIZE_PATTERN})*"
_LONGEST_NAME = 400
# Results that come from a few dozen roundings of f32 are well within this of the exact ones.
_RELATIVE_ERROR = 2e-6

KINDS: dict[str, type["Operation"]] = {}
_ALIASES: dict[str, str] = {}


@dataclass(frozen=True)
class Operand:
    name: str
    shape: tuple[int, ...]
    element: str
    is_constant: bool = False
    """Whether it is known ahead of time, so that preparing it is not part of the work."""

    @property
    def bytes(self) -> int:
        return bytes_of(prod(self.shape), self.element)


@dataclass(frozen=True)
class Operation(ABC):
    """`Operation(kind, ...)` makes an instance of that kind's class."""

    kind: str

    kinds: ClassVar[tuple[str, ...]] = ()
    """The names that a class registers itself under."""
    aliases: ClassVar[Mapping[str, str]] = {}
    example: ClassVar[str]
    """How to write a name, for the message about one that is not."""
    suite_keys: ClassVar[Mapping[str, str | None]] = {"shape": None, "dtype": "f32"}
    """The keys of a suite's entry, each with its default; None for one that must be given."""
    default_suite: ClassVar[str] = ""
    """A built-in suite that has this kind, for when only the kind is asked for."""

    def __init_subclass__(cls) -> None:
        KINDS.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))
        _ALIASES.update(cls.aliases)

    def __new__(cls, *fields: Any, **named: Any) -> "Operation":
        kind = fields[0] if fields else named.get("kind")
        if kind is None:  # It is being unpickled.
            return super().__new__(cls)
        if kind not in KINDS:
            raise unknown("operation kind", kind, KINDS)
        if issubclass(KINDS[kind], cls):
            return super().__new__(KINDS[kind])
        return KINDS[kind](*fields, **named)

    def __post_init__(self) -> None:
        arrays = (*self.arguments, *self.outputs)
        if any(size < 1 for each in arrays for size in each.shape):
            raise ProfilerError(f"the sizes of a {self.kind} must be positive.")
        self.check_element_count(max(prod(each.shape) for each in arrays))

    def check_element_count(self, count: int) -> None:
        if count > MAX_OPERAND_ELEMENTS:
            raise ProfilerError(
                f"{self.name} has an operand of {count:,} elements; the limit is "
                f"{MAX_OPERAND_ELEMENTS:,}. Use a smaller shape."
            )

    @classmethod
    def parse(cls, name: str) -> "Operation":
        """Read a full name, or a short one such as `matmul_512x512x512_f32`."""
        text = name.strip().lower()[:_LONGEST_NAME]
        spellings = [each for each in (*KINDS, *_ALIASES) if text.startswith(f"{each}_")]
        if not spellings:
            lead = re.match(r"([a-z_]+)_[0-9]", text)
            if lead:
                raise unknown("operation kind", lead[1], KINDS)
            example = "matmul_512x512x512_f32"
        else:
            spelling = max(spellings, key=len)
            kind = parse_kind(spelling)
            if operation := KINDS[kind].from_name(kind, text.removeprefix(f"{spelling}_")):
                return operation
            example = KINDS[kind].example
        raise ProfilerError(f"{quoted(name)} is not an operation name. Write it as {example}.")

    @classmethod
    @abstractmethod
    def from_name(cls, kind: str, rest: str) -> "Operation | None":
        """From what follows the kind in a name; None if that is malformed."""

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> "Operation":
        """From one value for each of `suite_keys`."""
        return cls.parse("_".join([kind, *(values[key] for key in cls.suite_keys)]))

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def inputs(self) -> list[Operand]:
        """Less those of the epilogue. The constant ones stand together."""

    @property
    @abstractmethod
    def outputs(self) -> list[Operand]: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        """The outputs, by numpy, in the precision of the arrays."""

    @abstractmethod
    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        """As a user would write it. IREE's stock modes compile this."""

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue()

    def fused_inputs(self, epilogue: Epilogue) -> list[Operand]:
        """What an epilogue takes. In a model that is the model's own, and not `self.epilogue`."""
        return []

    @property
    def arguments(self) -> list[Operand]:
        return [*self.inputs, *self.fused_inputs(self.epilogue)]

    @property
    def operands(self) -> list[tuple[tuple[int, ...], str]]:
        """The shape and type of each argument."""
        return [(each.shape, each.element) for each in self.arguments]

    @property
    def bytes(self) -> int:
        """The size of the arguments and the results."""
        return sum(each.bytes for each in (*self.arguments, *self.outputs))

    def gflops(self, seconds: float) -> float:
        return self.flops / seconds / 1e9

    def sample_arguments(self) -> list[Array]:
        """What it is timed on."""
        random = np.random.default_rng(2)
        return [random_array(random, each.shape, each.element) for each in self.arguments]

    def cases(self) -> list[Case]:
        return [self.case_of("random inputs", self.sample_arguments())]

    def case_of(self, label: str, arrays: Sequence[Array]) -> Case:
        """With results that are computed in f64."""
        wide = [a if a.dtype.kind in "iub" else a.astype(np.float64) for a in arrays]
        return Case(label, arrays, self.reference(wide), relative=_RELATIVE_ERROR)

    def numpy_rival(self) -> Callable[[], object]:
        return partial(self.reference, self.sample_arguments())

    @property
    def verification_bytes(self) -> int:
        """Two test cases with their f64 references and temporaries, and the device's copies."""
        elements = sum(prod(each.shape) for each in (*self.inputs, *self.outputs))
        return 4 * self.bytes + 16 * elements

    def slice_counts(self, asked: Sequence[int]) -> list[int] | None:
        """For a kind whose configs all split a reduction, into how many parts."""
        return None

    def with_types(self, text: str) -> "Operation":
        """As `--dtype` changes it."""
        raise ProfilerError(f"--dtype does not apply to {self.name}. Give its type in its name.")

    def with_layout(self, layout: str) -> "Operation":
        """As `--layout` changes it."""
        raise ProfilerError(f"--layout does not apply to {self.name}.")

    def plain(self) -> "Operation":
        """Only the sizes, types and layout, by which a model's ops are matched."""
        return self

    def without_epilogue(self) -> "Operation":
        """Operations that are equal in this share a search in a model."""
        return self

    @property
    def family(self) -> Hashable:
        """Equal for operations that one config may suit."""
        return self.kind, *((each.element, len(each.shape)) for each in self.inputs)

    @property
    def position(self) -> list[float]:
        """Within a family, operations are alike as far as these are close."""
        return [log2(size) for each in self.inputs for size in each.shape]

    @property
    def description(self) -> str:
        shapes = ", ".join("×".join(map(str, each.shape)) for each in self.inputs)
        return f"{self.kind} of {shapes}; {self.flops / 1e9:.3g} GFLOP"

    @property
    def csv_cells(self) -> dict[str, object]:
        """Its values for the columns that IREE's former profiler had for matmuls."""
        return {"lhs": self.inputs[0].element, "result": self.outputs[0].element}


def parse_kind(text: str) -> str:
    kind = text.strip().lower().replace("-", "_")
    kind = _ALIASES.get(kind, kind)
    if kind not in KINDS:
        raise unknown("operation kind", text, KINDS)
    return kind


def parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))
