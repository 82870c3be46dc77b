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
    """A knob that is not required is off by default. Its values are numbers, or else `words`."""

    name: str
    help: str = ""
    """This says what a number means, with `{}` in its place."""
    words: Mapping[str, str] = field(default_factory=dict)
    """Each value comes with what it means."""
    is_required: bool = False
    highest: int = 2**31 - 1
    is_minor: bool = False
    """A minor knob matters too little to spend a Manifest's few places on."""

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
    """A model guesses the time, in its own units. This ranks, and is never shown as a time."""


class Recipe(ABC, Generic[Supported]):
    """A recipe is a form of IR. The same one serves a stand-alone kernel and an op in a model."""

    name: ClassVar[str]
    help: ClassVar[str]
    backend: ClassVar[str]
    """A recipe for every backend leaves this empty."""
    operation_type: ClassVar[type[Operation]]
    knobs: ClassVar[tuple[Knob, ...]] = ()
    hardware_classes: ClassVar[tuple[str, str]] = ("simd", "fma")
    """The CSV reports these as the core class and the instruction class."""
    takes_ranges: ClassVar[bool] = False
    """If so, sizes may be known only at run time."""
    reads_layouts: ClassVar[bool] = False
    """If so, it reads operands where they lie, by `Operands.layouts`."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            RECIPES[cls.name] = cls()

    @abstractmethod
    def space(self, operation: Supported, target: Target, slices: int) -> Iterable[Candidate]:
        """List every valid config. `slices` is 1 unless the recipe has the knob of that name."""

    @abstractmethod
    def emit(
        self, function: Function, dispatch: Dispatch[Supported], target: Target, given: Operands
    ) -> list[Tensor]:
        """Emit the IR that computes the results from the operands."""

    def supports(self, operation: Supported, target: Target) -> bool:
        """This is asked only of operations of the recipe's type, on its backend."""
        return True

    def is_worth_guessing(self, operation: Supported, target: Target) -> bool:
        """Tell whether a model should take it unmeasured, over another reading of the same ops."""
        return True

    def problem(self, dispatch: Dispatch[Supported], target: Target) -> str:
        """Say what is wrong with a config whose knobs are each valid, or return nothing."""
        return ""

    def flags(self, config: Config, target: Target) -> list[str]:
        return backend_of(target).target_flags(target)

    def holds_in(self, config: Config, stock_mode: str) -> bool:
        """Tell whether the config gives the same code in a model that is built in this mode."""
        return True

    def worthwhile_slices(self, operation: Supported, target: Target) -> Sequence[int]:
        """List slice counts that a search should try although the operation asks for none."""
        return ()

    def spec_rule(self, dispatch: Dispatch[Supported]) -> SpecRule | None:
        """Return the config as a tuning spec holds it, or None if an attribute is not enough."""
        return None

    def error_bound(self, dispatch: Dispatch[Supported]) -> float:
        """A recipe that does not sum the operation's own terms may add this much error, as a share
        of the sums' typical size."""
        return 0.0

    def reads_parts(self, dispatch: Dispatch[Supported], widths: Sequence[int]) -> bool:
        """Tell whether it takes an image in parts of so many channels, by `Operands.joined`."""
        return False

    def packing_like(self, config: Config, other: Config) -> Config:
        """Return the config nearest to `config` that packs weights as `other` does."""
        is_alike = (config.form, config["tile"]) == (other.form, other["tile"])
        return config.but(nr=other["nr"]) if is_alike and config["nr"] >= other["nr"] else other

    def remarks(self, config: Config) -> list[str]:
        """Say what follows from the knobs, for `show`."""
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
    """Refuse an invalid config. Spaces keep to the rules, but one written by hand may not."""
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
    """List each part of the dispatch with what it means."""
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
