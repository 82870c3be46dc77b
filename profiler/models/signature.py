"""A model's inputs, and values or ranges for their dynamic dimensions."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from ..core.errors import ProfilerError, quoted, unknown
from ..core.sizes import (
    Polynomial,
    Shape,
    Size,
    Variable,
    highest,
    lowest,
    ranged,
    value_at,
    variables_of,
)

DimValue = int | str | tuple[int, int] | range
"""A dimension is given a size, or a range: "1..512", (1, 512) with both ends, or a `range`."""
Point = dict[Variable, int]
"""A point has a size for each dynamic dimension."""
Limit = tuple[Size, int]
"""A limit is a size, and the most that it may be."""
_LARGEST = 2**31 - 1
# How far up its range each timed size is, in ratios. The very top would take most of the time.
_TIMED_SHARES = (0.2, 0.5, 0.75)


@dataclass(frozen=True)
class Period:
    """A model runs only where a dimension, divided by `length`, leaves one of `remainders`."""

    variable: Variable
    length: int
    remainders: tuple[int, ...]

    def nearest(self, size: int) -> int | None:
        low, high = self.variable.low, self.variable.high
        near = range(max(low, size - self.length), min(high, size + self.length) + 1)
        fitting = (each for each in near if each % self.length in self.remainders)
        return min(fitting, key=lambda each: abs(each - size), default=None)


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    element: str
    dims: tuple[str, ...] = ()
    """Each dynamic dimension has its name here, and each static one an empty string."""
    limits: tuple[Limit, ...] = ()
    """These hold some sums of dimensions below what their ranges would allow."""
    periods: tuple[Period, ...] = ()
    """Every input has those of the whole model."""

    @classmethod
    def declared(cls, name: str, shape: Sequence[int | str], element: str = "") -> Self:
        """A dynamic dimension is given as its name, and has no size yet."""
        sizes = tuple(size if isinstance(size, int) else -1 for size in shape)
        return cls(name, sizes, element, tuple(s if isinstance(s, str) else "" for s in shape))

    def sizes(self, point: Mapping[Variable, int]) -> tuple[int, ...]:
        return tuple(value_at(size, point) for size in self.shape)


def axis_name(input_name: str, axis: int) -> str:
    """Name a dynamic dimension that the model leaves nameless."""
    return f"{input_name}.{axis}"


def parse_dims(items: Sequence[str]) -> dict[str, DimValue]:
    dims: dict[str, DimValue] = {}
    # Only a comma after a size ends an item, since a name may be a formula such as Max(1, n).
    for item in filter(str.strip, re.findall(r"[, ]*([^=]*=?[^,]*)", ",".join(items))):
        name, _, size = (part.strip() for part in item.rpartition("="))
        if not name or not re.fullmatch(r"[0-9]{1,10}( *\.\. *[0-9]{1,10})?", size):
            raise ProfilerError(
                f"--dim: {quoted(item)} is not NAME=SIZE or NAME=LOW..HIGH, as in batch_size=1."
            )
        dims[name] = size
    return dims


def parse_typical(items: Sequence[str]) -> list[dict[str, int]]:
    """Each item is one call's sizes."""
    return [one_call(parse_dims([item]), "--typical") for item in items]


def one_call(dims: Mapping[str, DimValue], taker: str) -> dict[str, int]:
    ends = {name: _ends(name, size) for name, size in dims.items()}
    if any(low != high for low, high in ends.values()):
        raise ProfilerError(f"{taker} takes sizes, not ranges, as in sequence_length=32.")
    return {name: low for name, (low, _) in ends.items()}


def _ends(name: str, value: DimValue) -> tuple[int, int]:
    ends: Sequence[object] = value if isinstance(value, tuple) else [value]
    if isinstance(value, range):
        ends = value.start, value.stop - 1
    elif isinstance(value, str):
        ends = [int(end) if end.strip().isdecimal() else end for end in value[:40].split("..")]
    numbers = [end for end in ends if type(end) is int and 0 <= end <= _LARGEST]
    if numbers != list(ends) or len(numbers) not in (1, 2) or numbers[0] > numbers[-1]:
        raise ProfilerError(
            f"the dimension {name} must be a whole number, or a range with its lower end first."
        )
    return numbers[0], numbers[-1]


