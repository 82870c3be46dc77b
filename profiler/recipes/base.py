"""What every recipe provides, and the registry of recipes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, cast

from ..backends.registry import backend_of
from ..core.errors import ProfilerError, unknown
from ..core.target import Target
from ..emitters.builder import Function, Tensor
from ..emitters.epilogue import Operands
from ..emitters.spec import SpecRule
from ..operations.base import Operation
from .config import Config, Dispatch, KnobValue

Supported = TypeVar("Supported", bound=Operation)
RECIPES: dict[str, "Recipe[Any]"] = {}


@dataclass(frozen=True)
class Knob:
    """One that is not required is off by default. Its values are numbers, unless it has `words`."""

    name: str
    help: str = ""
    """What a number means, with `{}` in its place."""
    words: Mapping[str, str] = field(default_factory=dict)
    """Each value, with what it means."""
    is_required: bool = False
    highest: int = 2**31 - 1
    is_minor: bool = False
    """Whether it matters too little to spend a Manifest's few places on."""

    def accepts(self, value: KnobValue) -> bool:
        return value in self.words if self.words else type(value) is int and value <= self.highest

    @property
    def values(self) -> str:
        if self.words:
            return " or ".join(self.words)
        return "a number" if self.highest == Knob.highest else f"a number up to {self.highest}"

    def meaning(self, value: KnobValue) -> str:
        return self.words.get(value, "") if isinstance(value, str) else self.help.format(value)


SLICES = Knob("slices", "K is cut into {} slices, whose sums are then added")


@dataclass(frozen=True)
class Candidate:
    config: Config
    cost: float
    """A model's guess at the time, in its own units. It ranks, and is never shown as a time."""


class Recipe(ABC, Generic[Supported]):
    """A form of IR. The same one serves a stand-alone kernel and an op in a model."""

    name: ClassVar[str]
    help: ClassVar[str]
    backend: ClassVar[str]
    """Empty for every one."""
    operation_type: ClassVar[type[Operation]]
    knobs: ClassVar[tuple[Knob, ...]] = ()
    hardware_classes: ClassVar[tuple[str, str]] = ("simd", "fma")
    """The CSV's core class and instruction class."""
    takes_ranges: ClassVar[bool] = False
    """Whether sizes may be known only at run time."""
    reads_layouts: ClassVar[bool] = False
    """Whether it reads operands where they lie, by `Operands.layouts`."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RECIPES[cls.name] = cls()

    @abstractmethod
    def space(self, operation: Supported, target: Target, slices: int) -> Iterable[Candidate]:
        """Every valid config. `slices` is 1 unless the recipe has the knob of that name."""

    @abstractmethod
    def emit(
        self, function: Function, dispatch: Dispatch[Supported], target: Target, given: Operands
    ) -> list[Tensor]:
        """From the operands' values to the results'."""

    def supports(self, operation: Supported, target: Target) -> bool:
        """Asked only of operations of its type, on its backend."""
        return True

    def problem(self, dispatch: Dispatch[Supported], target: Target) -> str:
        """What is wrong with a config whose knobs are each valid; empty when nothing is."""
        return ""

    def flags(self, config: Config, target: Target) -> list[str]:
        return backend_of(target).target_flags(target)

    def holds_in(self, config: Config, stock_mode: str) -> bool:
        """Whether the config gives the same code in a model that is built in this mode."""
        return True

    def worthwhile_slices(self, operation: Supported, target: Target) -> Sequence[int]:
        """Slice counts that a search should try although the operation does not ask to split."""
        return ()

    def spec_rule(self, dispatch: Dispatch[Supported]) -> SpecRule | None:
        """The config as a tuning spec holds it; None if it needs more IR than an attribute."""
        return None

    def error_bound(self, dispatch: Dispatch[Supported]) -> float:
        """For one that does not sum the operation's own terms: the error that it may add, as a
        share of the sums' typical size."""
        return 0.0

    def packing_like(self, config: Config, other: Config) -> Config:
        """The nearest to `config` that packs weights as `other` does: in panels of the same
        width."""
        is_alike = (config.form, config["tile"]) == (other.form, other["tile"])
        return config.but(nr=other["nr"]) if is_alike and config["nr"] >= other["nr"] else other

    def remarks(self, config: Config) -> list[str]:
        """What follows from the knobs, for `show`."""
        return []

    def applies_to(self, operation: Operation, target: Target) -> bool:
        return (
            self.backend in ("", target.backend)
            and isinstance(operation, self.operation_type)
            and (self.takes_ranges or not operation.ranges)
            and self.supports(cast(Supported, operation), target)
        )


def recipe_of(config: Config) -> Recipe[Any]:
    if config.recipe not in RECIPES:
        raise unknown("recipe", config.recipe, RECIPES)
    return RECIPES[config.recipe]


def recipes_for(operation: Operation, target: Target) -> list[Recipe[Any]]:
    return [recipe for recipe in RECIPES.values() if recipe.applies_to(operation, target)]


def check_config(dispatch: Dispatch, target: Target) -> None:
    """Spaces keep to the rules. A config that was written by hand may not."""
    recipe, operation = recipe_of(dispatch.config), dispatch.operation
    if recipe.backend not in ("", target.backend):
        problem = f"its recipe is for {recipe.backend}, not {target.backend}"
    elif not recipe.applies_to(operation, target):
        others = ", ".join(each.name for each in recipes_for(operation, target))
        problem = f"its recipe does not compute this operation on {target.arch}; use {others}"
    else:
        problem = _problem_of_knobs(recipe, dispatch.config) or recipe.problem(dispatch, target)
    if problem:
        raise ProfilerError(f"{dispatch.name} is not a valid config: {problem}.")


def _problem_of_knobs(recipe: Recipe[Any], config: Config) -> str:
    knobs, given = {knob.name: knob for knob in recipe.knobs}, dict(config.knobs)
    for name, value in given.items():
        if name not in knobs:
            return f"{recipe.name} has no knob {name}; its knobs are {', '.join(knobs) or 'none'}"
        if value and not knobs[name].accepts(value):
            return f"{name} must be {knobs[name].values}, not {value!r}"
    missing = [name for name, knob in knobs.items() if knob.is_required and not given.get(name)]
    return f"it lacks {', '.join(missing)}" if missing else ""


def explain(dispatch: Dispatch) -> list[tuple[str, str]]:
    """Each part of the dispatch, and what it means."""
    config, recipe = dispatch.config, recipe_of(dispatch.config)
    knobs = {knob.name: knob for knob in recipe.knobs}
    return [
        ("operation", dispatch.operation.description),
        (recipe.name, recipe.help),
        *(
            (f"{name}={value}", knobs[name].meaning(value) if name in knobs else "")
            for name, value in config.knobs
        ),
        *(("", remark) for remark in recipe.remarks(config)),
    ]
