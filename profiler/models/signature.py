"""A model's inputs, and values for their dynamic dimensions."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.errors import ProfilerError, quoted, unknown


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | str, ...]
    """A dynamic dimension is its name."""
    element: str

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape))


def axis_name(input_name: str, axis: int) -> str:
    """The name of a dynamic dimension that the model leaves nameless."""
    return f"{input_name}.{axis}"


def parse_dims(items: Sequence[str]) -> dict[str, int]:
    dims = {}
    for item in filter(str.strip, ",".join(items).split(",")):
        name, _, size = (part.strip() for part in item.rpartition("="))
        if not name or not re.fullmatch(r"[0-9]{1,10}", size):
            raise ProfilerError(f"--dim: {quoted(item)} is not NAME=SIZE, as in batch_size=1.")
        dims[name] = int(size)
    return dims


@dataclass(frozen=True)
class Sizes:
    """What the user has said about sizes."""

    dims: Mapping[str, int] = field(default_factory=dict)
    samples: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes of sample inputs, by the names that they were given under."""

    def __post_init__(self) -> None:
        for name, size in self.dims.items():
            if type(size) is not int or not 0 < size < 2**31:
                raise ProfilerError(f"the dimension {name} must be a positive whole number.")

    def fix(self, inputs: Sequence[Input]) -> list[Input]:
        """The inputs with static shapes. Asks for what is missing."""
        names = list(dict.fromkeys(d for each in inputs for d in each.shape if isinstance(d, str)))
        for name in self.dims:
            if not names:
                raise ProfilerError(f"it has no dynamic dimension. Drop --dim {name}.")
            if name not in names:
                raise unknown("dimension", name, names)
        known: dict[int | str, int] = {}
        for each, key in zip(inputs, sample_keys(inputs, list(self.samples)), strict=False):
            known |= zip(each.shape, self.samples[key], strict=False)
        known |= self.dims.items()
        if missing := [name for name in names if name not in known]:
            flags = " ".join(f"--dim {name}=SIZE" for name in missing)
            raise ProfilerError(f"its dynamic dimensions need values. Add: {flags}")
        return [
            replace(each, shape=tuple(known[d] if isinstance(d, str) else d for d in each.shape))
            for each in inputs
        ]


def sample_keys(inputs: Sequence[Input], keys: Sequence[str]) -> list[str]:
    """The sample of each input: by name, or in order when none has an input's name."""
    names = [each.name for each in inputs]
    if keys and set(names) <= set(keys):
        return names
    if not keys or (len(keys) == len(names) and not set(keys) & set(names)):
        return list(keys)
    raise ProfilerError(
        f"its inputs are {', '.join(names) or 'none'}, and the samples are {', '.join(keys)}. "
        "Give one array for each input, under its name."
    )