@dataclass(frozen=True)
class Sizes:
    """This holds what the user has said about sizes."""

    dims: Mapping[str, DimValue] = field(default_factory=dict)
    samples: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """These are the shapes of the sample inputs, by the names that they were given under."""
    command: str = ""
    """A message that asks for more sizes repeats this command line."""
    sums: Mapping[str, Sequence[str | int]] = field(default_factory=dict)
    """Each of these dimensions is the sum of its terms. A range for it only limits that."""

    def __post_init__(self) -> None:
        for name, value in self.dims.items():
            _ends(name, value)

    def missing(self, inputs: Sequence[Input]) -> list[str]:
        """Name the dynamic dimensions that neither a flag nor a sample gives."""
        names = dict.fromkeys(name for each in inputs for name in each.dims if name)
        return (
            [] if self.samples else [name for name in names if name not in {*self.dims, *self.sums}]
        )

    def is_single(self, name: str) -> bool:
        """Tell whether a flag gives a dimension one size, or leaves it to the samples."""
        if name not in self.dims:
            return bool(self.samples) and all(map(self.is_single, self.dims))
        return len(set(_ends(name, self.dims[name]))) == 1

    def _request_for(self, examples: Mapping[str, int | str]) -> ProfilerError:
        problem = "its dynamic dimensions need sizes. Put yours, or LOW..HIGH, in place of these:"
        if not self.command:
            return ProfilerError(f"{problem} dims={dict(self.dims) | dict(examples)}")
        flags = (f"--dim {shlex.quote(f'{name}={size}')}" for name, size in examples.items())
        return ProfilerError(f"{problem}\n  {self.command} {' '.join(flags)}")

    def fix(self, inputs: Sequence[Input], other_names: Sequence[str] = ()) -> list[Input]:
        """Give each dynamic dimension its size or range, or raise an error that asks for it."""
        names = list(dict.fromkeys(name for each in inputs for name in each.dims if name))
        for name in self.dims:
            if not names and not other_names:
                raise ProfilerError(f"it has no dynamic dimension. Drop --dim {name}.")
            if name not in (*names, *other_names):
                raise unknown("dimension", name, [*names, *other_names])
        known: dict[str, Size] = {}
        for each, key in zip(inputs, sample_keys(inputs, list(self.samples)), strict=False):
            known |= zip(each.dims, self.samples[key], strict=False)
        for place, (name, value) in enumerate(self.dims.items()):
            known[name] = ranged(f"%dim{place}", *_ends(name, value))
        if missing := [name for name in names if name not in known and name not in self.sums]:
            is_decoder = any(each.name.startswith("past_key_values") for each in inputs)
            suggested = _session_size if is_decoder else _usual_size
            raise self._request_for({name: suggested(name, inputs) for name in missing})
        limits = {}
        for name, terms in self.sums.items():
            known[name] = sum(known[term] if isinstance(term, str) else term for term in terms)
            if name in self.dims:
                limits[name] = _ends(name, self.dims[name])[1]
                _check_limit(name, known[name], limits[name], terms)
        return [
            replace(
                each,
                shape=tuple(
                    known[d] if d else s for d, s in zip(each.dims, each.shape, strict=True)
                ),
                limits=tuple((known[name], limits[name]) for name in each.dims if name in limits),
            )
            for each in inputs
        ]


def _check_limit(name: str, size: Size, limit: int, terms: Sequence[str | int]) -> None:
    if lowest(size) > limit:
        raise ProfilerError(
            f"the dimension {name} is {' + '.join(map(str, terms))}, which is at least "
            f"{lowest(size)}, and cannot be over {limit}."
        )


def _session_size(name: str, inputs: Sequence[Input]) -> int | str:
    """Suggest the ranges with which one build of a decoder takes a prompt and every later step."""
    if "batch" in name:
        return 1
    if "past" in name:
        return "0..2047"
    return "1..512" if "sequence" in name else _usual_size(name, inputs)


def _usual_size(name: str, inputs: Sequence[Input]) -> int:
    """Suggest a size by a dimension's name and place. With a cache, they suit one decoding step."""
    word, names = name.lower(), [dim.lower() for each in inputs for dim in each.dims]
    rank, axis = next((len(e.dims), e.dims.index(name)) for e in inputs if name in e.dims)
    if "total" in word or "+" in word:
        return 128
    if "past" in word:
        return 127
    if "batch" in word or any("past" in each for each in names):
        return 1
    if "channel" in word:
        return 3
    if axis == 0 and rank > 1:
        return 1
    return 224 if rank == 4 else 128


