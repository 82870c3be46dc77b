"""How an operation is computed: plain data that outlives IREE's attribute syntax."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from ..core.errors import ProfilerError, quoted
from ..operations.base import Operation

Kind = TypeVar("Kind", bound=Operation, default=Operation, covariant=True)
KnobValue = int | str

_WORD = re.compile(r"[a-z][a-z0-9_]{0,31}", re.ASCII)


@dataclass(frozen=True)
class Config:
    """A config is a recipe and its knob values. A knob that is left out is 0, which means off."""

    recipe: str
    knobs: tuple[tuple[str, KnobValue], ...] = ()

    def __post_init__(self) -> None:
        # Names and values end up in MLIR symbols and file names.
        for part in (self.recipe, *(part for knob in self.knobs for part in knob)):
            is_count = type(part) is int and 0 <= part < 2**31
            if not is_count and not (isinstance(part, str) and _WORD.fullmatch(part)):
                raise ProfilerError(
                    f"{quoted(part)} cannot be part of a config: use lower-case words "
                    "and whole numbers."
                )

    @classmethod
    def of(cls, recipe: str, /, **knobs: KnobValue) -> "Config":
        return cls(recipe, tuple(sorted((name, value) for name, value in knobs.items() if value)))

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Config":
        knobs = dict(data)
        return cls.of(knobs.pop("recipe"), **knobs)

    def to_dict(self) -> dict[str, KnobValue]:
        return {"recipe": self.recipe, **dict(self.knobs)}

    def __getitem__(self, knob: str) -> int:
        """Return the value of a numeric knob."""
        return int(dict(self.knobs).get(knob, 0))

    def word(self, knob: str) -> str:
        """Return the value of a knob whose values are names."""
        return str(dict(self.knobs).get(knob, ""))

    def but(self, **changes: KnobValue) -> "Config":
        return Config.of(self.recipe, **{**dict(self.knobs), **changes})

    @property
    def is_stock(self) -> bool:
        return self.recipe == "stock"

    @property
    def form(self) -> tuple[str, str]:
        """A form is the recipe with the knob's value that changes its kind of IR or its flags."""
        knob = {"stock": "mode", "packed": "pack"}.get(self.recipe, "pipeline")
        return self.recipe, self.word(knob) or self.word("micro")

    @property
    def slices(self) -> int:
        """K is split into this many parts, which is 1 when it is not split."""
        return self["slices"] or 1

    def split(self, slices: int) -> "Config":
        return self.but(slices=slices if slices > 1 else 0)

    @property
    def label(self) -> str:
        """The label is the name without its `tile_config_` prefix."""
        if self.is_stock and len(self.knobs) == 1:
            return self.word("mode")
        parts = [
            f"{knob}{value}" if isinstance(value, int) else f"{knob}_{value}"
            for knob, value in self.knobs
        ]
        return "_".join([self.recipe, *parts])

    @property
    def name(self) -> str:
        return f"tile_config_{self.label}"


def parse_config(knobs: Mapping[str, KnobValue]) -> Config:
    """Read a config from a user's file, in which letter case and spaces do not matter."""
    if not isinstance(knobs.get("recipe"), str):
        raise ProfilerError("a config has no recipe.")
    texts = {knob: str(value).strip().lower() for knob, value in knobs.items()}
    return Config.from_dict(
        {k: int(v) if re.fullmatch("[0-9]{1,9}", v) else v for k, v in texts.items()}
    )


DEFAULT_CONFIG = Config.of("stock", mode="default")


@dataclass(frozen=True)
class Dispatch(Generic[Kind]):
    """A dispatch is one operation with one config."""

    operation: Kind
    config: Config

    @property
    def name(self) -> str:
        return f"{self.operation.name}_{self.config.name}"


def symbol_for(name: str) -> str:
    """Turn a name into a function's, which IREE puts into files' names and PTX."""
    return name.replace("..", "to").replace("-", "minus")
