"""What every kind of operation provides, and the registry of kinds."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import hypot, log2
from statistics import geometric_mean
from typing import Any, ClassVar, Self, cast

import numpy as np

from ..core.arrays import Array
from ..core.elements import bytes_of
from ..core.errors import ProfilerError, quoted, unknown
from ..core.sizes import (
    Polynomial,
    Shape,
    Size,
    Variable,
    count_of,
    highest,
    largest,
    lowest,
    size_label,
)
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Epilogue, Operands
from .cases import Case, random_array

# IREE's code generators index some buffers with 32 bits.
MAX_OPERAND_ELEMENTS = 2**31 - 1
LARGEST_TILE = 16
"""Of rows that are known only at run time."""
IMAGE_AXES = ("planes", "height", "width")
_TIMED_SIZES = 5
# Over a range of image sizes, a case has at most so many elements, unless it is the smallest.
_LARGEST_IMAGE_CASE = 2**23
_LONGEST_NAME = 400
# Results that come from a few dozen roundings of f32 are well within this of the exact ones.
_RELATIVE_ERROR = 2e-6

KINDS: dict[str, type["Operation"]] = {}
_ALIASES: dict[str, str] = {}


@dataclass(frozen=True)
class Operand:
    name: str
    shape: Shape
    element: str
    is_constant: bool = False
    """A constant is known ahead of time, so preparing it is not part of the work."""

    @property
    def count(self) -> int:
        """Count the elements, at the top of any range."""
        return highest(count_of(self.shape))

    @property
    def bytes(self) -> int:
        return bytes_of(self.count, self.element)


@dataclass(frozen=True)
class Operation(ABC):
    """`Operation(kind, ...)` makes an instance of that kind's class."""

    kind: str
    ranges: tuple[tuple[str, Polynomial], ...] = field(default=(), kw_only=True, repr=False)
    """These fields' sizes are known only at run time. Each field itself holds its highest."""

    dynamic_fields: ClassVar[tuple[str, ...]] = ()
    """Only these fields may be ranges."""
    kinds: ClassVar[tuple[str, ...]] = ()
    """A class registers itself under these names."""
    aliases: ClassVar[Mapping[str, str]] = {}
    example: ClassVar[str]
    """The message about a malformed name shows this."""
    suite_keys: ClassVar[Mapping[str, str | None]] = {"shape": None, "dtype": "f32"}
    """A suite's entry has these keys, each with its default, or None if it must be given."""
    default_suite: ClassVar[str] = ""
    """These built-in suites are used when only the kind is asked for."""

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
        if any(lowest(size) < 1 for each in arrays for size in each.shape):
            raise ProfilerError(f"the sizes of a {self.kind} must be positive.")
        if fixed := [name for name, _ in self.ranges if name not in self.dynamic_fields]:
            allowed = " and ".join(self.dynamic_fields) or "no size"
            raise ProfilerError(f"in a {self.kind}, {allowed} can be a range, and not {fixed[0]}.")
        self.check_element_count(max(each.count for each in arrays))

    @classmethod
    def sized(cls, kind: str, **fields: Any) -> Self:
        """Make an operation from fields of which some may be polynomials."""
        ranges = [(name, size) for name, size in fields.items() if isinstance(size, Polynomial)]
        tops = {name: highest(size) for name, size in ranges}
        return cls(kind, **(fields | tops), ranges=tuple(sorted(ranges, key=lambda r: r[0])))

    def size(self, name: str) -> Size:
        return dict(self.ranges).get(name) or int(getattr(self, name))

    def canonical(self) -> Self:
        """Give each range a variable of its own, as parsing the name would."""
        ranges = (
            (name, Polynomial.of(Variable(f"%{name}_size", lowest(size), highest(size))))
            for name, size in self.ranges
        )
        return replace(self, ranges=tuple(ranges))

    def at(self, sizes: Mapping[str, int]) -> Self:
        """Return the static operation that has these sizes for its ranges, or else their
        highest."""
        return replace(self, **cast(dict[str, Any], sizes), ranges=())

    def spread_sizes(self, count: int = _TIMED_SIZES) -> list[dict[str, int]]:
        """List sizes from the lowest to the highest, in equal ratios. Static ones give `[{}]`."""
        spans = {name: (lowest(size), highest(size)) for name, size in self.ranges}
        points = (
            tuple(round(low * (high / low) ** (step / (count - 1))) for low, high in spans.values())
            for step in range(count)
        )
        return [dict(zip(spans, point, strict=True)) for point in dict.fromkeys(points)]

    def edge_sizes(self, tile: int) -> list[dict[str, int]]:
        """List both ends, and every size up to `tile` past the lowest, for each range in turn."""
        found = [*self.spread_sizes(2)]
        for name, size in self.ranges:
            others = {other: min(highest(s), lowest(s) + 2) for other, s in self.ranges}
            last = min(highest(size), lowest(size) + tile)
            found += [others | {name: value} for value in range(lowest(size), last + 1)]
        return [dict(each) for each in dict.fromkeys(tuple(each.items()) for each in found)]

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
                return operation.canonical()
            example = KINDS[kind].example
        raise ProfilerError(f"{quoted(name)} is not an operation name. Write it as {example}.")

    @classmethod
    @abstractmethod
    def from_name(cls, kind: str, rest: str) -> "Operation | None":
        """Read what follows the kind in a name. Return None if it is malformed."""

    @classmethod
    def from_suite(cls, kind: str, values: Mapping[str, str]) -> "Operation":
        """Make an operation from one value for each of `suite_keys`."""
        return cls.parse("_".join([kind, *(values[key] for key in cls.suite_keys)]))

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def inputs(self) -> list[Operand]:
        """List the operands, without the epilogue's. The constant ones stand together."""

    @property
    @abstractmethod
    def outputs(self) -> list[Operand]: ...

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @abstractmethod
    def reference(self, arrays: Sequence[Array]) -> list[Array]:
        """Compute the outputs with numpy, in the precision of the arrays."""

    @abstractmethod
    def in_linalg(self, function: Function, given: Operands) -> list[Tensor]:
        """Emit the operation as a user would write it. IREE's stock modes compile this."""

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue()

    def fused_inputs(self, epilogue: Epilogue) -> list[Operand]:
        """List an epilogue's operands. In a model it is the model's own, not `self.epilogue`."""
        return []

    @property
    def arguments(self) -> list[Operand]:
        return [*self.inputs, *self.fused_inputs(self.epilogue)]

    @property
    def operands(self) -> list[tuple[Shape, str]]:
        """List the shape and type of each argument."""
        return [(each.shape, each.element) for each in self.arguments]

    @property
    def bytes(self) -> int:
        """Add up the sizes of the arguments and the results."""
        return sum(each.bytes for each in (*self.arguments, *self.outputs))

    def gflops(self, seconds: float) -> float:
        """Over a range, the time and the work are geometric means."""
        flops = [self.at(sizes).flops for sizes in self.spread_sizes()] if self.ranges else []
        return (geometric_mean(flops) if flops else self.flops) / seconds / 1e9

    def sample_arguments(self) -> list[Array]:
        """Make the arrays that the operation is timed on."""
        random = np.random.default_rng(2)
        return [random_array(random, largest(each.shape), each.element) for each in self.arguments]

    def cases(self) -> list[Case]:
        return [self.case_of("random inputs", self.sample_arguments())]

    def _image_sizes(self) -> list[Self]:
        """List the sizes to verify, the smallest first, if an image's size is a range."""
        if {*IMAGE_AXES, "pixels"}.isdisjoint(name.removeprefix("new_") for name, _ in self.ranges):
            return []
        points = [*self.spread_sizes(), *self.edge_sizes(LARGEST_TILE // 2)]
        first, *others = sorted(dict.fromkeys(map(self.at, points)), key=lambda each: each.bytes)
        return [first, *(each for each in others if each.bytes <= 4 * _LARGEST_IMAGE_CASE)]

    def cases_in_range(self) -> list[Case]:
        """List cases at both ends, each remainder of a tile, and each side of a switch between
        kernels. Rows and images are independent, so a smaller case is a corner of the largest.
        An image's pixels are not, so each of its sizes has cases of its own."""
        if sizes := self._image_sizes():
            named = ((case, own.name) for own in sizes for case in own.cases())
            return [replace(case, label=f"{case.label} at {name}") for case, name in named]

        def corners(arrays: Sequence[Array], operands: Sequence[Operand]) -> list[Array]:
            return [
                array if array.shape == each.shape else array[tuple(map(slice, each.shape))]
                for array, each in zip(arrays, operands, strict=True)
            ]

        *_, top = cases = self.at({}).cases()
        for own in map(self.at, self.edge_sizes(LARGEST_TILE)):
            arrays = corners(top.inputs, own.arguments), corners(top.expected, own.outputs)
            cases.append(
                replace(
                    top, label=f"{top.label} at {own.name}", inputs=arrays[0], expected=arrays[1]
                )
            )
        return cases

    def separate_cases(self, most: Mapping[str, int]) -> list[Case]:
        """List cases in range, for a kind whose smaller cases are no corners of the largest. Each
        size goes at most so far past its lowest."""
        least = self.spread_sizes(2)[0]
        points = (
            {name: min(size, least[name] + most[name]) for name, size in sizes.items()}
            for sizes in self.edge_sizes(LARGEST_TILE)
        )
        operations = dict.fromkeys(map(self.at, points))
        return [own.case_of(f"inputs of {own.name}", own.sample_arguments()) for own in operations]

    def case_of(self, label: str, arrays: Sequence[Array]) -> Case:
        """Make a case whose expected results are computed in f64."""
        wide = [a if a.dtype.kind in "iub" else a.astype(np.float64) for a in arrays]
        return Case(label, arrays, self.reference(wide), relative=_RELATIVE_ERROR)

    @property
    def flip_spread(self) -> float:
        """If it rounds values that it has computed, a last bit may flip one. The result may then be
        this far off, as the distance of quantised models measures it."""
        return 0

    def away_from_ties(self, first: Array) -> Array:
        """Return its first operand with no element that a last bit could round to either side."""
        return first

    def numpy_rival(self) -> Callable[[], object]:
        return partial(self.reference, self.sample_arguments())

    @property
    def rounds_to_bf16(self) -> bool:
        """Tell whether a kernel may round a value to bf16 on its way to a wider result."""
        return False

    @property
    def verification_bytes(self) -> int:
        """Estimate the memory for two cases, their f64 references, and the device's copies."""
        if sizes := self._image_sizes():
            return 2 * sizes[-1].verification_bytes
        elements = sum(each.count for each in (*self.inputs, *self.outputs))
        return 4 * self.bytes + 16 * elements

    def slice_counts(self, asked: Sequence[int]) -> list[int] | None:
        """If all this kind's configs split a reduction, list into how many parts."""
        return None

    def with_types(self, text: str) -> "Operation":
        """Apply a value of `--dtype`."""
        raise ProfilerError(f"--dtype does not apply to {self.name}. Give its type in its name.")

    def with_layout(self, layout: str) -> "Operation":
        """Apply a value of `--layout`."""
        raise ProfilerError(f"--layout does not apply to {self.name}.")

    def plain(self) -> "Operation":
        """Drop everything but the sizes, types and layout."""
        return self

    def as_in_models(self) -> "Operation":
        """Return the form in which a model's op of these sizes is matched and computed."""
        return self.plain()

    def without_epilogue(self) -> "Operation":
        """Operations that are equal without their epilogues share a search in a model."""
        return self

    @property
    def family(self) -> Hashable:
        """One config may suit all the operations of a family."""
        return self.kind, *((each.element, len(each.shape)) for each in self.inputs)

    @property
    def position(self) -> list[float]:
        """Within a family, operations are alike as far as their positions are close."""
        return [log2(size) for each in self.inputs for size in largest(each.shape)]

    def distance_to(self, other: "Operation") -> float:
        """Count the doublings of sizes to another of its family, from as near as its ranges
        come."""
        least = self.at({name: max(lowest(size), 1) for name, size in self.ranges})
        ends = zip(least.position, self.position, other.position, strict=True)
        return hypot(*(max(low - place, place - high, 0) for low, high, place in ends))

    @property
    def description(self) -> str:
        shapes = ", ".join("×".join(map(size_label, each.shape)) for each in self.inputs)
        return f"{self.kind} of {shapes}; {self.flops / 1e9:.3g} GFLOP"

    @property
    def csv_cells(self) -> dict[str, object]:
        """Return the values for the columns that IREE's former profiler had for matmuls."""
        return {"lhs": self.inputs[0].element, "result": self.outputs[0].element}


def parse_kind(text: str) -> str:
    kind = text.strip().lower().replace("-", "_")
    kind = _ALIASES.get(kind, kind)
    if kind not in KINDS:
        raise unknown("operation kind", text, KINDS)
    return kind