def ranges_of(inputs: Iterable[Input]) -> dict[str, Variable]:
    """Return the dimensions that have ranges of their own."""
    sizes = dynamic_sizes(inputs).items()
    return {name: variables_of([size])[0] for name, size in sizes if is_variable(size)}


def dynamic_sizes(inputs: Iterable[Input]) -> dict[str, Polynomial]:
    pairs = (pair for each in inputs for pair in zip(each.dims, each.shape, strict=False))
    return {name: size for name, size in pairs if isinstance(size, Polynomial)}


def is_variable(size: Size) -> bool:
    return any(size == Polynomial.of(each) for each in variables_of([size]))


def sums_of(inputs: Sequence[Input]) -> dict[str, list[str | int]]:
    """Return the terms of each dimension that is a sum of others."""
    names = {variable: name for name, variable in ranges_of(inputs).items()}
    return {
        name: [*(names[each] for each in variables_of([size])), *filter(None, [size.offset])]
        for name, size in dynamic_sizes(inputs).items()
        if not is_variable(size)
    }


def ends_of(inputs: Iterable[Input]) -> dict[str, tuple[int, int]]:
    """Return the lowest and the highest size of every dynamic dimension."""
    return {
        name: (lowest(size), min(highest(size), dict(x.limits).get(size, _LARGEST)))
        for x in inputs
        for name, size in dynamic_sizes([x]).items()
    }


def _within_limits(inputs: Sequence[Input], point: Point) -> Point:
    """Move to sizes that the model runs at, and shorten each sum that is over its limit."""
    periods = (own for each in inputs for own in each.periods)
    point = point | {own.variable: own.nearest(point[own.variable]) or 0 for own in periods}
    for size, most in (limit for each in inputs for limit in each.limits):
        for term in sorted(variables_of([size]), key=lambda term: -point[term]):
            point[term] = max(term.low, point[term] - max(0, value_at(size, point) - most))
    return point


def point_at(
    inputs: Sequence[Input], share: float, given: Mapping[str, int] | None = None
) -> Point:
    """Return the point that is `share` up each range on a log scale, except for `given` sizes."""
    ranges = ranges_of(inputs)
    point = {
        v: round((v.low + 1) * ((v.high + 1) / (v.low + 1)) ** share) - 1 for v in ranges.values()
    }
    for name, size in (given or {}).items():
        if name not in ranges:
            raise unknown("dimension with a range", name, ranges)
        if not ranges[name].low <= size <= ranges[name].high:
            raise ProfilerError(
                f"{name}={size} is outside {ranges[name].low}..{ranges[name].high}."
            )
        point[ranges[name]] = size
    return _within_limits(inputs, point)


def timed_points(inputs: Sequence[Input], typical: Sequence[Mapping[str, int]] = ()) -> list[Point]:
    points = [point_at(inputs, 0.5, each) for each in typical]
    return distinct_points(points or [point_at(inputs, share) for share in _TIMED_SHARES])


def checked_points(inputs: Sequence[Input], timed: Sequence[Point]) -> list[Point]:
    """List the timed points, both ends, and each range's top with the others at their bottom."""
    bottom = point_at(inputs, 0)
    tops = (_within_limits(inputs, bottom | {each: each.high}) for each in bottom)
    return distinct_points([*timed, bottom, *tops, point_at(inputs, 1)])


def distinct_points(points: Iterable[Point]) -> list[Point]:
    return [dict(each) for each in dict.fromkeys(tuple(point.items()) for point in points)]


def point_label(inputs: Iterable[Input], point: Point) -> str:
    return ", ".join(f"{name}={point[each]}" for name, each in ranges_of(inputs).items())


def sample_keys(inputs: Sequence[Input], keys: Sequence[str]) -> list[str]:
    """Pair samples with inputs by name, or in order when none has an input's name."""
    names = [each.name for each in inputs]
    if keys and set(names) <= set(keys):
        return names
    if not keys or (len(keys) == len(names) and not set(keys) & set(names)):
        return list(keys)
    raise ProfilerError(
        f"its inputs are {', '.join(names) or 'none'}, and the samples are {', '.join(keys)}. "
        "Give one array for each input, under its name."
    )
